"""The API's operations: for each path, its message types and the service that handles it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from askwhy.errors import Unavailable
from askwhy.v1.attack_pb2 import AttackReport, AttackRequest
from askwhy.v1.attribution_pb2 import ExplainRequest, ExplainResponse
from askwhy.v1.model_pb2 import DescribeRequest, DescribeResponse, PredictRequest, PredictResponse
from askwhy_server.attack.guidance import ExplanationProvider
from askwhy_server.attack.runner import AttackRunner
from askwhy_server.inference.config import DEFAULT_MODELS
from askwhy_server.server.config import ServerSettings


class ModelServicer(Protocol):
    def Describe(self, request: DescribeRequest, _: None, /) -> Awaitable[DescribeResponse]: ...
    def Predict(self, request: PredictRequest, _: None, /) -> Awaitable[PredictResponse]: ...


@dataclass(frozen=True)
class Operation:
    """One route.

    `run` takes a `request_type` and yields `response_type` messages. The body is their merge, or
    with `list_key` an object that lists them under that key.
    """

    path: str
    name: str
    """The RPC's name, which labels logs, metrics and spans on both transports."""
    summary: str
    request_type: type[Message]
    response_type: type[Message]
    run: Callable[[Any], AsyncGenerator[Message, None]]
    list_key: str | None = None

    @property
    def http_method(self) -> str:
        return "GET" if self.request_type is Empty else "POST"


def create_operations(
    settings: ServerSettings,
    models: ModelServicer,
    explainer: ExplanationProvider | None,
    attack_runner: AttackRunner | None,
) -> list[Operation]:
    """Return the operations that a server with these services can run."""

    async def list_models(_: Empty) -> AsyncGenerator[Message, None]:
        for description in await _describe_models(settings, models):
            yield description

    async def predict(request: PredictRequest) -> AsyncGenerator[Message, None]:
        yield await models.Predict(request, None)

    summary = "List the models. One that is unreachable or loads on demand has no fingerprint."
    operations = [
        Operation(
            "/v1/models", "Describe", summary, Empty, DescribeResponse, list_models, "models"
        ),
        Operation(
            "/v1/predict",
            "Predict",
            "Answer questions about one context.",
            PredictRequest,
            PredictResponse,
            predict,
        ),
    ]
    if explainer:

        async def explain(request: ExplainRequest) -> AsyncGenerator[Message, None]:
            yield ExplainResponse(explanation=await explainer.explain(request))

        summary = "Explain one answer."
        operations.append(
            Operation("/v1/explain", "Explain", summary, ExplainRequest, ExplainResponse, explain)
        )
    if attack_runner:
        summary, run = "Attack one question.", attack_runner.run_attacks
        operations.append(
            Operation("/v1/attack", "Attack", summary, AttackRequest, AttackReport, run)
        )
    return operations


async def _describe_models(
    settings: ServerSettings, models: ModelServicer
) -> list[DescribeResponse]:
    if settings.loads_model and not settings.model.model:  # Describing one would download it.
        names = dict.fromkeys(DEFAULT_MODELS.values())
        return [
            DescribeResponse(
                model=name, kinds=[kind for kind in DEFAULT_MODELS if DEFAULT_MODELS[kind] == name]
            )
            for name in names
        ]
    if not settings.upstreams:
        return [await models.Describe(DescribeRequest(), None)]

    async def describe_upstream(name: str) -> DescribeResponse:
        try:
            return await models.Describe(DescribeRequest(model=name), None)
        except Unavailable:
            return DescribeResponse(model=name)

    return await asyncio.gather(*map(describe_upstream, settings.upstreams))
