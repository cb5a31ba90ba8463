"""Decides whether an answer states a gold answer, does not contradict it, and commits to it."""

from collections.abc import Sequence
from itertools import pairwise

import regex

from askwhy_server.datasets.metrics.free_text import candidates
from askwhy_server.datasets.metrics.free_text.abstention import find_abstention, has_guess
from askwhy_server.datasets.metrics.free_text.terms import (
    MONTHS,
    Kind,
    Term,
    extract_terms,
    split_tokens,
)
from askwhy_server.datasets.metrics.squad import has_unspaced_script

_MAX_PHRASE_LENGTH = 4
"""A gold answer with at most this many key terms tolerates no substituted term."""
_MIN_SENTENCE_LENGTH = 6
"""A gold answer with at least this many tokens may say more than the question asks."""
_MAX_UNSPACED_PHRASE_LENGTH = 10
_POLAR_ANSWER = regex.compile(
    r"(?i)\W*(?:(?:the )?answer(?: is|:)\W*)?(?:(?P<yes>yes|true|ja|oui|sí)|no|false|nein|non)"
    r"(?=\W*$|[*\"']*(?:[,.!;:]| [-–—])(?! ?\d))"
)
_ASKS_FOR_NUMBER = regex.compile(r"(?i)\b(?:how (?:many|much|long|old|far|often)|when|what year)\b")
_ASKS_FOR_NAME = regex.compile(r"(?i)^\W*(?:who|whom|whose|where)\b")


def compute_containment(
    answer: str, gold_answers: Sequence[str], question: str = "", context: str = ""
) -> float:
    """Return 1 if `answer` states one of `gold_answers`, else 0.

    An empty `gold_answers`, or a gold "I don't know", expects an empty answer or an abstention.
    `question` identifies the words that an answer gets no credit for, and `context` the sentences
    that it must not merely repeat. Both are optional.
    """
    tokens, question_terms = normalize_free_text(answer), extract_terms(question)
    for gold in gold_answers or [""]:
        if tokens == normalize_free_text(gold):
            return 1.0
        if not gold.strip() or _is_abstention(gold, question_terms):
            is_correct = not answer.strip() or _is_abstention(answer, question_terms)
        else:
            is_correct = _states_gold_answer(answer, gold, question, question_terms)
        if is_correct and not (context and candidates.repeats_context(answer, gold, context)):
            return 1.0
    return 0.0


def normalize_free_text(answer: str) -> tuple[str, ...]:
    """Return the tokens of `answer` without case, punctuation and a leading article."""
    tokens = split_tokens(answer) or (answer.strip(),)
    return tokens[1:] if len(tokens) > 1 and tokens[0] in ("a", "an", "the") else tokens


def _is_abstention(text: str, question: Sequence[Term]) -> bool:
    """Return whether `text` abstains, with no guess, and no name or number in a prior sentence."""
    if (prefix := find_abstention(text)) is None or has_guess(text):
        return False
    question_keys = {term.key for term in question}
    terms = extract_terms("".join(prefix.rpartition(". ")[:2]))
    return all(term.kind is Kind.WORD or term.key in question_keys for term in terms)


def _states_gold_answer(
    answer: str, gold: str, question: str, question_terms: Sequence[Term]
) -> bool:
    if (prefix := find_abstention(answer)) is not None:
        answer = prefix  # What follows an abstention is a guess, or repeats the question.
    match = _TermMatch(extract_terms(answer), extract_terms(gold), question_terms)
    if gold_polarity := _POLAR_ANSWER.match(gold):
        polarity = _find_polarity(answer, match)
        if (
            polarity is not None
            or not match.key_terms
            or not gold[gold_polarity.end() :].strip(".!")
        ):
            return polarity == bool(gold_polarity["yes"]) and not match.has_other_number()
    if not match.matched or match.has_contradiction() or match.has_rivals():
        return False
    if has_unspaced_script(gold) and len(match.gold) <= _MAX_UNSPACED_PHRASE_LENGTH:
        gold_text, answer_text = (" ".join(t.key for t in ts) for ts in (match.gold, match.answer))
        return f" {gold_text} " in f" {answer_text} "
    is_sentence = len(split_tokens(gold)) >= _MIN_SENTENCE_LENGTH or (
        gold.rstrip().endswith(".") and len(match.gold) > 2
    )
    return match.covers_gold() or (is_sentence and match.is_gold_excerpt(question))


