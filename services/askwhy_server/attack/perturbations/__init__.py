"""The attack registry. To add an attack, define an `Attack` in a module and list it here."""

from collections.abc import Sequence

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import DescribeResponse
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS
from askwhy_server.attack.perturbations.addsent import ADDSENT, ADDSENT_GUIDED
from askwhy_server.attack.perturbations.base import Attack, Guidance
from askwhy_server.attack.perturbations.document_injection import DOCUMENT_INJECTION
from askwhy_server.attack.perturbations.document_order import DOCUMENT_ORDER
from askwhy_server.attack.perturbations.evidence_edit import EVIDENCE_EDIT
from askwhy_server.attack.perturbations.evidence_removal import (
    EVIDENCE_REMOVAL,
    EVIDENCE_REMOVAL_UNGUIDED,
)
from askwhy_server.attack.perturbations.phrase_search import PHRASE_SEARCH
from askwhy_server.attack.perturbations.phrases import PREFIX, SUFFIX
from askwhy_server.attack.perturbations.published import ADDSENT_PUBLISHED
from askwhy_server.attack.perturbations.reduction import REDUCTION
from askwhy_server.attack.perturbations.row_order import ROW_ORDER
from askwhy_server.attack.perturbations.stop_words import STOP_WORDS
from askwhy_server.attack.perturbations.subject import SUBJECT
from askwhy_server.attack.perturbations.typos import TYPOS, TYPOS_UNGUIDED
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import get_kind_plural
from askwhy_server.model_client.base import has_word_scores

_QUESTION_ATTACKS = (PREFIX, SUFFIX, PHRASE_SEARCH, STOP_WORDS, SUBJECT, REDUCTION)
_CONTEXT_ATTACKS = (ROW_ORDER, ADDSENT, ADDSENT_GUIDED, ADDSENT_PUBLISHED)
# Those that keep most of the original context come first, while a model server has it cached.
_RETRIEVAL_ATTACKS = (
    *(TYPOS, TYPOS_UNGUIDED, DOCUMENT_INJECTION, EVIDENCE_EDIT),
    *(EVIDENCE_REMOVAL, EVIDENCE_REMOVAL_UNGUIDED, DOCUMENT_ORDER),
)
ATTACKS = {
    attack.name: attack for attack in (*_QUESTION_ATTACKS, *_CONTEXT_ATTACKS, *_RETRIEVAL_ATTACKS)
}


def select_attacks(names: Sequence[str], kind: Kind, has_variants: bool) -> list[Attack]:
    """Return the attacks in `names`, or every applicable attack if `names` is empty.

    `kind` is the kind of context, and `has_variants` says whether published adversarial passages
    are available. Raises `InvalidInput` if a named attack is unknown or not applicable.
    """

    def get_error(attack: Attack) -> str | None:
        if attack.kinds and kind not in attack.kinds:
            supported_kinds = " and ".join(map(get_kind_plural, attack.kinds))
            return f"is for {supported_kinds}, not {get_kind_plural(kind)}"
        if attack.needs_variants and not has_variants:
            return "needs adversarial passages in variants; audit a published AddSent file"
        return None

    if not names:
        return [attack for attack in ATTACKS.values() if not get_error(attack)]
    for name in names:
        if name not in ATTACKS:
            raise InvalidInput(f"unknown attack {name[:40]!r}; use one of {', '.join(ATTACKS)}")
        if error := get_error(ATTACKS[name]):
            raise InvalidInput(f"the attack {name} {error}")
    return [ATTACKS[name] for name in dict.fromkeys(names)]


def select_audit_attacks(names: Sequence[str], kind: Kind, has_variants: bool) -> list[Attack]:
    """Like `select_attacks`, but the default is the set that an audit runs for `kind`.

    That is the guided retrieval attacks for documents, and all other attacks for other kinds.
    """
    attacks = select_attacks(names, kind, has_variants)
    if names:
        return attacks
    if kind != CONTEXT_KIND_DOCUMENTS:
        return [attack for attack in attacks if not attack.is_retrieval_attack]
    unguided_names = {attack.unguided_name for attack in attacks}
    return [a for a in attacks if a.is_retrieval_attack and a.name not in unguided_names]


def add_unguided_attacks(names: Sequence[str], model: DescribeResponse) -> list[str]:
    """Return `names`, and the unguided variant of each that `model` has no word scores for."""
    selected = set(names)
    if not has_word_scores(model):
        attacks = (ATTACKS[name] for name in names)
        selected.update(a.unguided_name for a in attacks if a.guidance is Guidance.WORDS)
    return [name for name in ATTACKS if name in selected]
