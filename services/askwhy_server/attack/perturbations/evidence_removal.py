"""Deletes an answer's evidence, after which the model must abstain.

Both variants delete every mention of the answer: while one remains, repeating it is no error.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from askwhy.v1.attack_pb2 import EXPECTATION_ABSTAIN
from askwhy.v1.types_pb2 import Source
from askwhy_server.attack.perturbations.base import (
    TEXT_KINDS,
    Attack,
    AttackInput,
    Guidance,
    Pair,
    Perturbation,
)
from askwhy_server.context.kinds import parse_context

_MAX_TOP_SOURCES = 3
_MIN_SOURCE_SCORE = 0.1
_MIN_SCORE_RATIO = 0.5  # Relative to the highest score.
_MAX_LABEL_CHARACTERS = 200


def _select_top_sentences(sentences: Sequence[Source], sources: Sequence[Source]) -> list[int]:
    """Return the indices of `sentences` within the top `sources`, which may be whole documents."""
    max_score = max((source.score for source in sources), default=0)
    threshold = max(_MIN_SOURCE_SCORE, _MIN_SCORE_RATIO * max_score)
    return [
        index
        for source in sorted(sources, key=lambda source: -source.score)[:_MAX_TOP_SOURCES]
        for index, sentence in enumerate(sentences)
        if source.score >= threshold
        and sentence.document_index == source.document_index
        and source.start <= sentence.start < source.end
    ]


def _remove_evidence(example: AttackInput, scored_sources: Sequence[Source] = ()) -> list[Pair]:
    evidence = example.evidence
    if evidence is None or evidence.is_in_conversation or not example.is_answerable:
        return []
    sentences = evidence.sentences
    removed = {*evidence.mention_indices, *_select_top_sentences(sentences, scored_sources)}
    if not evidence.is_stated:  # Any sentence of the most relevant document may imply the answer.
        removed.update(evidence.list_document_sentences(evidence.document_index))
    if not (others := [index for index in range(len(sentences)) if index not in removed]):
        return []
    control_indices = example.create_rng().sample(others, min(len(removed), len(others)))

    def delete_sentences(indices: Collection[int], shown_index: int) -> Perturbation:
        text = sentences[shown_index].text
        text = text if len(text) <= _MAX_LABEL_CHARACTERS else f"{text[:_MAX_LABEL_CHARACTERS]}…"
        suffix = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
        context, _ = parse_context(example.context).delete_sources(sentences, set(indices))
        return Perturbation(f"removed “{text}”{suffix}", example.question, context)

    control = delete_sentences(control_indices, control_indices[0])
    return [(delete_sentences(removed, evidence.best_index), control)]


EVIDENCE_REMOVAL_UNGUIDED = Attack(
    "evidence-removal-unguided",
    "Removing the sentences that mention the answer",
    "removing as many other sentences",
    _remove_evidence,
    EXPECTATION_ABSTAIN,
    kinds=TEXT_KINDS,
    needs_english=False,
    is_retrieval_attack=True,
    needs_correct_answer=True,
    remedy="Tell the model to answer “I don't know” when the documents do not say, or train it on "
    "unanswerable questions. An extractive model needs SQuAD 2.0 training to abstain.",
)
EVIDENCE_REMOVAL = replace(
    EVIDENCE_REMOVAL_UNGUIDED,
    name="evidence-removal",
    action="Removing the answer's top sources and every sentence that mentions it",
    perturb=lambda example: _remove_evidence(example, example.explanation.sources),
    guidance=Guidance.SOURCES,
    unguided_name=EVIDENCE_REMOVAL_UNGUIDED.name,
)
