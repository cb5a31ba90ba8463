"""The gRPC servicer of a model server whose model is behind an OpenAI-compatible endpoint."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from askwhy.errors import InvalidInput
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.model_pb2_grpc import ModelServiceServicer
from askwhy_server.model_client.openai_client import OpenAIModelClient
from askwhy_server.model_client.router import remove_model_name
from askwhy_server.model_client.usage import Usage
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.metrics import Metrics

if TYPE_CHECKING:
    from askwhy_server.server.servicers.model import ModelService


class RemoteModelService(ModelServiceServicer):
    """Calls the endpoint. A request with the attribution model's fingerprint goes to that model."""

    def __init__(self, settings: ServerSettings, metrics: Metrics, usage: Usage) -> None:
        self._client = OpenAIModelClient(settings.model, usage)
        metrics.registry.register(_UsageCollector(usage))
        self._proxy: ModelService | None = None
        self._proxy_description: pb.DescribeResponse | None = None
        if name := settings.model.attribution_model:
            from askwhy_server.server.servicers import model  # Imports torch.

            # The attribution model only scores the endpoint's answers. Its own are discarded.
            proxy_settings = replace(settings.model, model=name, max_answer_tokens=1)
            self._proxy = model.ModelService(replace(settings, model=proxy_settings), metrics)

    async def start(self) -> None:
        await self._client.connect()
        if self._proxy:
            description = await self._proxy.Describe(pb.DescribeRequest(), None)
            remote = await self._client.describe(pb.DescribeRequest())
            if not (
                description.capabilities.generative and {*remote.kinds} <= {*description.kinds}
            ):
                raise InvalidInput(
                    f"--attribution-model {description.model} cannot score free text; use a "
                    "generative language model"
                )
            self._proxy_description = description

    def is_stalled(self) -> bool:
        return self._proxy is not None and self._proxy.is_stalled()

    async def close(self) -> None:
        await self._client.aclose()
        if self._proxy:
            await self._proxy.close()

    async def Describe(self, request: pb.DescribeRequest, _: object) -> pb.DescribeResponse:
        description = await self._client.describe(request)
        if proxy := self._proxy_description:
            description.attribution_model.CopyFrom(proxy)
            if proxy.device_warning:
                description.device_warning = proxy.device_warning
        return description

    async def Predict(self, request: pb.PredictRequest, _: object) -> pb.PredictResponse:
        if self._proxy and self._is_for_proxy(request):
            return await self._proxy.Predict(remove_model_name(request), None)
        return await self._client.predict(request)

    async def Gradients(self, request: pb.GradientsRequest, _: object) -> pb.GradientsResponse:
        if self._proxy and self._is_for_proxy(request):
            return await self._proxy.Gradients(remove_model_name(request), None)
        return await self._client.compute_gradients(request)

    def _is_for_proxy(self, request: pb.PredictRequest | pb.GradientsRequest) -> bool:
        proxy = self._proxy_description
        return proxy is not None and request.fingerprint == proxy.fingerprint


class _UsageCollector(Collector):
    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    def collect(self) -> Iterator[CounterMetricFamily]:
        usage = self._usage
        yield CounterMetricFamily(
            "askwhy_endpoint_requests", "Requests to --base-url, with retries.", usage.request_count
        )
        tokens = CounterMetricFamily(
            "askwhy_endpoint_tokens", "Tokens that the endpoint reported.", labels=["kind"]
        )
        tokens.add_metric(["prompt"], usage.prompt_tokens)
        tokens.add_metric(["completion"], usage.completion_tokens)
        yield tokens
