"""The one thread that drives the device: it schedules a batch, executes it and stores outputs."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from typing import Protocol

from askwhy_server.inference.backends.threads import release_openmp_threads
from askwhy_server.inference.batch import Row
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.inference.scheduler import LINGER_SECONDS, Request, ScheduledRow, Scheduler


class BatchObserver(Protocol):
    def record_batch(self, runner: ModelRunner, rows: Sequence[Row], seconds: float) -> None: ...


class Worker:
    """Executes batches on one thread. It queues up to `max_queued_rows` and notifies `observer`."""

    def __init__(self, max_queued_rows: int, observer: BatchObserver) -> None:
        self._scheduler, self._observer = Scheduler(max_queued_rows), observer
        self._condition = threading.Condition()
        self._is_closed = False
        self._batch_start_time: float | None = None
        self._thread = threading.Thread(target=self._run_loop, name="askwhy-device", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> None:
        """Queue `request`, or raise `Overloaded`."""
        with self._condition:
            self._scheduler.add(request, time.monotonic())
            self._condition.notify()

    def count_queued_rows(self) -> int:
        with self._condition:
            return self._scheduler.count_rows()

    def get_busy_seconds(self) -> float:
        """The time that the running batch has taken so far; 0 when idle."""
        start_time = self._batch_start_time
        return 0.0 if start_time is None else time.monotonic() - start_time

    def close(self, timeout_seconds: float) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        self._thread.join(timeout_seconds)

    def _run_loop(self) -> None:
        while batch := self._wait_for_batch():
            self._batch_start_time = start_time = time.monotonic()
            self._execute(batch)
            self._batch_start_time, is_background = None, batch[0][0].is_background
            with self._condition:
                self._scheduler.record_completion(is_background, start_time, time.monotonic())

    def _wait_for_batch(self) -> list[ScheduledRow]:
        """Empty once the worker is closed."""
        with self._condition:
            while not self._is_closed:
                if batch := self._scheduler.schedule(now := time.monotonic()):
                    return batch
                if self._scheduler.count_rows():
                    self._condition.wait(self._scheduler.linger_deadline - now)
                elif not self._condition.wait_for(self._should_wake, LINGER_SECONDS):
                    release_openmp_threads()  # The caller of `local()` may run torch too.
                    self._condition.wait_for(self._should_wake)
        return []

    def _should_wake(self) -> bool:
        return self._is_closed or self._scheduler.count_rows() > 0

    def _execute(self, batch: list[ScheduledRow]) -> None:
        """Bisect a batch that fails, for lack of memory or otherwise, down to the failing row."""
        if not (batch := [(request, i) for request, i in batch if not request.future.done()]):
            return
        runner, rows = batch[0][0].runner, [request.rows[index] for request, index in batch]
        start_time = time.monotonic()
        try:
            outputs = list(zip(batch, runner.execute(rows), strict=True))
        except Exception as error:
            if len(batch) == 1:
                with suppress(InvalidStateError):  # The caller may cancel at any time.
                    batch[0][0].future.set_exception(error)
                return
        else:
            self._observer.record_batch(runner, rows, time.monotonic() - start_time)
            for (request, index), output in outputs:
                if isinstance(output, Row):
                    with self._condition:
                        self._scheduler.resume_row(request, index, output)
                    continue
                request.outputs[index] = output
                if len(request.outputs) == len(request.rows):
                    with suppress(InvalidStateError):
                        request.future.set_result([v for _, v in sorted(request.outputs.items())])
            return
        # Outside the handler, so that the failed attempt's tensors are freed first.
        self._execute(batch[: len(batch) // 2])
        self._execute(batch[len(batch) // 2 :])
