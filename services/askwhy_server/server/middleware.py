"""Transport-independent request handling: authentication, draining, errors, logs and metrics."""

import asyncio
import hmac
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from askwhy.errors import AskwhyError, InternalError, Unauthenticated, Unavailable
from askwhy_server.logs import log, log_exception
from askwhy_server.request_context import RequestContext, current_request
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.metrics import Metrics

if TYPE_CHECKING:
    from askwhy_server.server.tracing import CallTracer

# gRPC replaces a status whose message is too long with a different error.
MAX_ERROR_LENGTH = 1_000
_FRAMEWORK_PACKAGES = {"askwhy", "askwhy_server", "torch", *sys.stdlib_module_names}


class RequestMiddleware:
    """The steps that apply to every request. A transport wraps each one in `handle_request`."""

    def __init__(
        self, settings: ServerSettings, metrics: Metrics, tracer: "CallTracer | None"
    ) -> None:
        self._settings, self._metrics, self._tracer = settings, metrics, tracer
        self._active_count = 0
        self.unavailable_reason: str | None = None
        """While it is set, requests are refused with this message."""

    @contextmanager
    def handle_request(
        self, method: str, context: RequestContext, authorization: str
    ) -> Iterator[None]:
        """Authenticate the request, run the block with `context` current, and record the result.

        Args:
            method: the label of the log line and the metrics, such as "Explain".
            context: the request's id, start time and deadline.
            authorization: the value of the Authorization header, or an empty string.

        Raises:
            AskwhyError: on any failure. Its message is safe to send to the caller.
        """
        self._active_count += 1
        try:
            with self.observe_call(method, context):
                self._check_token(authorization)
                if self.unavailable_reason:
                    raise Unavailable(self.unavailable_reason)
                with self._metrics.active_requests.track_inprogress():
                    yield
        finally:
            self._active_count -= 1

    @contextmanager
    def observe_call(self, method: str, context: RequestContext) -> Iterator[None]:
        """The error handling, log line, metrics and span of one request or stream item."""
        current_request.set(context)
        start_time, status = time.monotonic(), "OK"
        span = self._tracer.start_span(method, context) if self._tracer else None
        try:
            yield
        except asyncio.CancelledError:
            # The client's deadline expires slightly before the server's.
            status = "DEADLINE_EXCEEDED" if context.get_remaining_seconds() < 0.02 else "CANCELLED"
            raise
        except Exception as error:
            public_error = sanitize_error(error, self._settings.reveal_errors)
            status = public_error.code().name
            raise public_error from None
        finally:
            self.record_call(method, context, status, time.monotonic() - start_time)
            if self._tracer and span:
                self._tracer.end_span(span, status)

    def record_call(
        self, method: str, context: RequestContext, status: str, seconds: float
    ) -> None:
        self._metrics.requests.labels(method, status).inc()
        self._metrics.request_seconds.labels(method).observe(seconds)
        seconds, request_id = round(seconds, 4), context.request_id
        log.info("call", method=method, code=status, seconds=seconds, request_id=request_id)

    async def drain_requests(self, timeout_seconds: float) -> None:
        """Reject new requests, and wait up to `timeout_seconds` for the active ones to complete."""
        self.unavailable_reason = "the server is shutting down"
        deadline = time.monotonic() + timeout_seconds
        if self._active_count:
            log.info("draining", calls=self._active_count)
        while self._active_count and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    def _check_token(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        expected = (self._settings.credentials.token or "").encode()
        is_valid = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), expected)
        if expected and not is_valid:
            raise Unauthenticated(
                "the bearer token is missing or invalid; set ASKWHY_TOKEN, "
                "or in Python pass credentials=Credentials(token=...)"
            )


def sanitize_error(error: Exception, include_details: bool) -> AskwhyError:
    """Convert `error` for the caller. An unexpected exception is logged and replaced.

    Its type, location and message, which may contain user text, require `include_details`.
    """
    if isinstance(error, AskwhyError):
        return error
    request_id = current_request.get().request_id
    log_exception(error, request_id)
    if not include_details:
        return InternalError(f"internal error; see request {request_id} in the server's log")
    message = " ".join(str(error).split())
    return InternalError(f"{type(error).__name__}{_format_model_frame(error)}: {message}")


def _format_model_frame(error: Exception) -> str:
    """Locate the innermost frame of model code. Audits store it, so the directory is omitted."""
    for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORK_PACKAGES:
            return f" in {frame.f_code.co_name} ({Path(frame.f_code.co_filename).name} line {line})"
    return ""
