"""Dense reference integrals for measuring errors. Each is recorded once, in `.cache/references`.

A reference is a float32 midpoint sum of 160 steps, or of 640 if its completeness error at 160
steps exceeds 0.05%.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicHermiteSpline, CubicSpline

from askwhy import Client
from askwhy.channel import open_channel
from askwhy.v1.model_pb2 import GradientsRequest
from askwhy.v1.model_pb2_grpc import ModelServiceStub
from askwhy_server.attribution.feature_groups import group_features
from askwhy_server.attribution.quadrature import SCALE_FLOOR, FloatArray
from askwhy_server.context.kinds import compute_digest
from askwhy_server.datasets import Example
from askwhy_server.inference.adapters.base import build_token_features

CACHE_DIRECTORY = Path(__file__).parents[2] / ".cache" / "references"
# The names of the arrays in a cached .npz file.
_ALPHAS_KEY, _LOG_PROBS_KEY, _GRADIENTS_KEY, _OFFSETS_KEY = "a", "F", "G", "off"


@dataclass(frozen=True)
class Reference:
    alphas: FloatArray
    """[alpha]: 0, the midpoint of each step, and 1."""
    log_probs: FloatArray
    """[alpha]: the target's log probability."""
    gradients: FloatArray
    """[alpha, word]: the gradients of `log_probs`."""
    token_to_word: FloatArray
    """[token, word]: the matrix that sums token scores into word scores."""

    @cached_property
    def scores(self) -> FloatArray:
        return (np.exp(self.log_probs)[:, None] * self.gradients)[1:-1].mean(0)

    def compute_error(self, word_scores: Sequence[float] | FloatArray) -> float:
        """Return the relative L1 error of `word_scores` against `scores`."""
        return float(compute_relative_error(word_scores, self.scores, np.exp(self.log_probs.max())))

    def interpolate_path(self, alphas: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log probabilities [alpha] and gradients [alpha, word] at any `alphas`."""
        log_prob_spline, gradient_spline = self._splines
        return log_prob_spline(alphas), gradient_spline(alphas)

    @cached_property
    def _splines(self) -> tuple[CubicHermiteSpline, CubicSpline]:
        log_prob_spline = CubicHermiteSpline(self.alphas, self.log_probs, self.gradients.sum(1))
        return log_prob_spline, CubicSpline(self.alphas, self.gradients)


def load_reference(client: Client, model: str, example: Example) -> Reference:
    """Load the cached reference of `example`, after recording it if it is missing or stale.

    `client` must serve `model` in float32.
    """
    context = example.load_context()
    key = json.dumps([model, example.question, example.passage or compute_digest(context)])
    path = CACHE_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.npz"
    prediction = client.predict(example.question, context=context)
    log_prob = np.log(prediction.probability)
    # Another log probability at alpha 1 means that the weights or the prompt have changed.
    if not path.exists() or abs(np.load(path)[_LOG_PROBS_KEY][-1] - log_prob) > 1e-3:
        request = GradientsRequest(
            question=example.question, context=context, target=prediction.target
        )
        arrays = _record_path(client, request)
        arrays[_OFFSETS_KEY] = [(feature.start, feature.end) for feature in prediction.features]
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.savez(temporary_path := path.with_suffix(".part.npz"), **arrays)
        temporary_path.replace(path)
    arrays = np.load(path)
    features = build_token_features(arrays[_OFFSETS_KEY].tolist())
    token_to_word = group_features(example.question, features).matrix
    gradients = arrays[_GRADIENTS_KEY] @ token_to_word
    return Reference(arrays[_ALPHAS_KEY], arrays[_LOG_PROBS_KEY], gradients, token_to_word)


def _record_path(client: Client, request: GradientsRequest) -> dict[str, Any]:
    with open_channel(client.address, client.credentials) as channel:
        for step_count in (160, 640):
            request.positions[:] = alphas = np.r_[0, (np.arange(step_count) + 0.5) / step_count, 1]
            response = ModelServiceStub(channel).Gradients(request)
            log_probs = np.array(response.log_probabilities)
            gradients = np.array(response.slopes).reshape(len(alphas), -1)
            probabilities = np.exp(log_probs)
            score_sum = (probabilities * gradients.sum(1))[1:-1].mean()
            expected_sum = probabilities[-1] - probabilities[0]
            scale = max(abs(expected_sum), _compute_scale_floor(probabilities.max()))
            if abs(score_sum - expected_sum) <= 0.0005 * scale:
                break
    return {_ALPHAS_KEY: alphas, _LOG_PROBS_KEY: log_probs, _GRADIENTS_KEY: gradients}


def compute_relative_error(
    actual: ArrayLike, expected: ArrayLike, max_probability: ArrayLike
) -> FloatArray:
    """Return the relative L1 error [...] of the scores `actual` against `expected` [..., word].

    `max_probability` [...] is the target's highest probability on the integration path.
    """
    scale = np.maximum(np.abs(expected).sum(-1), _compute_scale_floor(max_probability))
    return np.abs(np.subtract(actual, expected)).sum(-1) / scale


def _compute_scale_floor(max_probability: ArrayLike) -> FloatArray:
    """Cap `SCALE_FLOOR` at `max_probability`; otherwise an improbable target has no error."""
    return np.clip(max_probability, 1e-300, SCALE_FLOOR)


def format_error_percentiles(errors: Sequence[float]) -> str:
    """Format the median, 95th percentile and maximum of `errors` as percentages."""
    return " / ".join(f"{value:.2%}" for value in np.percentile(errors, [50, 95, 100]))
