import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import quad_vec
from scipy.special import expit, log_expit

from askwhy_server.attribution.quadrature import (
    MAX_EVALUATIONS,
    compute_midpoint_sum,
    integrate_adaptively,
)


def build_path_function(log_prob, gradients):
    async def evaluate(alpha):
        return log_prob(alpha)[:, None], np.stack(gradients(alpha), -1)[:, None]

    return evaluate


def run_integration(evaluate, tolerance=0.02, round_width=2):
    return asyncio.run(integrate_adaptively(evaluate, tolerance, round_width))


def compute_relative_error(result, exact):
    return np.abs(result.scores[0] - exact).sum() / max(0.01, np.abs(exact).sum())


def build_sigmoid_path(steepness, center):
    """Return the path function and exact scores of F = sigmoid(steepness * (alpha - center)).

    Two features share its gradient in the ratio alpha : 1 - alpha.
    """

    def compute_gradients(alpha):
        total = steepness * expit(-steepness * (alpha - center))
        return [alpha * total, (1 - alpha) * total]

    def compute_probability(alpha):
        return expit(steepness * (alpha - center))

    area = (log_expit(steepness * center) - log_expit(steepness * (center - 1))) / -steepness
    first_score = compute_probability(1) + area  # By parts: F(1) minus the integral of F.
    exact = np.array([first_score, compute_probability(1) - compute_probability(0) - first_score])
    return build_path_function(
        lambda alpha: log_expit(steepness * (alpha - center)), compute_gradients
    ), exact


@pytest.mark.parametrize("round_width", [2, 3, 12, 16])
def test_steep_sigmoid_converges_in_few_evaluations(round_width):
    evaluate, exact = build_sigmoid_path(200, 0.37)
    result = run_integration(evaluate, round_width=round_width)
    assert exact == pytest.approx([0.37, 0.63])
    assert compute_relative_error(result, exact) <= result.error_estimate <= 0.02
    assert result.evaluation_count < 40


@given(st.floats(1, 400), st.floats(0.05, 0.95), st.sampled_from([0.02, 0.002]))
def test_sigmoid_scores_meet_tolerance_and_completeness(steepness, center, tolerance):
    evaluate, exact = build_sigmoid_path(steepness, center)
    result = run_integration(evaluate, tolerance)
    assert compute_relative_error(result, exact) <= tolerance
    assert result.scores.sum() == pytest.approx(exact.sum())


def test_step_function_reports_non_convergence():
    result = run_integration(
        build_path_function(
            lambda alpha: np.log(np.where(alpha < 0.37, 0.1, 0.9)), lambda alpha: [0 * alpha] * 2
        )
    )
    assert result.error_estimate > 0.5
    assert result.evaluation_count < 30
    assert result.scores[0] == pytest.approx([0.4, 0.4])


@pytest.mark.parametrize("constant", [0, -1, -2000])
def test_constant_function_has_zero_scores(constant):
    result = run_integration(
        build_path_function(lambda alpha: 0 * alpha + constant, lambda alpha: [0 * alpha] * 3)
    )
    assert result.scores.tolist() == [[0, 0, 0]]
    assert (result.error_estimate, result.evaluation_count) == (pytest.approx(0, abs=1e-9), 4)


def test_declared_rounding_noise_is_not_refined():
    (evaluate, exact), rng = build_sigmoid_path(30, 0.4), np.random.default_rng(0)

    async def evaluate_with_noise(alphas):
        log_probs, gradients = await evaluate(alphas)
        return log_probs + rng.normal(0, 0.006, log_probs.shape), gradients

    for _ in range(5):
        result = asyncio.run(integrate_adaptively(evaluate_with_noise, 0.02, 16, noise=0.01))
        undeclared = run_integration(evaluate_with_noise, round_width=16)
        assert result.evaluation_count < 30 < undeclared.evaluation_count
        assert compute_relative_error(result, exact) < 0.02
        assert 0.009 < result.error_estimate <= 0.02


def test_noise_stops_within_evaluation_budget_without_converging():
    rng = np.random.default_rng(0)
    evaluate = build_path_function(
        lambda alpha: -rng.random(len(alpha)), lambda alpha: list(rng.normal(size=(3, len(alpha))))
    )
    result = run_integration(evaluate)
    assert result.evaluation_count <= MAX_EVALUATIONS
    assert result.error_estimate > 0.02
    assert np.isfinite(result.scores).all()