def _find_polarity(answer: str, match: "_TermMatch") -> bool | None:
    """Return whether `answer` says yes, explicitly or by restating the question. Else None."""
    if explicit := _POLAR_ANSWER.match(answer):
        return None if {"yes", "no"} <= set(split_tokens(answer)[:3]) else bool(explicit["yes"])
    restated = [t for t in match.answer if t.key in match.question_keys and not t.sentence_index]
    if "?" in answer or 2 * len({term.key for term in restated}) <= len(match.question_keys):
        return None
    return not any(term.is_negated for term in restated)


class _TermMatch:
    """The key terms of a gold answer, aligned with an answer's terms."""

    def __init__(self, answer: list[Term], gold: list[Term], question: Sequence[Term]) -> None:
        self.answer, self.gold, self._question = answer, gold, question
        self.question_keys = {term.key for term in question}
        self._gold_keys = {term.key for term in gold}
        self._answer_keys = {term.key for term in answer}
        # Repeating the question earns nothing, unless it offers the gold answer as an option.
        self.key_terms = [term for term in gold if term.key not in self.question_keys] or gold
        self.matched = [term for term in self.key_terms if term.key in self._answer_keys]
        self._missing = [term for term in self.key_terms if term.key not in self._answer_keys]
        self._is_phrase = len(self.key_terms) <= _MAX_PHRASE_LENGTH

    def _is_novel(self, term: Term) -> bool:
        return term.key not in self._gold_keys and term.key not in self.question_keys

    def covers_gold(self) -> bool:
        """Return whether the answer has all numbers, all list items and most other key terms."""
        # In a longer text, 1 is mostly a figure of speech, as in "one of" and "the first to".
        optional_keys = () if self._is_phrase or self.has_other_number() else ("1",)
        if any(t.kind is Kind.NUMBER and t.key not in optional_keys for t in self._missing):
            return False
        items = candidates.split_items(self.key_terms)
        is_list = all(len(item) <= 2 or item[0].kind is Kind.NAME for item in items)
        if is_list and not all(self._answer_keys & {term.key for term in item} for item in items):
            return False
        if all(term.kind is Kind.NAME for term in self.key_terms):  # A surname identifies a person.
            names = {term.key for term in self.answer if term.kind is Kind.NAME}
            if all(
                item[-1].key in names and item[-1].key == self._get_head(item) for item in items
            ):
                return True
        missing_kinds = {term.kind for term in self._missing}
        matched_kinds = {term.kind for term in self.matched}
        if Kind.NAME in missing_kinds and matched_kinds == {Kind.WORD}:
            return False
        is_quantity = self.key_terms[0].kind is Kind.NUMBER and Kind.NAME not in missing_kinds
        if is_quantity and self._is_phrase:  # The unit may be implied.
            return True
        return len(self.matched) >= 0.6 * len(self.key_terms)

    def _get_head(self, item: Sequence[Term]) -> str:
        """Return the last key of the gold item that `item` is part of."""
        items = candidates.split_items(self.gold)
        return next(terms[-1].key for terms in items if any(term is item[-1] for term in terms))

    def is_gold_excerpt(self, question: str) -> bool:
        """Return whether the answer is the part of a long gold answer that `question` asks for."""
        claims = [term for term in self.answer if term.key not in self.question_keys]
        if 2 * sum(map(self._is_novel, claims)) > len(claims) or self.has_other_number():
            return False
        numbers, names = (
            [t for t in self.key_terms if t.kind is k] for k in (Kind.NUMBER, Kind.NAME)
        )
        has_number, has_name = (any(t in self.matched for t in ts[:1]) for ts in (numbers, names))
        if names and _ASKS_FOR_NAME.search(question):
            return has_name
        has_later_number = any(term in self.matched for term in numbers)
        if numbers and (_ASKS_FOR_NUMBER.search(question) or has_later_number):
            return has_number
        return has_name or (not numbers and not names and len(self.matched) > 1)

    def has_other_number(self) -> bool:
        """Return whether the answer omits a gold number and gives another."""
        is_missing = any(term.kind is Kind.NUMBER for term in self._missing)
        return is_missing and any(t.kind is Kind.NUMBER and self._is_novel(t) for t in self.answer)

    def has_contradiction(self) -> bool:
        """Return whether the answer negates, reverses or replaces a key term."""
        # An answer that restates a negative question does not negate its own subject.
        restated_clauses = set()
        if any(t.is_negated for t in self._question) and not any(t.is_negated for t in self.gold):
            restated_clauses = {t.clause_index for t in self.answer if t.key in self.question_keys}
        for expected in self.matched:
            if not any(
                term.bound * expected.bound >= 0
                and (
                    term.is_negated == expected.is_negated or term.clause_index in restated_clauses
                )
                for term in self.answer
                if term.key == expected.key
            ):
                return True
        return (
            self._has_moved_unit()
            or self._has_other_month()
            or any(map(self._has_substitution, (1, -1)))
        )

    def _has_other_month(self) -> bool:
        """Return whether the answer omits a gold month and gives another, in any word order."""
        is_missing = any(term.key in MONTHS for term in self._missing)
        return is_missing and any(t.key in MONTHS and self._is_novel(t) for t in self.answer)

    def _has_moved_unit(self) -> bool:
        """Return whether a gold number's unit occurs only after other numbers."""
        for number, unit in pairwise(self.gold):
            if number.kind is Kind.NUMBER and number in self.key_terms and not unit.separator:
                neighbors = self._find_neighbors(unit.key, -1)
                keys = {term.key for term in neighbors if term.kind is Kind.NUMBER}
                if keys and keys.isdisjoint(self._gold_keys | self.question_keys):
                    return True
        return False

    def _has_substitution(self, step: int) -> bool:
        """Return whether a gold term's neighbor in direction `step` has another value."""
        for index, expected in enumerate(self.gold):
            if expected not in self._missing or not 0 <= index - step < len(self.gold):
                continue
            preceding_kinds = [term.kind for term in self.gold[max(0, index - 2) : index]]
            is_unit = step == 1 and Kind.NUMBER in preceding_kinds
            if (self._is_phrase or is_unit or expected.kind is not Kind.WORD) and any(
                self._is_novel(term) and (is_unit or term.kind is expected.kind)
                for term in self._find_neighbors(self.gold[index - step].key, step)
            ):
                return True
        return False

    def _find_neighbors(self, key: str, step: int) -> list[Term]:
        """Return the answer's terms that follow (`step` 1) or precede (-1) `key` in a clause."""
        pairs = pairwise(self.answer[::step])
        return [b for a, b in pairs if a.key == key and a.clause_index == b.clause_index]

    def has_rivals(self) -> bool:
        """Return whether each mention of the most specific key term is one of several options."""
        key = max(self.matched, key=lambda term: term.kind.value).key
        is_option = self._gold_keys <= self.question_keys
        known_keys = self._gold_keys if is_option else self._gold_keys | self.question_keys
        return all(
            (self._is_phrase and candidates.is_enumerated(self.answer, term, known_keys))
            or candidates.has_better_quantity(
                self.answer, term, self._gold_keys, self.question_keys
            )
            or (is_option and candidates.prefers_other_option(self.answer, term, self._question))
            for term in self.answer
            if term.key == key
        )
