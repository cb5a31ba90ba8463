"""Decides which rows run next. It does no tensor work, and its caller does the locking.

There is no batching timer: a batch is formed from what arrived while the device was busy.
A generation is scheduled one step at a time, so that requests can join and leave (continuous
batching). Scheduling removes rows from their queue, so several batches may be in flight.
"""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from askwhy.errors import Overloaded
from askwhy_server.inference.batch import Row
from askwhy_server.inference.runner import ModelRunner

# An explanation is a series of requests. After an interactive batch the device waits this long for
# the next request, which would otherwise queue behind a background batch.
LINGER_SECONDS = 0.03
# Background rows that have waited this long get one batch, whatever else is queued.
STARVATION_SECONDS = 2.0
# After this many batches a request moves to the back of its queue.
QUANTUM_BATCHES = 8
# This many padding tokens cost less than a second batch.
_FREE_PADDING_TOKENS = 8
_LOOKAHEAD_ROWS = 256


@dataclass(eq=False)
class Request:
    """The rows of one call. `future` resolves to one output a row."""

    runner: ModelRunner
    rows: list[Row]
    arrival_time: float
    """When the caller's work began, on the monotonic clock. The oldest request runs first."""
    is_background: bool = False
    future: Future[list[Any]] = field(default_factory=Future)
    outputs: dict[int, Any] = field(default_factory=dict)
    batch_count: int = 0
    pending_indices: deque[int] = field(init=False)
    window_size: int = field(init=False)
    """How many rows are in the queue at a time. The others enter it as these complete."""

    def __post_init__(self) -> None:
        self.rows = list(self.rows)
        # Longest first, so that adjacent rows need little padding.
        indices = sorted(range(len(self.rows)), key=lambda index: -self.rows[index].token_count)
        self.pending_indices, self.window_size = deque(indices), len(indices)

    def count_unfinished_rows(self) -> int:
        return len(self.rows) - len(self.outputs)


type ScheduledRow = tuple[Request, int]


class Scheduler:
    """Interactive and background requests have a queue each, of at most `max_queued_rows`."""

    def __init__(self, max_queued_rows: int) -> None:
        self._interactive, self._background = _Queue(max_queued_rows), _Queue(max_queued_rows)
        self._linger_seconds = self._background_deadline = 0.0
        self.linger_deadline = 0.0
        """Until then, background rows wait even if no other row is queued."""

    def add(self, request: Request, now: float) -> None:
        queue = self._background if request.is_background else self._interactive
        was_empty = not queue.count_rows()
        queue.admit_request(request)
        if request.is_background and was_empty:
            self._background_deadline = now + STARVATION_SECONDS

    def resume_row(self, request: Request, index: int, row: Row) -> None:
        """Queue the next step of a generation, ahead of its request's other rows."""
        queue = self._background if request.is_background else self._interactive
        request.rows[index] = row
        request.pending_indices.appendleft(index)
        if request not in queue.requests:
            queue.requests.append(request)

    def count_rows(self) -> int:
        return self._interactive.count_rows() + self._background.count_rows()

    def schedule(self, now: float) -> list[ScheduledRow]:
        """The next batch. Empty if no row is due."""
        interactive_count = self._interactive.count_rows()
        is_idle = not interactive_count and now >= self.linger_deadline
        if self._background.count_rows() and (is_idle or now >= self._background_deadline):
            return self._background.pop_batch(now)
        return self._interactive.pop_batch(now) if interactive_count else []

    def record_completion(self, is_background: bool, start_time: float, now: float) -> None:
        if is_background:
            self._background_deadline = now + STARVATION_SECONDS
            # Lingering must not cost more than the background batch that it avoids.
            self._linger_seconds = min(LINGER_SECONDS, now - start_time)
        else:
            self.linger_deadline = now + self._linger_seconds


class _Queue:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._admitted: list[Request] = []  # Includes those whose rows are all executing.
        self.requests: list[Request] = []

    def admit_request(self, request: Request) -> None:
        """Reserve capacity for `request` until its rows finish, or raise `Overloaded`.

        One request at a time may have more rows than fit. It passes through a window of half the
        capacity, so that it needs no empty queue and leaves capacity for other callers.
        """
        sizes = [(other.count_unfinished_rows(), other.window_size) for other in self._admitted]
        free_count = self._capacity - sum(map(min, sizes))
        if len(request.rows) > free_count:
            request.window_size = max(1, self._capacity // 2)
            if request.window_size > free_count or any(rows > window for rows, window in sizes):
                raise Overloaded("the model's queue is full; try again later or add replicas")
        self._admitted.append(request)
        self.requests.append(request)

    def count_rows(self) -> int:
        """Count the pending rows, after dropping failed and cancelled requests."""
        self.requests = [r for r in self.requests if r.pending_indices and not r.future.done()]
        self._admitted = [request for request in self._admitted if not request.future.done()]
        return sum(min(len(r.pending_indices), r.window_size) for r in self.requests)

    def pop_batch(self, now: float) -> list[ScheduledRow]:
        """The oldest request's next row, and as many compatible rows as fit beside it."""
        self.requests.sort(key=lambda request: request.arrival_time)
        oldest = self.requests[0]
        first_row, limits = (
            oldest.rows[oldest.pending_indices[0]],
            oldest.runner.backend.batch_limits,
        )
        shortest = longest = first_row.length
        batch_key, context_cost = oldest.runner.get_batch_key(first_row), 0
        same_model = (request for request in self.requests if request.runner is oldest.runner)
        candidates = ((r, i) for r in same_model for i in islice(r.pending_indices, r.window_size))
        batch: list[ScheduledRow] = []
        for request, index in list(islice(candidates, _LOOKAHEAD_ROWS)):
            row = request.rows[index]
            low, high = min(shortest, row.length), max(longest, row.length)
            if not batch or (
                (len(batch) + 1) * high + context_cost + row.context_cost <= limits.max_batch_tokens
                and high + row.context_cost
                <= (low + row.context_cost) * limits.max_padding_ratio + _FREE_PADDING_TOKENS
                and oldest.runner.get_batch_key(row) == batch_key
            ):
                shortest, longest, context_cost = low, high, context_cost + row.context_cost
                request.pending_indices.remove(index)
                batch.append((request, index))
        oldest.batch_count += 1
        if oldest.batch_count % QUANTUM_BATCHES == 0:
            oldest.arrival_time = now
        return batch
