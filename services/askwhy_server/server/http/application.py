"""The ASGI application: the API, its OpenAPI document, the health check and the web page."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from askwhy import rendering
from askwhy_server.server.health import HealthReporter
from askwhy_server.server.http.errors import Forbidden, UnknownRoute
from askwhy_server.server.http.exchange import Exchange
from askwhy_server.server.http.openapi import build_openapi_document
from askwhy_server.server.http.operations import Operation
from askwhy_server.server.http.origin_policy import OriginPolicy
from askwhy_server.server.http.page_explainer import PageExplainer
from askwhy_server.server.http.uploads import UploadParser
from askwhy_server.server.middleware import RequestMiddleware

WEB_DIRECTORY = Path(__file__).parent.parent / "web"
"""Its `index.html` is served at `/`, and its files under `/static/`. Neither needs the token."""

SECURITY_HEADERS = [
    (
        "content-security-policy",
        "default-src 'self'; img-src 'self' data:; object-src 'none'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; "
        "trusted-types 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
]
_UNKNOWN_METHOD_LABEL = "Unknown"
_REVALIDATION_HEADERS = {"cache-control": "no-cache"}


class _RevalidatedFiles(StaticFiles):
    """Without revalidation, a browser would mix cached and new modules after an upgrade."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(_REVALIDATION_HEADERS)
        return response


class _AuthenticatedEndpoint:
    """An ASGI endpoint that runs `handle` inside `middleware`, as the call `name`."""

    def __init__(
        self,
        middleware: RequestMiddleware,
        name: str,
        handle: Callable[[Exchange], Awaitable[None]],
    ) -> None:
        self._middleware, self._name, self._handle = middleware, name, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        async with exchange.apply_middleware(self._middleware, self._name):
            await self._handle(exchange)


class HttpApplication:
    """Applies `origin_policy` to every route, and `middleware` to all but health and the page."""

    def __init__(
        self,
        operations: Sequence[Operation],
        page_explainer: PageExplainer,
        middleware: RequestMiddleware,
        origin_policy: OriginPolicy,
        health: HealthReporter,
    ) -> None:
        self._operations, self._health = operations, health
        self._middleware, self._origin_policy = middleware, origin_policy
        authenticate = partial(_AuthenticatedEndpoint, middleware)
        api_routes = [
            Route(
                item.path, authenticate(item.name, partial(Exchange.run_operation, operation=item))
            )
            for item in operations
        ]
        self.router = Starlette(
            routes=[
                *api_routes,
                Route("/openapi.json", authenticate("OpenApi", self._send_openapi_document)),
                Route("/ui/explain", authenticate("Explain", page_explainer.send_stages)),
                Route("/ui/rows", authenticate("ParseUpload", UploadParser().send_rows)),
                Route("/healthz", self._report_health),
                Route("/", _get_page),
                Route("/static/explanation.css", _get_explanation_style),
                Mount("/static", _RevalidatedFiles(directory=WEB_DIRECTORY)),
                Route("/{path:path}", authenticate(_UNKNOWN_METHOD_LABEL, self._reject_path)),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Request(scope).headers
        try:
            self._origin_policy.check_headers(headers.get("host", ""), headers.get("origin"))
        except Forbidden as error:
            exchange = Exchange(scope, receive, send)
            self._middleware.record_call(
                _UNKNOWN_METHOD_LABEL, exchange.context, error.code().name, 0
            )
            await exchange.send_error(error)
        else:
            await self.router(scope, receive, send)

    async def _send_openapi_document(self, exchange: Exchange) -> None:
        exchange.check_method("GET")
        await exchange.send_json(build_openapi_document(self._operations))

    async def _report_health(self, _: Request) -> Response:
        if self._health.is_serving:
            return JSONResponse({"status": "SERVING"})
        return JSONResponse({"status": "NOT_SERVING"}, HTTPStatus.SERVICE_UNAVAILABLE)

    async def _reject_path(self, _: Exchange) -> None:
        routes = ", ".join(f"{item.http_method} {item.path}" for item in self._operations)
        raise UnknownRoute(f"this server has no such route; it has {routes}")


async def _get_explanation_style(_: Request) -> Response:
    """The page embeds fragments of `askwhy.rendering`, so it loads that package's style sheet."""
    path = Path(rendering.__file__).with_name("style.css")
    return FileResponse(path, headers=_REVALIDATION_HEADERS)


async def _get_page(_: Request) -> Response:
    return FileResponse(WEB_DIRECTORY / "index.html", headers=_REVALIDATION_HEADERS)
