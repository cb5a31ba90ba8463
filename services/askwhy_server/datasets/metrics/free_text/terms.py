"""Reduces a text to its content terms, each with its kind, clause and polarity."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from enum import Enum, auto
from functools import lru_cache

import regex
from msgspec import Struct
from text_to_num import alpha2digit, text2num

from askwhy_server.text.english.lexicon import get_lexicon_tag, get_stems, parse_word_set
from askwhy_server.text.segmentation import UNSPACED_SCRIPT, find_sentence_spans


class Kind(Enum):
    WORD = auto()
    NAME = auto()
    NUMBER = auto()


class Term(Struct):
    """A word, name or number. Function words are not terms."""

    key: str
    """The case-folded lemma, or a number's canonical digits."""
    kind: Kind
    separator: str
    """How it is joined to the previous term: "", or one of ",", "and", "or" and "to"."""
    clause_index: int
    sentence_index: int
    bound: int = 0
    """1 after "more than" or "after", -1 after "less than" or "before", and otherwise 0."""
    is_negated: bool = False


_FUNCTION_WORDS = parse_word_set(
    """a an the this these those its his her their your our my it he she they we you i him them us
    me there here am is are was were be been being do does did has have had can ca could will wo
    would shall should may might must of in on at by for from with into onto per via than up out
    about around approximately roughly nearly almost within over also only just both either each
    every some any such very so then too what how why many much please maybe perhaps possibly
    probably answer der die das den dem des ein eine einen im ist sind el la los las le les de"""
)
_CLAUSE_OPENERS = parse_word_set(
    "but however although though while whereas because since as if when where which who whom whose "
    "that until except aber sondern mais pero 但"
)
_NEGATIONS = parse_word_set(
    "not no never neither nor nobody nothing cannot "
    "nicht kein keine keinen nie pas jamais nunca 不 没"
)
_EXCLUSIONS = parse_word_set("without instead rather unlike")
_SEPARATORS = {"or": "or", "oder": "or", "ou": "or", "或": "or", "and": "and", "&": "and"}
_SEPARATORS |= {"und": "and", "|": "and", "to": "to", "-": "to"} | dict.fromkeys(",;、", ",")
_BOUNDS = dict.fromkeys(("more", "greater", "over", "above", "after", "least"), 1)
_BOUNDS |= dict.fromkeys(("less", "fewer", "under", "below", "before", "most"), -1)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_UNITS = """%=percent $=dollar usd=dollar €=euro eur=euro £=pound °=degree km=kilometer kg=kilogram
kilometre=kilometer metre=meter cm=centimeter mb=megabyte gb=gigabyte tb=terabyte"""
_UNIT_NAMES = dict(entry.split("=") for entry in _UNITS.split())
MONTHS = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
]
_ISO_DATE = regex.compile(r"(?<![\w-])(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)(?![\d-])")
_OTHER_NUMBER_LANGUAGES = ("de", "es", "fr", "it", "nl", "pt")

_TO_ASCII = str.maketrans("‘’‐‑‒–—−", "''------")
_LATIN_ACCENT = regex.compile(r"(?<=\p{Latin})\p{Mn}+")
_SCALE = "|".join(_SCALES)
_REWRITES = [
    (regex.compile(pattern, regex.IGNORECASE | regex.MULTILINE), replacement)
    for pattern, replacement in {
        r"^[ \t]*(?:\d{1,2}[.)]|[-*•])[ \t]+(?=\w)": ", ",  # A list item's marker.
        r"(?<=\w)n't\b": " not",
        r"(?<=\w)'(?:s|re|ve|ll|d|m)\b": "",
        r"\bnot (?:only|just)\b": "",
        r"\bnot\b(?=[^.,;]{0,60}\buntil\b)": "",
        r"\bper cent\b": "percent",
        r"\b(more|greater|less|fewer) than\b": r"\1",
        rf"\ba (?=(?:{_SCALE})\b)": "one ",
        r"(?<=\b\p{L})\.(?=\p{L}\b)": "",  # "U.S." equals "US".
        r"(?<=\d) ?([ap])m\b": r" \1meridiem",  # "am" alone is a function word.
        rf"([$€£]) ?(\d(?:[\d.,]*\d)?(?: (?:{_SCALE}))?)": r"\2 \1",
        r"(\.\d*[1-9])0+(?= ?(?:[%$€£]|dollar|euro|pound|percent))": r"\1",
    }.items()
]
_SCALED_NUMBER = regex.compile(rf"(?<![\d.,])(\d{{1,9}}(?:\.\d+)?) ({_SCALE})\b", regex.IGNORECASE)
_LETTER = rf"(?:(?!{UNSPACED_SCRIPT})[\p{{L}}\p{{M}}])"
_TOKEN = regex.compile(
    rf"(?P<number>(?:(?<![\w)%-])-)?(?:\d+(?:[.,:]\d+)*|(?<![\w.])\.\d+))(?:(?:st|nd|rd|th)\b)?"
    rf"|{_LETTER}(?:{_LETTER}|\d)*(?:\+\+|#)?|(?=\S)\X"
)
_GROUPED_DIGITS = regex.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")


