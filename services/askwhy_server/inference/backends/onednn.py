"""Float32 linear layers on oneDNN's kernels, with an optional bfloat16 backward pass.

torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN
ships in the same wheel and picks its kernel by instruction set. It reorders the weights for every
product, unless they are prepacked in its own layout, which takes one copy for each direction.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from askwhy_server.inference.backends.memory import find_clean_file_mappings, release_pages

# Larger copies would add seconds to every start.
PACKED_BYTES = 768 * 2**20
# Below this, the cost of the call outweighs the faster kernel.
_MIN_WEIGHTS = 2**16
# A narrower layer still gains on this many vectors at once.
_NARROW_WEIGHTS, _MIN_VECTORS = 2**13, 1024
_TYPICAL_VECTORS = 256

_is_rounding_allowed = ContextVar("is_rounding_allowed", default=False)


def is_onednn_faster() -> bool:
    """With AVX2 alone, MKL is about 15% faster on all but the smallest batches."""
    return bool(torch.backends.cpu.get_cpu_capability() == "AVX512")


def has_bfloat16_instructions() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


@contextmanager
def allow_rounded_backward(is_allowed: bool) -> Iterator[None]:
    """If `is_allowed`, forward passes in the block use bfloat16 weights for their backward pass."""
    token = _is_rounding_allowed.set(is_allowed)
    try:
        yield
    finally:
        _is_rounding_allowed.reset(token)


def _multiply_weights(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def _pack_weight(weight: Tensor) -> Tensor:
    # With a third axis, torch transposes on all its threads.
    dense = weight[None].contiguous()[0]
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(dense, _TYPICAL_VECTORS)
    return packed


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, transposed: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.transposed = transposed
        return _multiply_weights(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.transposed.dtype == torch.bfloat16:
            return (gradient.bfloat16() @ ctx.transposed).float(), None, None, None
        return _multiply_weights(gradient, ctx.transposed, None), None, None, None


@dataclass(frozen=True)
class _PackedWeights:
    source: Tensor
    version: int
    directions: tuple[Tensor, Tensor]
    rounded: Tensor | None
    """The weight in bfloat16."""


class OneDnnLinear(nn.Linear):
    """An `nn.Linear` that is faster while frozen. Its owner may still train, copy or save it."""

    packed: _PackedWeights | None = None

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_small = weight.numel() < _MIN_WEIGHTS and input.shape[:-1].numel() < _MIN_VECTORS
        is_trainable = weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        if is_small or is_trainable or not input.is_cpu or input.dtype != torch.float32:
            return super().forward(input)
        forward_weight, backward_weight = self._get_directions(weight)
        if not input.requires_grad:
            return _multiply_weights(input, forward_weight, self.bias)
        result: Tensor = cast(Any, _FrozenProduct).apply(
            input, forward_weight, backward_weight, self.bias
        )
        return result

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = cast(Any, super()).__getstate__()
        return state | {"packed": None}

    def _get_directions(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        if (
            (packed := self.packed)
            and packed.source is weight
            and packed.version == weight._version
        ):
            if packed.rounded is not None and _is_rounding_allowed.get():
                return packed.directions[0], packed.rounded
            return packed.directions
        return weight, weight.t()


def use_onednn(network: nn.Module, pack: bool = True, bfloat16: bool = False) -> None:
    """Switch the large linear layers of a frozen float32 network on an x86 CPU.

    Set `pack` only if no other code holds the weights: a copy misses changes through `.data`.
    `bfloat16` adds the copy that `allow_rounded_backward` uses to each packed layer.
    """
    if platform.machine() not in {"x86_64", "AMD64"} or not torch.backends.mkldnn.is_available():
        return
    linear: list[Any] = [m for m in network.modules() if type(m) in (nn.Linear, OneDnnLinear)]
    layers = [layer for layer in linear if layer.weight.numel() >= _NARROW_WEIGHTS]
    pack = pack and 0 < 2 * sum(layer.weight.nbytes for layer in layers) <= PACKED_BYTES
    mappings = find_clean_file_mappings() if pack else []
    for layer in layers:
        layer.__class__, layer.packed, weight = OneDnnLinear, None, layer.weight
        if pack and weight.dtype == torch.float32:
            directions = _pack_weight(weight), _pack_weight(weight.t())
            rounded = weight.bfloat16() if bfloat16 else None
            layer.packed = _PackedWeights(weight, weight._version, directions, rounded)
            if mapping := next((m for m in mappings if weight.data_ptr() in m), None):
                release_pages(mapping)
