"""Loads each step's batch as a deterministic function of the seed, the step and the rank."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from askwhy.errors import InvalidInput
from askwhy_server.training.distributed import DistributedContext
from askwhy_server.training.task import Batch, TrainingTask


def create_dataloader(
    task: TrainingTask, seed: int, first_step: int, distributed: DistributedContext
) -> DataLoader[tuple[int, Batch, float]]:
    """Create a loader of (step, this rank's shard of the batch, its loss weight) on the CPU."""
    dataset, use_cuda = _ShardDataset(task, seed, distributed), distributed.device.type == "cuda"
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=itertools.islice(
            enumerate(_generate_batches(task, seed)), first_step, task.step_count
        ),
        collate_fn=lambda sample: sample,
        num_workers=min(4, os.cpu_count() or 1) if use_cuda else 0,
        multiprocessing_context="fork" if use_cuda else None,
        pin_memory=use_cuda,
    )


def _generate_batches(task: TrainingTask, seed: int) -> Iterator[Sequence[Any]]:
    for epoch in itertools.count():
        batches = task.sample_batches(epoch, np.random.default_rng([seed, 0, epoch]))
        if not len(batches):
            raise InvalidInput("the data has no question that this network can train on")
        yield from batches


class _ShardDataset(Dataset[tuple[int, Batch, float]]):
    """A map-style dataset indexed by a step and the example keys of its whole batch."""

    def __init__(self, task: TrainingTask, seed: int, distributed: DistributedContext) -> None:
        self._task, self._seed, self._distributed = task, seed, distributed

    def __getitem__(self, index: tuple[int, Sequence[Any]]) -> tuple[int, Batch, float]:
        (step, keys), rank, world_size = index, self._distributed.rank, self._distributed.world_size
        start, end = len(keys) * rank // world_size, len(keys) * (rank + 1) // world_size
        rng = np.random.default_rng([self._seed, 1, step, rank])
        # A rank with an empty shard must join the all-reduce, so it loads one example at weight 0.
        batch = self._task.load_batch(keys[start : max(end, start + 1)], step, rng)
        return step, batch, (end - start) * world_size / len(keys)
