"""The interval of a mean whose values are correlated within clusters, and its sample size.

The variance is the one that resampling whole clusters gives, in closed form. It reduces the count
to an effective sample size, with Korn and Graubard's correction for few clusters.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from statistics import NormalDist

import scipy  # It imports `scipy.special` on first access.

from askwhy_server.audit.statistics import Interval, Mean, compute_paired_interval

MIN_CLUSTER_COUNT = 10
"""Fewer clusters cannot estimate their variance. They are fixed, and only values are sampled."""
POWER = 0.8
MAX_SAMPLE_SIZE = 1_000_000
_NEGLIGIBLE_VARIANCE = 1e-12


class ClusteredMean:
    """Accumulates paired differences in [-1, 1]. Results are in points (x 100)."""

    def __init__(self) -> None:
        self.values = Mean()
        self._clusters: defaultdict[Hashable, Mean] = defaultdict(Mean)

    def add(self, value: float, cluster: Hashable) -> None:
        self.values.add(value)
        self._clusters[cluster].add(value)

    @property
    def cluster_count(self) -> int:
        return len(self._clusters)

    def compute_interval(self, confidence: float) -> Interval:
        """Return the interval of the mean. It is never narrower than for independent values."""
        return self._compute_scaled_interval(1 / self.compute_design_effect(confidence), confidence)

    def compute_design_effect(self, confidence: float) -> float:
        """Return the factor, at least 1, by which clustering widens the squared margin."""
        return self._inflate_ratio(self._compute_variance_ratio(), 1, confidence)

    def estimate_sample_size(self, threshold: float, confidence: float) -> int | None:
        """Return the count at which the interval excludes `threshold` with probability `POWER`.

        It assumes the observed mean, variance and cluster sizes. None above `MAX_SAMPLE_SIZE`.
        """
        values, ratio, variance = self.values, self._compute_variance_ratio(), self._get_variance()
        if not values.count:
            return None

        def is_sufficient(count: int) -> bool:
            growth = count / values.count
            scale = growth / self._inflate_ratio(ratio, growth, confidence)
            low, high = self._compute_scaled_interval(scale, confidence)
            standard_error = 100 * math.sqrt(variance * max(1, ratio) / count)
            return (
                max(low - threshold, threshold - high)
                > NormalDist().inv_cdf(POWER) * standard_error
            )

        counts = range(values.count, MAX_SAMPLE_SIZE + 1)
        index = bisect_left(counts, True, key=is_sufficient)
        return counts[index] if index < len(counts) else None

    def _get_variance(self) -> float:
        values, count = self.values, max(1, self.values.count)
        return max(0.0, values.sum_of_squares / count - (values.total / count) ** 2)

    def _compute_variance_ratio(self) -> float:
        """Return the variance of the mean over clusters, divided by that over values."""
        count, cluster_count, variance = self.values.count, self.cluster_count, self._get_variance()
        if not MIN_CLUSTER_COUNT <= cluster_count < count or variance < _NEGLIGIBLE_VARIANCE:
            return 1
        mean = self.values.total / count
        squares = sum((item.total - item.count * mean) ** 2 for item in self._clusters.values())
        return squares * cluster_count / (cluster_count - 1) / (variance * count**2 / (count - 1))

    def _inflate_ratio(self, ratio: float, growth: float, confidence: float) -> float:
        """Correct `ratio` for the degrees of freedom of a sample `growth` times as large."""
        if self.cluster_count < MIN_CLUSTER_COUNT:
            return 1
        cluster_quantile, value_quantile = (
            float(scipy.special.stdtrit(growth * count - 1, (1 + confidence) / 2))
            for count in (self.cluster_count, self.values.count)
        )
        return max(1, ratio * (cluster_quantile / value_quantile) ** 2)

    def _compute_scaled_interval(self, scale: float, confidence: float) -> Interval:
        values = self.values
        sums = scale * values.count, scale * values.total, scale * values.sum_of_squares
        return compute_paired_interval(*sums, confidence)