def test_error_estimate_detects_cancelling_features():
    def compute_lorentzian(alpha):
        return 0.02 / ((alpha - 0.41) ** 2 + 0.02**2) / np.pi

    evaluate = build_path_function(
        lambda alpha: 0 * alpha + np.log(0.5),
        lambda alpha: [compute_lorentzian(alpha), -compute_lorentzian(alpha)],
    )
    score = 0.5 * (np.arctan(0.59 / 0.02) + np.arctan(0.41 / 0.02)) / np.pi
    exact = np.array([score, -score])
    coarse = asyncio.run(compute_midpoint_sum(evaluate, 4))
    assert coarse.scores.sum() == pytest.approx(0)
    assert coarse.error_estimate > 0.02
    result = run_integration(evaluate)
    assert compute_relative_error(result, exact) <= 0.02


@pytest.mark.parametrize("step_count", [1, 7, 50, 101])
def test_midpoint_sum_is_exact_for_linear_function(step_count):
    weights = np.array([0.5, -0.1, 0.2])

    def compute_probability(alpha):
        return 0.2 + alpha * weights.sum()

    evaluate = build_path_function(
        lambda alpha: np.log(compute_probability(alpha)),
        lambda alpha: [weight / compute_probability(alpha) for weight in weights],
    )
    result = asyncio.run(compute_midpoint_sum(evaluate, step_count))
    assert result.scores[0] == pytest.approx(weights, rel=1e-12)
    assert result.evaluation_count == step_count
    assert result.baseline_probabilities == pytest.approx([0.2])


def test_relative_accuracy_holds_for_low_probability():
    def compute_gradients(alpha):
        return [20 * np.cos(5 * alpha), -10 * alpha]

    def compute_log_prob(alpha):
        return -30 + 4 * np.sin(5 * alpha) - 5 * alpha**2

    exact = quad_vec(
        lambda alpha: np.exp(compute_log_prob(alpha) + 30) * np.array(compute_gradients(alpha)),
        0,
        1,
    )[0]
    scores = run_integration(build_path_function(compute_log_prob, compute_gradients)).scores[
        0
    ] * np.exp(30)
    assert np.abs(scores - exact).sum() <= 0.02 * np.abs(exact).sum()


def test_every_output_meets_tolerance():
    paths = [build_sigmoid_path(150, 0.2), build_sigmoid_path(90, 0.8)]

    async def evaluate(alpha):
        log_prob, gradients = zip(
            *[await evaluate_output(alpha) for evaluate_output, _ in paths], strict=True
        )
        return np.concatenate(log_prob, 1), np.concatenate(gradients, 1)

    result = run_integration(evaluate)
    for scores, (_, exact) in zip(result.scores, paths, strict=True):
        assert np.abs(scores - exact).sum() <= 0.02


def build_relu_path(seed, unit_count=200, feature_count=8):
    """The log probability is a sum of ReLUs, so its gradients are discontinuous at each kink."""
    rng = np.random.default_rng(seed)
    input_weights, output_weights = (
        rng.normal(size=(unit_count, feature_count)),
        rng.normal(size=unit_count) / unit_count,
    )
    bias, linear_weights = 4 * rng.normal(size=unit_count), 0.2 * rng.normal(size=feature_count)

    async def evaluate(alpha):
        hidden = np.outer(alpha, input_weights.sum(1)) + bias
        log_prob = hidden.clip(0) @ output_weights + alpha * linear_weights.sum() - 4
        return log_prob[:, None], (
            ((hidden > 0) * output_weights) @ input_weights + linear_weights
        )[:, None]

    return evaluate


@pytest.mark.parametrize("round_width", [2, 3, 12, 16])
def test_error_estimate_covers_relu_discontinuities(round_width):
    covered_count = 0
    for evaluate in map(build_relu_path, range(20)):
        log_prob, gradients = asyncio.run(evaluate((np.arange(4000) + 0.5) / 4000))
        result = run_integration(evaluate, round_width=round_width)
        covered_count += (
            compute_relative_error(result, (np.exp(log_prob) * gradients[:, 0]).mean(0))
            <= result.error_estimate
        )
    assert covered_count >= 18
