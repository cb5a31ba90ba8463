"""Gets the explanations that guide attacks, as far as a model supports them."""

from dataclasses import dataclass
from typing import Protocol

from askwhy.errors import AskwhyError, ModelChanged, Unsupported
from askwhy.v1.attack_pb2 import AttackRequest, Trial
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation
from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import Context
from askwhy_server.model_client.base import check_answer
from askwhy_server.model_client.retries import is_input_error
from askwhy_server.model_client.session import ModelSession


class ExplanationProvider(Protocol):
    """An `Explainer`, or a `GrpcModelClient` of the attribution service."""

    async def explain(self, request: ExplainRequest) -> Explanation: ...


@dataclass(frozen=True)
class AttackGuide:
    """Explains the answers of the model of `session`, for one attack request."""

    explainer: ExplanationProvider
    session: ModelSession

    async def get_explanation(self, request: AttackRequest) -> Explanation:
        """Return the original answer, with word scores if the model supports them."""
        if request.HasField("explanation"):
            return check_answer(request.explanation)
        try:
            explain_request = self._build_request(request.question, request.context, "question")
            return check_answer(await self.explainer.explain(explain_request))
        except Unsupported:
            (prediction,) = await self.session.predict([Query(question=request.question)])
        return Explanation(
            question=request.question,
            answer=check_answer(prediction).answer,
            probability=prediction.probability,
            no_answer=prediction.no_answer,
            truncated=prediction.truncated,
            converged=True,
            model=self.session.description.model,
            fingerprint=self.session.description.fingerprint,
        )

    async def add_sources(self, explanation: Explanation) -> None:
        """Add source and document scores to `explanation`, if it lacks them and can have them."""
        if not explanation.sources and (
            scores := await self._attribute_context(explanation, self.session.context)
        ):
            explanation.sources.extend(scores.sources)
            explanation.documents.extend(scores.documents)

    async def rank_planted_document(self, trial: Trial) -> None:
        """Set `trial.planted_rank` for the last document of `trial.context`."""
        scores = await self._attribute_context(trial, trial.context)
        if scores and (documents := scores.documents):
            trial.planted_rank = sum(item.score >= documents[-1].score for item in documents)

    async def _attribute_context(
        self, answered: Explanation | Trial, context: Context
    ) -> Explanation | None:
        """Return None if the model cannot attribute the answer, so that other results are kept."""
        request = self._build_request(answered.question, context, "context")
        # Scoring a given answer is cheaper than generating it, but appends the end token.
        if self.session.description.capabilities.generative and not answered.truncated:
            request.answer = answered.answer
        try:
            explanation = await self.explainer.explain(request)
        except AskwhyError as error:
            if is_input_error(error) or isinstance(error, Unsupported):
                return None
            raise
        if explanation.fingerprint != self.session.description.fingerprint:
            raise ModelChanged
        return explanation if explanation.answer == answered.answer else None

    def _build_request(self, question: str, context: Context, scope: str) -> ExplainRequest:
        model, traffic = self.session.description.model, self.session.traffic
        return ExplainRequest(
            question=question, context=context, model=model, attribute=scope, traffic=traffic
        )