def normalize_text(text: str) -> str:
    """Return `text` in NFKC, with ASCII quotes and dashes, and Latin letters without accents."""
    decomposed = unicodedata.normalize("NFKD", text).translate(_TO_ASCII)
    return unicodedata.normalize("NFC", _LATIN_ACCENT.sub("", decomposed))


def split_tokens(text: str) -> tuple[str, ...]:
    """Return the case-folded words and numbers of `text`, including function words."""
    tokens = (match[0] for match in _TOKEN.finditer(normalize_text(text).casefold()))
    return tuple(token for token in tokens if _is_lexical(token))


def extract_terms(text: str) -> list[Term]:
    """Return the terms of `text` in order. A negation applies to its whole clause."""
    text = _ISO_DATE.sub(
        lambda m: f"{m[3]} {MONTHS[int(m[2]) - 1].title()} {m[1]}", normalize_text(text)
    )
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _SCALED_NUMBER.sub(lambda m: f"{Decimal(m[1]).scaleb(_SCALES[m[2].lower()]):f}", text)
    terms: list[Term] = []
    clause_index, negated_clauses = 0, set()
    for sentence_index, (start, end) in enumerate(find_sentence_spans(text)):
        clause_index, separator, bound = clause_index + 1, ",", 0
        for token, kind in _classify_tokens(text[start:end]):
            word = token.casefold()
            if kind is None:
                if word in _CLAUSE_OPENERS | _EXCLUSIONS or word in ("and", *",;:()."):
                    clause_index += 1
                if word in _NEGATIONS or word in _EXCLUSIONS:
                    negated_clauses.add(clause_index)
                if word in _SEPARATORS and separator in ("", ","):
                    separator = _SEPARATORS[word]
                bound = _BOUNDS.get(word, 0)
                continue
            key = _format_number(token) if kind is Kind.NUMBER else _get_lemma(word)
            terms.append(Term(key, kind, separator, clause_index, sentence_index, bound))
            separator, bound = "", 0
    for term in terms:
        term.is_negated = term.clause_index in negated_clauses
    return terms


def _classify_tokens(sentence: str) -> Iterator[tuple[str, Kind | None]]:
    """Yield each token with its kind, which is None for punctuation and function words."""
    matches = list(_TOKEN.finditer(alpha2digit(sentence, "en", threshold=0)))
    is_initial = True
    for match, following in zip(matches, [*matches[1:], None], strict=False):
        token, next_token = match[0], following[0] if following else ""
        word = token.casefold()
        is_bound = word in _BOUNDS and following and following["number"]
        if match["number"]:
            yield match["number"], Kind.NUMBER
        elif is_bound or word in _NEGATIONS or word in _SEPARATORS or not _is_lexical(token):
            yield token, None
        elif _is_name(token, next_token, is_initial):
            yield token, Kind.NAME
        elif word in _FUNCTION_WORDS or word in _CLAUSE_OPENERS or word in _EXCLUSIONS:
            yield token, None
        elif (value := _parse_foreign_number(word)) is not None:
            yield str(value), Kind.NUMBER
        else:
            yield token, Kind.WORD
        is_initial = token == ":" or (is_initial and not _is_lexical(token))


def _is_lexical(token: str) -> bool:
    return token in _UNIT_NAMES or any(map(str.isalnum, token))


def _is_name(token: str, next_token: str, is_initial: bool) -> bool:
    """Return whether `token` is capitalized for another reason than starting a sentence."""
    word = token.casefold()
    if not token[0].isupper() or (token == "I" and next_token.islower()):
        return False
    is_followed_by_word = _is_lexical(next_token)
    if not is_initial or (token.isupper() and (len(token) > 1 or not is_followed_by_word)):
        return True
    if word in _FUNCTION_WORDS or word in _CLAUSE_OPENERS or word in _EXCLUSIONS:
        return word == "may" and next_token.isdigit()
    is_unknown = not get_lexicon_tag(word) and _parse_foreign_number(word) is None
    return is_unknown or next_token[:1].isupper()


@lru_cache(10_000)
def _parse_foreign_number(word: str) -> int | None:
    """Return the value of a number word that is not also an English word, such as "vier"."""
    for language in () if get_lexicon_tag(word) else _OTHER_NUMBER_LANGUAGES:
        with suppress(ValueError):
            return int(text2num(word, language))
    return None


def _get_lemma(word: str) -> str:
    lemma = min(get_stems(word), key=lambda stem: (len(stem), stem))
    if lemma == word and len(word) > 3 and not word.endswith("ss"):
        lemma = word.removesuffix("s")  # The plural of a word that the lexicon lacks.
    return _UNIT_NAMES.get(lemma, lemma)


def _format_number(digits: str) -> str:
    """Remove group separators and redundant zeros. "2,5" is 2.5, and "08:00" is 8."""
    if _GROUPED_DIGITS.fullmatch(digits):
        digits = digits.replace(",", "")
    digits = digits.replace(",", ".").removesuffix(":00")
    if digits.count(".") > 1 or ":" in digits:
        return digits.removeprefix("0")
    # Other trailing zeros stay, because version 3.10 is not 3.1.
    return f"{Decimal(regex.sub(r'(?<=\d)\.0+$', '', digits)):f}"
