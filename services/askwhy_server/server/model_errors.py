"""Separates a model's failure on one input from a failure of the machine that runs it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from askwhy.errors import AskwhyError, InternalError, ModelFailed
from askwhy_server.server.middleware import sanitize_error

# torch and ONNX Runtime raise most device errors as generic types, so the message is matched too.
_DEVICE_ERROR = re.compile(
    r"out ?of ?memory|bad.alloc|allocate memory|AcceleratorError|CUDA (error|failure)"
    r"|CU(BLAS|DNN|FFT|SOLVER|SPARSE)_\w+|NCCL error",
    re.IGNORECASE,
)


@contextmanager
def translate_model_errors(include_details: bool) -> Iterator[None]:
    """Raise an unexpected exception of the block as `ModelFailed`.

    A memory, device or I/O error becomes `InternalError`, since the same input can succeed later.
    `include_details` is the parameter of `sanitize_error`.
    """
    try:
        yield
    except AskwhyError:
        raise
    except Exception as error:
        is_device_error = _DEVICE_ERROR.search(f"{type(error).__name__} {error}")
        is_machine_error = is_device_error or isinstance(error, MemoryError | OSError)
        message = str(sanitize_error(error, include_details))
        raise (InternalError if is_machine_error else ModelFailed)(message) from None
