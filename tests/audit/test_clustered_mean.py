"""The gate's statistics, against closed forms and seeded simulations."""

import numpy as np
import pytest
from scipy.stats import norm, t

from askwhy_server.audit.clustered_mean import ClusteredMean


def accumulate_clusters(clusters):
    mean = ClusteredMean()
    for index, values in enumerate(clusters):
        for value in values:
            mean.add(float(value), index)
    return mean


def draw_clusters(rng, cluster_count, size, loss_rate=0.15, gain_rate=0.05):
    """Half of the clusters share one draw among their values."""
    probabilities = [loss_rate, 1 - loss_rate - gain_rate, gain_rate]
    values = rng.choice([-1, 0, 1], (cluster_count, size), p=probabilities)
    return np.where(rng.random((cluster_count, 1)) < 0.5, values[:, :1], values)


def test_single_value_clusters_give_adjusted_wald_interval():
    mean = accumulate_clusters([[-1]] * 12 + [[1]] * 4 + [[0]] * 84)
    losses, gains, count = 12.5, 4.5, 102  # Agresti and Min add 0.5 to each cell.
    margin = norm.ppf(0.975) * np.sqrt(losses + gains - (gains - losses) ** 2 / count) / count
    center = (gains - losses) / count
    expected = 100 * (center - margin), 100 * (center + margin)
    assert mean.compute_interval(0.95) == pytest.approx(expected)


@pytest.mark.parametrize("size", [2, 7])
def test_design_effect_of_repeated_values_is_cluster_size(size):
    mean = accumulate_clusters([[value] * size for value in [-1, 0, 0, 1, 0] * 8])
    count = 40 * size
    expected = (count - 1) / 39 * (t.ppf(0.975, 39) / t.ppf(0.975, count - 1)) ** 2
    assert mean.compute_design_effect(0.95) == pytest.approx(expected)
    assert expected == pytest.approx(size, rel=0.1)


def test_interval_matches_bootstrap_over_clusters_of_unequal_size():
    rng = np.random.default_rng(0)
    clusters = [row[: rng.integers(1, 11)] for row in draw_clusters(rng, 600, 10)]
    totals, sizes = np.array([(row.sum(), len(row)) for row in clusters]).T
    indices = rng.integers(600, size=(4000, 600))
    expected = np.quantile(100 * totals[indices].sum(1) / sizes[indices].sum(1), [0.025, 0.975])
    assert accumulate_clusters(clusters).compute_interval(0.95) == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(("cluster_count", "min_coverage"), [(20, 0.9), (60, 0.93)])
def test_interval_covers_true_mean_where_independent_interval_does_not(cluster_count, min_coverage):
    rng = np.random.default_rng(1)
    means = [accumulate_clusters(draw_clusters(rng, cluster_count, 8)) for _ in range(500)]

    def compute_coverage(accumulators):
        intervals = np.array([item.compute_interval(0.95) for item in accumulators])
        return np.mean((intervals[:, 0] <= -10) & (intervals[:, 1] >= -10))

    assert compute_coverage(means) >= min_coverage
    assert compute_coverage(mean.values for mean in means) < 0.75


def test_few_clusters_are_fixed_so_that_large_loss_stays_significant():
    mean = accumulate_clusters([[-1] * 40 + [0] * 10, [0] * 50])
    assert mean.compute_interval(0.95) == mean.values.compute_interval()
    assert mean.compute_interval(0.95)[1] < -25


def test_sample_size_matches_normal_power_formula():
    mean = accumulate_clusters([[-1]] * 10 + [[1]] * 10 + [[0]] * 80)
    expected = (norm.ppf(0.975) + norm.ppf(0.8)) ** 2 * 0.2 / 0.02**2
    assert mean.estimate_sample_size(-2, 0.95) == pytest.approx(expected, rel=0.005)


def test_sample_size_without_differences_follows_pseudo_observations():
    mean = accumulate_clusters([[0]] * 10)  # The margin is z / (count + 2).
    assert mean.estimate_sample_size(-2, 0.95) == np.ceil(norm.ppf(0.975) / 0.02 - 2)
    assert mean.estimate_sample_size(0, 0.95) is None
    assert ClusteredMean().estimate_sample_size(-2, 0.95) is None


@pytest.mark.parametrize("threshold", [-12.5, -7.5])
def test_estimated_sample_size_settles_four_of_five_trials(threshold):
    rng = np.random.default_rng(2)
    # A pilot with exactly the distribution of `draw_clusters`, and few enough values to need more.
    shared = [[value] * 2 for value in [-1] * 60 + [0] * 320 + [1] * 20]
    pool = [-1] * 3 + [0] * 16 + [1]
    pilot = accumulate_clusters(shared + [[a, b] for a in pool for b in pool])
    count = pilot.estimate_sample_size(threshold, 0.95)
    assert count > pilot.values.count
    trials = (accumulate_clusters(draw_clusters(rng, count // 2, 2)) for _ in range(150))
    intervals = [mean.compute_interval(0.95) for mean in trials]
    settled_rate = np.mean([not low <= threshold <= high for low, high in intervals])
    assert settled_rate == pytest.approx(0.8, abs=0.08)
