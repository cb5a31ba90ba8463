"""The path of a request: preprocess, schedule, execute, postprocess."""

import asyncio
from collections.abc import Callable
from typing import Any

from askwhy.errors import ModelChanged
from askwhy.v1.model_pb2 import GradientsRequest, GradientsResponse, PredictRequest, PredictResponse
from askwhy_server.inference.batch import Row
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.inference.scheduler import Request
from askwhy_server.inference.worker import BatchObserver, Worker
from askwhy_server.request_context import current_request, is_background

# A response returns the digest of a larger context, which later requests send in its place.
MAX_INLINE_BYTES = 32 * 2**10
# Up to this size a passage is preprocessed on the event loop, which costs less than a thread hop.
_MAX_EVENT_LOOP_BYTES = 8 * 2**10

type ModelRequest = PredictRequest | GradientsRequest


class InferenceEngine:
    """Serves any number of runners on one device. Invalid input is refused before it is queued."""

    def __init__(self, max_queued_rows: int, observer: BatchObserver) -> None:
        self.worker = Worker(max_queued_rows, observer)
        # Decoding an image can take hundreds of megabytes.
        self._preprocessing_slots = asyncio.Semaphore(2)

    async def predict(self, runner: ModelRunner, request: PredictRequest) -> PredictResponse:
        _check_fingerprint(runner, request)
        prepared = await self._preprocess(
            runner.preprocess_prediction, request, len(request.queries)
        )
        response = prepared.postprocess(await self._execute(runner, prepared.rows, request))
        response.fingerprint = runner.fingerprint
        if runner.device_warning:
            response.device_warning = runner.device_warning
        return _omit_small_digest(request, response)

    async def compute_gradients(
        self, runner: ModelRunner, request: GradientsRequest
    ) -> GradientsResponse:
        _check_fingerprint(runner, request)
        prepared = await self._preprocess(runner.preprocess_gradients, request, 1)
        response = prepared.postprocess(await self._execute(runner, prepared.rows, request))
        return _omit_small_digest(request, response)

    async def _preprocess[R: ModelRequest, Prepared](
        self, preprocess: Callable[[R], Prepared], request: R, query_count: int
    ) -> Prepared:
        context = request.context
        if context.passage and context.ByteSize() * query_count <= _MAX_EVENT_LOOP_BYTES:
            return preprocess(request)
        async with self._preprocessing_slots:
            return await asyncio.to_thread(preprocess, request)

    async def _execute(
        self, runner: ModelRunner, rows: list[Row], request: ModelRequest
    ) -> list[Any]:
        queued = Request(
            runner, rows, current_request.get().arrival_time, is_background(request.traffic)
        )
        self.worker.submit(queued)
        return await asyncio.wrap_future(queued.future)


def _check_fingerprint(runner: ModelRunner, request: ModelRequest) -> None:
    if request.fingerprint not in {"", runner.fingerprint}:
        raise ModelChanged("the model was replaced while this work was under way")


def _omit_small_digest[Response: (PredictResponse, GradientsResponse)](
    request: ModelRequest, response: Response
) -> Response:
    if request.context.ByteSize() <= MAX_INLINE_BYTES:
        response.context_digest = ""
    return response
