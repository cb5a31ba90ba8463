"""A float32 network with a GPU's optimizations: float16 gradients and CUDA graphs.

Predictions and encodings stay in float32, so that no optimization changes an answer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from askwhy_server.inference.backends import mixed_precision
from askwhy_server.inference.backends.cuda_graphs import BucketedGraph, GraphCapturer
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.batch import AnyBatch
from askwhy_server.inference.network import Graph, Padding, compute_gradients


class CudaBackend:
    is_exported = False

    def __init__(self, eager: TorchBackend, use_float16: bool = False) -> None:
        self.eager, self.use_float16 = eager, use_float16
        self.weights_digest, self.batch_limits = eager.weights_digest, eager.batch_limits
        self.runtime = f"torch {eager.device.type} {'float16' if use_float16 else 'float32'}"
        noise = mixed_precision.LOG_PROB_NOISE[torch.float16] * eager.network.relative_noise
        self.log_prob_noise = noise if use_float16 else 0.0
        self.captured_graphs: dict[Graph, BucketedGraph] = {}
        self.retried_row_count = 0

    def capture_graph(
        self, graph: Graph, example: AnyBatch, padding: Padding, capturer: GraphCapturer
    ) -> None:
        """Capture `graph` for every bucket that is at least as long as `example`."""
        forward = partial(self._run_eager, graph)
        device = self.eager.device
        self.captured_graphs[graph] = BucketedGraph(forward, example, padding, device, capturer)

    def run[Inputs, Outputs: tuple[Any, ...]](
        self, graph: Callable[[Any, Inputs], Outputs], inputs: Inputs
    ) -> Outputs:
        captured, batch = self.captured_graphs.get(graph), cast(Any, inputs)
        outputs = (captured.replay_step(batch) if captured else None) or self._run_eager(
            graph, inputs
        )
        if self._runs_in_float16(graph):
            self._retry_in_float32(batch, *outputs)
        return cast(Outputs, outputs)

    def _runs_in_float16(self, graph: Graph) -> bool:
        return self.use_float16 and graph is compute_gradients

    def _run_eager(self, graph: Graph, inputs: Any) -> tuple[Any, ...]:
        if self._runs_in_float16(graph):
            return self.eager.run(mixed_precision.compute_half_gradients, inputs)
        return self.eager.run(graph, inputs)

    def _retry_in_float32(self, batch: AnyBatch, log_probs: Tensor, gradients: Tensor) -> None:
        """Overwrite the outputs of the rows that overflowed."""
        overflowed = mixed_precision.find_overflowed_rows(log_probs, gradients)
        if count := int(overflowed.sum()):
            self.retried_row_count += count
            # The whole batch, since the rows of several contexts are grouped by position.
            exact_log_probs, exact_gradients = self.eager.run(compute_gradients, batch)
            log_probs[overflowed] = exact_log_probs[overflowed]
            gradients[overflowed] = exact_gradients[overflowed]
