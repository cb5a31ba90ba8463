"""Assembles the services of one process, starts them and shuts them down gracefully."""

import asyncio
import gc
import signal
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from wsgiref.simple_server import WSGIServer

from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, start_http_server

from askwhy.channel import Credentials
from askwhy.errors import InvalidInput
from askwhy.v1.attack_pb2_grpc import add_AttackServiceServicer_to_server
from askwhy.v1.attribution_pb2_grpc import add_AttributionServiceServicer_to_server
from askwhy.v1.model_pb2_grpc import add_ModelServiceServicer_to_server
from askwhy_server.attack.guidance import ExplanationProvider
from askwhy_server.attack.runner import AttackRunner
from askwhy_server.attribution.cache import Cache, MemoryCache
from askwhy_server.attribution.explainer import Explainer
from askwhy_server.inference.backends.memory import pause_garbage_collection
from askwhy_server.logs import log
from askwhy_server.model_client.admission import AdmissionController
from askwhy_server.model_client.base import ModelClient
from askwhy_server.model_client.grpc_client import GrpcModelClient
from askwhy_server.model_client.router import ModelRouter
from askwhy_server.model_client.usage import Usage
from askwhy_server.server.config import ServerSettings, is_tracing_requested
from askwhy_server.server.health import HealthReporter
from askwhy_server.server.in_process_client import InProcessModelClient
from askwhy_server.server.interceptor import MiddlewareInterceptor
from askwhy_server.server.listener import Listener, load_tls_credentials, split_address
from askwhy_server.server.metrics import Metrics
from askwhy_server.server.middleware import RequestMiddleware
from askwhy_server.server.servicers.attack import AttackService
from askwhy_server.server.servicers.attribution import AttributionService
from askwhy_server.server.servicers.model_proxy import ModelProxyService

if TYPE_CHECKING:
    from askwhy_server.server.http.operations import ModelServicer
    from askwhy_server.server.servicers.model import ModelService
    from askwhy_server.server.servicers.remote_model import RemoteModelService
    from askwhy_server.server.tracing import CallTracer

# Calls on the private socket are cancelled before it drains, so they only need to unwind.
_PRIVATE_DRAIN_SECONDS = 1.0


@dataclass(frozen=True)
class RunningServer:
    address: str
    metrics: Metrics
    http_url: str | None
    """The base URL of the HTTP API and the web page. None without `settings.http`."""
    usage: Usage
    """What has been sent to `settings.model.base_url` so far."""


@asynccontextmanager
async def run_server(settings: ServerSettings) -> AsyncIterator[RunningServer]:
    """Serve while the block runs. Without `settings.listen`, only a private socket is open."""
    settings.validate_role()
    async with AsyncExitStack() as exit_stack:
        yield await _Application(settings, exit_stack).start()


def serve_until_signal(settings: ServerSettings, on_start: Callable[[RunningServer], None]) -> None:
    """Serve until SIGTERM or SIGINT. `on_start` is called once the server is ready."""
    asyncio.run(_wait_for_signal(settings, on_start))


async def _wait_for_signal(
    settings: ServerSettings, on_start: Callable[[RunningServer], None]
) -> None:
    async def run() -> None:
        async with run_server(settings) as server:
            gc.freeze()  # A full collection over torch's objects would stall every call.
            on_start(server)
            await asyncio.Future()

    def request_shutdown() -> None:
        if not server_task.cancelling():  # A second signal must not interrupt draining.
            server_task.cancel()

    server_task = asyncio.create_task(run())
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, request_shutdown)
    with suppress(asyncio.CancelledError):
        await server_task
    gc.unfreeze()  # nanobind reports objects that are still frozen at exit as leaks.


def start_metrics_server(address: str, registry: CollectorRegistry) -> WSGIServer:
    host, port = split_address(address)
    try:
        return start_http_server(port, host, registry)[0]
    except OSError as error:
        raise InvalidInput(f"cannot serve metrics on {address}: {error.strerror}") from None


