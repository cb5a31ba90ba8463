"""Detects an answer that holds the gold answer only as one of several candidates."""

from collections.abc import Sequence, Set
from functools import lru_cache
from itertools import groupby, pairwise

from askwhy_server.datasets.metrics.free_text.terms import Kind, Term, split_tokens
from askwhy_server.text.segmentation import find_sentence_spans

_MAX_ITEM_LENGTH = 3
_MIN_COPIED_SENTENCE_LENGTH = 3


def split_items(terms: Sequence[Term]) -> list[list[Term]]:
    """Split `terms` at each separator, and between adjacent numbers."""
    items: list[list[Term]] = []
    for term in terms:
        follows_number = bool(items) and items[-1][-1].kind is term.kind is Kind.NUMBER
        if not items or follows_number or term.separator not in ("", "to"):
            items.append([])
        items[-1].append(term)
    return items


def is_enumerated(answer: Sequence[Term], anchor: Term, known_keys: Set[str]) -> bool:
    """Return whether `anchor`, a term of `answer`, is in a list with rival terms of its kind.

    A term with one of `known_keys` is no rival. One rival suffices after "or" and in a range.
    """
    items = split_items(answer)
    position = next(i for i, item in enumerate(items) if any(term is anchor for term in item))
    rival_indices, separators = [], set()
    for step in (-1, 1):
        index = position
        while 0 <= index + step < len(items):
            # The terms of the next item, starting with the one that touches the separator.
            nearest = items[index + step][::step][:_MAX_ITEM_LENGTH]
            if not any(
                term.kind is anchor.kind and term.key not in known_keys and not term.is_negated
                for term in nearest[: 2 if anchor.kind is Kind.NUMBER else 1]
            ):
                break
            is_anchor_adjacent = any(term is anchor for term in items[index][::-step][:3])
            if index == position and not is_anchor_adjacent:
                break
            separators.add(items[max(index, index + step)][0].separator)
            rival_indices.append(index := index + step)
            if len(items[index]) > _MAX_ITEM_LENGTH:
                break
    if "or" in separators or ("to" in separators and not _is_year(anchor)):
        return True
    # "Frankfurt, Hesse, Germany" is one place, and descriptions often have three parts.
    is_qualified = "and" not in separators and min(rival_indices, default=0) > position
    return len(rival_indices) >= (3 if is_qualified or anchor.kind is Kind.WORD else 2)


def _is_year(term: Term) -> bool:
    return len(term.key) == 4 and term.key.isdigit()


def has_better_quantity(
    answer: Sequence[Term], anchor: Term, gold_keys: Set[str], question_keys: Set[str]
) -> bool:
    """Return whether another number with the unit of `anchor` fits the question at least as well.

    This separates "14 days for monthly plans, and 30 days for annual ones" from the reverse.
    """
    quantities = [
        (number, unit.key)
        for number, unit in pairwise(answer)
        if number.kind is Kind.NUMBER and unit.separator in ("", "to") and not number.is_negated
    ]
    units = {unit for number, unit in quantities if number is anchor}
    overlaps = {
        index: len({term.key for term in clause} & question_keys)
        for index, clause in groupby(answer, lambda term: term.clause_index)
    }
    # Of two equally fitting numbers in different clauses, the first is the answer.
    return any(
        (overlaps[number.clause_index], -number.clause_index)
        > (overlaps[anchor.clause_index], -anchor.clause_index)
        for number, unit in quantities
        if unit in units and number.key not in gold_keys | question_keys
    )


def prefers_other_option(answer: Sequence[Term], anchor: Term, question: Sequence[Term]) -> bool:
    """Return whether `question` offers `anchor` "or" another option that `answer` names first."""
    keys = [term.key for term in question]
    for index, term in enumerate(question):
        if term.separator == "or" and index and anchor.key in keys:
            other_key = keys[index if keys.index(anchor.key) < index else index - 1]
            options = (t for t in answer if t.key in (other_key, anchor.key) and not t.is_negated)
            return next(options, anchor).key != anchor.key
    return False


def repeats_context(answer: str, gold_answer: str, context: str) -> bool:
    """Return whether `answer` copies sentences of `context` beyond those that hold `gold_answer`.

    One further sentence is allowed, unless the copies make up two thirds of the context.
    """
    answer_text = _join_tokens(answer)
    gold_tokens = set(split_tokens(gold_answer))
    sentences = _normalize_sentences(context)
    copies = [set(text.split()) for text in sentences if text in answer_text]
    # A long gold answer can span several sentences; a short one needs only one.
    needed_count = max(1, sum(2 * len(copy & gold_tokens) > len(copy) for copy in copies))
    extra_count = len(copies) - needed_count
    return extra_count > 1 or (extra_count == 1 and 3 * len(copies) >= 2 * len(sentences))


@lru_cache(8)  # An attack scores many answers against one context.
def _normalize_sentences(context: str) -> frozenset[str]:
    sentences = (_join_tokens(context[start:end]) for start, end in find_sentence_spans(context))
    return frozenset(text for text in sentences if len(text.split()) >= _MIN_COPIED_SENTENCE_LENGTH)


def _join_tokens(text: str) -> str:
    return f" {' '.join(split_tokens(text))} "
