"""The gRPC servicer of the attribution service."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from askwhy.errors import AskwhyError
from askwhy.v1 import attribution_pb2 as pb
from askwhy.v1.attribution_pb2_grpc import AttributionServiceServicer
from askwhy_server.attribution.explainer import Explainer
from askwhy_server.request_context import current_request
from askwhy_server.server.middleware import RequestMiddleware

MAX_STREAM_CONCURRENCY = 16


class AttributionService(AttributionServiceServicer):
    def __init__(self, explainer: Explainer, middleware: RequestMiddleware, max_calls: int) -> None:
        self._explainer, self._middleware, self._max_calls = explainer, middleware, max_calls

    async def Explain(self, request: pb.ExplainRequest, _: object) -> pb.ExplainResponse:
        return pb.ExplainResponse(explanation=await self._explainer.explain(request))

    async def ExplainBatch(
        self, request_iterator: AsyncIterator[pb.ExplainBatchRequest], _: object
    ) -> AsyncIterator[pb.ExplainBatchResponse]:
        """Explain up to `MAX_STREAM_CONCURRENCY` items at a time, and respond in request order."""
        semaphore = asyncio.Semaphore(min(MAX_STREAM_CONCURRENCY, self._max_calls))
        tasks: asyncio.Queue[asyncio.Task[pb.ExplainBatchResponse] | None] = asyncio.Queue()

        async def read_requests() -> None:
            try:
                async for item in request_iterator:
                    await semaphore.acquire()
                    tasks.put_nowait(asyncio.create_task(self._explain_item(item.request)))
            finally:
                tasks.put_nowait(None)

        reader = asyncio.create_task(read_requests())
        try:
            while task := await tasks.get():
                yield await task
                semaphore.release()
            await reader
        finally:
            reader.cancel()
            while not tasks.empty() and (task := tasks.get_nowait()):
                task.cancel()

    async def _explain_item(self, request: pb.ExplainRequest) -> pb.ExplainBatchResponse:
        # Older requests are scheduled first, so the stream's start time would starve other calls.
        context = replace(current_request.get(), arrival_time=time.monotonic())
        try:
            with self._middleware.observe_call("ExplainBatchItem", context):
                return pb.ExplainBatchResponse(explanation=await self._explainer.explain(request))
        except AskwhyError as error:
            return pb.ExplainBatchResponse(failure=error.to_failure())
