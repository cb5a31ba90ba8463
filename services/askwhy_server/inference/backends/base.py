"""The backend interface. A backend runs any adapter's network and depends on no adapter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class BatchLimits:
    """The batch sizes that are efficient on a device."""

    max_batch_tokens: int
    """Including padding."""
    max_padding_ratio: float
    """The greatest ratio of two rows' lengths in one batch."""
    round_width: int
    """How many integration steps cost about as much as one."""
    uses_one_thread: bool = False
    """The operations are too small to share between threads, and the server needs the others."""
    encoding_cache_bytes: int = 384 * 2**20
    """The memory for contexts' encodings, such as KV caches."""


class Backend(Protocol):
    runtime: str
    """The backend, device and precision, such as "torch cpu float32"."""
    weights_digest: str
    batch_limits: BatchLimits
    log_prob_noise: float
    """The typical rounding error of a log probability along the path, in nats."""
    is_exported: bool
    """It runs traced graphs, and not the network's code."""

    def run[Inputs, Outputs: tuple[Any, ...]](
        self, graph: Callable[[Any, Inputs], Outputs], inputs: Inputs
    ) -> Outputs:
        """Run `graph` on the backend's network. Its outputs stay on the device."""
