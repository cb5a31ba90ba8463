"""The calls that an audit makes to a model."""

from typing import Protocol, Unpack

from askwhy.requests import AttackOptions, ExplainOptions, Options
from askwhy.v1.attack_pb2 import AttackReport
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import DescribeResponse, Prediction
from askwhy_server.context.base import Kind


class AuditClient(Protocol):
    """A subset of `askwhy.Client`. Methods must be thread-safe, and fail with `AskwhyError`."""

    def describe(self, *, kind: Kind) -> DescribeResponse: ...
    def predict(self, question: str, **options: Unpack[Options]) -> Prediction: ...
    def explain(self, question: str, **options: Unpack[ExplainOptions]) -> Explanation: ...
    def attack(self, question: str, **options: Unpack[AttackOptions]) -> AttackReport: ...
