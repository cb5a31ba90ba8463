"""Ranks and labels an explanation's sources and documents, for terminal and HTML output."""

from collections.abc import Sequence
from dataclasses import dataclass

from askwhy.formatting import format_deletion_result
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Document, Source

SCORE_LEGEND = "Scores are effects on the answer's log probability, in nats."
_REGENERATION_LEGEND = (
    "Scores are the share of the answer that rests on a source, from deleting sources and asking "
    "the model again."
)
_MAX_LISTED_COUNT, _MIN_LISTED_COUNT = 8, 3
_MIN_NORMALIZED_SCORE = 0.05
# In nats. Without this floor, the largest of several negligible scores would get a full bar.
_MIN_SCALE = 0.1


@dataclass(frozen=True)
class RankedScore:
    """The score of a source or a document, relative to the others."""

    index: int
    """The index in `Explanation.sources` or `Explanation.documents`."""
    rank: int
    """1 for the highest score."""
    score: float
    normalized_score: float
    """In [-1, 1]."""
    is_listed: bool
    """It is among the three highest scores, or among the few of largest magnitude."""


def rank_scores(scores: Sequence[float]) -> list[RankedScore]:
    """Return `scores` in descending order. Ties keep their order, as they do for `verify`."""
    scale = max([_MIN_SCALE, *map(abs, scores)])
    descending = sorted(range(len(scores)), key=lambda index: -scores[index])
    largest = sorted(descending, key=lambda index: -abs(scores[index]))[:_MAX_LISTED_COUNT]
    listed = {index for index in largest if abs(scores[index]) >= _MIN_NORMALIZED_SCORE * scale}
    listed.update(descending[:_MIN_LISTED_COUNT])
    return [
        RankedScore(index, rank, scores[index], scores[index] / scale, index in listed)
        for rank, index in enumerate(descending, 1)
    ]


def rank_sources(explanation: Explanation) -> list[RankedScore]:
    return rank_scores([source.score for source in explanation.sources])


def rank_documents(explanation: Explanation) -> list[RankedScore]:
    return rank_scores([document.score for document in explanation.documents])


def format_nats(score: float) -> str:
    return f"{score:+z.2f}"


def get_score_legend(explanation: Explanation) -> str:
    return _REGENERATION_LEGEND if explanation.regenerated else SCORE_LEGEND


def get_source_noun(explanation: Explanation) -> str:
    """Return "sentence", "document", "row" or "region". `explanation` must have sources."""
    if explanation.regenerated and explanation.documents:
        return "document"
    source = explanation.sources[0]
    if source.HasField("box"):
        return "region"
    return "row" if source.HasField("row_index") else "sentence"


def format_unlisted(ranking: Sequence[RankedScore], noun: str) -> str:
    """Count the entries of `ranking` that are not listed, and bound their scores. "" if none."""
    if not (scores := [abs(entry.score) for entry in ranking if not entry.is_listed]):
        return ""
    subject = f"1 more {noun}," if len(scores) == 1 else f"{len(scores):,} more {noun}s, each"
    return f"{subject} within {max(scores):.2f} of zero"


def format_document_label(documents: Sequence[Document], index: int) -> str:
    """Return the id and the title of `documents[index]`, or "document INDEX" if it has no id."""
    document = documents[index] if index < len(documents) else Document()
    name = f"document {index}" if document.id in {"", str(index)} else document.id
    return f"{name}: {document.title}" if document.title else name


def format_source_location(source: Source, documents: Sequence[Document]) -> str:
    """Name the row, the region or the document of `source`. "" for a sentence of a passage."""
    if source.HasField("box"):
        box = source.box
        return f"x {box.left}-{box.right}, y {box.top}-{box.bottom}"
    if source.HasField("row_index"):
        return f"row {source.row_index + 1:,}"
    return format_document_label(documents, source.document_index) if documents else ""


def split_at_answer(
    explanation: Explanation, document_index: int, text: str, start: int
) -> tuple[str, str, str]:
    """Split `text`, which is at offset `start` of a document, around an extracted answer."""
    if explanation.document_index != document_index:
        return text, "", ""
    first, last = (max(0, end - start) for end in (explanation.span.start, explanation.span.end))
    return text[:first], text[first:last], text[last:]


def format_source_deletions(explanation: Explanation) -> list[tuple[str, str, str]]:
    """Return the deleted sources' ranks, the change in probability and the new answer."""
    ranks = {entry.index: entry.rank for entry in rank_sources(explanation)}
    return [
        (
            ", ".join(f"#{ranks[index]}" for index in deletion.source_indices),
            *format_deletion_result(explanation, deletion),
        )
        for deletion in explanation.source_deletions
    ]
