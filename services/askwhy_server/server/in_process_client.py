"""A `ModelClient` for the model service of the same process."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from askwhy.v1 import model_pb2 as pb
from askwhy_server.request_context import current_request, get_request_context
from askwhy_server.server.middleware import RequestMiddleware

if TYPE_CHECKING:
    from askwhy_server.server.servicers.model import ModelService
    from askwhy_server.server.servicers.remote_model import RemoteModelService


class InProcessModelClient:
    """Calls `servicer` directly, because a gRPC call costs more than a small network's batch.

    `middleware` gives each call the metrics, log line, span and errors that it has over gRPC.
    """

    def __init__(
        self, servicer: "ModelService | RemoteModelService", middleware: RequestMiddleware
    ) -> None:
        self._servicer, self._middleware = servicer, middleware

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        return await self._call_method("Describe", self._servicer.Describe, request)

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        return await self._call_method("Predict", self._servicer.Predict, request)

    async def compute_gradients(self, request: pb.GradientsRequest) -> pb.GradientsResponse:
        return await self._call_method("Gradients", self._servicer.Gradients, request)

    async def _call_method[Request, Response](
        self, name: str, method: Callable[[Request, None], Awaitable[Response]], request: Request
    ) -> Response:
        context = replace(get_request_context())
        token = current_request.set(context)
        try:
            with self._middleware.observe_call(name, context):
                return await method(request, None)
        finally:
            current_request.reset(token)
