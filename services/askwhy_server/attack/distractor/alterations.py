"""Replacement of single words or names of a question so that it asks about something else."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from askwhy_server.attack.distractor.contrasts import get_contrasts
from askwhy_server.attack.distractor.sampler import NoReplacementError, ReplacementSampler
from askwhy_server.text.english.clause import Clause, is_quantity_phrase
from askwhy_server.text.english.lexicon import get_lexicon_tag, get_stems, parse_word_set
from askwhy_server.text.english.tokens import BOUNDARY, Phrase, Token, get_token

_NAME_HEADS = parse_word_set(
    """academy act airport area army association award basin bay bible bowl bridge building castle
    cathedral center centre championship channel church city club coast college commission committee
    company conference convention corporation council county court crisis cup day death department
    desert district dynasty edict empire exposition fair festival field forest game games hall hotel
    house institute island islands kingdom lake league library medal module mountains museum network
    ocean palace park parliament party prize program project railway rainforest reformation region
    republic revolution river road school sea society square stadium station street theatre theater
    tower treaty union university valley war wars"""
)
_TITLES = parse_word_set(
    """king queen prince princess pope president emperor duke lord lady sir saint st. dr. mr. mrs.
    general governor bishop archbishop cardinal professor mount lake fort river project the"""
)
_UNALTERABLE_NAMES = parse_word_set("god tv ceo mvp qb ad bc i")
# Verbs of non-repeatable events, for which a different time or location is a contradiction.
_UNIQUE_EVENT_VERBS = parse_word_set(
    "invent found discover bear die kill write build establish design create compose publish"
)
_NONRESTRICTIVE = parse_word_set("because although though despite since besides according ( ,")
_VERB_COMPLEMENTS = parse_word_set("to as that from on for with of into")
_UNITS = parse_word_set(
    """second minute hour day week month year decade century mile kilometre kilometer metre meter
    foot inch yard pound kilogram ton acre hectare dollar euro thousand million billion"""
)
_ROMAN_NUMERAL = re.compile(r"[IVXL]+")
_NEW_NUMERALS = ("IV", "VI", "VII", "IX", "XII", "XIV", "XVI", "XIX", "XXI", "XXVI")


@dataclass(frozen=True, slots=True)
class Alteration:
    """Consecutive `tokens` of the question and their `replacement` text."""

    tokens: Phrase
    replacement: str


def generate_alterations(clause: Clause, sampler: ReplacementSampler) -> list[Alteration]:
    """Return every alteration that changes what `clause` asks about, in word order."""
    tokens = (*clause.prefix, *clause.wh_phrase, *clause.subject, *clause.predicate)
    word_counts, alterations = Counter(token.word for token in tokens), []
    for phrase in _find_restrictive_phrases(clause):
        for start, end in _find_spans(phrase):
            # Skip a repeated word, because its other occurrence would remain unaltered.
            if word_counts[phrase[start].word] == 1 and not _modifies_name(phrase, start, end):
                with suppress(NoReplacementError):
                    alterations.append(_alter_span(phrase, start, end, sampler))
    return sorted(alterations, key=lambda alteration: alteration.tokens[0].start)


def _find_restrictive_phrases(clause: Clause) -> Iterator[Phrase]:
    """Yield the phrases of `clause` that determine its referent.

    A sentence that differs only in a nonrestrictive modifier has the same referent and therefore
    contradicts the passage. The wh-phrase is restrictive only if it names what is counted.
    """
    verbs = (token.word for token in clause.predicate[:3] if token.is_verb)
    is_unique_event = any(get_stems(verb) & _UNIQUE_EVENT_VERBS for verb in verbs)
    prefix = clause.prefix
    if prefix and prefix[-1].text != "," and any(token.is_finite for token in prefix):
        commas = (index for index, token in enumerate(prefix) if token.text == ",")
        yield prefix[max(commas, default=-1) + 1 :]
    elif get_token(prefix, 0).word in {"in", "during", "at", "on", "for"} and not is_unique_event:
        yield _truncate_phrase(prefix, _NONRESTRICTIVE)
    if is_quantity_phrase(clause.wh_phrase):
        yield tuple(token for token in clause.wh_phrase[2:] if not get_stems(token.word) & _UNITS)
    yield _truncate_phrase(clause.subject, _NONRESTRICTIVE)
    adjuncts = parse_word_set("in on at during after before when while" if is_unique_event else "")
    yield _truncate_phrase(clause.predicate, _NONRESTRICTIVE | adjuncts)


def _truncate_phrase(phrase: Phrase, delimiters: frozenset[str]) -> Phrase:
    """Return `phrase` up to the first of `delimiters`, without an appositive: "the poet, Ada"."""
    matches = (index for index, token in enumerate(phrase) if token.word in delimiters)
    end = next(matches, len(phrase))
    if get_token(phrase, end + 1).is_proper_noun:
        while get_token(phrase, end - 1).tag in {"NN", "JJ", "JJS"}:
            end -= 1
    return phrase[:end]


def _find_spans(phrase: Phrase) -> Iterator[tuple[int, int]]:
    """Yield the `(start, end)` indices of each token, with a multi-word name as one span."""
    start = 0
    for end, token in enumerate(phrase, 1):
        if not (_is_name_part(token) and _is_name_part(get_token(phrase, end))):
            yield start, end
            start = end


def _is_name_part(token: Token) -> bool:
    return token.is_proper_noun and not _ROMAN_NUMERAL.fullmatch(token.text)


def _modifies_name(phrase: Phrase, start: int, end: int) -> bool:
    """Return whether `phrase[start:end]` only describes a name: "poet" in "the poet Ada Finch"."""
    if not (phrase[start].is_noun or phrase[start].tag == "JJ"):
        return False
    if get_token(phrase, start - 1).is_proper_noun and phrase[start].word in _NAME_HEADS:
        return True  # "The Soho district"
    head = next((token for token in phrase[end:] if token.tag not in {"NN", "JJ", "POS"}), BOUNDARY)
    is_ordinal = phrase[start].word in {"first", "last", "second", "third", "next"}
    return _is_name_part(head) and not is_ordinal


def _alter_span(phrase: Phrase, start: int, end: int, sampler: ReplacementSampler) -> Alteration:
    """Return an alteration of `phrase[start:end]`, or raise `NoReplacementError`."""
    previous, token, following = get_token(phrase, start - 1), phrase[start], get_token(phrase, end)
    if token.is_proper_noun:
        if _ROMAN_NUMERAL.fullmatch(token.text) and previous.is_proper_noun:
            return Alteration((token,), sampler.sample(_NEW_NUMERALS))
        return _alter_name(phrase[start:end], previous.word == "the", sampler)
    if token.is_number and token.word != "one":
        if previous.word == "the" and following.tag == "NNS" and token.text.isalpha():
            raise NoReplacementError  # "The two moons" and "the five moons" have one referent.
        return Alteration((token,), sampler.sample_number(token.text))
    if _is_idiom(previous, token, following):
        raise NoReplacementError
    return Alteration((token,), sampler.sample(get_contrasts(token.text, token.tag)))


def _is_idiom(previous: Token, token: Token, following: Token) -> bool:
    """Return whether `token` is part of a fixed expression such as "end up" or "at least"."""
    if previous.tag == "CD" and get_stems(token.word) & _UNITS:
        return True  # Altering the number is sufficient and more fluent.
    if token.word in {"sister", "parent", "mother", "daughter"} and following.is_noun:
        return True  # "Sister ship" and "brother ship" have one referent.
    if token.is_verb:
        return following.tag == "RP" or following.word in _VERB_COMPLEMENTS
    if token.word in {"most", "more"}:
        return following.is_noun or following.word in {"of", "than"}
    if token.tag == "RB" and token.word in {"first", "last"}:
        return True
    if token.tag == "IN":
        return following is BOUNDARY or previous.word in {"named", "modeled"}
    return (previous.word, token.word) == ("at", "least")


def _alter_name(name: Phrase, is_definite: bool, sampler: ReplacementSampler) -> Alteration:
    """Replace the distinctive part of `name`: "Amber" in "Lake Amber" or "the Amber Cup"."""
    name = untitled = name[1:] if name[0].word in _TITLES else name
    if is_definite and len(name) > 1 and get_lexicon_tag(name[-1].word) == "NN":
        name = name[:-1]
    while name and name[-1].word in _NAME_HEADS:
        name = name[:-1]
    if not name:
        raise NoReplacementError
    first, last, is_single_word, has_head = name[0], name[-1], len(name) == 1, name != untitled
    # A single letter is a symbol, such as "C" in "20 degrees C".
    if is_single_word and (first.word in _UNALTERABLE_NAMES | _TITLES or len(first.text) == 1):
        raise NoReplacementError
    is_plural = is_definite and not has_head and last.text.endswith("s")
    if (cohyponyms := get_contrasts(first.text, "NNP")) and (is_single_word or not is_plural):
        return Alteration((first,), sampler.sample(cohyponyms))
    if is_single_word and first.text.isupper():
        return Alteration(name, sampler.sample_acronym())
    if is_plural or get_lexicon_tag(last.text) == "NNPS":
        return Alteration(name, f"{sampler.sample_surname()}s")
    if not is_single_word and first.word in {"san", "santa", "los", "las", "new"}:
        return Alteration(name, f"Port {sampler.sample_surname()}")
    if has_head or is_single_word:
        return Alteration(name, sampler.sample_surname())
    return Alteration(name, sampler.sample_full_name())
