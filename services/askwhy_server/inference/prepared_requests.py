"""Validated requests: the rows to execute, and how their outputs become a response."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from askwhy.errors import ModelFailed
from askwhy.v1.model_pb2 import GradientsResponse, Prediction, PredictResponse, Target
from askwhy_server.inference.adapters.base import TokenizedQuery
from askwhy_server.inference.batch import Operation, Row


class PreparedRequest[Response](Protocol):
    @property
    def rows(self) -> list[Row]: ...

    def postprocess(self, outputs: Sequence[Any]) -> Response:
        """Build the response from one output for each of `rows`."""


@dataclass(frozen=True, eq=False)
class PreparedQuery:
    tokenized: TokenizedQuery
    answer: str | None
    row_slice: slice
    """This query's part of the request's rows."""
    target: list[int] | None = None
    """Set if its one row scores this target."""

    def decode_prediction(self, outputs: Sequence[Any]) -> Prediction:
        if self.target is not None:
            log_prob, *greedy_gaps = (float(output[0]) for output in outputs[0])
            return Prediction(
                target=Target(ids=self.target),
                probability=math.exp(log_prob),
                log_probability=log_prob,
                greedy_gap=greedy_gaps[0] if greedy_gaps else None,
            )
        prediction = self.tokenized.decode_prediction(self.answer, outputs)
        if not prediction.log_probability:
            prediction.log_probability = math.log(max(prediction.probability, 1e-300))
        return prediction


@dataclass(frozen=True)
class PreparedPrediction:
    rows: list[Row]
    queries: list[PreparedQuery]
    """In the request's order. Identical queries are one object."""
    context_digest: str

    def postprocess(self, outputs: Sequence[Any]) -> PredictResponse:
        predictions: dict[PreparedQuery, Prediction] = {}
        for query in dict.fromkeys(self.queries):
            prediction = query.decode_prediction(outputs[query.row_slice])
            prediction.features.extend(query.tokenized.features)
            _check_finite(prediction.probability)
            predictions[query] = prediction
        ordered = [predictions[query] for query in self.queries]
        return PredictResponse(predictions=ordered, context_digest=self.context_digest)


class PreparedGradients:
    def __init__(self, row: Row, alphas: Sequence[float], context_digest: str = "") -> None:
        self.rows = [replace(row, alpha=alpha) for alpha in alphas]
        self._context_digest = context_digest

    def postprocess(self, outputs: Sequence[Any]) -> GradientsResponse:
        log_probs = np.array([row_log_probs for row_log_probs, _ in outputs])
        gradients = self.rows[0].select_features(padded for _, padded in outputs)
        _check_finite(log_probs, gradients)
        return GradientsResponse(
            log_probabilities=log_probs.ravel().tolist(),
            slopes=gradients.ravel().tolist(),
            context_digest=self._context_digest,
        )


class PreparedPath:
    """A prediction and its baseline's, with the gradients of the former's target at `alphas`."""

    def __init__(self, prediction: PreparedPrediction, alphas: Sequence[float]) -> None:
        self.prediction, first = prediction, prediction.rows[0]
        self.gradients = PreparedGradients(first, alphas)
        self.rows = [replace(first, operation=Operation.PATH, batch_group=self, state=self)]

    def select_target(self, output: Any) -> Any:
        """The `Row.target` of the answer in `output`, the first prediction row's."""
        query = self.prediction.queries[0]
        return query.tokenized.build_gradient_row(
            query.decode_prediction([output]).target.ids
        ).target

    def postprocess(self, outputs: Sequence[Any]) -> PredictResponse:
        ((prediction_outputs, gradient_outputs),) = outputs
        response = self.prediction.postprocess([prediction_outputs[-1], prediction_outputs[0]])
        response.predictions[0].gradients.CopyFrom(self.gradients.postprocess(gradient_outputs))
        return response


def _check_finite(*values: Any) -> None:
    if not all(np.isfinite(value).all() for value in values):
        raise ModelFailed(
            "the model gave NaN or infinity on this input; check it for a square root, "
            "logarithm or division at zero"
        )
