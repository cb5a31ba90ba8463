"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Self, Unpack

from askwhy.channel import Credentials, Metadata
from askwhy.client import DEFAULT_ADDRESS, DEFAULT_TIMEOUT
from askwhy.connection import AsyncConnection
from askwhy.device_warning import warn_about_device
from askwhy.errors import AskwhyError
from askwhy.explain_stream import ExplainStream
from askwhy.requests import (
    AttackOptions,
    ExplainItem,
    ExplainOptions,
    Options,
    build_attack_request,
    build_explain_request,
    build_predict_request,
)
from askwhy.traffic_sampler import PendingCall, TrafficSampler
from askwhy.v1.attack_pb2 import AttackReport
from askwhy.v1.attribution_pb2 import ExplainRequest, ExplainResponse, Explanation
from askwhy.v1.model_pb2 import DescribeRequest, DescribeResponse, Prediction, PredictResponse
from askwhy.v1.types_pb2 import CONTEXT_KIND_UNSPECIFIED, ContextKind


class AsyncClient:
    """The asyncio version of `Client`, with the same API. Create it in a running event loop."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        attack_address: str | None = None,
        model: str | None = None,
        credentials: Credentials | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self.address, self.model, self.timeout = address, model or "", timeout
        self.credentials = credentials or Credentials()
        self.attack_address = attack_address or address
        self._connection = AsyncConnection(address, self.credentials)
        self._attack_connection = AsyncConnection(self.attack_address, self.credentials)
        self._sampler = TrafficSampler(self._start_explain_call, self.model)
        self._watch_tasks: set[asyncio.Task[Explanation]] = set()

    async def explain(self, question: str, **options: Unpack[ExplainOptions]) -> Explanation:
        request = build_explain_request(question, options, self.model)
        return warn_about_device(await self._call_explain(request))

    async def explain_many(
        self, items: Iterable[ExplainItem]
    ) -> AsyncIterator[Explanation | AskwhyError]:
        stream = ExplainStream(items, self.model)
        async with self._connection.use_stubs() as stubs:
            call = stubs.attribution.ExplainBatch(
                stream.generate_requests(), metadata=self.credentials.metadata
            )
            try:
                async for response in call:
                    yield stream.convert_response(response)
            finally:
                call.cancel()
        stream.raise_iteration_error()

    async def attack(self, question: str, **options: Unpack[AttackOptions]) -> AttackReport:
        request, report = build_attack_request(question, options, self.model), AttackReport()
        async with self._attack_connection.use_stubs() as stubs:
            async for response in stubs.attack.Attack(request, **self._get_call_options()):
                report.MergeFrom(response.part)
        warn_about_device(report.explanation)
        return report

    async def predict(self, question: str, **options: Unpack[Options]) -> Prediction:
        return (await self.predict_many([question], **options))[0]

    async def predict_many(
        self, questions: Sequence[str], **options: Unpack[Options]
    ) -> list[Prediction]:
        request = build_predict_request(questions, options, self.model)
        async with self._connection.use_stubs() as stubs:
            response: PredictResponse = await stubs.model.Predict(
                request, **self._get_call_options()
            )
        return list(warn_about_device(response).predictions)

    async def describe(
        self, model: str | None = None, kind: ContextKind.ValueType = CONTEXT_KIND_UNSPECIFIED
    ) -> DescribeResponse:
        request = DescribeRequest(model=model or self.model, kind=kind)
        async with self._connection.use_stubs() as stubs:
            response: DescribeResponse = await stubs.model.Describe(
                request, **self._get_call_options()
            )
        return warn_about_device(response)

    def watch(
        self,
        question: str,
        *,
        sample: float = 0.01,
        request_id: object = None,
        **options: Unpack[ExplainOptions],
    ) -> bool:
        """Same as `Client.watch`. This is not a coroutine: it never waits for the server."""
        return self._sampler.submit_question(question, sample, request_id, options)

    def _start_explain_call(self, request: ExplainRequest, metadata: Metadata) -> PendingCall:
        task = asyncio.get_running_loop().create_task(self._call_explain(request, metadata))
        self._watch_tasks.add(task)  # The event loop keeps only weak references to tasks.
        task.add_done_callback(self._watch_tasks.discard)
        return task

    async def _call_explain(self, request: ExplainRequest, metadata: Metadata = ()) -> Explanation:
        async with self._connection.use_stubs() as stubs:
            response: ExplainResponse = await stubs.attribution.Explain(
                request, timeout=self.timeout, metadata=(*self.credentials.metadata, *metadata)
            )
        return response.explanation

    def _get_call_options(self) -> dict[str, object]:
        return {"timeout": self.timeout, "metadata": self.credentials.metadata}

    async def close(self) -> None:
        await self._connection.close()
        await self._attack_connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
