"""The blocking client."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Self, Unpack

from askwhy.channel import Credentials, Metadata
from askwhy.connection import Connection, Stubs
from askwhy.device_warning import warn_about_device
from askwhy.errors import AskwhyError
from askwhy.explain_stream import ExplainStream
from askwhy.requests import (
    AttackOptions,
    ExplainItem,
    ExplainOptions,
    Options,
    build_attack_request,
    build_explain_request,
    build_predict_request,
)
from askwhy.traffic_sampler import PendingCall, TrafficSampler
from askwhy.v1.attack_pb2 import AttackReport
from askwhy.v1.attribution_pb2 import ExplainRequest, ExplainResponse, Explanation
from askwhy.v1.model_pb2 import DescribeRequest, DescribeResponse, Prediction
from askwhy.v1.types_pb2 import CONTEXT_KIND_UNSPECIFIED, ContextKind

DEFAULT_ADDRESS = "localhost:50051"
DEFAULT_TIMEOUT = 900.0


class Client:
    """A thread-safe, blocking client of an askwhy server.

        with Client("localhost:50051") as client:
            explanation = client.explain("Who built the bridge?", passage=text)

    Args:
        address: the attribution service, or a server that runs all services.
            Default: "localhost:50051".
        attack_address: the attack service. Default: `address`.
        model: the model name for calls that specify none. Default: selected by the context's kind.
        credentials: the bearer token and TLS files. Default: plaintext, without a token.
        timeout: each call's deadline in seconds, or None for no deadline. Default: 900.
            `explain_many` has no deadline.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        attack_address: str | None = None,
        model: str | None = None,
        credentials: Credentials | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self.address, self.model, self.timeout = address, model or "", timeout
        self.credentials = credentials or Credentials()
        self._metadata = self.credentials.metadata
        self.attack_address = attack_address or address
        self._connection = Connection(address, self.credentials)
        self._attack_connection = Connection(self.attack_address, self.credentials)
        self._sampler = TrafficSampler(self._start_explain_call, self.model)

    def explain(self, question: str, **options: Unpack[ExplainOptions]) -> Explanation:
        """Attribute the answer to `question`'s words or to the context. See `ExplainOptions`."""
        request = build_explain_request(question, options, self.model)
        with self._use_stubs(self._connection) as stubs:
            response: ExplainResponse = stubs.attribution.Explain(
                request, self.timeout, self._metadata
            )
        return warn_about_device(response.explanation)

    def explain_many(self, items: Iterable[ExplainItem]) -> Iterator[Explanation | AskwhyError]:
        """Yield an explanation or error for each of `items` (`explain`'s arguments), in order."""
        stream = ExplainStream(items, self.model)
        with self._use_stubs(self._connection) as stubs:
            for response in stubs.attribution.ExplainBatch(
                stream.generate_requests(), None, self._metadata
            ):
                yield stream.convert_response(response)
        stream.raise_iteration_error()

    def attack(self, question: str, **options: Unpack[AttackOptions]) -> AttackReport:
        """Perturb `question` or its context, and report each outcome. See `AttackOptions`."""
        request, report = build_attack_request(question, options, self.model), AttackReport()
        with self._use_stubs(self._attack_connection) as stubs:
            for response in stubs.attack.Attack(request, self.timeout, self._metadata):
                report.MergeFrom(response.part)
        warn_about_device(report.explanation)
        return report

    def predict(self, question: str, **options: Unpack[Options]) -> Prediction:
        """Return the model's answer to `question`, without an explanation. See `Options`."""
        return self.predict_many([question], **options)[0]

    def predict_many(
        self, questions: Sequence[str], **options: Unpack[Options]
    ) -> list[Prediction]:
        """Return one prediction for each of `questions`, which share one context."""
        request = build_predict_request(questions, options, self.model)
        with self._use_stubs(self._connection) as stubs:
            response = stubs.model.Predict(request, self.timeout, self._metadata)
        return list(warn_about_device(response).predictions)

    def describe(
        self, model: str | None = None, kind: ContextKind.ValueType = CONTEXT_KIND_UNSPECIFIED
    ) -> DescribeResponse:
        """Return the metadata and fingerprint of `model`, or of the default model for `kind`."""
        request = DescribeRequest(model=model or self.model, kind=kind)
        with self._use_stubs(self._connection) as stubs:
            response: DescribeResponse = stubs.model.Describe(request, self.timeout, self._metadata)
        return warn_about_device(response)

    def watch(
        self,
        question: str,
        *,
        sample: float = 0.01,
        request_id: object = None,
        **options: Unpack[ExplainOptions],
    ) -> bool:
        """With probability `sample` (default 0.01), send `question` for monitoring metrics.

        Pass the product's `documents` and its own `answer` to measure whether that answer rests on
        them. If it does not, the server logs `str(request_id)`: up to 64 ASCII letters, digits and
        `_.:-`.

        Returns whether the question was sent. Never waits for the server and never raises.
        """
        return self._sampler.submit_question(question, sample, request_id, options)

    def _use_stubs(self, connection: Connection) -> AbstractContextManager[Stubs]:
        """Return the context manager around each blocking RPC. `local()` overrides this."""
        return connection.use_stubs()

    def _start_explain_call(self, request: ExplainRequest, metadata: Metadata) -> PendingCall:
        metadata = (*self._metadata, *metadata)
        call: PendingCall = self._connection.start_call(
            lambda stubs: stubs.attribution.Explain.future(request, self.timeout, metadata)
        )
        return call

    def close(self) -> None:
        """Close the channels, which cancels pending calls."""
        self._connection.close()
        self._attack_connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
