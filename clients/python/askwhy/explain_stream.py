"""The client side of the ExplainBatch stream, shared by `Client` and `AsyncClient`."""

from collections import deque
from collections.abc import Iterable, Iterator

from askwhy.device_warning import warn_about_device
from askwhy.errors import AskwhyError, InvalidInput, convert_failure
from askwhy.requests import ExplainItem, build_explain_request
from askwhy.v1.attribution_pb2 import ExplainBatchRequest, ExplainBatchResponse, Explanation


class ExplainStream:
    """Converts `items` to requests, and pairs each response with its item's validation error.

    gRPC discards an exception raised by a request iterator, so `generate_requests` stores the
    exception and `raise_iteration_error` raises it.
    """

    def __init__(self, items: Iterable[ExplainItem], default_model: str) -> None:
        self._items, self._default_model = items, default_model
        self._validation_errors: deque[InvalidInput | None] = deque()
        self._iteration_error: Exception | None = None

    def generate_requests(self) -> Iterator[ExplainBatchRequest]:
        """Yield one request for each item. An invalid item yields an empty request."""
        try:
            for item in self._items:
                try:
                    request = build_explain_request(
                        item.get("question", ""), item, self._default_model
                    )
                    self._validation_errors.append(None)
                except InvalidInput as error:
                    request = None  # The placeholder keeps responses aligned with items.
                    self._validation_errors.append(error)
                yield ExplainBatchRequest(request=request)
        except Exception as error:
            self._iteration_error = error

    def convert_response(self, response: ExplainBatchResponse) -> Explanation | AskwhyError:
        """Return the next item's validation error, server error or explanation."""
        if error := self._validation_errors.popleft():
            return error
        if response.HasField("failure"):
            return convert_failure(response.failure)
        return warn_about_device(response.explanation)

    def raise_iteration_error(self) -> None:
        """Raise the exception that iterating over `items` raised, if there was one."""
        if self._iteration_error:
            raise self._iteration_error
