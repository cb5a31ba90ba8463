from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event
from unittest.mock import Mock

import pytest

from askwhy.errors import (
    InternalError,
    InvalidInput,
    ModelFailed,
    Overloaded,
    TimedOut,
    Unauthenticated,
    Unavailable,
    Unsupported,
)
from askwhy_server.model_client import retries
from askwhy_server.model_client.retries import RetryPolicy


@pytest.fixture
def delays(monkeypatch):
    """Record the backoff delays instead of sleeping."""
    recorded_delays = []

    def record_delay(seconds):
        recorded_delays.extend([seconds] if seconds else [])

    monkeypatch.setattr(retries, "Event", lambda: Mock(wait=record_delay))
    return recorded_delays


def test_infrastructure_errors_are_retried(delays):
    errors = Overloaded("full"), InternalError("memory"), TimedOut("late")
    operation = Mock(side_effect=[*errors, "result"])
    assert (RetryPolicy().call(operation), delays) == ("result", [0.25, 0.5, 1])


@pytest.mark.parametrize(("error_type", "seconds"), [(Unavailable, 123.75), (InternalError, 1.75)])
def test_last_error_is_raised_after_backoff(delays, error_type, seconds):
    with pytest.raises(error_type, match="down"):
        RetryPolicy().call(Mock(side_effect=error_type("down")))
    assert sum(delays) == seconds


@pytest.mark.parametrize(
    ("error_type", "call_count"),
    [(InvalidInput, 8), (ModelFailed, 8), (Unsupported, 1), (Unauthenticated, 1)],
)
def test_other_errors_have_no_backoff(delays, error_type, call_count):
    with pytest.raises(error_type):
        RetryPolicy().call(operation := Mock(side_effect=error_type("invalid")))
    assert (delays, operation.call_count) == ([], call_count)


@pytest.mark.parametrize("is_transient_first", [False, True])
def test_error_that_both_repeats_and_disappears_is_infrastructure_failure(is_transient_first):
    policy = RetryPolicy()
    transient = Mock(side_effect=[ModelFailed("NaN"), "result"])
    persistent = Mock(side_effect=ModelFailed("NaN"))
    if is_transient_first:
        assert policy.call(transient) == "result"
    else:
        with pytest.raises(ModelFailed):
            policy.call(persistent)
    with pytest.raises(InternalError, match="intermittently"):
        policy.call(persistent if is_transient_first else transient)


def test_only_first_failure_of_a_type_needs_eight_repeats():
    assert RetryPolicy().call(Mock(side_effect=[*[InvalidInput("a")] * 7, "result"])) == "result"
    policy = RetryPolicy()
    for expected_call_count in (8, 3):
        with pytest.raises(InvalidInput):
            policy.call(operation := Mock(side_effect=InvalidInput("a")))
        assert operation.call_count == expected_call_count


def test_confirmed_failure_within_result_is_not_repeated():
    policy, operation = RetryPolicy(), Mock(return_value=[("", "ModelFailed")])
    for expected_call_count in (8, 9):
        policy.call(operation, find_failures=list)
        assert operation.call_count == expected_call_count


@pytest.mark.timeout(60)
def test_close_ends_backoff(monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 60)
    policy, was_called = RetryPolicy(), Event()

    def raise_unavailable():
        was_called.set()
        raise Unavailable("down")

    with ThreadPoolExecutor() as pool:
        future = pool.submit(policy.call, raise_unavailable)
        was_called.wait()
        policy.close()
    assert isinstance(future.exception(), CancelledError)
