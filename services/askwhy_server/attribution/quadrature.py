"""Adaptive quadrature for Integrated Gradients, with an error estimate.

A feature's score is the integral over alpha of the probability times the feature's gradient of the
log probability. For transformers that integrand is a narrow peak, but the log probability and its
gradients are smooth. They are therefore interpolated between the evaluated alphas, and their
product is integrated without further model calls. The intervals with the largest estimated error
are then split. docs/architecture.md describes the method.

Shapes: p evaluated alphas, i = p - 1 intervals, q quadrature nodes, o outputs, f features.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solveh_banded

FloatArray = NDArray[np.float64]
PathFunction = Callable[[FloatArray], Awaitable[tuple[FloatArray, FloatArray]]]
"""Maps alphas [p] to log probabilities [p, o] and their gradients [p, o, f]."""

DEFAULT_TOLERANCE = 0.02
MAX_EVALUATIONS = 256
# In narrower intervals, rounding noise dominates the error estimate.
MIN_INTERVAL_WIDTH = 0.001
# Errors are relative to the L1 norm of the scores, floored at min(SCALE_FLOOR, peak probability).
SCALE_FLOOR = 0.01
# Weights of the error indicators in `_fit_intervals`. benchmarks/speed/calibrate.py checks them.
_RESIDUAL_WEIGHT, _UNEXPLAINED_WEIGHT, _ORDER_WEIGHT = 0.22, 2.0, 0.13
_DIRECTION_WIDTH_WEIGHT, _DIRECTION_MISMATCH_WEIGHT = 0.44, 0.17
_CANCELLATION_WEIGHT, _DISCONTINUITY_WEIGHT, _BOUNDARY_WEIGHT = 0.05, 0.25, 4.0
# From this round width on, extra alphas cost little: they are evenly spaced, and the error estimate
# is more conservative.
_UNIFORM_ROUND_WIDTH = 16
# Otherwise alphas are dense where F changes, and the indicators of a smooth path are too high.
_NONUNIFORM_SMOOTH_FACTOR = 0.8
_NOISE_DEVIATIONS = 1.5
_EPSILON = 1e-300

# Gauss-Legendre nodes and weights on [0, 1].
_t, _NODE_WEIGHTS = (array / 2 for array in np.polynomial.legendre.leggauss(12))
_t = _t + 0.5
# Bases at the nodes, [q, 4], for the value and tangent at each end of an interval.
_HERMITE_BASIS = np.c_[
    2 * _t**3 - 3 * _t**2 + 1, _t * (_t - 1) ** 2, _t**2 * (3 - 2 * _t), _t**3 - _t**2
]
_HERMITE_DERIVATIVE = np.c_[
    6 * _t**2 - 6 * _t, 3 * _t**2 - 4 * _t + 1, 6 * _t - 6 * _t**2, 3 * _t**2 - 2 * _t
]
_LINEAR_BASIS = np.c_[1 - _t, 0 * _t, _t, 0 * _t]


@dataclass(frozen=True)
class Integral:
    scores: FloatArray
    """Attributions, [o, f]."""
    baseline_probabilities: FloatArray
    """The probability at alpha=0, [o]."""
    error_estimate: float
    """The estimated relative L1 error of `scores`, maximized over outputs."""
    evaluation_count: int


def uses_wide_rounds(round_width: int) -> bool:
    """Whether per-call overhead outweighs the cost of extra rows, as on a GPU or a tiny network."""
    return round_width >= 8


def get_first_alphas(round_width: int) -> FloatArray:
    """The alphas of the first round of `integrate_adaptively`."""
    if round_width >= _UNIFORM_ROUND_WIDTH:
        return np.linspace(0, 1, 17)
    if uses_wide_rounds(round_width):
        return np.array([0, 0.25, *np.linspace(0.4, 1, 11)])
    return np.array([0, 0.5, 0.75, 1])


async def integrate_adaptively(
    evaluate: PathFunction, tolerance: float, round_width: int = 2, noise: float = 0
) -> Integral:
    """Split intervals until the estimated error is at most `tolerance`.

    Each round evaluates about `round_width` new alphas. Refinement also stops at
    `MAX_EVALUATIONS` and `MIN_INTERVAL_WIDTH`, so the returned error may exceed `tolerance`.
    `noise` is the rounding error of a log probability, which no refinement removes.
    """
    is_wide, alphas = uses_wide_rounds(round_width), get_first_alphas(round_width)
    smooth_factor = 1 if round_width >= _UNIFORM_ROUND_WIDTH else _NONUNIFORM_SMOOTH_FACTOR
    log_probs, gradients = await evaluate(alphas)
    while True:
        scores, errors = _fit_intervals(alphas, log_probs, gradients, noise, smooth_factor)
        max_count = min(round_width + len(alphas) // 24, MAX_EVALUATIONS - len(alphas))
        indices = _select_intervals(errors, np.diff(alphas), tolerance, is_wide)[:max_count]
        if not len(indices):
            noise_errors = noise * np.exp(log_probs.max(0)) / _compute_scale(scores, log_probs)
            error = float(np.maximum(errors.sum(0), noise_errors).max())
            return Integral(scores, np.exp(log_probs[0]), error, len(alphas))
        fractions = (
            0.5 if is_wide else _choose_split_fractions(alphas, log_probs, gradients)[indices]
        )
        new_alphas = alphas[indices] + fractions * np.diff(alphas)[indices]
        new_log_probs, new_gradients = await evaluate(new_alphas)
        alphas = np.insert(alphas, indices + 1, new_alphas)
        log_probs = np.insert(log_probs, indices + 1, new_log_probs, axis=0)
        gradients = np.insert(gradients, indices + 1, new_gradients, axis=0)


async def compute_midpoint_sum(evaluate: PathFunction, step_count: int) -> Integral:
    """Compute a midpoint Riemann sum with `step_count` steps.

    Its error estimate is its distance from the interpolated integral, plus that integral's error.
    """
    alphas = np.r_[0, (np.arange(step_count) + 0.5) / step_count, 1]
    log_probs, gradients = await evaluate(alphas)
    scores = (np.exp(log_probs)[..., None] * gradients)[1:-1].mean(0)
    fitted_scores, errors = _fit_intervals(alphas, log_probs, gradients)
    distance = np.abs(scores - fitted_scores).sum(-1) / _compute_scale(fitted_scores, log_probs)
    error = float((distance + errors.sum(0)).max())
    return Integral(scores, np.exp(log_probs[0]), error, step_count)


def _fit_intervals(
    alphas: FloatArray,
    log_probs: FloatArray,
    gradients: FloatArray,
    noise: float = 0,
    smooth_factor: float = 1,
) -> tuple[FloatArray, FloatArray]:
    """Return the scores [o, f] and each interval's estimated relative error [i, o]."""
    widths = np.diff(alphas)[:, None]
    log_prob_spline = _build_spline(log_probs[..., None], gradients.sum(-1, keepdims=True), widths)
    # [i, o, q]: the probability times the quadrature weight, and d log probability / d alpha.
    node_probs = np.exp(np.minimum(0, _HERMITE_BASIS @ log_prob_spline))[..., 0]
    weights = node_probs * _NODE_WEIGHTS * widths[..., None]
    derivatives = (_HERMITE_DERIVATIVE @ log_prob_spline)[..., 0] / widths[..., None]

    # Gradient norms vary a hundredfold near the peak, so sqrt(norm) is interpolated in log space.
    norms = np.abs(gradients).sum(-1, keepdims=True) + 1e-3
    scaled = np.concatenate([gradients / np.sqrt(norms), np.log(norms) / 2], -1)
    gradient_spline = _build_spline(scaled, _compute_spline_tangents(scaled, widths[:, 0]), widths)
    exact_totals = np.diff(np.exp(log_probs), axis=0)

    def integrate_with_basis(
        basis: FloatArray,
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return each interval's scores, absolute residual, L1 mass and summed node gradients.

        The residual against the exact change in probability is distributed by absolute gradient.
        """
        node_values = basis @ gradient_spline
        node_gradients = node_values[..., :-1] * np.exp(node_values[..., -1:])  # [i, o, q, f]
        raw_scores = (weights[..., None, :] @ node_gradients)[..., 0, :]
        feature_mass = (weights[..., None, :] @ np.abs(node_gradients))[..., 0, :] + _EPSILON
        residual, mass = exact_totals - raw_scores.sum(-1), feature_mass.sum(-1)
        corrected_scores = raw_scores + residual[..., None] * (feature_mass / mass[..., None])
        return corrected_scores, np.abs(residual), mass, node_gradients.sum(-1)

    cubic_scores, residual, mass, gradient_sums = integrate_with_basis(_HERMITE_BASIS)
    direction_change = np.abs(np.diff(gradients / norms, axis=0)).sum(-1)
    derivative_mismatch = (weights * np.abs(derivatives - gradient_sums)).sum(-1)
    if noise:  # Every interval has such a residual, so splitting would only add to their sum.
        floor = _NOISE_DEVIATIONS * noise * np.exp(np.maximum(log_probs[:-1], log_probs[1:]))
        residual, derivative_mismatch = np.maximum(0, [residual, derivative_mismatch] - floor)
    cancellation = 1 - (weights * np.abs(gradient_sums)).sum(-1) / mass
    norm_change = np.abs(gradient_spline[:, :, 1::2, -1]).sum(-1)
    cubic_term = np.abs([2, 1, -2, 1] @ gradient_spline[..., :-1]).sum(-1)
    discontinuity = np.tanh(cubic_term / np.exp(gradient_spline[:, :, ::2, -1]).mean(2))
    stationarity = np.exp(-6 * direction_change - 4 * norm_change)
    errors = smooth_factor * (
        _RESIDUAL_WEIGHT * residual
        + _ORDER_WEIGHT * np.abs(cubic_scores - integrate_with_basis(_LINEAR_BASIS)[0]).sum(-1)
        + _DIRECTION_WIDTH_WEIGHT * direction_change * mass * widths
        + _DIRECTION_MISMATCH_WEIGHT * direction_change * derivative_mismatch
        # If the gradients explain almost none of the change, its distribution is unconstrained.
        + _UNEXPLAINED_WEIGHT * residual * (residual / (residual + mass)) ** 32
    ) + (
        # If the gradients cancel, the residual cannot detect an error in their interpolated norm.
        _CANCELLATION_WEIGHT * mass * cancellation**8 * norm_change**2
        # ReLU gradients jump, which gives a large cubic term at a constant direction and norm.
        + _DISCONTINUITY_WEIGHT * discontinuity * mass * stationarity
    )
    # A natural spline has zero curvature at alpha=0, which is wrong for decaying gradients.
    errors[0] *= 1 + _BOUNDARY_WEIGHT * np.maximum(0, 1 - norms[1, :, 0] / norms[0, :, 0])
    scores = cubic_scores.sum(0)
    return scores, errors / _compute_scale(scores, log_probs)


def _choose_split_fractions(
    alphas: FloatArray, log_probs: FloatArray, gradients: FloatArray
) -> FloatArray:
    """Return each interval's split point [i]: between its middle and its median change in F."""
    widths = np.diff(alphas)[:, None]
    spline = _build_spline(log_probs[..., None], gradients.sum(-1, keepdims=True), widths)
    node_probs = np.exp(np.minimum(0, _HERMITE_BASIS @ spline))[..., 0]
    end_probs = np.exp(log_probs)[..., None]
    probs = np.concatenate([end_probs[:-1], node_probs, end_probs[1:]], -1)
    positions = np.r_[0, _t, 1]
    changes = np.abs(np.diff(probs)).sum(1) + _EPSILON * np.diff(positions)
    cumulative = np.pad(changes.cumsum(1), ((0, 0), (1, 0)))
    return np.array([(0.5 + np.interp(row[-1] / 2, row, positions)) / 2 for row in cumulative])


def _compute_spline_tangents(values: FloatArray, widths: FloatArray) -> FloatArray:
    """Return the derivatives [p, o, k] of the natural cubic spline through `values`."""
    flat_values = values.reshape(len(values), -1)
    secant_terms = 3 * np.diff(flat_values, axis=0) / widths[:, None] ** 2
    bands, right_hand_side = np.zeros((2, len(values))), np.zeros_like(flat_values)
    bands[0, 1:] = inverse_widths = 1 / widths
    for endpoints in (slice(None, -1), slice(1, None)):
        bands[1, endpoints] += 2 * inverse_widths
        right_hand_side[endpoints] += secant_terms
    tangents = np.asarray(solveh_banded(bands, right_hand_side, check_finite=False), np.float64)
    return tangents.reshape(values.shape)


def _build_spline(values: FloatArray, tangents: FloatArray, widths: FloatArray) -> FloatArray:
    """Convert `values` and `tangents` [p, o, k] to cubic Hermite coefficients [i, o, 4, k]."""
    widths = widths[..., None]
    return np.stack([values[:-1], tangents[:-1] * widths, values[1:], tangents[1:] * widths], 2)


def _compute_scale(scores: FloatArray, log_probs: FloatArray) -> FloatArray:
    """Return the denominator [o] of relative errors."""
    floor = np.clip(np.exp(log_probs.max(0)), _EPSILON, SCALE_FLOOR)
    return np.asarray(np.maximum(np.abs(scores).sum(-1), floor))


def _select_intervals(
    errors: FloatArray, widths: FloatArray, tolerance: float, is_wide: bool
) -> NDArray[np.intp]:
    """Return the indices to split, by descending error. Empty once refinement cannot help."""
    total_errors = errors.sum(0)
    if total_errors.max() <= tolerance:
        return np.arange(0)
    errors = errors[:, total_errors > tolerance].max(1)
    reducible_errors = np.where(widths > MIN_INTERVAL_WIDTH, errors, 0)
    if reducible_errors.sum() <= tolerance < errors.sum() - reducible_errors.sum():
        return np.arange(0)
    order = np.argsort(-reducible_errors, kind="stable")
    sorted_errors = reducible_errors[order]
    if is_wide:  # An extra round costs more than extra evaluations.
        return order[sorted_errors > tolerance / len(order)]
    # Splitting removes about 80% of an interval's error; select the fewest that should suffice.
    count = np.searchsorted(0.8 * np.cumsum(sorted_errors), total_errors.max() - tolerance) + 1
    return order[: min(int(count), np.count_nonzero(sorted_errors > 0.2 * sorted_errors[0]))]
