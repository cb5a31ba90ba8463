"""Running means with confidence intervals, in constant memory. Results are in points (x 100)."""

from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist

from msgspec import Struct

Interval = tuple[float, float]


class Estimate(Struct, frozen=True):
    """The mean of `count` values and its 95% confidence interval, in points."""

    count: int
    mean: float
    interval: Interval


def compute_paired_interval(
    count: float, total: float, sum_of_squares: float, confidence: float
) -> Interval:
    """Return the `confidence` interval of the mean of `count` differences in [-1, 1], in points.

    Adds two pseudo-observations (weight 0.5 at each of -1 and 1, and weight 1 at 0), so that a
    small sample of equal values does not give an interval of zero width.
    """
    count += 2
    center = total / count
    variance = (sum_of_squares + 1) / count - center**2
    margin = NormalDist().inv_cdf((1 + confidence) / 2) * sqrt(variance / count)
    return 100 * max(-1, center - margin), 100 * min(1, center + margin)


@dataclass(slots=True)
class Mean:
    """Accumulates the count, the sum and the sum of squares of a stream of values."""

    count: int = 0
    total: float = 0.0
    sum_of_squares: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.sum_of_squares += value * value

    @property
    def points(self) -> float:
        """The mean times 100, or 0 if `count` is 0."""
        return 100 * self.total / self.count if self.count else 0.0

    @property
    def rate(self) -> float | None:
        """The mean times 100, or None if `count` is 0."""
        return self.points if self.count else None

    def compute_interval(self, confidence: float = 0.95) -> Interval:
        """Return the `confidence` interval of the mean of paired differences in [-1, 1]."""
        return compute_paired_interval(self.count, self.total, self.sum_of_squares, confidence)

    def compute_estimate(self, bounds: Interval) -> Estimate | None:
        """Return the mean and 95% interval of values within `bounds`, or None if `count` is 0."""
        if not self.count:
            return None
        center, radius = sum(bounds) / 2, (bounds[1] - bounds[0]) / 2
        squares = self.sum_of_squares - 2 * center * self.total + self.count * center**2
        scaled = Mean(self.count, (self.total - self.count * center) / radius, squares / radius**2)
        low, high = (100 * center + radius * bound for bound in scaled.compute_interval())
        return Estimate(self.count, self.points, (low, high))
