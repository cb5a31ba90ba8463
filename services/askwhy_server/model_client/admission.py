"""Admission control: rejects excess requests on arrival, so that the admitted ones complete."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from askwhy.errors import Overloaded
from askwhy.v1.types_pb2 import Traffic
from askwhy_server.request_context import get_request_context, get_traffic_label

# With fewer active requests, the queueing delay estimate is unreliable and is not applied.
_MIN_QUEUE_LENGTH = 4
_SMOOTHING_FACTOR = 0.1


@dataclass
class _QueueState:
    active_count: int = 0
    service_seconds: float = 0.0
    """Exponential moving average of the time between completions, excluding idle time."""
    last_completion_time: float = 0.0


class AdmissionController:
    """Allows `max_calls` concurrent requests for each pair of model and traffic class."""

    def __init__(self, max_calls: int) -> None:
        self._max_calls = max_calls
        self._queues: defaultdict[tuple[str, str], _QueueState] = defaultdict(_QueueState)

    @contextmanager
    def admit_request(self, model_name: str, traffic: Traffic.ValueType) -> Iterator[None]:
        """Count the block as an active request.

        Raises `Overloaded` at the limit, or if the estimated delay exceeds the deadline.
        """
        queue = self._queues[model_name, get_traffic_label(traffic)]
        if queue.active_count >= self._max_calls:
            raise Overloaded("the server is full (--max-calls); retry later or add replicas")
        delay_seconds = 1.5 * queue.active_count * queue.service_seconds
        remaining_seconds = get_request_context().get_remaining_seconds()
        if queue.active_count >= _MIN_QUEUE_LENGTH and delay_seconds > remaining_seconds:
            raise Overloaded("the estimated queueing delay exceeds the deadline; retry later")
        queue.active_count += 1
        start_time = time.monotonic()
        try:
            yield
        finally:
            queue.active_count -= 1
        interval = time.monotonic() - max(start_time, queue.last_completion_time)
        queue.last_completion_time = time.monotonic()
        weight = _SMOOTHING_FACTOR if queue.service_seconds else 1
        queue.service_seconds += weight * (interval - queue.service_seconds)
