import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from askwhy_server.inference.backends.base import BatchLimits
from askwhy_server.inference.batch import Operation, Row
from askwhy_server.inference.scheduler import Request
from askwhy_server.inference.worker import Worker

TIMEOUT_SECONDS = 60
FAILING_LABEL = "!"


class FakeRunner:
    """Returns and records each row's label. `execute` blocks until `may_proceed` is set."""

    backend = SimpleNamespace(
        batch_limits=BatchLimits(max_batch_tokens=160, max_padding_ratio=1.2, round_width=2)
    )

    def __init__(self):
        self.batches, self.has_started, self.may_proceed = [], threading.Event(), threading.Event()

    def get_batch_key(self, row):
        return row.operation

    def execute(self, rows):
        self.has_started.set()
        self.may_proceed.wait()
        self.batches.append(labels := [row.inputs for row in rows])
        if FAILING_LABEL in labels:
            raise MemoryError
        return labels


@contextmanager
def start_blocked_worker(runner):
    """Yield a function that submits labeled rows to a worker that is blocked in `runner`."""
    worker = Worker(1000, SimpleNamespace(record_batch=lambda *_: None))

    def submit_rows(labels, is_background=False):
        rows = [Row(Operation.PREDICT, label, np.ones(10, bool)) for label in labels]
        worker.submit(request := Request(runner, rows, 0, is_background))
        return request.future

    try:
        submit_rows(["blocking"])
        assert runner.has_started.wait(TIMEOUT_SECONDS)
        yield submit_rows
    finally:
        runner.may_proceed.set()
        worker.close(TIMEOUT_SECONDS)


def test_each_request_gets_its_outputs_in_order_across_batches():
    with start_blocked_worker(runner := FakeRunner()) as submit_rows:
        futures = [submit_rows(range(10)), submit_rows(range(10, 20))]
        runner.may_proceed.set()
        outputs = [future.result(TIMEOUT_SECONDS) for future in futures]
    assert outputs == [list(range(10)), list(range(10, 20))]
    assert runner.batches[1:] == [list(range(16)), list(range(16, 20))]


def test_failing_row_fails_only_its_request():
    with start_blocked_worker(runner := FakeRunner()) as submit_rows:
        first, failing, last = map(submit_rows, ["ab", ["c", FAILING_LABEL], "de"])
        runner.may_proceed.set()
        assert first.result(TIMEOUT_SECONDS) == ["a", "b"]
        assert isinstance(failing.exception(TIMEOUT_SECONDS), MemoryError)
        assert last.result(TIMEOUT_SECONDS) == ["d", "e"]


def test_cancelled_rows_are_not_executed_and_background_rows_run_last():
    with start_blocked_worker(runner := FakeRunner()) as submit_rows:
        submit_rows("ab").cancel()
        submit_rows("cd")
        runner.may_proceed.set()
        assert submit_rows("ef", is_background=True).result(TIMEOUT_SECONDS) == ["e", "f"]
    assert runner.batches[1:] == [["c", "d"], ["e", "f"]]
