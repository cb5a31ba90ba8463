"""Runs a network whose weights are stored in 16 bits, without a float32 copy of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from askwhy_server.inference.backends import mixed_precision
from askwhy_server.inference.backends.mixed_precision import HALF_DTYPES
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.network import Network, compute_gradients

_EXACT_LOGIT_COUNT = 16


class HalfWeightsBackend(TorchBackend):
    """Matrices and their products have `dtype`. Norms and the residual stream are float32."""

    def __init__(self, network: Network, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, device)
        vocabulary_sizes = {
            module.num_embeddings
            for module in network.modules()
            if isinstance(module, nn.Embedding) and module.num_embeddings >= _EXACT_LOGIT_COUNT
        }
        for module in network.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda _, __, output: output.float())
            if isinstance(module, nn.Linear) and module.out_features in vocabulary_sizes:
                module.register_forward_hook(_recompute_top_logits)
        self.convert_weights(dtype)

    def convert_weights(self, dtype: torch.dtype) -> None:
        """One tensor at a time. float16 holds a bfloat16 weight exactly from 8e-6 to 65,504."""
        for weight in self.network.parameters():
            if weight.dtype in HALF_DTYPES:
                weight.data = weight.data.to(dtype if weight.ndim > 1 else torch.float32)
        self.dtype, self.log_prob_noise = dtype, mixed_precision.LOG_PROB_NOISE[dtype]
        self.runtime = f"torch {self.device.type} {str(dtype).removeprefix('torch.')} weights"

    def run[Inputs, Outputs: tuple[Any, ...]](
        self, graph: Callable[[Any, Inputs], Outputs], inputs: Inputs
    ) -> Outputs:
        if cast(Any, graph) is compute_gradients:
            return cast(Outputs, self._compute_gradients(inputs))
        with mixed_precision.create_autocast(self.device, self.dtype):
            return super().run(graph, inputs)

    def _compute_gradients(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Rows that overflow take their gradients from a second pass without loss scaling."""
        graph = partial(mixed_precision.compute_half_gradients, dtype=self.dtype)
        log_probs, gradients = super().run(graph, batch)
        if (overflowed := mixed_precision.find_overflowed_rows(log_probs, gradients)).any():
            _, unscaled = super().run(partial(graph, loss_scale=1.0), batch)
            gradients[overflowed] = unscaled[overflowed]
        return log_probs, gradients


def _recompute_top_logits(head: nn.Linear, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Float32 logits whose largest are unrounded. Rounding those is half of the noise in F."""
    indices = logits.topk(_EXACT_LOGIT_COUNT).indices
    exact = (inputs[0][..., None, :].float() * head.weight[indices].float()).sum(-1)
    if head.bias is not None:
        exact = exact + head.bias[indices]
    return logits.float().scatter(-1, indices, exact)


def find_half_dtype(network: nn.Module) -> torch.dtype | None:
    """The 16-bit type of the weights of `network`, or None if they have none."""
    return next((w.dtype for w in network.parameters() if w.dtype in HALF_DTYPES), None)
