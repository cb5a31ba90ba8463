"""The askwhy client: explains, attacks and monitors the QA models of an askwhy server."""

from askwhy.aio import AsyncClient
from askwhy.channel import Credentials
from askwhy.client import Client
from askwhy.conversion import to_dict, to_html, to_json
from askwhy.device_warning import DeviceWarning
from askwhy.errors import (
    AskwhyError,
    InfrastructureError,
    InternalError,
    InvalidContext,
    InvalidInput,
    ModelChanged,
    ModelFailed,
    Overloaded,
    TimedOut,
    Unauthenticated,
    Unavailable,
    UnknownModel,
    Unsupported,
)
from askwhy.rendering.page import render_fragment
from askwhy.v1.attack_pb2 import AttackReport
from askwhy.v1.attribution_pb2 import Explanation

# Generated messages cannot be subclassed, so methods are added to the class itself.
Explanation._repr_html_ = render_fragment  # type: ignore[attr-defined]
Explanation.to_dict = to_dict  # type: ignore[attr-defined]
Explanation.to_json = to_json  # type: ignore[attr-defined]
Explanation.to_html = to_html  # type: ignore[attr-defined]

__all__ = [
    "AskwhyError",
    "AsyncClient",
    "AttackReport",
    "Client",
    "Credentials",
    "DeviceWarning",
    "Explanation",
    "InfrastructureError",
    "InternalError",
    "InvalidContext",
    "InvalidInput",
    "ModelChanged",
    "ModelFailed",
    "Overloaded",
    "TimedOut",
    "Unauthenticated",
    "Unavailable",
    "UnknownModel",
    "Unsupported",
    "to_dict",
    "to_html",
    "to_json",
]
