"""Numerical checks that a model must pass for its explanations to be valid.

They use only `ModelClient` calls, so they apply to every adapter, backend and deployment.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import Capabilities, Prediction, Query
from askwhy_server.attribution.quadrature import FloatArray
from askwhy_server.model_client.base import check_capabilities
from askwhy_server.model_client.session import ModelSession

_GRADIENT_TOLERANCE, _COMPLETENESS_TOLERANCE = 0.03, 0.02
_REMEDIES = {
    "repeatability": "The same input gave different results. Disable dropout and other "
    "randomness: pass training=self.training to functional dropout, and never call train().",
    "end of the path": "The probability at alpha=1 differs from the prediction's. The network's "
    "output must be the same with and without gradients, and with and without its cache.",
    "gradients": "Gradients disagree with finite differences. Remove detach(), no_grad(), "
    ".item(), rounding or argmax between the embeddings and the logits.",
    "batch companions": "A result depends on the other rows of its batch. Apply the mask "
    "wherever tokens are pooled or attended to, and compute no statistic across rows.",
    "completeness": "A Riemann sum of the gradients differs from the change in probability. Part "
    "of the path has no gradient or is discontinuous: look for detach(), discrete choices, or a "
    "normalized zero baseline.",
    "stock transformers": "The answer or its probability differs from that of transformers' own "
    "code on the same input. askwhy does not run this architecture correctly; do not use it.",
    "baseline": "Two questions of equal length have different baselines, so the model reads the "
    "question other than through its token embeddings, and word scores miss that part.",
}


@dataclass(frozen=True)
class CheckResult:
    """One check's outcome. The field names are keys of `askwhy doctor --json`."""

    name: str
    passed: bool
    deviation: float
    limit: float
    fix: str
    """The remedy for a failure. Empty if the check passed."""


class ModelChecker:
    """Checks the model of `session`. `questions` must differ in length, to exercise padding."""

    def __init__(self, session: ModelSession, questions: Sequence[str]) -> None:
        check_capabilities(session.description, Capabilities(gradients=True))
        self._session, self._question = session, questions[0]
        # Baseline queries have unsaturated probabilities, which expose small errors.
        self._queries = [Query(question=question) for question in questions]
        self._queries += [Query(question=question, baseline=True) for question in questions]
        self._is_float16 = "float16" in session.description.runtime
        self._log_prob_tolerance = 3e-2 if self._is_float16 else 1e-3

    async def run_checks(self) -> list[CheckResult]:
        """Raises `InvalidInput` if the first question is entirely out of vocabulary."""
        predictions = await self._predict_individually()
        prediction = predictions[0]
        if all(feature.unknown for feature in prediction.features):  # Any network would pass.
            raise InvalidInput(
                f"every token of {self._question[:80]!r} is out of vocabulary, so nothing can be "
                "checked; pass doctor a question in the model's vocabulary, and a context"
            )
        repeat_error = _compute_max_deviation(predictions, await self._predict_individually())
        batch_predictions = await self._session.predict(self._queries)
        batch_error = _compute_max_deviation(predictions, batch_predictions)
        (endpoint_log_prob,), _ = await self._evaluate_path(prediction, np.ones(1))
        endpoint_error = abs(endpoint_log_prob - _get_log_prob(prediction))
        gradient_error = await self._compute_gradient_error(prediction)
        completeness_error = await self._compute_completeness_error(prediction)
        results = [
            self._build_result("repeatability", repeat_error),
            self._build_result("end of the path", endpoint_error),
            self._build_result("gradients", gradient_error, _GRADIENT_TOLERANCE),
            self._build_result("batch companions", batch_error),
            self._build_result("completeness", completeness_error, _COMPLETENESS_TOLERANCE),
        ]
        if self._session.description.capabilities.reference:
            results += await self._compare_with_library(predictions)
        return results

    async def _compare_with_library(self, predictions: Sequence[Prediction]) -> list[CheckResult]:
        results = []
        queries = [
            Query(question=query.question, reference=True)
            for query in self._queries
            if not query.baseline
        ]
        with suppress(InvalidInput):  # A passage of several windows has no stock prediction.
            references = await self._session.predict(queries)
            error = _compute_max_deviation(references, predictions[: len(references)])
            results.append(self._build_result("stock transformers", error))
        if (leak := await self._compute_baseline_error(predictions[0])) is not None:
            results.append(self._build_result("baseline", leak))
        return results

    async def _compute_baseline_error(self, prediction: Prediction) -> float | None:
        """Compare with the question's inner words reversed. None if that has another length."""
        first, *words = self._question.split()
        question = " ".join([first, *reversed(words[:-1]), *words[-1:]])
        (other,) = await self._session.predict([Query(question=question)])
        if question == self._question or len(other.features) != len(prediction.features):
            return None
        log_probs = [
            (await self._session.compute_gradients(text, prediction, np.zeros(1)))[0][0, 0]
            for text in (self._question, question)
        ]
        return float(abs(log_probs[0] - log_probs[1]))

    def _build_result(self, name: str, deviation: float, tolerance: float = 0) -> CheckResult:
        limit = tolerance + self._log_prob_tolerance
        passed = bool(deviation <= limit)
        return CheckResult(name, passed, float(deviation), limit, "" if passed else _REMEDIES[name])

    async def _predict_individually(self) -> list[Prediction]:
        return [(await self._session.predict([query]))[0] for query in self._queries]

    async def _evaluate_path(
        self, prediction: Prediction, alphas: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the answer's log probability and its derivative with respect to alpha."""
        outputs = await self._session.compute_gradients(self._question, prediction, alphas)
        log_probs, gradients = outputs
        return log_probs[:, 0], gradients[:, 0].sum(-1)

    async def _compute_gradient_error(self, prediction: Prediction) -> float:
        """Compare finite differences of the log probability with Simpson's rule on its gradient."""
        step_size = 0.01 if self._is_float16 else 0.002
        alphas = np.array([0.2, 0.35, 0.5, 0.65, 0.8])[:, None] + [-step_size, 0, step_size]
        log_probs, derivatives = await self._evaluate_path(prediction, alphas.ravel())
        actual = log_probs[2::3] - log_probs[::3]
        expected = derivatives.reshape(-1, 3) @ [1, 4, 1] * step_size / 3
        noise_floor = self._log_prob_tolerance * max(1, np.abs(log_probs).max())
        return float(np.abs(actual - expected).sum() / max(np.abs(actual).sum(), noise_floor))

    async def _compute_completeness_error(self, prediction: Prediction) -> float:
        """Compare a midpoint sum with the change in probability, relative to its total variation.

        The step count increases on failure, because a steep but valid path only needs more steps.
        """
        for step_count in (32, 128, 512):
            alphas = np.r_[0, (np.arange(step_count) + 0.5) / step_count, 1]
            log_probs, derivatives = await self._evaluate_path(prediction, alphas)
            probs = np.exp(log_probs - log_probs.max())
            variation = max(np.abs(np.diff(probs)).sum(), 0.01)
            error = abs((probs * derivatives)[1:-1].mean() - (probs[-1] - probs[0])) / variation
            if error <= _COMPLETENESS_TOLERANCE:
                break
        return float(error)


def _get_log_prob(prediction: Prediction) -> float:
    return float(np.log(max(prediction.probability, 1e-300)))


def _compute_max_deviation(expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
    """Return the largest difference in log probability. A changed target counts as at least 1."""
    return max(
        max(abs(_get_log_prob(left) - _get_log_prob(right)), float(left.target != right.target))
        for left, right in zip(expected, actual, strict=True)
    )
