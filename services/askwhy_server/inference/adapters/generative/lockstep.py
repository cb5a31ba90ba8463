"""Decoding for models whose rows share one cache from their first step to their last."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from askwhy_server.inference.adapters.generative.decoding import Generation
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import Row


class LockstepBatch(ABC):
    """The rows of one prefill. They advance together, one scheduled step at a time."""

    def __init__(self, generations: list[Generation]) -> None:
        self.generations, self.step_count = generations, 0
        self._error: Exception | None = None

    @abstractmethod
    def run_step(self, backend: Backend) -> list[Generation]:
        """Append one token to each unfinished generation."""

    def start_decoding(self, backend: Backend) -> list[Generation | Row]:
        return decode_in_lockstep(
            backend, [LockstepState(self, row, 0) for row in range(len(self.generations))]
        )

    def advance_past(self, backend: Backend, step_count: int) -> None:
        if self._error:  # A failed step may have left the cache half updated.
            raise self._error
        if self.step_count == step_count:
            try:
                self.generations, self.step_count = self.run_step(backend), step_count + 1
            except Exception as error:
                self._error = error
                raise


class LockstepState(NamedTuple):
    batch: LockstepBatch
    row: int
    step_count: int


def decode_in_lockstep(backend: Backend, states: Sequence[LockstepState]) -> list[Generation | Row]:
    outputs: list[Generation | Row] = []
    for batch, row, step_count in states:
        batch.advance_past(backend, step_count)
        generation, state = batch.generations[row], LockstepState(batch, row, batch.step_count)
        outputs.append(generation if generation.is_finished else Row.for_decoding(state, id(batch)))
    return outputs
