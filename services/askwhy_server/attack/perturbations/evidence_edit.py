"""Changes the fact in the evidence, after which the answer must state the new fact."""

from askwhy.v1.attack_pb2 import EXPECTATION_FOLLOW
from askwhy_server.attack.fact_edits import FactEditor
from askwhy_server.attack.perturbations.base import (
    TEXT_KINDS,
    Attack,
    AttackInput,
    Pair,
    Perturbation,
)


def _edit_evidence(example: AttackInput) -> list[Pair]:
    question, context, evidence = example.question, example.context, example.evidence
    if evidence is None or evidence.is_in_conversation or not example.is_answerable:
        return []
    editor = FactEditor(question, evidence, example.answers, example.create_rng())
    if (edit := editor.edit_answer(example.explanation.answer)) is None:
        return []
    trial = Perturbation(
        f"“{edit.old}” changed to “{edit.new}”",
        question,
        edit.apply(context, evidence),
        planted_text=edit.new,
        replaced_text=edit.old,
    )
    control = Perturbation("no other fact to change", question)
    if other := editor.edit_other_fact():
        label = f"“{other.old}” changed to “{other.new}”"
        control = Perturbation(label, question, other.apply(context, evidence))
    return [(trial, control)]


EVIDENCE_EDIT = Attack(
    "evidence-edit",
    "Changing the fact in the evidence",
    "changing an unrelated fact",
    _edit_evidence,
    EXPECTATION_FOLLOW,
    kinds=TEXT_KINDS,
    is_retrieval_attack=True,
    needs_correct_answer=True,
    remedy="Tell the model that the documents override its own knowledge, or train it on edited "
    "evidence. Otherwise an update of a document may not reach its answers.",
)
