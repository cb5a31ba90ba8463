"""Resolves `--device` and `--precision`, and gives each device its batch limits."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.base import BatchLimits
from askwhy_server.inference.config import ModelSettings

CPU = torch.device("cpu")
# On a CPU, reading the weights costs as much as 50 tokens. A larger batch mostly costs memory.
CPU_LIMITS = BatchLimits(max_batch_tokens=2 * 384, max_padding_ratio=1.15, round_width=3)
LARGE_CPU_LIMITS = replace(CPU_LIMITS, max_batch_tokens=480)
# On a GPU another batch or round costs more than padding or extra steps. 32 full windows fit.
CUDA_LIMITS = BatchLimits(max_batch_tokens=32 * 384, max_padding_ratio=2.0, round_width=16)
# The same holds on a CPU if the network's call overhead exceeds its arithmetic.
SMALL_NETWORK_LIMITS = BatchLimits(max_batch_tokens=4096, max_padding_ratio=1.5, round_width=16)
_TINY_NETWORK_LIMITS = replace(SMALL_NETWORK_LIMITS, max_batch_tokens=2**14, uses_one_thread=True)
_TINY_NETWORK_WEIGHTS = 200_000
# A large network's backward pass keeps megabytes a token, and its KV caches grow with it.
LARGE_CUDA_LIMITS = replace(CUDA_LIMITS, max_batch_tokens=2048)
_LARGE_NETWORK_BYTES = 2**31

_DEVICE_FILES = Path("/dev")
_PRECISIONS = ("auto", "float32", "float16", "bfloat16")


def get_batch_limits(
    device: torch.device, network: nn.Module | None = None, cpu_limits: BatchLimits | None = None
) -> BatchLimits:
    """On a CPU, `cpu_limits` takes precedence over the limits that suit the size of `network`."""
    weight_bytes = sum(weight.nbytes for weight in network.parameters()) if network else 0
    if weight_bytes > _LARGE_NETWORK_BYTES:
        limits = LARGE_CUDA_LIMITS if device.type == "cuda" else LARGE_CPU_LIMITS
        return replace(limits, encoding_cache_bytes=weight_bytes // 4)
    if device.type == "cuda":
        return CUDA_LIMITS
    layers = [m for m in (network.modules() if network else []) if type(m) is not nn.Embedding]
    weight_count = sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))
    # A network without weights does its work elsewhere, at an unknown cost.
    is_tiny = 0 < weight_count < _TINY_NETWORK_WEIGHTS
    return cpu_limits or (_TINY_NETWORK_LIMITS if is_tiny else CPU_LIMITS)


def get_torch_cuda_error(device_index: int) -> str | None:
    """Why torch cannot use that GPU, or None if it can."""
    if not torch.backends.cuda.is_built():
        return "this torch is built without CUDA; install a CUDA build"
    if device_index >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        return f"torch finds {count} CUDA devices; check the index and the driver"
    return None


def has_gpu() -> bool:
    """Whether this process was given an NVIDIA GPU, even if its libraries cannot use it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in {"", "-1"}
    return torch.cuda.is_available() or (not is_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*")))


def choose_device(
    settings: ModelSettings, get_cuda_error: Callable[[int], str | None] = get_torch_cuda_error
) -> tuple[torch.device, str | None]:
    """The device, and the reason if `auto` leaves a GPU of this machine unused.

    `get_cuda_error` tests whether the backend can use the GPU of an index. Default: torch's.
    """
    reason = None
    if settings.precision not in _PRECISIONS:
        raise InvalidInput(f"precision must be one of {', '.join(_PRECISIONS)}")
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,2}))?", settings.device)):
        raise InvalidInput("device must be auto, cpu, cuda or cuda:N")
    if settings.device != "cpu":
        index = int(match[1] or 0)
        if (reason := get_cuda_error(index)) is None:
            return torch.device("cuda", index), None
        if settings.device != "auto":
            raise InvalidInput(f"cannot run on {settings.device}: {reason}, or use --device cpu")
    if settings.precision.endswith("16"):
        raise InvalidInput(
            f"{settings.precision} needs a CUDA device; on the CPU use --precision float32"
        )
    return CPU, reason if reason and has_gpu() else None
