"""The interface between a network and the training loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from askwhy_server.inference.backends.devices import CPU
from askwhy_server.storage.checkpoint import Checkpoint

type Batch = Any
"""Tensors in any nesting of dicts, lists and named tuples. Other leaves pass unchanged."""


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of one training run, apart from the network's settings."""

    data_path: Path
    """The training data file."""
    output_directory: Path
    """The output directory."""
    dev_path: Path | None = None
    """The development data file. By default, the task holds out some training contexts."""
    seed: int = 0
    device: torch.device = CPU
    initial_checkpoint: Checkpoint | None = None
    """The initial checkpoint. The task builds its network from the config; the loop loads it."""
    log: Callable[[str], None] = lambda _: None
    """Receives each progress message."""


class TrainingTask(nn.Module, ABC):
    """One network's data, loss, optimizer and learning rate schedule.

    The constructor validates all data. torch is seeded before it runs and before every step. Any
    other state that changes during training, such as a running mean, must be a registered buffer,
    so that a resumed run gives the same result.
    """

    network: nn.Module
    """Its `state_dict` is saved as the checkpoint's weights."""
    config: Any
    """Saved as the checkpoint's config: a dataclass, a msgspec struct or JSON data."""
    step_count: int
    """The total number of optimizer steps."""
    max_gradient_norm: float | None = None
    """The maximum global gradient norm. None disables clipping."""
    ema_decay: float | None = None
    """The decay of the weights' exponential moving average, which is then evaluated and saved."""
    use_cpu_bfloat16 = False
    """Use bfloat16 by default on a CPU that supports it. A GPU defaults to mixed precision."""
    save_float16 = False
    """Save the weights as float16."""
    evaluation_count = 10
    """The number of evenly spaced evaluations in a run. The last follows the final step."""

    @abstractmethod
    def sample_batches(self, epoch: int, rng: np.random.Generator) -> Sequence[Sequence[Any]]:
        """Return the batches of `epoch`, each a list of example keys that is sharded by rank."""

    @abstractmethod
    def load_batch(self, keys: Sequence[Any], step: int, rng: np.random.Generator) -> Batch:
        """Collate the examples with `keys` on the CPU. May run in a worker, so must be pure."""

    @abstractmethod
    def forward(self, batch: Batch, step: int) -> Mapping[str, Tensor]:
        """Return the mean `loss` of `batch`, and any other scalar metrics to report."""

    @abstractmethod
    def create_optimizer(self) -> torch.optim.Optimizer:
        """Create the optimizer, with each parameter group at its peak learning rate."""

    @abstractmethod
    def compute_dev_metrics(self, final: bool) -> Mapping[str, float]:
        """Compute development metrics. `network` is in evaluation mode on the job's device.

        Unless `final` is true, a subset of the development data suffices.
        """

    def compute_lr_multiplier(self, step: int) -> float:
        """Return the multiplier of the peak learning rates at zero-based `step`."""
        return compute_warmup_cosine(step, self.step_count)


def compute_warmup_cosine(step: int, step_count: int, warmup_fraction: float = 0.03) -> float:
    """Return the multiplier at `step`: linear warmup over `warmup_fraction`, times cosine decay."""
    warmup = min(1, (step + 1) / (warmup_fraction * step_count))
    return warmup * (1 + math.cos(math.pi * step / step_count)) / 2


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Copy every tensor in `batch` from the CPU to `device`."""
    if device.type == "cpu":
        return batch
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)
