"""The gRPC servicer of the model server."""

import asyncio
from collections.abc import Sequence

from askwhy.v1 import model_pb2 as pb
from askwhy.v1.model_pb2_grpc import ModelServiceServicer
from askwhy.v1.types_pb2 import CONTEXT_KIND_UNSPECIFIED
from askwhy_server.context.kinds import get_kind
from askwhy_server.inference.batch import Row
from askwhy_server.inference.engine import InferenceEngine
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.loading.registry import ModelRegistry
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.metrics import Metrics
from askwhy_server.server.model_errors import translate_model_errors


class ModelService(ModelServiceServicer):
    def __init__(self, settings: ServerSettings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._registry = ModelRegistry(settings.model)
        self._engine = InferenceEngine(settings.max_queued_rows, self)
        metrics.queued_rows.set_function(self._engine.worker.count_queued_rows)

    async def start(self) -> None:
        if self._settings.model.model:
            await self._registry.get_runner("", CONTEXT_KIND_UNSPECIFIED)

    def is_stalled(self) -> bool:
        return self._engine.worker.get_busy_seconds() > self._settings.stall_seconds

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.worker.close, 0 if self.is_stalled() else 30)
        self._registry.close()

    async def Describe(self, request: pb.DescribeRequest, context: object) -> pb.DescribeResponse:
        runner = await self._registry.get_runner(request.model, request.kind)
        return pb.DescribeResponse(
            model=runner.name,
            fingerprint=runner.fingerprint,
            kinds=runner.adapter.kinds,
            baseline=runner.adapter.baseline,
            runtime=runner.backend.runtime,
            round_width=runner.backend.batch_limits.round_width,
            log_probability_noise=runner.backend.log_prob_noise,
            device_warning=runner.device_warning,
            capabilities=runner.capabilities,
        )

    async def Predict(self, request: pb.PredictRequest, context: object) -> pb.PredictResponse:
        runner = await self._registry.get_runner(request.model, get_kind(request.context))
        with translate_model_errors(self._settings.reveal_errors):
            return await self._engine.predict(runner, request)

    async def Gradients(
        self, request: pb.GradientsRequest, context: object
    ) -> pb.GradientsResponse:
        runner = await self._registry.get_runner(request.model, get_kind(request.context))
        with translate_model_errors(self._settings.reveal_errors):
            return await self._engine.compute_gradients(runner, request)

    def record_batch(self, runner: ModelRunner, rows: Sequence[Row], seconds: float) -> None:
        fill = sum(row.token_count for row in rows) / runner.backend.batch_limits.max_batch_tokens
        self._metrics.rows.labels(runner.name).inc(len(rows))
        self._metrics.batch_fill.labels(runner.name).observe(min(1.0, fill))
        self._metrics.batch_seconds.labels(runner.name).observe(seconds)
