"""The gRPC adapter of `RequestMiddleware`: metadata in, status codes and trailers out."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc

from askwhy.errors import ERROR_TYPE_KEY, AskwhyError
from askwhy.limits import REQUEST_ID_HEADER
from askwhy_server.request_context import RequestContext
from askwhy_server.server.middleware import MAX_ERROR_LENGTH, RequestMiddleware


class MiddlewareInterceptor(grpc.aio.ServerInterceptor):
    """Applies `middleware` to every RPC except health checks."""

    def __init__(self, middleware: RequestMiddleware) -> None:
        self._middleware = middleware

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        service, _, method = handler_call_details.method.rpartition("/")
        if handler is None or service == "/grpc.health.v1.Health":
            return handler

        async def handle_unary(request: Any, context: Any) -> Any:
            async with self._apply_middleware(method, context):
                return await handler.unary_unary(request, context)

        async def handle_stream(request: Any, context: Any) -> None:
            async with self._apply_middleware(method, context):
                responses = (handler.unary_stream or handler.stream_stream)(request, context)
                async with aclosing(responses):
                    async for response in responses:
                        await context.write(response)

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.unary_unary:
            return grpc.unary_unary_rpc_method_handler(handle_unary, *codecs)
        if handler.unary_stream:
            return grpc.unary_stream_rpc_method_handler(handle_stream, *codecs)
        return grpc.stream_stream_rpc_method_handler(handle_stream, *codecs)

    @asynccontextmanager
    async def _apply_middleware(self, method: str, context: Any) -> AsyncIterator[None]:
        headers = dict(context.invocation_metadata())
        request = RequestContext.from_headers(headers, context.time_remaining())
        context.set_trailing_metadata(trailers := ((REQUEST_ID_HEADER, request.request_id),))
        try:
            with self._middleware.handle_request(method, request, headers.get("authorization", "")):
                yield
        except AskwhyError as error:
            error_trailers = *trailers, (ERROR_TYPE_KEY, type(error).__name__)
            await context.abort(error.code(), str(error)[:MAX_ERROR_LENGTH], error_trailers)
