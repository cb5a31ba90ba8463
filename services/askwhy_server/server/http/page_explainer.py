"""Runs the web page's request in stages, so that the page can show each as it completes."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from askwhy import limits
from askwhy.errors import Unsupported
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation
from askwhy.v1.model_pb2 import DescribeRequest, DescribeResponse, PredictRequest, Query
from askwhy_server.attack.guidance import ExplanationProvider
from askwhy_server.attack.perturbations import (
    add_unguided_attacks,
    select_attacks,
    select_audit_attacks,
)
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import get_kind
from askwhy_server.model_client.base import check_answer, has_word_scores
from askwhy_server.server.http.bodies import convert_message
from askwhy_server.server.http.exchange import Exchange
from askwhy_server.server.http.operations import ModelServicer
from askwhy_server.server.http.page_view import build_view


@dataclass(frozen=True)
class PageExplainer:
    """Serves `/ui/explain`, which is private to the page. Its body is an `ExplainRequest`.

    The response's first line has `model` and `attacks`. Each later line has a `view`, and the
    `path` and the `attribute` with which the public API gives the same result. A line with
    `is_pending` has only the answer, and its scores follow.
    """

    models: ModelServicer
    explainer: ExplanationProvider | None
    has_attack_service: bool

    async def send_stages(self, exchange: Exchange) -> None:
        await exchange.stream_lines(ExplainRequest, self._run_stages)

    async def _run_stages(self, request: ExplainRequest) -> AsyncGenerator[dict[str, Any], None]:
        limits.check_question(request.question)
        limits.check_context(request.context)
        kind = get_kind(request.context)
        model = await self.models.Describe(DescribeRequest(model=request.model, kind=kind), None)
        request.model, capabilities = model.model, model.capabilities
        yield {"model": convert_message(model), "attacks": self._list_attacks(kind, model)}

        if not self.explainer:
            yield await self._predict_answer(request, model, "This server only answers.")
            return
        # Scoring a generated answer takes several times as long as generating it.
        is_own_answer = not (request.HasField("answer") or request.HasField("focus"))
        if capabilities.generative and capabilities.gradients and is_own_answer:
            yield await self._predict_answer(request, model) | {"is_pending": True}
        if not request.attribute:
            request.attribute = "both" if has_word_scores(model) else "context"
        try:
            explanation = await self.explainer.explain(request)
        except Unsupported as error:
            if not is_own_answer:
                raise
            yield await self._predict_answer(request, model, f"There are no scores: {error}.")
        else:
            view = await asyncio.to_thread(build_view, explanation, request.context, model)
            yield {"view": view, "path": "/v1/explain", "attribute": request.attribute}

    async def _predict_answer(
        self, request: ExplainRequest, model: DescribeResponse, warning: str | None = None
    ) -> dict[str, Any]:
        query = Query(question=request.question)
        response = await self.models.Predict(
            PredictRequest(model=model.model, context=request.context, queries=[query]), None
        )
        prediction = check_answer(response.predictions[0])
        explanation = Explanation(
            question=request.question,
            answer=prediction.answer,
            probability=prediction.probability if prediction.HasField("probability") else None,
            span=prediction.span,
            document_index=prediction.document_index,
            truncated=prediction.truncated,
            converged=True,
        )
        view = await asyncio.to_thread(build_view, explanation, request.context, model)
        view["warnings"] += [warning] if warning else []
        return {"view": view, "path": "/v1/predict"}

    def _list_attacks(self, kind: Kind, model: DescribeResponse) -> list[dict[str, Any]]:
        """Return the attacks for `kind`. Those that an audit would run are the defaults."""
        if not self.has_attack_service:
            return []
        audit_names = [attack.name for attack in select_audit_attacks([], kind, False)]
        default_names = add_unguided_attacks(audit_names, model)
        return [
            {
                "name": attack.name,
                "action": attack.action,
                "control": attack.control,
                "is_default": attack.name in default_names,
            }
            for attack in select_attacks([], kind, False)
        ]
