"""Tracks the progress of an audit or an evaluation, and passes it to a callback."""

from collections.abc import Callable
from threading import Lock
from typing import NamedTuple


class Progress(NamedTuple):
    """The argument of a progress callback. Work is counted in approximate predictions."""

    title: str
    """The current stage, such as "Attacking"."""
    completed: int
    """0 in the first call, which follows the loading of the model."""
    total: int
    """An estimate for this process, which can change between calls."""


ProgressCallback = Callable[[Progress], None]


class ProgressTracker:
    """Counts the work of all threads, and calls `callback` from one thread at a time."""

    def __init__(self, callback: ProgressCallback | None, remaining: int = 0) -> None:
        self._callback, self._lock = callback, Lock()
        self._completed, self.remaining = 0, remaining
        self.record_work("Starting", 0)

    def record_work(self, title: str, cost: int) -> None:
        """Record that `cost` units of work of the stage `title` are complete."""
        with self._lock:
            self._completed += cost
            self.remaining = max(0, self.remaining - cost)
            if self._callback:
                self._callback(Progress(title, self._completed, self._completed + self.remaining))
