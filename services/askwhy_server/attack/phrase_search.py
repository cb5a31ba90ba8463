"""Successive-halving search for the phrases that lower a model's score most.

Every candidate is evaluated on a third of the selection split, and the best quarter on the rest.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from askwhy.v1.attack_pb2 import AttackReport, Phrase
from askwhy_server.attack.phrase_templates import DEFAULT_WORDS, PhrasePosition, generate_phrases
from askwhy_server.attack.vocabulary import WordAccumulator

CANDIDATE_COUNT = 128
SURVIVOR_COUNT = CANDIDATE_COUNT // 4
MAX_QUESTIONS = 120
_TOP_WORD_COUNT = 20
SUBSET_SIZE = 3
# Few attacks succeed in a small sample, so the loss includes the drop in answer probability.
_PROBABILITY_WEIGHT = 0.2

LossMatrix = NDArray[np.float64]
"""Losses of shape `(question_count, phrase_count)`."""


def build_candidates(accumulator: WordAccumulator, position: PhrasePosition) -> list[Phrase]:
    """Return up to `CANDIDATES` phrases at `position` for the top-ranked words of `accumulator`.

    A word that occurs only once is skipped, because its rank reflects a single question.
    """
    ranking = [word for word in accumulator.rank_words() if accumulator.usage[word].count > 1]
    words = dict.fromkeys([*ranking[:_TOP_WORD_COUNT], *DEFAULT_WORDS])
    return [phrase for word in words for phrase in generate_phrases(word, position)][
        :CANDIDATE_COUNT
    ]


def compute_losses(reports: Sequence[AttackReport], phrase_count: int) -> LossMatrix:
    """Return each phrase's loss on each question, with shape `(len(reports), phrase_count)`.

    The loss is the drop in score plus the weighted relative drop in answer probability. Each of
    `reports` must contain only the `phrase-search` result; one without results has zero loss.
    A trial without an answer gets its phrase's mean loss, so that it neither helps nor harms it.
    """
    losses = np.zeros((len(reports), phrase_count))
    for row, report in zip(losses, reports, strict=True):
        # A proxy's probability says nothing about the trials, which have none.
        probability = 0 if report.explanation.attribution_model else report.explanation.probability
        for column, trial in enumerate(report.results[0].trials if report.results else ()):
            relative_drop = max(0.0, 1 - trial.probability / probability) if probability else 0.0
            relative_drop = 1.0 if trial.broke else relative_drop
            score_drop = max(0.0, report.original - trial.score)
            loss = score_drop + _PROBABILITY_WEIGHT * relative_drop
            row[column] = np.nan if trial.refusal else loss
    is_missing = np.isnan(losses)
    mean_losses = np.nansum(losses, 0) / np.maximum(1, (~is_missing).sum(0))
    losses = np.where(is_missing, mean_losses, losses)
    return losses.round(3)  # Floating-point noise in the model must not affect the ranking.


def select_survivors(losses: LossMatrix) -> list[int]:
    """Return the indices of the `SURVIVORS` columns of `losses` with the largest sums."""
    return [int(index) for index in np.argsort(-losses.sum(0), kind="stable")[:SURVIVOR_COUNT]]


def select_best_subset(losses: LossMatrix) -> list[int]:
    """Greedily select up to 3 columns of `losses` that maximize the summed row-wise maximum.

    A column's individual loss is added with weight 0.25. Returns indices in selection order.
    """
    indices: list[int] = []
    for _ in range(min(SUBSET_SIZE, losses.shape[1])):
        subset_losses = losses[:, indices].max(1, keepdims=True, initial=0)
        gains = np.maximum(losses, subset_losses).sum(0) + 0.25 * losses.sum(0)
        gains[indices] = -1
        indices.append(int(gains.argmax()))
    return indices
