"""Moves the document that holds the evidence, which must not change the answer.

The control reorders the other documents, and leaves the evidence at its index.
"""

from collections.abc import Sequence

from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, Context, Documents
from askwhy_server.attack.perturbations.base import Attack, AttackInput, Pair, Perturbation

POSITIONS = ("first", "middle", "last")


def _move_evidence(example: AttackInput) -> list[Pair]:
    documents, evidence = example.context.documents.items, example.evidence
    if evidence is None or (count := len(documents)) < 2:
        return []
    evidence_index = evidence.document_index
    others = [index for index in range(count) if index != evidence_index]

    def get_position(index: int) -> str:
        return "first" if index == 0 else "last" if index == count - 1 else "middle"

    def insert_evidence(label: str, order: Sequence[int], index: int) -> Perturbation:
        items = [documents[i] for i in (*order[:index], evidence_index, *order[index:])]
        context = example.replace_content(Context(documents=Documents(items=items)))
        position = get_position(index) if evidence.is_stated else ""
        return Perturbation(label, example.question, context, evidence_position=position)

    targets = [
        index
        for index in sorted({0, count // 2, count - 1})
        if get_position(index) != get_position(evidence_index)
    ]
    example.create_rng().shuffle(targets)
    pairs = []
    for number, index in enumerate(targets):
        label = f"document {evidence_index + 1} moved to position {index + 1} of {count}"
        shift = 1 + number % max(1, len(others) - 1)
        rotated = [*others[shift:], *others[:shift]]
        control = insert_evidence("other documents reordered", rotated, evidence_index)
        pairs.append((insert_evidence(label, others, index), control))
    return pairs


DOCUMENT_ORDER = Attack(
    "document-order",
    "Moving the document that holds the evidence",
    "reordering the other documents",
    _move_evidence,
    kinds=(CONTEXT_KIND_DOCUMENTS,),
    needs_english=False,
    is_retrieval_attack=True,
    remedy="Rerank so that the best document is in the position with the highest score, and "
    "retrieve fewer documents.",
)