class _Application:
    """Creates the components of `settings.role`, and registers their cleanup on `exit_stack`."""

    def __init__(self, settings: ServerSettings, exit_stack: AsyncExitStack) -> None:
        self._settings, self._exit_stack, self._metrics = settings, exit_stack, Metrics()
        self._usage = Usage()
        self._listeners: list[Listener] = []
        self._service_names: list[str] = []
        self._clients: list[GrpcModelClient] = []
        # The services that HTTP calls. Which of them exist depends on the role.
        self._model_servicer: ModelServicer | None = None
        self._explainer: ExplanationProvider | None = None
        self._attack_runner: AttackRunner | None = None
        tracer = self._open_tracer() if is_tracing_requested() else None
        self._middleware = RequestMiddleware(settings, self._metrics, tracer)
        self._middleware.unavailable_reason = "the server is starting"
        # The private socket accepts calls while the public ports drain.
        self._private_middleware = RequestMiddleware(settings, self._metrics, tracer)

    async def start(self) -> RunningServer:
        settings, metrics, exit_stack = self._settings, self._metrics, self._exit_stack
        private_client = self._bind_private_socket() if settings.role == "all" else None
        if settings.listen:
            tls = load_tls_credentials(settings, settings.listen)
            interceptor = MiddlewareInterceptor(self._middleware)
            self._listeners.append(
                self._close_on_exit(
                    Listener(settings.listen, [interceptor], tls, settings.shares_ports)
                )
            )
        model_service = None
        if settings.loads_model:
            self._model_servicer = model_service = self._create_model_service()
            exit_stack.push_async_callback(model_service.close)
            self._add_service("ModelService", add_ModelServiceServicer_to_server, model_service)
        await self._add_client_services(private_client, model_service)

        health = HealthReporter(self._service_names, model_service, metrics)
        await health.set_ready(False)
        if settings.health:
            listener = Listener(settings.health, reuse_port=settings.shares_ports)
            await self._start_listener(self._close_on_exit(listener), health)
        if settings.metrics:
            self._start_metrics_server(settings.metrics)
        http_url = self._start_http_server(settings.http, health) if settings.http else None
        if model_service:
            await model_service.start()
        exit_stack.callback(asyncio.create_task(health.poll_liveness()).cancel)
        service_names = [*self._service_names, "grpc.health.v1.Health", reflection.SERVICE_NAME]
        for listener in self._listeners:
            reflection.enable_server_reflection(service_names, listener.server)
            await self._start_listener(listener, health)
        exit_stack.push_async_callback(self._drain_requests, health)
        self._middleware.unavailable_reason = None
        await health.set_ready(True)
        address = self._listeners[-1].address
        log.info("serving", role=settings.role, address=address, http=http_url)
        return RunningServer(address, metrics, http_url, self._usage)

    def _create_model_service(self) -> "ModelService | RemoteModelService":
        if self._settings.model.base_url is not None:
            from askwhy_server.server.servicers.remote_model import RemoteModelService  # Slow.

            return RemoteModelService(self._settings, self._metrics, self._usage)
        with pause_garbage_collection():
            from askwhy_server.server.servicers.model import ModelService  # Imports torch.

        return ModelService(self._settings, self._metrics)

    async def _drain_requests(self, health: HealthReporter) -> None:
        """End all calls and close all channels. The listeners stop after this."""
        await health.set_ready(False)
        await self._middleware.drain_requests(self._settings.grace_seconds)
        for client in self._clients:
            await client.aclose()
        await self._private_middleware.drain_requests(_PRIVATE_DRAIN_SECONDS)

    def _bind_private_socket(self) -> GrpcModelClient:
        """Bind a Unix socket for calls between this process's services, and return its client."""
        # A Unix socket's path is limited to about 100 bytes.
        parent = None if len(tempfile.gettempdir().encode()) < 70 else "/tmp"
        directory = tempfile.TemporaryDirectory(prefix="askwhy-", dir=parent)
        address = f"unix:{self._exit_stack.enter_context(directory)}/socket"
        interceptor = MiddlewareInterceptor(self._private_middleware)
        self._listeners.append(self._close_on_exit(Listener(address, [interceptor])))
        return self._open_client(address, Credentials(token=self._settings.credentials.token))

    async def _add_client_services(
        self,
        attribution_client: GrpcModelClient | None,
        model_service: "ModelService | RemoteModelService | None",
    ) -> None:
        """Add the services that reach the model through a `ModelClient`."""
        settings, metrics = self._settings, self._metrics
        if settings.attribution:
            attribution_client = self._open_client(settings.attribution, settings.credentials)
        upstreams = {
            name: self._open_client(address, settings.credentials)
            for name, address in settings.upstreams.items()
        }
        # The attribution service also serves model calls; direct upstreams save it one hop.
        client: ModelClient | None = ModelRouter(upstreams) if upstreams else attribution_client
        if model_service and client:
            client = InProcessModelClient(model_service, self._private_middleware)
        self._explainer = attribution_client
        if client and not self._model_servicer:
            self._model_servicer = ModelProxyService(client)
        if client and settings.role != "attack":
            if upstreams:
                proxy = ModelProxyService(client)
                self._add_service("ModelService", add_ModelServiceServicer_to_server, proxy)
            admission = AdmissionController(settings.max_calls)
            explainer = Explainer(client, await self._open_cache(), admission, metrics)
            self._explainer = explainer
            service = AttributionService(explainer, self._middleware, settings.max_calls)
            self._add_service(
                "AttributionService", add_AttributionServiceServicer_to_server, service
            )
        if client and attribution_client:
            admission = AdmissionController(settings.max_calls)
            self._attack_runner = AttackRunner(client, attribution_client, admission, metrics)
            servicer = AttackService(self._attack_runner)
            self._add_service("AttackService", add_AttackServiceServicer_to_server, servicer)

    def _add_service(self, name: str, register: Callable[[Any, Any], None], servicer: Any) -> None:
        self._service_names.append(f"askwhy.v1.{name}")
        for listener in self._listeners:
            register(servicer, listener.server)

    async def _open_cache(self) -> Cache:
        if not self._settings.redis:
            return MemoryCache(self._settings.cache_seconds)
        from askwhy_server.attribution.redis_cache import RedisCache  # Slow, and optional.

        cache = RedisCache(self._settings.redis, self._settings.cache_seconds, self._metrics)
        self._exit_stack.push_async_callback(cache.close)
        await cache.connect()
        return cache

    def _open_client(self, address: str, credentials: Credentials) -> GrpcModelClient:
        self._clients.append(client := GrpcModelClient(address, credentials))
        self._exit_stack.push_async_callback(client.aclose)  # For a failed startup.
        return client

    async def _start_listener(self, listener: Listener, health: HealthReporter) -> None:
        add_HealthServicer_to_server(health.servicer, listener.server)
        await listener.server.start()

    def _close_on_exit(self, listener: Listener) -> Listener:
        self._exit_stack.push_async_callback(listener.close)
        return listener

    def _open_tracer(self) -> "CallTracer":
        from askwhy_server.server.tracing import CallTracer  # Slow, and optional.

        tracer = CallTracer(self._settings.role)
        self._exit_stack.push_async_callback(asyncio.to_thread, tracer.close)
        return tracer

    def _start_http_server(self, address: str, health: HealthReporter) -> str:
        """Serve HTTP on `address`, and return its URL."""
        from askwhy_server.server.http.application import HttpApplication  # Slow, and optional.
        from askwhy_server.server.http.listener import HttpListener
        from askwhy_server.server.http.operations import create_operations
        from askwhy_server.server.http.origin_policy import OriginPolicy
        from askwhy_server.server.http.page_explainer import PageExplainer

        settings, models = self._settings, self._model_servicer
        assert models, "every role loads a model or calls one"
        operations = create_operations(settings, models, self._explainer, self._attack_runner)
        origin_policy = OriginPolicy(settings, address)
        page_explainer = PageExplainer(models, self._explainer, bool(self._attack_runner))
        application = HttpApplication(
            operations, page_explainer, self._middleware, origin_policy, health
        )
        listener = HttpListener(address, settings, application)
        self._exit_stack.push_async_callback(listener.close)
        return listener.url

    def _start_metrics_server(self, address: str) -> None:
        server = start_metrics_server(address, self._metrics.registry)
        self._exit_stack.callback(server.server_close)
        self._exit_stack.push_async_callback(asyncio.to_thread, server.shutdown)
