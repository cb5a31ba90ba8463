"""The process group of a training run: a single process, or those that `torchrun` started."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

# This module binds the current process group as a default argument. If the first optimizer
# imported it after init_process_group(), the group would never be freed.
import torch.distributed.nn

from askwhy import DeviceWarning
from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.devices import choose_device
from askwhy_server.inference.config import ModelSettings

# Other ranks wait in a collective while one process caches a large dataset's image features.
_COLLECTIVE_TIMEOUT = timedelta(hours=24)


class _SilentExit(Exception):
    """Ends a process without a message, because local rank 0 reports the input error."""


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and ranks. The defaults describe a single process."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0

    @property
    def is_main_process(self) -> bool:
        """True for rank 0, the only process that reads and writes the run's files."""
        return self.rank == 0

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        """Call `function` in the main process, and return its result in every process."""
        return self._gather_results(function, self.is_main_process)[0]

    def run_in_stages[T](self, function: Callable[[], T]) -> T:
        """Call `function` in rank 0, then in each other local rank 0, then in all other ranks.

        A cache that `function` fills is thus computed once, on a shared or a per-node disk.
        """
        results: list[T] = []
        local_stage = 0 if self.is_main_process else 1 if self.local_rank == 0 else 2
        for stage in range(3):
            self._gather_results(lambda: results.append(function()), stage == local_stage)
        return results[0]

    def _gather_results[T](self, function: Callable[[], T], should_call: bool) -> list[T]:
        """Return the results of the ranks with `should_call`. An input error raises in all."""
        try:
            outcome: list[T] | InvalidInput = [function()] if should_call else []
        except InvalidInput as error:
            outcome = error
        outcomes, results = [outcome] * self.world_size, list[T]()
        if self.world_size > 1:
            dist.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, InvalidInput):
                raise outcome if self.local_rank == 0 else _SilentExit
            results += outcome
        return results


@contextmanager
def join_process_group(device_name: str) -> Iterator[DistributedContext]:
    """Select the device for `device_name`, and initialize the process group under torchrun.

    Drop every reference to a `DistributedDataParallel` before exiting, since it keeps the group
    alive. Gloo's threads end only when the group is freed, and one that is still releasing tensors
    at interpreter exit aborts the process.
    """
    device, fallback_reason = choose_device(ModelSettings(device=device_name))
    if fallback_reason:
        message = f"training runs on the CPU although this machine has a GPU: {fallback_reason}"
        warnings.warn(message, DeviceWarning, stacklevel=1)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    local_rank, use_cuda = int(os.environ["LOCAL_RANK"]), device.type == "cuda"
    if use_cuda:
        device, _ = choose_device(ModelSettings(device=f"cuda:{local_rank}"))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_cuda else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        with suppress(_SilentExit):
            yield DistributedContext(device, dist.get_rank(), dist.get_world_size(), local_rank)
    finally:
        dist.destroy_process_group()
