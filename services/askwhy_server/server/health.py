"""gRPC health checks. The service name "liveness" reports liveness; all others, readiness."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckResponse

from askwhy_server.server.metrics import Metrics

if TYPE_CHECKING:
    from askwhy_server.server.servicers.model import ModelService
    from askwhy_server.server.servicers.remote_model import RemoteModelService

_STATUSES = {True: HealthCheckResponse.SERVING, False: HealthCheckResponse.NOT_SERVING}


class HealthReporter:
    """Publishes through `servicer`. A stalled `model_service` fails liveness and readiness."""

    def __init__(
        self,
        service_names: Sequence[str],
        model_service: "ModelService | RemoteModelService | None",
        metrics: Metrics,
    ) -> None:
        self._service_names, self._model_service = service_names, model_service
        self._metrics, self._is_ready = metrics, False
        self._published_state: tuple[bool, bool] | None = None
        self.servicer: Any = health.aio.HealthServicer()

    @property
    def is_serving(self) -> bool:
        return self._published_state == (True, True)

    async def set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready
        await self._publish_status()

    async def poll_liveness(self) -> None:
        """Update the status four times a second, until cancelled."""
        while True:
            await asyncio.sleep(0.25)
            await self._publish_status()

    async def _publish_status(self) -> None:
        is_alive = not (self._model_service and self._model_service.is_stalled())
        is_serving = is_alive and self._is_ready
        if self._published_state != (is_alive, is_serving):
            self._published_state = is_alive, is_serving
            self._metrics.serving.set(is_serving)
            await self.servicer.set("liveness", _STATUSES[is_alive])
            for name in ("", *self._service_names):
                await self.servicer.set(name, _STATUSES[is_serving])
