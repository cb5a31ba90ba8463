"""The interface through which the explainer, the model checks and the attacks call a model."""

import math
from typing import Protocol

from askwhy.errors import ModelFailed, Unsupported
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.attribution_pb2 import Explanation


class ModelClient(Protocol):
    """The calls of `model.proto`, independent of the transport. Failures are `AskwhyError`s."""

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        """Return the model's name, fingerprint, context kinds and capabilities."""

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        """Return one prediction for each of `request.queries`."""

    async def compute_gradients(self, request: pb.GradientsRequest) -> pb.GradientsResponse:
        """Return the target's log probability and gradients at each of `request.positions`."""


def check_capabilities(description: pb.DescribeResponse, required: pb.Capabilities) -> None:
    """Raise `Unsupported` that names the model and the flag, if it lacks one of `required`."""
    supported = description.capabilities
    if not description.HasField("capabilities"):  # A server from before the flags existed.
        supported = pb.Capabilities(gradients=True, answer_scoring=True)
    for flag, _ in required.ListFields():
        if not getattr(supported, flag.name):
            raise Unsupported(f"model {description.model} does not support {flag.name}")


def has_word_scores(description: pb.DescribeResponse) -> bool:
    """Return whether the model's explanations can attribute its answer to the question."""
    return not description.remote or description.HasField("attribution_model")


def check_answer[T: (pb.Prediction, Explanation)](result: T) -> T:
    """Return `result`, or raise `ModelFailed` if it holds nothing that can be scored."""
    if math.isnan(result.probability):
        raise ModelFailed("the model gave NaN as the answer's probability")
    if result.truncated and not result.answer:
        raise ModelFailed("the reply was cut off before its answer; raise --max-answer-tokens")
    return result
