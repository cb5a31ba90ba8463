"""The rows of a question for any generative model."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from askwhy.v1.model_pb2 import Prediction
from askwhy_server.inference.adapters.base import TokenizedQuery
from askwhy_server.inference.adapters.generative.decoding import (
    AnswerTokens,
    DecodingRules,
    Generation,
)
from askwhy_server.inference.batch import Array, Operation, Row

# Attention to a source has this bias at alpha 0, which nearly hides it, and none at alpha 1.
HIDDEN_SOURCE_BIAS = -8.0


class SourceInputs(NamedTuple):
    """Inputs whose batch has one alpha for each source, instead of for each token."""

    ids: Tensor
    mask: Tensor
    key_sources: Tensor
    """[row, key]: 1 + the index of the source that holds an attention key, or 0 for none."""


class GenerativeQuery(TokenizedQuery):
    rules: DecodingRules
    prompt_ids: Array
    prediction_row: Row

    @abstractmethod
    def build_forced_row(self, tokens: AnswerTokens, operation: Operation) -> Row:
        """The row that feeds `tokens` to the model, and scores `tokens.scored`."""

    def build_prediction_rows(self, answer: str | None) -> list[Row]:
        if answer is None:
            return [self.prediction_row]
        tokenizations = self.rules.list_tokenizations(answer, self.prompt_ids)
        rows = [self.build_forced_row(tokens, Operation.SCORE) for tokens in tokenizations]
        # If a reasoning model arrives at `answer` itself, its own reasoning is the condition.
        return rows + [self.prediction_row] * bool(self.rules.reasoning_tags)

    def decode_prediction(self, answer: str | None, outputs: Sequence[Any]) -> Prediction:
        if isinstance(generation := outputs[-1], Generation):
            prediction, outputs = generation.build_prediction(), outputs[:-1]
            if answer is None or (prediction.answer == answer.strip() and not prediction.truncated):
                return prediction
        log_probs = np.ravel([output[0] for output in outputs])
        tokens = self.rules.list_tokenizations(answer or "", self.prompt_ids)[log_probs.argmax()]
        return self.rules.build_prediction(tokens, float(log_probs.max()))

    def build_gradient_row(self, target: Sequence[int]) -> Row:
        return self.build_forced_row(self.rules.parse_target(target), Operation.GRADIENT)

    def focus_target(self, target: Sequence[int], focus: str) -> list[int]:
        return list(
            self.rules.narrow_to_focus(self.rules.parse_target(target), focus).serialize().ids
        )


def compute_source_bias(alphas: Tensor, key_sources: Tensor) -> Tensor:
    """[row, source] and [row, key] -> the attention bias [row, key]."""
    source_biases = HIDDEN_SOURCE_BIAS * (1 - alphas)
    return nn.functional.pad(source_biases, (1, 0)).gather(1, key_sources)
