"""Traces one graph into plain tensor operations, with dynamic axes.

ONNX has no backward pass, so the gradient is traced together with the forward pass. The weights
are inputs of the trace: no later step copies or folds them, and all graphs can share one file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from askwhy_server.inference.backends.onnx_format import flatten_inputs, get_input_name
from askwhy_server.inference.batch import AnyBatch, map_tensors
from askwhy_server.inference.network import Network, compute_alpha_derivatives, compute_gradients
from askwhy_server.loading.backend_validation import GraphCall
from askwhy_server.loading.onnx_export.operators import DECOMPOSITIONS, OperatorOverrides
from askwhy_server.loading.onnx_export.recurrent import run_lstm

# Tracing specializes on sizes of 0 and 1, and assumes that equal sizes are always equal.
_TRACED_SIZES = (7, 11, 13, 17, 19, 23, 29, 31)


@dataclass(frozen=True)
class Trace:
    module: fx.GraphModule
    """Takes `inputs` and then `weights`, by position."""
    inputs: dict[str, Tensor]
    dynamic_axes: dict[str, list[int]]
    weights: dict[str, Tensor]


def trace_graph(network: Network, calls: Sequence[GraphCall]) -> Trace:
    """`calls` are all the recorded calls of one graph."""
    inputs, dynamic_axes = _build_example_inputs(calls)
    wrapper = _GraphWrapper(network, calls[0])
    weights = {k: v.detach() for k, v in (*wrapper.named_parameters(), *wrapper.named_buffers())}

    def run_functionally(*tensors: Tensor) -> Any:
        named_inputs = dict(zip(inputs, tensors, strict=False))
        state = dict(zip(weights, tensors[len(inputs) :], strict=True))
        with OperatorOverrides({torch.lstm: run_lstm}):
            return torch.func.functional_call(wrapper, state, (named_inputs,))

    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    fakes = [_make_fake(mode, tensor, dynamic_axes[name]) for name, tensor in inputs.items()]
    fakes += [_make_fake(mode, tensor, []) for tensor in weights.values()]
    module = make_fx(run_functionally, DECOMPOSITIONS, tracing_mode="symbolic")(*fakes)
    module.graph.eliminate_dead_code()
    placeholders = module.graph.find_nodes(op="placeholder")[len(inputs) :]
    for name, placeholder in zip(list(weights), placeholders, strict=True):
        if not placeholder.users:
            module.graph.erase_node(placeholder)
            del weights[name]
    module.recompile()
    return Trace(module, inputs, dynamic_axes, weights)


class _GraphWrapper(nn.Module):
    def __init__(self, network: Network, call: GraphCall) -> None:
        super().__init__()
        self.network, self.call = network, call

    def forward(self, tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
        inputs = map_tensors(self.call.inputs, lambda name, _: tensors[get_input_name(name)])
        if self.call.graph is not compute_gradients:
            return tuple(self.call.graph(self.network, inputs))
        if (output_count := self.call.outputs[0].shape[1]) == 1:
            return compute_alpha_derivatives(self.network.compute_log_probs, inputs)
        return self._differentiate_repeated_rows(inputs, output_count)

    def _differentiate_repeated_rows(
        self, batch: AnyBatch, output_count: int
    ) -> tuple[Tensor, ...]:
        """Repeats each row once an output: one backward pass for each takes minutes to trace."""

        def select_output(repeated: AnyBatch) -> Tensor:
            log_probs = self.network.compute_log_probs(repeated)
            return log_probs.gather(1, torch.arange(log_probs.shape[0])[:, None] % output_count)

        repeated = batch.map_rows(lambda _, tensor: tensor.repeat_interleave(output_count, 0))
        outputs = compute_alpha_derivatives(select_output, repeated)
        return tuple(output[:, 0].unflatten(0, (-1, output_count)) for output in outputs)


def _build_example_inputs(
    calls: Sequence[GraphCall],
) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """An axis is dynamic if `calls` differ in it. Axes that always agree share one size."""
    recorded = [flatten_inputs(call.inputs) for call in calls]
    traced_sizes: dict[tuple[int, ...], int] = {}
    inputs, dynamic_axes = {}, {}
    # The alphas get the largest size, since they may cover other features besides the tokens.
    alphas_name = get_input_name("alphas")
    for name, tensor in sorted(recorded[0].items(), key=lambda item: item[0] == alphas_name):
        axis_sizes = list(zip(*(tensors[name].shape for tensors in recorded), strict=True))
        dynamic_axes[name] = [axis for axis, sizes in enumerate(axis_sizes) if len(set(sizes)) > 1]
        for axis in dynamic_axes[name]:
            size = traced_sizes.setdefault(axis_sizes[axis], _TRACED_SIZES[len(traced_sizes)])
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        inputs[name] = tensor.clone(memory_format=torch.contiguous_format)
    return inputs, dynamic_axes


def _make_fake(mode: FakeTensorMode, tensor: Tensor, dynamic_axes: list[int]) -> Tensor:
    axes = [DimDynamic.DUCK if i in dynamic_axes else DimDynamic.STATIC for i in range(tensor.ndim)]
    return mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(axes))
