"""Predicts on perturbed inputs in batches, and memoizes each distinct input's outcome."""

from collections.abc import Sequence
from dataclasses import replace

from askwhy.errors import AskwhyError, ModelFailed
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import Prediction, Query
from askwhy_server.attack.perturbations.base import Perturbation
from askwhy_server.attack.scoring import Outcome, PerturbationOutcomes
from askwhy_server.context.kinds import compute_digest
from askwhy_server.model_client.base import check_answer
from askwhy_server.model_client.concurrency import gather_or_cancel
from askwhy_server.model_client.retries import is_input_error
from askwhy_server.model_client.session import ModelSession


class QueryCache:
    """Scoped to one attack request. Local batches run sequentially, so they are deterministic."""

    def __init__(self, session: ModelSession, explanation: Explanation) -> None:
        original = Prediction(answer=explanation.answer, truncated=explanation.truncated)
        if not session.description.remote:
            original.probability = explanation.probability
        self._session = session
        # Keyed by (context digest, question). The original context has the empty digest.
        self._outcomes: dict[tuple[str, str], Outcome] = {("", explanation.question): original}

    @property
    def query_count(self) -> int:
        """The number of distinct inputs sent to the model, which excludes the original."""
        return len(self._outcomes) - 1

    async def predict(self, perturbations: Sequence[Perturbation]) -> PerturbationOutcomes:
        """Pair each of `perturbations` with its prediction, or with its input error."""
        keys = [_compute_key(perturbation) for perturbation in perturbations]
        contexts = {key[0]: item.context for key, item in zip(keys, perturbations, strict=True)}
        missing_keys = [key for key in dict.fromkeys(keys) if key not in self._outcomes]

        async def predict_keys(digest: str, batch: Sequence[tuple[str, str]]) -> None:
            context = contexts[digest]
            session = replace(self._session, context=context) if context else self._session
            outcomes = await _predict_batch(session, [question for _, question in batch])
            self._outcomes.update(zip(batch, outcomes, strict=True))

        if self._session.description.remote:  # Bisecting a batch would repeat its requests.
            await gather_or_cancel(predict_keys(key[0], [key]) for key in missing_keys)
        else:
            for digest in contexts:
                if batch := [key for key in missing_keys if key[0] == digest]:
                    await predict_keys(digest, batch)
        return list(zip(perturbations, (self._outcomes[key] for key in keys), strict=True))


def _compute_key(perturbation: Perturbation) -> tuple[str, str]:
    context = perturbation.context
    return compute_digest(context) if context else "", perturbation.question


async def _predict_batch(session: ModelSession, questions: Sequence[str]) -> Sequence[Outcome]:
    """Bisect a failed batch: one failing query, or too many queries, fails the whole call."""
    try:
        predictions = await session.predict([Query(question=question) for question in questions])
        return list(map(_to_outcome, predictions))
    except AskwhyError as error:
        if not is_input_error(error):
            raise
        if len(questions) == 1:
            return [error]
    midpoint = len(questions) // 2
    first_half = await _predict_batch(session, questions[:midpoint])
    return [*first_half, *await _predict_batch(session, questions[midpoint:])]


def _to_outcome(prediction: Prediction) -> Outcome:
    try:
        return check_answer(prediction)
    except ModelFailed as error:
        return error
