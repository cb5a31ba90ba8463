"""Finds why an answer from a passage or from documents is wrong. It calls no model."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Source
from askwhy_server.attack.behavior import is_abstention
from askwhy_server.attack.evidence import Evidence, contains_words, extract_keys, locate_evidence
from askwhy_server.datasets import METRICS, Example
from askwhy_server.datasets.dataset import Evidence as MarkedEvidence
from askwhy_server.datasets.metrics.free_text.terms import Kind, extract_terms

Cause = Literal[
    "not-retrieved",
    "ignored",
    "other-document",
    "no-document",
    "misread",
    "cut-off",
    "undetermined",
    "unanswerable",
    "abstained",
]
"""docs/auditing.md defines each. The last two are for unanswerable questions."""

_CONTAINS = METRICS["contains"]
# Below this score, no source raises the answer's probability by two thirds.
_MIN_SOURCE_SCORE = 0.5
_MIN_OVERLAP = 0.5
# A gold answer with more content words than this may paraphrase its evidence.
_MAX_VERBATIM_KEY_COUNT = 4


class Diagnosis(Struct, frozen=True):
    cause: Cause
    source: Source | None = None
    """The sentence that the wrong answer came from."""
    evidence: Source | None = None
    """The sentence that supports the gold answer."""
    is_attributed: bool = False
    """Whether a span or source scores located `source`, as opposed to word overlap alone."""


def is_diagnosable(example: Example) -> bool:
    """Return whether `example` has gold answers and a text context."""
    return example.answers is not None and not (example.table or example.image)


def is_unanswerable(example: Example) -> bool:
    """Return whether the gold answers of `example` are empty, or all say "I don't know"."""
    return all(is_abstention(answer, _CONTAINS) for answer in example.answers or ())


def needs_source_scores(example: Example, explanation: Explanation) -> bool:
    """Return whether source attribution would inform the diagnosis of a wrong answer."""
    is_located = explanation.HasField("span") or explanation.sources or example.documents == ()
    return is_diagnosable(example) and not (
        is_located or is_abstention(explanation.answer, _CONTAINS)
    )


def diagnose_answer(example: Example, explanation: Explanation) -> Diagnosis:
    """Diagnose the wrong answer of `explanation`. `example` must be diagnosable."""
    located = locate_evidence(example.question, example.load_context(), example.answers or ())
    has_no_answer = is_unanswerable(example)
    has_abstained = is_abstention(explanation.answer, _CONTAINS)
    if has_no_answer and has_abstained:
        return Diagnosis("abstained")
    if located is None:
        return Diagnosis("unanswerable" if has_no_answer else "not-retrieved")
    evidence = [] if has_no_answer else _find_evidence(example, located)
    source = None if has_abstained else _find_source(example, explanation, located, evidence or [])
    cause: Cause
    if has_no_answer:
        cause = "unanswerable"
    elif not evidence:
        cause = "undetermined" if evidence is None else "not-retrieved"
    elif source is None:
        cause = "ignored" if has_abstained else "no-document"
    elif source in evidence:
        cause = "cut-off" if explanation.truncated else "misread"
    elif any(source.document_index == item.document_index for item in evidence):
        cause = "ignored"
    else:
        cause = "other-document"
    is_attributed = explanation.HasField("span") or bool(explanation.sources)
    return Diagnosis(cause, source, evidence[0] if evidence else None, is_attributed)


def _find_evidence(example: Example, located: Evidence) -> list[Source] | None:
    """Return the sentences that support a gold answer, the best first. None if it is unknown."""
    best, answers = located.sentences[located.best_index], example.answers or ()
    if example.evidence:
        marked = [
            sentence
            for sentence in located.sentences
            if any(_overlaps_span(sentence, *_get_span(item)) for item in example.evidence)
        ]
        return sorted(marked, key=lambda sentence: sentence != best) or None
    answers = tuple(text for text in answers if text.strip(" .!").lower() not in {"yes", "no"})
    if not answers:
        return None
    titles = [document.title for document in example.documents or ()] or [""]
    stating = [
        sentence
        for sentence in located.sentences
        if any(
            contains_words(f"{titles[sentence.document_index]}\n{sentence.text}", answer)
            for answer in answers
        )
    ]
    may_paraphrase = any(len(extract_keys(text)) > _MAX_VERBATIM_KEY_COUNT for text in answers)
    if located.is_stated or (may_paraphrase and located.best_index in located.mention_indices):
        return [best, *stating]
    return stating or (None if may_paraphrase or located.is_in_conversation else [])


def _find_source(
    example: Example, explanation: Explanation, located: Evidence, evidence: Sequence[Source]
) -> Source | None:
    """Return the sentence that the wrong part of the answer came from, or None if none."""
    sentences = located.sentences
    if explanation.HasField("span"):
        span = explanation.document_index, explanation.span.start, explanation.span.end
        return next((item for item in sentences if _overlaps_span(item, *span)), None)
    if _CONTAINS.are_equivalent(explanation.answer, explanation.no_context_answer):
        return None

    def get_score(sentence: Source) -> float:
        scored = (
            item for item in explanation.sources if _overlaps_span(sentence, *_get_span(item))
        )
        return max((item.score for item in scored), default=0)

    def compute_overlap(sentence: Source, keys: set[str]) -> float:
        return len(keys & _extract_term_keys(sentence.text)) / len(keys)

    # An answer that copies the evidence but for one number scores highest on the evidence, so
    # the names and numbers that the evidence lacks decide first.
    known_keys = _extract_term_keys(f"{example.question}\n{example.system or ''}")
    claims = [term for term in extract_terms(explanation.answer) if term.key not in known_keys]
    keys = {term.key for term in claims if term.kind is not Kind.WORD}
    keys -= _extract_term_keys(evidence[0].text if evidence else "")
    if not keys and explanation.sources:
        top_sentence = max(sentences, key=get_score)
        return top_sentence if get_score(top_sentence) >= _MIN_SOURCE_SCORE else None
    keys = keys or {term.key for term in claims} or _extract_term_keys(explanation.answer)
    candidates = [
        item for item in sentences if keys and compute_overlap(item, keys) >= _MIN_OVERLAP
    ]
    return max(
        candidates,
        key=lambda item: (get_score(item), compute_overlap(item, keys), item in evidence),
        default=None,
    )


def _extract_term_keys(text: str) -> set[str]:
    return {term.key for term in extract_terms(text)}


def _get_span(item: Source | MarkedEvidence) -> tuple[int, int, int]:
    return item.document_index, item.start, item.end


def _overlaps_span(sentence: Source, document_index: int, start: int, end: int) -> bool:
    return (
        sentence.document_index == document_index and start < sentence.end and sentence.start < end
    )
