"""Turns the failures of loading a model into one-line errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from askwhy.errors import InvalidInput
from askwhy_server.inference.telemetry import disable_telemetry

CUSTOM_NETWORK_HINT = (
    "to explain any torch network, give --model package.module:factory (docs/models.md)"
)


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


@contextmanager
def translate_file_errors(source: str) -> Iterator[None]:
    """Raise `InvalidInput` for missing or damaged files of the model `source`."""
    try:
        yield
    except InvalidInput:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InvalidInput(f"cannot load {source}: {get_first_line(error)}") from None


@contextmanager
def require_onnx_extra() -> Iterator[None]:
    """Wraps imports of the ONNX packages: turns telemetry off, and names a missing package."""
    disable_telemetry()
    try:
        yield
    except ModuleNotFoundError as error:
        raise InvalidInput(
            f"{error.name} is not installed; install askwhy with its onnx extra (onnx-gpu for CUDA)"
        ) from None
