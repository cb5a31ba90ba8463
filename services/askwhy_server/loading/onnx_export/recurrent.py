"""An LSTM of any length, as one ONNX Scan forward and one backward.

Tracing would unroll torch's LSTM at a single length, and ONNX's own gives no gradient. Only the
recurrence is inside the scans: what can be done for all steps at once is traced as usual.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from onnxscript import FLOAT, graph, opset18, script
from torch import Tensor

from askwhy_server.loading.onnx_export.operators import apply_linear, register_operator

op: Any = opset18  # torch inlines functions at this version, and only then converts the model.
Floats: Any = cast(Any, FLOAT)[...]
# onnxscript would take a nested function's return type for the outer one's, so those have none.


@script(default_opset=op)
def _scan_forward(projected: Floats, hidden: Floats, cell: Floats, weight: Floats) -> Floats:
    @graph()
    def run_step(h: Floats, c: Floats, step_input: Floats):  # type: ignore[no-untyped-def]
        i, f, g, o = op.Split(op.Gemm(h, weight, step_input, transB=1), axis=1, num_outputs=4)
        input_gate, forget_gate, candidate, output_gate = (
            op.Sigmoid(i),
            op.Sigmoid(f),
            op.Tanh(g),
            op.Sigmoid(o),
        )
        next_c = forget_gate * c + input_gate * candidate
        next_h = output_gate * op.Tanh(next_c)
        return (
            next_h,
            next_c,
            op.Concat(input_gate, forget_gate, candidate, output_gate, c, next_c, next_h, axis=1),
        )

    _h, _c, states = op.Scan(hidden, cell, projected, body=run_step, num_scan_inputs=1)
    return states


@script(default_opset=op)
def _scan_backward(factors: Floats, zeros: Floats, weight: Floats) -> Floats:
    @graph()
    def run_step(next_dh: Floats, next_dc: Floats, step_factors: Floats):  # type: ignore[no-untyped-def]
        output_grad, cell_grad, cell_factor, forget_gate, i, f, g, o = op.Split(
            step_factors, axis=1, num_outputs=8
        )
        dh = next_dh + output_grad
        dc = next_dc + cell_grad + dh * cell_factor
        gate_grads = op.Concat(dc * i, dc * f, dc * g, dh * o, axis=1)
        previous_dc = dc * forget_gate
        return (
            op.MatMul(gate_grads, weight),
            previous_dc,
            op.Concat(gate_grads, previous_dc, axis=1),
        )

    _h, _c, gradients = op.Scan(
        zeros,
        zeros,
        factors,
        body=run_step,
        num_scan_inputs=1,
        scan_input_directions=[1],
        scan_output_directions=[1],
    )
    return gradients


@register_operator(
    "Tensor projected, Tensor hidden, Tensor cell, Tensor weight",
    lambda projected, hidden, *_: (*projected.shape[:2], 7 * hidden.shape[1]),
)
def _compute_lstm_states(projected: Any, hidden: Any, cell: Any, weight: Any) -> Any:
    """[step, row, 7 x width]: the four gates, the previous and next cell, and the output."""
    return _scan_forward(projected, hidden, cell, weight)


@register_operator(
    "Tensor factors, Tensor zeros, Tensor weight",
    lambda factors, zeros, _: (*factors.shape[:2], 5 * zeros.shape[1]),
)
def _compute_lstm_gradients(factors: Any, zeros: Any, weight: Any) -> Any:
    """[step, row, 5 x width]: the gradients of the four gates' inputs and of the previous cell."""
    return _scan_backward(factors, zeros, weight)


class _Recurrence(torch.autograd.Function):
    """Outputs and cells [step, row, width], from the input's projection onto the gates."""

    @staticmethod
    def forward(ctx: Any, projected: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> Any:
        *gates, cells, outputs = _compute_lstm_states(projected, hidden, cell, weight).chunk(7, -1)
        ctx.saved = *gates, cells.tanh(), weight
        return outputs, cells

    @staticmethod
    def backward(ctx: Any, output_grads: Tensor, cell_grads: Tensor) -> tuple[Any, ...]:
        input_gate, forget_gate, candidate, output_gate, previous_cell, cell_tanh, weight = (
            ctx.saved
        )
        width = weight.shape[1]
        gate_factors = (
            candidate * input_gate * (1 - input_gate),
            previous_cell * forget_gate * (1 - forget_gate),
            input_gate * (1 - candidate * candidate),
            cell_tanh * output_gate * (1 - output_gate),
        )
        factors = torch.cat(
            [
                output_grads,
                cell_grads,
                output_gate * (1 - cell_tanh * cell_tanh),
                forget_gate,
                *gate_factors,
            ],
            -1,
        )
        gradients = _compute_lstm_gradients(factors, torch.zeros_like(forget_gate[0]), weight)
        gate_grads, cell_grad = gradients.split([4 * width, width], -1)
        return gate_grads, gate_grads[0] @ weight, cell_grad[0], None


def run_lstm(
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Replaces `torch.lstm`, which `nn.LSTM` calls."""
    if isinstance(state, Tensor) or len(weights) != layers * (4 if has_biases else 2):
        raise NotImplementedError("an LSTM that is packed, bidirectional or projected")
    x, final_states = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        count = len(weights) // layers
        input_weight, hidden_weight, *biases = weights[layer * count : (layer + 1) * count]
        projected = apply_linear(x, input_weight, torch.add(*biases) if biases else None)
        x, cells = cast(Any, _Recurrence).apply(
            projected, state[0][layer], state[1][layer], hidden_weight
        )
        final_states.append((x[-1], cells[-1]))
    hidden, cell = map(torch.stack, zip(*final_states, strict=True))
    return x.transpose(0, 1) if batch_first else x, hidden, cell
