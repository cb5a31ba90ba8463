"""The request id, start time and deadline that propagate from service to service."""

import math
import re
import secrets
import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Self

from askwhy.limits import REQUEST_ID_HEADER, REQUEST_ID_PATTERN
from askwhy.v1.types_pb2 import TRAFFIC_AUDIT, TRAFFIC_MONITOR, Traffic

_AGE_HEADER = "askwhy-age-ms"
_TRACE_HEADERS = "traceparent", "tracestate"
_BACKGROUND_LABELS = {TRAFFIC_AUDIT: "audit", TRAFFIC_MONITOR: "monitor"}


@dataclass
class RequestContext:
    """Per-request state. `arrival_time` and `deadline` are `time.monotonic()` values."""

    request_id: str = field(default_factory=lambda: secrets.token_hex(8))
    arrival_time: float = field(default_factory=time.monotonic)
    deadline: float = math.inf
    trace_headers: dict[str, str] = field(default_factory=dict)
    """The W3C trace context of upstream calls. Without tracing it is the caller's, unchanged."""

    @classmethod
    def from_headers(cls, headers: Mapping[str, str], timeout_seconds: float | None) -> Self:
        """Parse an incoming request's `headers`. A missing or malformed one keeps its default."""
        context = cls()
        if timeout_seconds is not None:
            context.deadline = context.arrival_time + timeout_seconds
        if re.fullmatch(REQUEST_ID_PATTERN, headers.get(REQUEST_ID_HEADER, "")):
            context.request_id = headers[REQUEST_ID_HEADER]
        if re.fullmatch(r"[0-9]{1,8}", headers.get(_AGE_HEADER, "")):
            context.arrival_time -= int(headers[_AGE_HEADER]) / 1000
        for name in _TRACE_HEADERS:
            if re.fullmatch(r"[ -~]{1,512}", headers.get(name, "")):
                context.trace_headers[name] = headers[name]
        return context

    def to_headers(self) -> tuple[tuple[str, str], ...]:
        """Return the headers that propagate the request's id, age and trace to another service."""
        age_milliseconds = int(1000 * (time.monotonic() - self.arrival_time))
        headers = {REQUEST_ID_HEADER: self.request_id, _AGE_HEADER: str(age_milliseconds)}
        return tuple((headers | self.trace_headers).items())

    def get_remaining_seconds(self) -> float:
        return max(0.0, self.deadline - time.monotonic())


current_request: ContextVar[RequestContext] = ContextVar("current_request")


def get_request_context() -> RequestContext:
    """Return the current request's context, or outside a server a new one without a deadline."""
    return current_request.get(None) or RequestContext()


def is_background(traffic: Traffic.ValueType) -> bool:
    return traffic in _BACKGROUND_LABELS


def get_traffic_label(traffic: Traffic.ValueType) -> str:
    return _BACKGROUND_LABELS.get(traffic, "interactive")
