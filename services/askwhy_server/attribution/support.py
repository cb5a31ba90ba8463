"""Judges, without a gold answer, whether an answer rests on sentences that bear on its question.

`benchmarks.monitoring` measures these signals, and chose both thresholds on its selection split.
"""

import heapq
from typing import NamedTuple

from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Source
from askwhy_server.datasets.metrics.free_text.terms import extract_terms

MIN_SOURCE_RELEVANCE = 0.3
MIN_CONTEXT_LOG_RATIO = 3.0
_MAX_SOURCE_COUNT = 8


class Support(NamedTuple):
    """Each signal is None if the model or the context does not have it."""

    source_relevance: float | None
    context_log_ratio: float | None

    @property
    def is_supported(self) -> bool | None:
        """Whether each available signal reaches its threshold. None if there is none."""
        pairs = zip(self, (MIN_SOURCE_RELEVANCE, MIN_CONTEXT_LOG_RATIO), strict=True)
        checks = [value >= threshold for value, threshold in pairs if value is not None]
        return all(checks) if checks else None


def compute_support(explanation: Explanation) -> Support:
    """`explanation` must attribute its context."""
    has_ratio = explanation.HasField("context_log_ratio")
    ratio = explanation.context_log_ratio if has_ratio else None
    return Support(_compute_source_relevance(explanation), ratio)


def _compute_source_relevance(explanation: Explanation) -> float | None:
    """Return the fraction of the question's terms in a source, averaged by positive score.

    A model copies from irrelevant documents too, which `context_log_ratio` cannot see.
    """
    keys = {term.key for term in extract_terms(explanation.question)}
    if not keys or any(s.HasField("row_index") or s.HasField("box") for s in explanation.sources):
        return None
    top_sources = heapq.nlargest(_MAX_SOURCE_COUNT, explanation.sources, lambda item: item.score)
    sources = [source for source in top_sources if source.score > 0]
    if explanation.no_answer or not sources:
        return 0.0

    def compute_overlap(source: Source) -> float:
        title = explanation.documents[source.document_index].title if explanation.documents else ""
        terms = extract_terms(f"{title}\n{source.text}")
        return len(keys.intersection(term.key for term in terms)) / len(keys)

    total_score = sum(source.score for source in sources)
    return sum(source.score * compute_overlap(source) for source in sources) / total_score
