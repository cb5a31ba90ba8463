"""A `ModelClient` for the gRPC server at one address."""

import math
from collections.abc import Awaitable, Callable

from askwhy.channel import Credentials
from askwhy.connection import AsyncConnection, Stubs
from askwhy.errors import TimedOut
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.attribution_pb2 import ExplainRequest, ExplainResponse, Explanation
from askwhy_server.request_context import get_request_context


class GrpcModelClient:
    """Each call propagates the current request's id, age and deadline to `address`."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._authorization = credentials.metadata
        self._connection = AsyncConnection(address, credentials)

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        response: pb.DescribeResponse = await self._call_rpc(
            lambda stubs: stubs.model.Describe, request
        )
        return response

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        response: pb.PredictResponse = await self._call_rpc(
            lambda stubs: stubs.model.Predict, request
        )
        return response

    async def compute_gradients(self, request: pb.GradientsRequest) -> pb.GradientsResponse:
        response: pb.GradientsResponse = await self._call_rpc(
            lambda stubs: stubs.model.Gradients, request
        )
        return response

    async def explain(self, request: ExplainRequest) -> Explanation:
        """Request an explanation. The server at `address` must run the attribution service."""
        response: ExplainResponse = await self._call_rpc(
            lambda stubs: stubs.attribution.Explain, request
        )
        return response.explanation

    async def aclose(self) -> None:
        await self._connection.close()

    async def _call_rpc[T](
        self, select_rpc: Callable[[Stubs], Callable[..., Awaitable[T]]], request: object
    ) -> T:
        context = get_request_context()
        while True:
            deadline = context.deadline
            timeout = context.get_remaining_seconds() if math.isfinite(deadline) else None
            metadata = self._authorization + context.to_headers()
            try:
                async with self._connection.use_stubs() as stubs:
                    return await select_rpc(stubs)(request, timeout=timeout, metadata=metadata)
            except TimedOut:
                # `SingleFlight` extends the deadline when a caller with a later one joins.
                if context.deadline == deadline:
                    raise
