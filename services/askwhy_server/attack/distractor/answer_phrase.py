"""Construction of the phrase that replaces a wh-phrase and reuses its words where possible."""

import re

from askwhy_server.attack.distractor.fake_answers import CLASSIFIERS, AnswerType, FakeAnswer
from askwhy_server.text.english.clause import Clause, is_quantity_phrase, is_stranded
from askwhy_server.text.english.lexicon import get_stems, parse_word_set
from askwhy_server.text.english.statement import Fragment
from askwhy_server.text.english.tokens import Phrase, get_token

_MOTION_VERBS = parse_word_set(
    "go move travel flee emigrate migrate return send relocate sail spread"
)
_LOCATION_OBJECT_VERBS = parse_word_set("visit reach enter leave")
_DURATION_OBJECT_VERBS = parse_word_set("take last spend")
_DIMENSIONS = parse_word_set("old tall high wide deep thick")
_AMOUNTS = parse_word_set("percentage percent proportion fraction portion share amount number part")
_NOUNS_BEFORE_OF = parse_word_set(
    "city town village state country county island nation position job role title"
)
_TIME_NOUNS = parse_word_set("year date day month decade century time period")
_POSTMODIFIER_TAGS = parse_word_set("VBN VBG WDT , RB")


def build_answer_phrase(clause: Clause, answer: FakeAnswer) -> tuple[list[Fragment], bool]:
    """Return the fragments that replace `clause.wh_phrase`, and whether they are adverbial."""
    wh_word, wh_tail, predicate = clause.wh_phrase[0].word, clause.wh_phrase[1:], clause.predicate
    verbs = {stem for token in predicate if token.is_verb for stem in get_stems(token.word)}
    has_stranded = any(is_stranded(predicate, index) for index in range(len(predicate)))
    has_preposition = bool(clause.preposition or (has_stranded and clause.subject))
    if wh_word == "when":
        preposition = [] if clause.preposition else [_select_time_preposition(answer.text)]
        return [*preposition, answer.text, *wh_tail], True
    if wh_word == "where":
        is_object = has_preposition or verbs & _LOCATION_OBJECT_VERBS
        preposition = [] if is_object else ["to" if verbs & _MOTION_VERBS else "in"]
        return [*preposition, answer.text, *wh_tail], not verbs & _MOTION_VERBS
    if wh_word == "why":
        return ["because of", answer.text], True
    if is_quantity_phrase(clause.wh_phrase):
        is_frequency = len(wh_tail) == 2 and wh_tail[1].word == "times"
        return _build_quantity_phrase(answer, wh_tail), is_frequency
    if wh_word == "how":
        needs_for = bool(verbs) and not has_preposition and not verbs & _DURATION_OBJECT_VERBS
        return _build_manner_phrase(answer, wh_tail, needs_for)
    if wh_word == "whose":
        return [answer.text + ("'" if answer.text[-1] == "s" else "'s"), *wh_tail], False
    if answer.type is AnswerType.DATE and wh_tail and wh_tail[-1].word in _TIME_NOUNS:
        needs_preposition = clause.subject and not has_preposition
        preposition = [_select_time_preposition(answer.text)] if needs_preposition else []
        noun_phrase: list[Fragment] = ["the", *wh_tail] if wh_tail[-1].word == "year" else []
        return [*preposition, *noun_phrase, answer.text], True
    if wh_word in {"who", "whom"}:
        return [answer.text, *wh_tail], False
    return _build_noun_phrase(answer, wh_tail), False


def _select_time_preposition(date: str) -> str:
    return "at" if ":" in date else "on" if re.search(r"[a-z] \d\d?\b(?!\w)", date) else "in"


def _build_quantity_phrase(answer: FakeAnswer, wh_tail: Phrase) -> list[Fragment]:
    """Return the replacement for "how many" or "how much". `wh_tail` follows "how"."""
    is_mass, nouns = wh_tail[0].word == "much", wh_tail[1:]
    if is_mass and get_token(nouns, 0).word in _AMOUNTS:
        nouns = nouns[1:]
    if is_mass and get_token(nouns, 0).is_noun:
        return [answer.text, "of", *nouns]
    return [answer.text, *nouns]


def _build_manner_phrase(
    answer: FakeAnswer, wh_tail: Phrase, needs_for: bool
) -> tuple[list[Fragment], bool]:
    """Return the replacement for "how" followed by `wh_tail`, and whether it is adverbial.

    `needs_for` means that a duration takes the preposition "for".
    """
    if not wh_tail:
        return ["by means of", answer.text], True
    if answer.type is AnswerType.ADJECTIVE:
        return [answer.text, *wh_tail], False
    if wh_tail[0].word in _DIMENSIONS:
        unit = ["years"] if wh_tail[0].word == "old" and " " not in answer.text else []
        return [answer.text, *unit, *wh_tail], False
    if wh_tail[0].word == "long" and len(wh_tail) == 1 and needs_for:
        return ["for", answer.text], True
    return [answer.text, *wh_tail[1:]], wh_tail[0].word == "often"


def _build_noun_phrase(answer: FakeAnswer, wh_tail: Phrase) -> list[Fragment]:
    """Return the replacement for "what" or "which" followed by `wh_tail`."""
    if not any(token.is_noun for token in wh_tail):
        return [answer.text]
    if wh_tail[0].word == "of":
        return [answer.text, ", one", *wh_tail, ","]
    if len(wh_tail) > 2 and wh_tail[1].tag == "POS" and not wh_tail[0].is_proper_noun:
        return [answer.text, *wh_tail[1:]]
    nouns, postmodifier = _split_postmodifier(wh_tail)
    if nouns[0].word in {"other", "another"}:
        nouns = nouns[1:] or nouns
    if answer.type is AnswerType.QUANTITY:
        if nouns[-1].word in _AMOUNTS:
            return [answer.text, *postmodifier]
        return ["a", *nouns, *postmodifier, "of", answer.text]
    if answer.type is AnswerType.ADJECTIVE or get_stems(nouns[-1].word) & CLASSIFIERS:
        return ["the", answer.text, *nouns, *postmodifier]
    if postmodifier:
        return ["the", *nouns, *postmodifier, "known as", answer.text]
    if answer.type is AnswerType.NAME and nouns[-1].word not in _NOUNS_BEFORE_OF:
        return ["the", *nouns, answer.text]
    return ["the", *nouns, "of", answer.text]


def _split_postmodifier(phrase: Phrase) -> tuple[Phrase, Phrase]:
    """Split `phrase` after its head noun: "ship" and "built in Leeds"."""
    for index, token in enumerate(phrase[1:], 1):
        if phrase[index - 1].is_noun and (token.is_preposition or token.tag in _POSTMODIFIER_TAGS):
            return phrase[:index], phrase[index:]
    return phrase, ()
