"""The error policy of bulk work: which failures to retry, and which concern only one input."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from functools import partial
from threading import Event

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from askwhy.errors import (
    AskwhyError,
    InfrastructureError,
    InternalError,
    InvalidInput,
    ModelFailed,
    Overloaded,
    Unavailable,
    Unsupported,
)

BACKOFF_SECONDS = 0.25
"""The first delay. Each later one doubles, up to a minute."""
# The delays of 10 attempts total 124 seconds, which allows time for a replica to be replaced.
_OUTAGE_ATTEMPTS, _OTHER_ATTEMPTS = 10, 4
# The first failure of a type needs more repeats, since on a small file it may be the only one.
_REQUIRED_REPEATS, _FIRST_REQUIRED_REPEATS, _MAX_CALLS = 3, 8, 12

type InputFailure = tuple[Hashable, str]
"""Identifies an input that got no answer, and names the error's type."""


def is_input_error(error: BaseException) -> bool:
    """Return whether the model rejected or failed on one input, and may still answer others."""
    return isinstance(error, InvalidInput | ModelFailed) and not isinstance(error, Unsupported)


class RetryPolicy:
    """Repeats the failed calls of one evaluation or audit. It is thread-safe.

    An infrastructure error is retried with backoff. An input error is accepted only if it
    repeats, and only while no error of its type has disappeared on a retry: if calls fail at
    random, some also fail several times in a row. With `repeat_input_errors=False` an input error
    is accepted at once, as for a remote model, whose client has already retried each request.
    """

    def __init__(self, repeat_input_errors: bool = True) -> None:
        self._repeat_input_errors = repeat_input_errors
        self._cancelled = Event()
        self._transient_types: set[str] = set()
        self._persistent_types: set[str] = set()
        self._confirmed_failures: set[InputFailure] = set()

    def close(self) -> None:
        """Make every waiting and later call raise `CancelledError`."""
        self._cancelled.set()

    def call[T](
        self,
        operation: Callable[[], T],
        find_failures: Callable[[T], Iterable[InputFailure]] = lambda _: (),
    ) -> T:
        """Return the result of `operation`, or raise its last error.

        `find_failures` lists the inputs without an answer in a result that covers several.
        Raises `InternalError` if input errors are intermittent.
        """
        return self.confirm_failures(partial(self._retry_with_backoff, operation), find_failures)

    def confirm_failures[T](
        self,
        operation: Callable[[], T],
        find_failures: Callable[[T], Iterable[InputFailure]] = lambda _: (),
    ) -> T:
        """Like `call` without backoff, for a step of an operation that `call` already retries."""
        if not self._repeat_input_errors:
            return operation()
        previous_failures: set[InputFailure] = set()
        repeat_count = 0
        for _ in range(_MAX_CALLS):
            outcome: T | AskwhyError
            try:
                outcome = operation()
                failures = set(find_failures(outcome))
            except AskwhyError as error:
                if not is_input_error(error):
                    raise
                outcome, failures = error, {(operation, type(error).__name__)}
            self._transient_types.update(name for _, name in previous_failures - failures)
            repeat_count = repeat_count + 1 if failures == previous_failures else 1
            previous_failures = failures
            is_known_type = {name for _, name in failures} <= self._persistent_types
            required_count = _REQUIRED_REPEATS if is_known_type else _FIRST_REQUIRED_REPEATS
            if repeat_count >= required_count or failures <= self._confirmed_failures:
                self._confirmed_failures.update(failures)
                self._persistent_types.update(name for _, name in failures)
                if self._persistent_types & self._transient_types:
                    break
                if isinstance(outcome, AskwhyError):
                    raise outcome
                return outcome
        detail = f" ({outcome})" if isinstance(outcome, AskwhyError) else ""
        raise InternalError(
            f"the model fails intermittently, on inputs that it answers when asked again{detail}"
        )

    def _retry_with_backoff[T](self, operation: Callable[[], T]) -> T:
        self._wait_unless_cancelled(0)
        return Retrying(
            retry=retry_if_exception_type(InfrastructureError),
            wait=wait_exponential(multiplier=BACKOFF_SECONDS, max=60),
            stop=_should_stop,
            sleep=self._wait_unless_cancelled,
            reraise=True,
        )(operation)

    def _wait_unless_cancelled(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CancelledError


def _should_stop(state: RetryCallState) -> bool:
    is_outage = state.outcome and isinstance(state.outcome.exception(), Overloaded | Unavailable)
    return state.attempt_number >= (_OUTAGE_ATTEMPTS if is_outage else _OTHER_ATTEMPTS)
