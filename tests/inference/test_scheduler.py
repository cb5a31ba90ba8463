import random
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from askwhy import Overloaded
from askwhy_server.inference.backends.base import BatchLimits
from askwhy_server.inference.batch import Operation, Row
from askwhy_server.inference.scheduler import LINGER_SECONDS, STARVATION_SECONDS, Request, Scheduler

BATCH_LIMITS = BatchLimits(max_batch_tokens=160, max_padding_ratio=1.2, round_width=2)
RUNNER = SimpleNamespace(
    backend=SimpleNamespace(batch_limits=BATCH_LIMITS), get_batch_key=lambda row: row.operation
)


def build_request(labels, token_count=10, is_background=False, arrival_time=0):
    """Return a request with one row for each of `labels`. A row's `inputs` holds its label."""
    rows = [Row(Operation.PREDICT, label, np.ones(token_count, bool)) for label in labels]
    return Request(RUNNER, rows, arrival_time, is_background)


def create_scheduler(*requests, max_queued_rows=1000):
    scheduler = Scheduler(max_queued_rows)
    for request in requests:
        scheduler.add(request, now=0)
    return scheduler


def drain_scheduler(scheduler, now=0):
    """Schedule batches until none is due at `now`, and return each batch's row labels, joined."""
    batches = []
    while batch := scheduler.schedule(now):
        batches.append("".join(request.rows[index].inputs for request, index in batch))
        scheduler.record_completion(batch[0][0].is_background, start_time=now, now=now)
    return batches


def test_requests_share_a_batch_up_to_max_batch_tokens():
    scheduler = create_scheduler(build_request("abcdefghij"), build_request("0123456789"))
    assert drain_scheduler(scheduler) == ["abcdefghij012345", "6789"]


def test_rows_are_batched_by_length_and_an_oversized_row_runs_alone():
    token_counts = {"a": 10, "b": 60, "c": 12, "d": 500}
    scheduler = create_scheduler(*map(build_request, token_counts, token_counts.values()))
    assert drain_scheduler(scheduler) == ["ac", "b", "d"]


def test_cancelled_request_is_not_scheduled():
    scheduler = create_scheduler(cancelled_request := build_request("ab"), build_request("cd"))
    cancelled_request.future.cancel()
    assert drain_scheduler(scheduler) == ["cd"]


def test_full_background_queue_rejects_only_background_requests():
    scheduler = create_scheduler(build_request("abc", is_background=True), max_queued_rows=3)
    with pytest.raises(Overloaded):
        scheduler.add(build_request("d", is_background=True), now=0)
    scheduler.add(build_request("e"), now=0)
    assert drain_scheduler(scheduler) == ["e", "abc"]


def test_request_larger_than_the_queue_passes_through_a_window():
    scheduler = create_scheduler(build_request("xy"), max_queued_rows=8)
    scheduler.add(build_request("abcdefghijk", arrival_time=1), now=0)
    assert scheduler.count_rows() == 6
    for rejected_labels in ("123", "123456789"):
        with pytest.raises(Overloaded):
            scheduler.add(build_request(rejected_labels), now=0)
    scheduler.add(build_request("zz", arrival_time=2), now=0)
    assert scheduler.count_rows() == 8
    assert drain_scheduler(scheduler) == ["xyabcdzz", "efgh", "ijk"]


def test_only_one_request_at_a_time_exceeds_the_queue():
    scheduler = create_scheduler(first := build_request("a" * 9), max_queued_rows=8)
    with pytest.raises(Overloaded):
        scheduler.add(build_request("b" * 9), now=0)
    first.future.cancel()
    scheduler.add(build_request("b" * 9), now=0)
    assert "".join(drain_scheduler(scheduler)) == "b" * 9


@pytest.mark.parametrize("seed", range(20))
def test_queue_never_exceeds_its_capacity_and_completes_every_admitted_request(seed):
    rng, admitted, executing = random.Random(seed), [], []
    scheduler = Scheduler(capacity := rng.randint(1, 30))
    for step in range(600):
        if step < 60:
            with suppress(Overloaded):
                scheduler.add(request := build_request("a" * rng.randint(1, 40)), now=0)
                admitted.append(request)
        for request, index in executing:
            if rng.random() < 0.3:  # An unfinished generation returns to the queue.
                scheduler.resume_row(request, index, request.rows[index])
                continue
            request.outputs[index] = None
            if not request.count_unfinished_rows():
                request.future.set_result([])
        assert scheduler.count_rows() <= capacity
        executing = scheduler.schedule(now=0)
    assert len(admitted) > 1
    assert all(request.future.done() for request in admitted)


@pytest.mark.parametrize(("now", "expected_order"), [(0, "xyab"), (STARVATION_SECONDS, "axyb")])
def test_background_rows_get_one_batch_after_the_starvation_timeout(now, expected_order):
    background_request = build_request("ab", 100, is_background=True)
    scheduler = create_scheduler(background_request, build_request("xy", 100))
    assert drain_scheduler(scheduler, now) == list(expected_order)


def test_background_rows_wait_for_the_linger_time_after_an_interactive_batch():
    scheduler = create_scheduler(build_request("a", is_background=True), build_request("x"))
    scheduler.record_completion(is_background=True, start_time=-1, now=0)
    assert drain_scheduler(scheduler, now=0) == ["x"]
    assert drain_scheduler(scheduler, now=LINGER_SECONDS) == ["a"]


def test_oldest_request_runs_first_and_is_preempted_after_its_quantum():
    newer_request = build_request("z", 100, arrival_time=2)
    scheduler = create_scheduler(newer_request, build_request("a" * 12, 100, arrival_time=1))
    assert drain_scheduler(scheduler, now=3) == list("a" * 8 + "z" + "a" * 4)
