"""Samples production questions for monitoring, without waiting or raising in the caller."""

import logging
import random
import re
import threading
from collections.abc import Callable
from typing import Any, Protocol

from askwhy.channel import Metadata
from askwhy.limits import REQUEST_ID_HEADER, REQUEST_ID_PATTERN
from askwhy.requests import ExplainOptions, build_explain_request
from askwhy.v1.attribution_pb2 import ExplainRequest
from askwhy.v1.types_pb2 import TRAFFIC_MONITOR

MAX_PENDING_CALLS = 16
logger = logging.getLogger("askwhy")


class PendingCall(Protocol):
    """A `grpc.Future` or an `asyncio.Task`."""

    def add_done_callback(self, callback: Callable[[Any], None], /) -> None: ...


class TrafficSampler:
    """Sends sampled questions through `start_call`, dropping any beyond `MAX_PENDING_CALLS`."""

    def __init__(
        self, start_call: Callable[[ExplainRequest, Metadata], PendingCall], default_model: str
    ) -> None:
        self._start_call, self._default_model = start_call, default_model
        self._semaphore = threading.BoundedSemaphore(MAX_PENDING_CALLS)
        self._rng = random.Random()  # Leaves the application's global random state unchanged.

    def submit_question(
        self, question: str, sample_rate: float, request_id: object, options: ExplainOptions
    ) -> bool:
        """Send `question` with probability `sample_rate`, and return whether it was sent."""
        if not self._semaphore.acquire(blocking=False):
            return False
        try:
            if self._rng.random() < sample_rate:
                request = build_explain_request(question, options, self._default_model)
                request.traffic = TRAFFIC_MONITOR
                call = self._start_call(request, _build_metadata(request_id))
                call.add_done_callback(self._handle_completion)
                return True
        except Exception as error:
            logger.info("dropped a watched question: %s", error)
        self._semaphore.release()
        return False

    def _handle_completion(self, call: Any) -> None:
        self._semaphore.release()
        if not call.cancelled() and (error := call.exception()):
            logger.info("a watched question was not explained: %s", error)


def _build_metadata(request_id: object) -> Metadata:
    """An invalid `request_id` is left out, so that the question still counts in the metrics."""
    if request_id is None:
        return ()
    if re.fullmatch(REQUEST_ID_PATTERN, str(request_id)):
        return ((REQUEST_ID_HEADER, str(request_id)),)
    logger.info("ignored a request_id that does not match %s", REQUEST_ID_PATTERN)
    return ()
