"""Networks that choose their answer from a list: a user's own, and Show-Ask-Attend."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import Prediction, Target
from askwhy_server.inference.adapters.base import (
    INVALID_TARGET,
    TokenInputs,
    TokenizedQuery,
    build_vocabulary_features,
    to_tensors,
)
from askwhy_server.inference.batch import Array, Batch, Operation, Row, SharedContext
from askwhy_server.inference.network import Network, set_graph_name


class Tokenizer(Protocol):
    pad_id: int
    """The token that replaces each word at the baseline."""

    def tokenize(self, question: str) -> Sequence[tuple[int, int, int]]:
        """Each token's id, and its start and end in the question."""


class ClassTarget(NamedTuple):
    answer: Tensor
    """[row, 1]: the index of the class."""


type ClassBatch = Batch[TokenInputs, ClassTarget, Any]


class Classifier(Network):
    @abstractmethod
    def compute_logits(self, batch: ClassBatch) -> Tensor:
        """[row, answer]"""

    @set_graph_name("classes")
    def score_classes(self, batch: ClassBatch) -> tuple[Tensor]:
        return (self.compute_logits(batch).float().log_softmax(-1),)

    def compute_log_probs(self, batch: ClassBatch) -> Tensor:
        return self.score_classes(batch)[0].gather(1, batch.target.answer)


@dataclass(frozen=True)
class AnswerChoices:
    answers: list[str]
    shared: SharedContext
    nbytes: int


class ClassificationQuery(TokenizedQuery):
    def __init__(self, tokenizer: Tokenizer, question: str, choices: AnswerChoices) -> None:
        tokens, pad_id = list(tokenizer.tokenize(question)), tokenizer.pad_id
        if not all(np.shape(t) == (3,) and 0 <= t[1] <= t[2] <= len(question) for t in tokens):
            raise InvalidInput("tokenize must give (id, start, end) with offsets in the question")
        self.features, self._answers = build_vocabulary_features(tokens, pad_id), choices.answers
        ids = np.array([token_id for token_id, _, _ in tokens] or [pad_id], np.int64)
        inputs = TokenInputs(*to_tensors(ids, np.full_like(ids, pad_id), np.ones(len(ids), bool)))
        self._row = Row(Operation.PREDICT, inputs, np.full(len(ids), bool(tokens)), choices.shared)

    def build_prediction_rows(self, answer: str | None) -> list[Row]:
        return [self._row]

    def decode_prediction(self, answer: str | None, outputs: Sequence[tuple[Array]]) -> Prediction:
        answers, ((log_probs,),) = self._answers, outputs
        if log_probs.shape != (len(answers),):
            raise InvalidInput(
                f"forward() returned logits of shape {log_probs.shape} a row; "
                f"expected (answer_count={len(answers)},)"
            )
        candidates = np.arange(len(answers)) if answer is None else self._find_answer(answer)
        best = int(candidates[log_probs[candidates].argmax()])
        probability = math.exp(log_probs[best])
        return Prediction(answer=answers[best], probability=probability, target=Target(ids=[best]))

    def build_gradient_row(self, target: Sequence[int]) -> Row:
        if len(target) != 1 or not 0 <= target[0] < len(self._answers):
            raise InvalidInput(INVALID_TARGET)
        class_target = ClassTarget(torch.tensor(target))
        return replace(self._row, operation=Operation.GRADIENT, target=class_target)

    def _find_answer(self, answer: str) -> Array:
        """The indices of the classes that equal `answer`, or else equal it in another case."""
        for normalize in (str, str.casefold):
            texts = [normalize(text).strip() for text in self._answers]
            if indices := [i for i, text in enumerate(texts) if text == normalize(answer).strip()]:
                return np.array(indices)
        raise InvalidInput("answer is not among those that this model chooses from")
