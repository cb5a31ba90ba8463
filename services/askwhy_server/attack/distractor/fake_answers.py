"""Generation of a fake answer with the expected answer type and the gold format."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from askwhy_server.attack.distractor.contrasts import get_contrasts
from askwhy_server.attack.distractor.sampler import YEAR_RE, NoReplacementError, ReplacementSampler
from askwhy_server.text.english.clause import Clause, find_head, is_quantity_phrase
from askwhy_server.text.english.lexicon import get_lexicon_tag, get_stems, parse_word_set
from askwhy_server.text.english.tagger import tag_words
from askwhy_server.text.english.tokens import Phrase, get_token

CLASSIFIERS = parse_word_set("type kind sort form style variety")
_PERSON_NOUNS = parse_word_set(
    """person man woman player quarterback coach king queen emperor pope leader president author
    writer artist singer actor scientist researcher inventor engineer astronaut general father
    mother brother sister son daughter wife husband founder director chairman ceo mayor linebacker
    architect professor theologian historian performer commander manager referee"""
)
_LOCATION_NOUNS = parse_word_set("city town village place location capital")
_COMPANY_NOUNS = parse_word_set(
    "company firm business corporation organization organisation manufacturer"
)
_TIME_NOUNS = parse_word_set("year date decade century month day")
_CITIES = ("Lisbon", "Prague", "Toronto", "Dayton", "Geneva", "Nairobi", "Bristol", "Portland")
_PLURAL_NOUNS = ("copper wires", "salt crystals", "wool blankets", "clay tablets", "glass beads")
_MASS_NOUNS = ("crop rotation", "tax reform", "soil erosion", "grain storage", "coastal trade")
_OCCUPATIONS = ("a fisherman", "a carpenter", "a shepherd", "a librarian", "a weaver")
_ADJECTIVES = ("circular", "ceremonial", "seasonal", "portable", "decorative", "nocturnal")
_ACTIVITIES = ("gardening", "juggling", "knitting", "sailing", "baking")
_CAUSES = ("heavy snowfall", "a clerical error", "a shortage of timber", "a lost wager")
_METHODS = ("a lottery", "a coin toss", "carrier pigeons", "hand signals")
_TIME_UNITS = ("weeks", "months", "hours", "days")
_DEGREES = ("slightly", "moderately", "extremely")
_COMPANY_SUFFIXES = ("Industries", "Holdings", "Electronics")
_NAME_SUFFIXES = ("Crest", "Horizon", "Meridian", "Beacon")
# Each key lists the hypernyms that share the hyponyms in its value.
_HYPONYMS = {
    "color colour": "purple green orange pink",
    "shape": "hexagon oval spiral",
    "direction": "northwest southeast uphill",
    "disease illness ailment condition injury": "malaria scurvy gout measles",
    "element gas": "argon chlorine neon",
    "chemical compound substance liquid fluid": "ammonia glycerin ethanol",
    "material metal": "zinc marble rubber",
    "animal creature species organism": "otters beetles lizards",
    "device machine tool instrument": "barometer sundial telescope",
    "position job occupation profession role title": "goalkeeper treasurer librarian",
    "sport": "fencing rowing archery",
    "food crop": "barley lentils olives",
    "subject field discipline science": "astronomy botany linguistics",
}
_MONTHS = parse_word_set(
    "January February March April May June July August September October November December"
)


class AnswerType(Enum):
    """The grammatical type of an answer, which determines its position in a sentence."""

    DATE = auto()
    QUANTITY = auto()
    NAME = auto()
    ADJECTIVE = auto()
    COMMON_NOUN = auto()


@dataclass(frozen=True, slots=True)
class FakeAnswer:
    text: str
    type: AnswerType = AnswerType.COMMON_NOUN


def generate_fake_answer(
    clause: Clause, answers: Sequence[str], sampler: ReplacementSampler
) -> FakeAnswer:
    """Return an answer to `clause` in the format of the shortest non-blank one of `answers`.

    Raises `NoReplacementError` if `sampler` has no unused candidate of the required type.
    """
    answer = min(filter(str.strip, answers), key=len, default="")
    gold, wh_word = tuple(tag_words(answer)), clause.wh_phrase[0].word
    # In a copular question such as "What is the capital of Peru?" the subject gives the type.
    is_copular = len(clause.wh_phrase) == 1 and not clause.predicate
    head = find_head(clause.wh_phrase) or (find_head(clause.subject) if is_copular else None)
    topic = get_stems(head.word) if head else frozenset()
    if wh_word == "why":
        return FakeAnswer(sampler.sample(_CAUSES))
    if wh_word == "how":
        return _sample_how_answer(clause.wh_phrase, gold, sampler)
    if wh_word == "when" or (topic & _TIME_NOUNS and _is_date(gold)):
        return FakeAnswer(_sample_date(gold, sampler), AnswerType.DATE)
    can_be_amount = wh_word in {"what", "which"} and not _is_name(gold[1:])
    if can_be_amount and (amount := _sample_amount(gold, sampler)):
        if topic & {"percent", "percentage"} and amount[-1].isdecimal():
            amount += "%"
        return FakeAnswer(amount, AnswerType.DATE if _is_date(gold) else AnswerType.QUANTITY)
    groups = (_HYPONYMS[key] for noun in sorted(topic) for key in _HYPONYMS if noun in key.split())
    hyponyms = " ".join(groups).split()
    if hyponyms and not _is_name(gold):
        return FakeAnswer(sampler.sample(hyponyms), AnswerType.NAME)
    if "year" in topic:
        return FakeAnswer(_sample_date((), sampler), AnswerType.DATE)
    if topic & CLASSIFIERS and any(token.word == "of" for token in clause.wh_phrase):
        adjective = _sample_cohyponym(gold, sampler) or sampler.sample(_ADJECTIVES)
        return FakeAnswer(adjective, AnswerType.ADJECTIVE)
    if _is_name(gold) or not gold or wh_word == "where":
        name = _sample_name(wh_word, topic, gold, sampler)
        if head and head.tag == "NNS" and " and " in answer:
            sampler.exclude_words(name)
            name += f" and {_sample_name(wh_word, topic, gold, sampler)}"
        return FakeAnswer(name, AnswerType.NAME)
    if wh_word in {"who", "whom", "whose"}:
        return FakeAnswer(sampler.sample(_OCCUPATIONS))
    return _sample_generic_answer(clause, gold, sampler)


def _is_date(tokens: Phrase) -> bool:
    has_year = any(YEAR_RE.match(token.text) for token in tokens)
    return has_year or any(token.text in _MONTHS or token.word == "century" for token in tokens)


def _is_name(tokens: Phrase) -> bool:
    """Return whether most content words of `tokens` are capitalized."""
    capitalized = [token.text != token.word for token in tokens if token.is_content]
    return 2 * sum(capitalized) > len(capitalized)


def _sample_date(gold: Phrase, sampler: ReplacementSampler) -> str:
    """Return a century, time of day, decade, year, month or full date, in the format of `gold`."""
    text = " ".join(token.text for token in gold)
    if century := re.search(r"(\d+\w\w)[ -]century", text):
        return f"the {sampler.sample_number(century[1])} century"
    if time_of_day := re.search(r"\b\d\d?:\d\d\b", text):
        return f"{sampler.sample_number(time_of_day[0][0])}:{sampler.sample_number('10')}"
    gold_year = re.search(rf"{YEAR_RE.pattern}s?", text)
    year = sampler.sample_number(gold_year[0] if gold_year else "1961")
    if year.endswith("s"):
        return f"the {year}"
    gold_month = next((token.text for token in gold if token.text in _MONTHS), None)
    if gold_month is None:
        return year
    month = sampler.sample(get_contrasts(gold_month, "NNP"))
    if re.search(r"\b\d\d?(st|nd|rd|th)?\b", text):
        return f"{month} {sampler.sample_number('15')}" + (f", {year}" if gold_year else "")
    return f"{month} {year}" if gold_year else month


def _sample_amount(gold: Phrase, sampler: ReplacementSampler) -> str | None:
    """Return another number and unit, or another date. Return None if `gold` is neither."""
    index = next((index for index, token in enumerate(gold) if token.is_number), None)
    if index is None or len(gold) > 6 or any(token.is_noun for token in gold[:index]):
        return _sample_date(gold, sampler) if _is_date(gold) and len(gold) <= 4 else None
    if _is_date(gold):
        return _sample_date(gold, sampler)
    currency, unit = get_token(gold, index - 1), get_token(gold, index + 1)
    text = (currency.text if currency.tag == "$" else "") + sampler.sample_number(gold[index].text)
    if unit.word in {"%", "percent", "per"}:
        return f"{text}%" if text[-1].isdecimal() else f"{sampler.sample_number('45')}%"
    with suppress(NoReplacementError):
        text += f" {sampler.sample(get_contrasts(unit.text, 'NN' if unit.tag == 'CD' else 'NNS'))}"
    return text


def _sample_how_answer(wh_phrase: Phrase, gold: Phrase, sampler: ReplacementSampler) -> FakeAnswer:
    """Return a method for a bare "how", and otherwise a frequency, amount or degree."""
    if len(wh_phrase) == 1:
        return FakeAnswer(sampler.sample(_METHODS))
    degree = wh_phrase[1].word
    if degree == "often":
        text = f"every {sampler.sample_number('two')} {sampler.sample(_TIME_UNITS)}"
    elif degree == "many" and not any(token.word.endswith("illion") for token in gold):
        number = next((token.text for token in gold if token.is_number), "two")
        text = sampler.sample_number(number)
    elif not _is_date(gold) and (amount := _sample_amount(gold, sampler)):
        text = amount
    elif is_quantity_phrase(wh_phrase):
        text = f"{sampler.sample_number('45')}%"
    elif degree == "long":
        text = f"{sampler.sample_number('two')} {sampler.sample(_TIME_UNITS)}"
    else:
        return FakeAnswer(sampler.sample(_DEGREES), AnswerType.ADJECTIVE)
    return FakeAnswer(text, AnswerType.QUANTITY)


def _sample_cohyponym(gold: Phrase, sampler: ReplacementSampler) -> str | None:
    """Return a co-hyponym of a one-word `gold` answer, such as another color, or else None."""
    content = [token for token in gold if token.is_content]
    if len(content) == 1 and not content[0].is_verb:
        with suppress(NoReplacementError):
            return sampler.sample(get_contrasts(content[0].text, content[0].tag))
    return None


def _sample_name(
    wh_word: str, topic: frozenset[str], gold: Phrase, sampler: ReplacementSampler
) -> str:
    """Return a named entity of the type that `wh_word` and the head noun's stems `topic` imply."""
    is_proper = wh_word != "who" and all(token.is_proper_noun for token in gold)
    if is_proper and (cohyponym := _sample_cohyponym(gold, sampler)):
        return cohyponym
    if wh_word == "where" or topic & _LOCATION_NOUNS:
        return sampler.sample(_CITIES)
    if topic & {"country", "nation"}:
        return sampler.sample(get_contrasts("France", "NNP"))
    if len(gold) == 1 and gold[0].text.isupper():
        return sampler.sample_acronym()
    if topic & _COMPANY_NOUNS:
        return f"{sampler.sample_surname()} {sampler.sample(_COMPANY_SUFFIXES)}"
    if "team" in topic:
        return f"{sampler.sample(_CITIES)} {sampler.sample(('Otters', 'Herons', 'Badgers'))}"
    if wh_word in {"who", "whom", "whose"} or topic & _PERSON_NOUNS:
        return sampler.sample_full_name()
    surname = sampler.sample_surname()
    return surname if len(gold) == 1 else f"{surname} {sampler.sample(_NAME_SUFFIXES)}"


def _sample_generic_answer(clause: Clause, gold: Phrase, sampler: ReplacementSampler) -> FakeAnswer:
    """Return an activity, an adjective, or a common noun that agrees in number with the verb."""
    if any(token.word == "do" for token in clause.predicate):
        return FakeAnswer(sampler.sample(_ACTIVITIES))
    cohyponym = _sample_cohyponym(gold, sampler)
    if all(get_lexicon_tag(token.word).startswith("JJ") for token in gold):
        return FakeAnswer(cohyponym or sampler.sample(_ADJECTIVES), AnswerType.ADJECTIVE)
    verb = get_token(clause.auxiliary or clause.predicate, 0)
    is_singular = verb.tag == "VBZ" or verb.word == "was"
    is_plural = verb.word in {"are", "were"} or (gold[-1].tag == "NNS" and not is_singular)
    return FakeAnswer(cohyponym or sampler.sample(_PLURAL_NOUNS if is_plural else _MASS_NOUNS))
