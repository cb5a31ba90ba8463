"""The operators that a trace does not decompose, each with its ONNX form.

Some are backward operators that ONNX lacks. The products would otherwise be traced as a dozen
reshapes each, and export time grows with the number of operators.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from onnxscript import opset20
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

OPSET = 20
TRANSLATIONS: dict[Any, Any] = {}

op: Any = opset20
aten = torch.ops.aten
_MASKED_LOGIT = -1e30


def register_operator(arguments: str, shape: Callable[..., Sequence[Any]]) -> Callable[[Any], Any]:
    """Turn a function that builds ONNX nodes into a torch operator that can only be traced."""

    def register_operator(translation: Any) -> Any:
        name = translation.__name__.lstrip("_")
        torch.library.define(f"askwhy::{name}", f"({arguments}) -> Tensor")
        torch.library.register_fake(
            f"askwhy::{name}", lambda *args: args[0].new_empty(shape(*args))
        )
        operator = getattr(torch.ops.askwhy, name).default
        TRANSLATIONS[operator] = translation
        return operator

    return register_operator


def _get_first_shape(first: Tensor, *_: object) -> Sequence[Any]:
    return first.shape


def _transpose_matrices(x: Any) -> Any:
    rank = len(x.shape)
    return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


@register_operator("Tensor x, Tensor weight, Tensor? bias", lambda x, w, _: (*x.shape[:-1], len(w)))
def _apply_affine(x: Any, weight: Any, bias: Any = None) -> Any:
    """Gemm reads the weight as it is stored; MatMul would need a transposed copy."""
    outputs, width = weight.shape
    flat = op.Gemm(op.Reshape(x, [-1, width]), weight, bias, transB=True)
    return op.Reshape(
        flat, op.Concat(op.Shape(x, end=-1), op.Constant(value_ints=[outputs]), axis=0)
    )


@register_operator("Tensor a, Tensor b", lambda a, b: (*a.shape[:-1], b.shape[-1]))
def _multiply_matrices(a: Any, b: Any) -> Any:
    return op.MatMul(a, b)


@register_operator("Tensor a, Tensor b", lambda a, b: (*a.shape[:-1], b.shape[-2]))
def _multiply_transposed_right(a: Any, b: Any) -> Any:
    return op.MatMul(a, _transpose_matrices(b))


@register_operator("Tensor a, Tensor b", lambda a, b: (*a.shape[:-2], a.shape[-1], b.shape[-1]))
def _multiply_transposed_left(a: Any, b: Any) -> Any:
    return op.MatMul(_transpose_matrices(a), b)


@register_operator("Tensor gradient, Tensor output, int axis", _get_first_shape)
def _compute_softmax_gradient(gradient: Any, output: Any, axis: int) -> Any:
    return op.Mul(output, op.Sub(gradient, op.ReduceSum(op.Mul(gradient, output), [axis])))


@register_operator(
    "Tensor gradient, Tensor x, Tensor mean, Tensor scale, int rank", _get_first_shape
)
def _compute_norm_gradient(gradient: Any, x: Any, mean: Any, scale: Any, rank: int) -> Any:
    """`scale` is one over the standard deviation."""
    axes, centered = list(range(-rank, 0)), op.Sub(x, mean)
    projection = op.Mul(op.ReduceMean(op.Mul(gradient, centered), axes), op.Mul(scale, scale))
    demeaned = op.Sub(gradient, op.ReduceMean(gradient, axes))
    return op.Mul(op.Sub(demeaned, op.Mul(centered, projection)), scale)


@register_operator("Tensor gradient, Tensor x", _get_first_shape)
def _compute_gelu_gradient(gradient: Any, x: Any) -> Any:
    """With u = x / sqrt(2), the derivative is (1 + erf(u)) / 2 + u exp(-u^2) / sqrt(pi)."""
    u = op.Mul(x, math.sqrt(0.5))
    gaussian = op.Exp(op.Sub(-math.log(math.pi) / 2, op.Mul(u, u)))
    # On [-1, 1] HardSigmoid is (1 + y) / 2, in one pass over memory.
    step = op.HardSigmoid(op.Erf(u), alpha=0.5, beta=0.5)
    return op.Mul(gradient, op.Add(step, op.Mul(u, gaussian)))


@register_operator("Tensor gradient, Tensor weight, int[] padding, int groups", _get_first_shape)
def _compute_conv_gradient(gradient: Any, weight: Any, padding: Sequence[int], groups: int) -> Any:
    """The input gradient of a size-preserving depthwise convolution, by a flipped kernel.

    ConvTranspose is equivalent, but ONNX Runtime runs that one channel at a time.
    """
    axes = list(range(2, len(weight.shape)))
    flipped = op.Slice(weight, [-1] * len(axes), [-(2**31)] * len(axes), axes, [-1] * len(axes))
    return op.Conv(gradient, flipped, pads=[*padding, *padding], group=groups)


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, output_mask = options
    keeps_size = [2 * side + 1 for side in padding] == list(weight.shape[2:])
    depthwise = len(weight) == groups and weight.shape[1] == 1
    if (
        transposed
        or any(output_mask[1:])
        or not (keeps_size and depthwise and {*stride, *dilation} == {1})
    ):
        return NotImplemented
    return _compute_conv_gradient(gradient, weight, padding, groups), None, None


def _softmax_backward(gradient: Tensor, output: Tensor, axis: int, _: torch.dtype) -> Any:
    return _compute_softmax_gradient(gradient, output, axis)


def _norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> tuple[Tensor, None, None]:
    weighted = gradient if weight is None else gradient * weight
    return _compute_norm_gradient(weighted, x, mean, scale, len(shape)), None, None


def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Any:
    # NotImplemented leaves it to torch's own decomposition.
    return _compute_gelu_gradient(gradient, x) if approximate == "none" else NotImplemented


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._softmax_backward_data.default: _softmax_backward,
    aten.native_layer_norm_backward.default: _norm_backward,
    aten.gelu_backward.default: _gelu_backward,
    aten.convolution_backward.default: _convolution_backward,
    aten.detach.default: lambda x: x,
}


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.weight = weight
        return _apply_affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None, None]:
        return _multiply_matrices(gradient, ctx.weight), None, None


class _Attention(torch.autograd.Function):
    """softmax(query key' + bias) value. torch's fused backward pass has no ONNX form."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Any:
        scores = _multiply_transposed_right(query, key)
        weights = (scores if bias is None else scores + bias).softmax(-1)
        ctx.saved = query, key, value, weights
        return _multiply_matrices(weights, value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        query, key, value, weights = ctx.saved
        scores = _compute_softmax_gradient(_multiply_transposed_right(gradient, value), weights, -1)
        # Unused gradients are dropped from the trace.
        key_grad, value_grad = (
            _multiply_transposed_left(scores, query),
            _multiply_transposed_left(weights, gradient),
        )
        return (
            _multiply_matrices(scores, key),
            key_grad,
            value_grad,
            scores if ctx.needs_input_grad[3] else None,
        )


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or weight.requires_grad or (bias is not None and bias.requires_grad):
        return nn.functional.linear(input, weight, bias)
    return cast(Any, _FrozenLinear).apply(input, weight, bias)


def _apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if is_causal:
        attn_mask = torch.arange(key.shape[-2]) <= torch.arange(query.shape[-2])[:, None]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, _MASKED_LOGIT)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return cast(Any, _Attention).apply(query * scale, key, value, attn_mask)


class OperatorOverrides(TorchFunctionMode):
    """Replaces linear layers, attention and the functions in `overrides` while it is active."""

    def __init__(self, overrides: Mapping[Any, Callable[..., Any]]) -> None:
        self._overrides = {**_OVERRIDES, **overrides}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self._overrides.get(func, func)(*args, **kwargs or {})


_OVERRIDES: dict[Any, Callable[..., Any]] = {
    nn.functional.linear: apply_linear,
    nn.functional.scaled_dot_product_attention: _apply_attention,
}
