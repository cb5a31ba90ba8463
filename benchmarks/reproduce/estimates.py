"""A measured value with its interval, and the file in which benchmarks report such values."""

from collections.abc import Mapping, Sequence
from math import hypot, sqrt
from pathlib import Path
from statistics import NormalDist
from typing import Literal

import msgspec

from askwhy_server.audit.statistics import Interval
from askwhy_server.storage.atomic import write_atomically

METRICS_FILENAME = "figures.json"
_Z_95 = NormalDist().inv_cdf(0.975)


class MetricEstimate(msgspec.Struct, frozen=True, omit_defaults=True):
    value: float
    """A score from 0 to 100, or the difference of two such scores."""
    count: int
    """The sample size."""
    interval: Interval | None = None
    """The 95% confidence interval. Default: Wilson's, which is not valid for a difference."""

    @property
    def bounds(self) -> Interval:
        return self.interval or compute_wilson_interval(self.value, self.count)


def compute_wilson_interval(percent: float, count: float) -> Interval:
    """Return Wilson's 95% interval for `percent` successes in `count` trials.

    Unlike SciPy's, it accepts fractional successes. For partial credit (F1) it is conservative.
    """
    if count <= 0:
        return 0, 100
    proportion = min(1, max(0, percent / 100))
    center = count * proportion + _Z_95**2 / 2
    margin = _Z_95 * sqrt(count * proportion * (1 - proportion) + _Z_95**2 / 4)
    scale = 100 / (count + _Z_95**2)
    return max(0, scale * (center - margin)), min(100, scale * (center + margin))


def estimate_clustered_rate(clusters: Sequence[Sequence[bool]]) -> MetricEstimate:
    """Return the percentage of true outcomes in `clusters`, which are correlated within a cluster.

    The interval is Wilson's for the effective sample size.
    """
    count = sum(map(len, clusters))
    rate = sum(map(sum, clusters)) / count
    variance = sum((sum(cluster) - rate * len(cluster)) ** 2 for cluster in clusters) / count**2
    effective_size = min(count, rate * (1 - rate) / variance if variance else len(clusters))
    return MetricEstimate(100 * rate, count, compute_wilson_interval(100 * rate, effective_size))


def estimate_difference(a: MetricEstimate, b: MetricEstimate) -> MetricEstimate:
    """Return `a` minus `b` for independent samples, with Newcombe's interval."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    value = a.value - b.value
    low = value - hypot(a.value - a_low, b_high - b.value)
    high = value + hypot(a_high - a.value, b.value - b_low)
    return MetricEstimate(value, a.count + b.count, (low, high))


class MetricsFile(msgspec.Struct):
    format: Literal[1]
    metrics: dict[str, MetricEstimate] = msgspec.field(name="figures")


def write_metrics(output_directory: Path, metrics: Mapping[str, MetricEstimate]) -> None:
    """Write `metrics`, which may hold NumPy scalars, to `figures.json` in `output_directory`."""
    content = MetricsFile(1, dict(metrics))
    encoded = msgspec.json.encode(content, enc_hook=lambda scalar: scalar.tolist())
    with write_atomically(output_directory / METRICS_FILENAME) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(encoded))
