"""The gRPC servicer of the model service, in a process that loads no model."""

from askwhy.v1 import model_pb2 as pb
from askwhy.v1.model_pb2_grpc import ModelServiceServicer
from askwhy_server.model_client.base import ModelClient


class ModelProxyService(ModelServiceServicer):
    """Forwards every call to `client`."""

    def __init__(self, client: ModelClient) -> None:
        self._client = client

    async def Describe(self, request: pb.DescribeRequest, _: object) -> pb.DescribeResponse:
        return await self._client.describe(request)

    async def Predict(self, request: pb.PredictRequest, _: object) -> pb.PredictResponse:
        return await self._client.predict(request)

    async def Gradients(self, request: pb.GradientsRequest, _: object) -> pb.GradientsResponse:
        return await self._client.compute_gradients(request)
