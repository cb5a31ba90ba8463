"""Runs a network with torch, in float32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import xxhash
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from askwhy_server.inference.backends.base import BatchLimits
from askwhy_server.inference.backends.devices import CPU, get_batch_limits
from askwhy_server.inference.batch import map_tensors
from askwhy_server.inference.network import Network

# cuDNN's attention is excluded: it builds a plan for each new shape, and shapes rarely repeat.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def compute_weights_digest(network: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in network.state_dict().items():
        digest.update(f"{name} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


class TorchBackend:
    """Freezes `network` and moves it to `device`. `cpu_limits` overrides a CPU's batch limits."""

    is_exported, log_prob_noise = False, 0.0

    def __init__(
        self, network: Network, device: torch.device = CPU, cpu_limits: BatchLimits | None = None
    ) -> None:
        self.weights_digest = compute_weights_digest(network)
        self.network = network.eval().requires_grad_(False).to(device)
        self.device, self.runtime = device, f"torch {device.type} float32"
        self.batch_limits = get_batch_limits(device, network, cpu_limits)
        self._is_recurrent = any(isinstance(module, nn.RNNBase) for module in network.modules())

    def run[Inputs, Outputs: tuple[Any, ...]](
        self, graph: Callable[[Any, Inputs], Outputs], inputs: Inputs
    ) -> Outputs:
        if self.device != CPU:
            inputs = map_tensors(inputs, lambda _, tensor: tensor.to(self.device))
        # Not inference_mode, whose tensors could not be saved for a later backward pass.
        with torch.no_grad(), self._select_kernels():
            return graph(self.network, inputs)

    @contextmanager
    def _select_kernels(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
                # Switching to autograd's own thread would only add latency.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.batch_limits.uses_one_thread and (thread_count := torch.get_num_threads()) > 1:
                torch.set_num_threads(1)
                stack.callback(torch.set_num_threads, thread_count)
            if self._is_recurrent:  # cuDNN differentiates an RNN only in training mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield
