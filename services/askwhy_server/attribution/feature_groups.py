"""Groups a model's input features, so that each question token belongs to exactly one word."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from askwhy.v1.attribution_pb2 import Marker, Word
from askwhy.v1.model_pb2 import FEATURE_KIND_PRIOR, FEATURE_KIND_QUESTION_TOKEN, Feature
from askwhy_server.text.segmentation import find_word_spans


@dataclass(frozen=True)
class FeatureGroups:
    """A mapping from features to groups: the question's words in order, then the markers."""

    question: str
    word_spans: list[tuple[int, int]]
    marker_features: list[Feature]
    """The features that are not question tokens."""
    matrix: NDArray[np.float64]
    """One-hot group membership, [feature, group]."""
    is_unknown: list[bool]
    """For each group, whether it has tokens and all of them are out of vocabulary."""

    def build_words(self, scores: NDArray[np.float64]) -> list[Word]:
        """Return the words with their entries of `scores` [group]."""
        rows = zip(self.word_spans, scores.tolist(), self.is_unknown, strict=False)
        total = float(np.abs(scores).sum()) or 1.0
        return [
            Word(
                text=self.question[start:end],
                start=start,
                end=end,
                score=score,
                share=score / total,
                unknown=unknown,
            )
            for (start, end), score, unknown in rows
        ]

    def sum_by_word(self, feature_weights: Sequence[float]) -> list[float]:
        """Reduce `feature_weights` [feature] to one sum for each word."""
        return list(np.array(feature_weights) @ self.matrix[:, : len(self.word_spans)])

    def build_markers(
        self, scores: NDArray[np.float64], include_meanings: bool = False
    ) -> list[Marker]:
        """Return the markers with their entries of `scores` [group]."""
        marker_scores = scores[len(self.word_spans) :].tolist()
        return [
            Marker(
                label=feature.label,
                score=score,
                prior=feature.kind == FEATURE_KIND_PRIOR,
                meaning=feature.meaning if include_meanings else "",
            )
            for feature, score in zip(self.marker_features, marker_scores, strict=True)
        ]


def group_features(question: str, features: Sequence[Feature]) -> FeatureGroups:
    """Group `features` by the words of `question`.

    Words that share a token are merged. A whitespace token is assigned to the next word.
    """
    tokens = [feature for feature in features if feature.kind == FEATURE_KIND_QUESTION_TOKEN]
    interior_offsets = {offset for token in tokens for offset in range(token.start + 1, token.end)}
    word_spans: list[tuple[int, int]] = []
    for start, end in find_word_spans(question):
        if word_spans and interior_offsets.issuperset(range(word_spans[-1][1], start + 1)):
            start = word_spans.pop()[0]
        word_spans.append((start, end))

    marker_features: list[Feature] = []
    word_ends, group_indices = [end for _, end in word_spans], []
    for feature in features:
        if feature.kind == FEATURE_KIND_QUESTION_TOKEN:
            group_indices.append(min(bisect_right(word_ends, feature.start), len(word_spans) - 1))
        else:
            group_indices.append(len(word_spans) + len(marker_features))
            marker_features.append(feature)
    matrix = np.zeros((len(features), len(word_spans) + len(marker_features)))
    matrix[range(len(features)), group_indices] = 1
    has_known_token = matrix[[not feature.unknown for feature in features]].any(0)
    is_unknown = np.ravel(matrix.any(0) & ~has_known_token).tolist()
    return FeatureGroups(question, word_spans, marker_features, matrix, is_unknown)


def delete_words(question: str, words: Sequence[Word]) -> str:
    """Remove the spans of `words` from `question`, and normalize the whitespace at each gap."""
    for word in sorted(words, key=lambda word: -word.start):
        prefix, suffix = question[: word.start], question[word.end :]
        if not prefix or prefix[-1].isspace():
            precedes_punctuation = not suffix[:1].isspace() and not suffix[:1].isalnum()
            prefix, suffix = prefix.rstrip() if precedes_punctuation else prefix, suffix.lstrip()
        elif prefix[-1].isalnum() and suffix[:1].isalnum():
            prefix += " "
        question = prefix + suffix
    return question
