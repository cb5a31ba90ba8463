"""The exception types of clients and servers. Each maps to one gRPC status code.

A call can fail to give an answer in three ways: `InvalidInput`, `ModelFailed` and
`InfrastructureError`. The other types mean that the configuration is wrong for every input.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import grpc

from askwhy.v1.types_pb2 import Failure

ERROR_TYPE_KEY = "askwhy-error-type"
"""The trailing metadata key under which a server sends the name of an error's class."""


class AskwhyError(Exception):
    """The base class of askwhy's errors. The message is a single human-readable line."""

    status: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def code(self) -> grpc.StatusCode:
        return self.status

    def details(self) -> str:
        return str(self)

    def to_failure(self) -> Failure:
        """Return this error as the `Failure` message of a streamed response."""
        return Failure(code=self.status.value[0], message=str(self), type=type(self).__name__)


class ModelFailed(AskwhyError):
    """The model ran on a valid input and gave no usable answer. Other inputs are unaffected.

    It raised an exception or returned NaN, or its reply was empty, filtered or cut off.
    """


class InfrastructureError(AskwhyError):
    """A server, network or device failed. This says nothing about the input or the model."""


class InternalError(InfrastructureError):
    """A server or its device failed, as by running out of memory, or the status is unexpected."""


class InvalidInput(AskwhyError, ValueError):
    """A request, file or option is invalid. A retry would fail too."""

    status = grpc.StatusCode.INVALID_ARGUMENT


class InvalidContext(InvalidInput):
    """The passage, table or image is empty, malformed or too large."""


class Unsupported(InvalidInput):
    """The model lacks a capability that the call needs, so every input would fail."""


class UnknownModel(AskwhyError):
    """No model has the requested name."""

    status = grpc.StatusCode.NOT_FOUND


class Unavailable(InfrastructureError):
    """A server is unreachable or not ready."""

    status = grpc.StatusCode.UNAVAILABLE


class Overloaded(InfrastructureError):
    """A server's request queue is full. Retry with backoff."""

    status = grpc.StatusCode.RESOURCE_EXHAUSTED


class TimedOut(InfrastructureError):
    """The call's deadline was exceeded."""

    status = grpc.StatusCode.DEADLINE_EXCEEDED


class Unauthenticated(AskwhyError):
    """The bearer token is missing or invalid."""

    status = grpc.StatusCode.UNAUTHENTICATED


class ModelChanged(AskwhyError):
    """The model's fingerprint differs from the one that the request expects."""

    status = grpc.StatusCode.ABORTED


class ContextNeeded(InfrastructureError):
    """The request has a context digest that is not in the model server's cache."""

    status = grpc.StatusCode.FAILED_PRECONDITION


# A status code without a type name, as from a proxy, never blames the model.
_DEFAULT_TYPES: tuple[type[AskwhyError], ...] = (
    *InfrastructureError.__subclasses__(),
    InvalidInput,
    UnknownModel,
    Unauthenticated,
    ModelChanged,
)
_TYPES_BY_CODE = {error_type.status.value[0]: error_type for error_type in _DEFAULT_TYPES}
_TYPES_BY_NAME: dict[str, type[AskwhyError]] = {
    error_type.__name__: error_type
    for error_type in (*_DEFAULT_TYPES, InvalidContext, Unsupported, ModelFailed)
}


def convert_failure(failure: Failure) -> AskwhyError:
    """Return the exception for `failure`, selected by its `type` or else by its `code`."""
    error_type = _TYPES_BY_NAME.get(failure.type) or _TYPES_BY_CODE.get(failure.code, InternalError)
    return error_type(failure.message)


@contextmanager
def translate_rpc_errors(address: str) -> Iterator[None]:
    """Convert a `grpc.RpcError` from a call to `address` into an `AskwhyError`."""
    try:
        yield
    except grpc.RpcError as error:
        code, message = error.code(), " ".join((error.details() or "").split())
        trailing_metadata: Any = error.trailing_metadata() or ()
        # Errors raised by a server have a type name; transport errors do not.
        type_name = dict(tuple(trailing_metadata)).get(ERROR_TYPE_KEY, "")
        if code == grpc.StatusCode.UNAVAILABLE and not type_name:
            message = f"no service at {address}; check that `askwhy serve` runs there ({message})"
        elif code == grpc.StatusCode.UNIMPLEMENTED:
            message = f"the server at {address} does not implement this RPC; check the address"
        elif code == grpc.StatusCode.DEADLINE_EXCEEDED and not type_name:
            message = f"{address} did not respond before the deadline"
        elif code == grpc.StatusCode.CANCELLED:  # Occurs when a suspended server resumes.
            raise Unavailable(f"{address} cancelled the call; retry it") from None
        elif not type_name and code.value[0] not in _TYPES_BY_CODE:
            message = f"{address} returned {code.name}: {message}"
        raise convert_failure(
            Failure(code=code.value[0], message=message, type=type_name)
        ) from None
