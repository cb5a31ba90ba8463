import numpy as np
import pytest

from askwhy_server.audit.statistics import Mean


@pytest.mark.parametrize("count", [10, 70, 300])
def test_paired_interval_has_nominal_coverage(count):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(500):
        mean = Mean()
        for value in rng.choice([-1, 0, 0.5, 1], count, p=[0.02, 0.83, 0.1, 0.05]):
            mean.add(value)
        low, high = mean.compute_interval()
        covered_count += low <= 8 <= high
    assert covered_count >= 0.93 * 500


@pytest.mark.parametrize(("values", "bounds"), [([0, 0.1, 1], (0, 1)), ([-2, 0.5, 1.5], (-2, 2))])
def test_bounded_estimate_has_nominal_coverage(values, bounds):
    rng, covered_count, probabilities = np.random.default_rng(0), 0, [0.2, 0.7, 0.1]
    for _ in range(300):
        mean = Mean()
        for value in rng.choice(values, 40, p=probabilities):
            mean.add(value)
        low, high = mean.compute_estimate(bounds).interval
        assert 100 * bounds[0] <= low < high <= 100 * bounds[1]
        covered_count += low <= 100 * np.dot(values, probabilities) <= high
    assert 0.92 * 300 <= covered_count < 300
