"""Tokenizes a cell or a question into words, numbers and dates, normalizing their spelling."""

import re
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from typing import NamedTuple

from askwhy_server.context.tables.number_parsing import (
    CLOCK_PATTERN,
    NUMBER_PATTERN,
    apply_scale,
    parse_clock,
    parse_number,
)
from askwhy_server.reference_models.neural_programmer.months import (
    ENGLISH,
    MONTHS,
    fold_text,
    get_month_numbers,
)

_DAY = 1 / 372  # A date's value is in years, counting 31 days for every month.

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth"
_NUMBER_WORDS = (
    {word: value for value, word in enumerate(_CARDINALS.split())}
    | {"once": 1, "twice": 2}
    | {word: value for value, word in enumerate(_ORDINALS.split(), 1)}
)
# Month abbreviations in other languages, which are ordinary words inside an English sentence.
_ENGLISH_HOMOGRAPHS = ("ago", "led", "out", "set")

_MONTH = "MONTH"  # A placeholder that `_compile_term_pattern` replaces with month names.
_ORDINAL_SUFFIX = r"(?:st|nd|rd|th)"
_QUARTER = rf"""(?:
    (?:q|qtr\.?\ ?|quarter\ )[1-4](?!\d) | [1-4]q(?![^\W\d])
  | (?:[1-4](?:{_ORDINAL_SUFFIX}|\.|er|e|º)|(?a:first|second|third|fourth))[-\ ]
    (?:quarter|qtr|quartal|trimestre|kwartaal|kvartal)\b(?![-\ ]final)
)"""
# With a year, T1 and K1 are quarters too, and H1 is a half.
_PERIOD = rf"(?:{_QUARTER}|[tk][1-4](?!\d)|h[12](?!\d)|[12]h(?=\d))"
_FULL_YEAR = r"(?:(?:fy\ ?)?(?:19|20)\d\d|fy\ ?\d\d)"
_PERIOD_START = r"(?=[\dqtkhfs])"
_TERM_TEMPLATE = rf"""
    {_PERIOD_START}(?<!\w)(?P<period>
        (?P<year_before>{_FULL_YEAR})[-/.,\ ]{{0,3}}{_PERIOD}
      | {_PERIOD}(?:[-/,\ ]{{0,3}}|\ of\ )(?P<year_after>{_FULL_YEAR})
      | {_QUARTER}(?:(?:[-/]|\ ?['’]|(?<=q)|\ (?=\d\d$))(?P<short_year>\d\d))?
    )(?!\w|[.,:]\d)
  | (?P<date>(?:
        (?P<iso>\d{{4}}(?P<iso_mark>[-/.])\d\d?(?P=iso_mark)\d\d?)
      | (?P<numeric>\d\d?(?P<mark>[/.])[ ]?\d\d?(?P=mark)[ ]?(?:\d{{4}}|\d\d)(?!\.\d)
          | \d\d?-\d\d?-\d{{4}} | (?<!-)\d\d-\d\d-\d\d(?!-))
      | \d\d?{_MONTH}\d{{4}} | {_MONTH}/\d\d?/\d{{4}}
      | \d\d?(?:[-/\ ]|\.\ ?){_MONTH}\.?[-/\ ]\d\d(?![\d:]) | \d{{4}},?[-/\ ]{_MONTH}[-/\ ]\d\d?
      | (?:\d\d?(?:{_ORDINAL_SUFFIX}|\.|er|º)?(?:\ of|\ de)?[-/\s]?{_MONTH}
          | {_MONTH}\.?[-\s]\d\d?{_ORDINAL_SUFFIX}?(?!\d))
        (?:\.?(?:,|\ del?)?[-/\s]\d{{4}})?
      | {_MONTH}\.?(?:,|\ of|\ del?)?[-\s]\d{{4}}
    ))(?:[T\ ](?P<time>{CLOCK_PATTERN}))?(?!\d)
  | (?![1-9]\d{{0,2}}(?:\.\d{{3}})+(?!\.?\d))(?P<version>\d{{1,5}}(?:\.\d{{1,5}}){{2,3}})(?!\d)
  | {NUMBER_PATTERN}
  | (?P<word>[^\W\d_](?:[^\W\d_]|[\u0300-\u036f])*|\d+|[%\#])(?:['’]s\b)?
"""
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_DIGITS = re.compile(r"\d+")
_LETTERS = re.compile(r"[^\W\d_]{3,}")
_SHORT_DATES = (
    re.compile(r"(?P<year>\d{4})[-/](?P<month>0[1-9]|1[0-2])"),
    re.compile(r"(?P<month>0?[1-9]|1[0-2])[-/](?P<year>(?:19|20)\d\d)"),
    re.compile(r"(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])"),
)
_SHORT_MONTH = re.compile(r"(?P<month>[^\d.'’ -]{3,12}+)\.?(?:-| ?['’]|(?P<space> ))(?P<year>\d\d)")
_UNPADDED_DOTTED_DATE = re.compile(r"(?!\d\d\.\d\d\.)\d\d?\.\d\d?\.\d\d")
VERSION_NUMBER = re.compile(r"(?<![\d.,])\d{1,5}(?:\.\d{1,5}){1,3}(?!\d)")


class TermKind(Enum):
    WORD = "word"
    NUMBER = "number"
    ORDINAL = "ordinal"
    DATE = "date"


@dataclass(frozen=True)
class ColumnFormat:
    """Resolves ambiguous spellings such as 1,250, 03/04/2020 and 2010-11."""

    decimal_comma: bool = False
    day_first: bool = False
    short_dates: bool = False
    """Whether a whole cell such as 2010-11, 11/2010, Nov-10 or 20101103 is a date."""
    language: str = ENGLISH
    """The locale of the month names."""
    periods: bool = True
    """Whether Q3 and "3rd quarter" are dates, rather than a word and a number."""
    dotted_dates: bool = False
    """Whether 1.10.12 is a date, rather than a version."""
    versions: bool = False
    """Whether 3.10 is a version, which follows 3.9 and differs from 3.1."""


class Term(NamedTuple):
    """A word, number or date at the character offsets `start` to `end`."""

    start: int
    end: int
    kind: TermKind
    keys: tuple[str, ...]
    """Normalized strings for matching. All spellings of a number or a date have the same keys."""
    word: str = ""
    """The folded text if the term is written in letters only, and otherwise empty."""
    value: float | None = None
    """A date is in years, below 1 if it has no year. A clock time is in seconds."""
    duration: float = 0.0
    """A date's length in years: a day, a month, a quarter or a half-year."""


def parse_terms(text: str, column_format: ColumnFormat) -> list[Term]:
    """Return the terms of `text` in order, omitting punctuation.

    `column_format.versions` changes keys and values, but never the terms' offsets.
    """
    text = text if text.isascii() else text.translate(_FULL_WIDTH_TO_ASCII)
    if column_format.short_dates and (date := match_short_date(text, column_format.language)):
        name, day = fold_text(date["month"]), int(date.groupdict().get("day", 0))
        month = int(name) if name.isdigit() else get_month_numbers(column_format.language)[name]
        return [_build_date(date, _parse_year(date["year"]), month, day)]
    if text.isdecimal() and len(text) <= 15:  # Fast path for the most common kind of cell.
        return [Term(0, len(text), TermKind.NUMBER, (str(int(text)),), value=float(text))]
    pattern = _compile_term_pattern(column_format.language, column_format.periods)
    return [_parse_term(match, column_format) for match in pattern.finditer(text)]


def match_short_date(cell: str, language: str) -> re.Match[str] | None:
    """Match a cell that is a date only under `short_dates`. Groups: year, month, optional day."""
    match = _SHORT_MONTH.fullmatch(cell)
    if match and fold_text(match["month"]) in get_month_numbers(language):
        # In English, "May 12" is a month and a day.
        return None if match["space"] and language == ENGLISH else match
    return next(filter(None, (pattern.fullmatch(cell) for pattern in _SHORT_DATES)), None)


def is_bare_quarter(term: Term) -> bool:
    """Return whether `term` is a quarter without a year, such as Q3, which may also be a name."""
    return term.kind is TermKind.DATE and len(term.keys) == 1


def get_quarter(term: Term) -> str | None:
    """Return the key of the quarter that contains a day or a month, and None for other terms."""
    has_month = term.kind is TermKind.DATE and term.keys[0] in MONTHS
    return f"q{MONTHS.index(term.keys[0]) // 3 + 1}" if has_month else None


def is_year(term: Term) -> bool:
    """Return whether `term` is an integer from 1500 to 2100."""
    value = term.value or 0
    return term.kind is TermKind.NUMBER and 1500 <= value <= 2100 and value % 1 == 0


@cache
def _compile_term_pattern(language: str, periods: bool) -> re.Pattern[str]:
    month = rf"(?:{'|'.join(get_month_numbers(language))})(?![^\W\d]|[\u0300-\u036f])"
    template = _TERM_TEMPLATE if periods else _TERM_TEMPLATE.replace(_PERIOD_START, "(?!)")
    return re.compile(template.replace(_MONTH, month), re.VERBOSE | re.IGNORECASE)


def _parse_term(match: re.Match[str], column_format: ColumnFormat) -> Term:
    text = match[0]
    if word := match["word"]:
        is_english = word in _ENGLISH_HOMOGRAPHS and text != match.string.rstrip(".")
        language = ENGLISH if is_english else column_format.language
        return Term(match.start(), match.end(), *_normalize_word(word, language))
    if (
        match["version"]
        or (column_format.versions and VERSION_NUMBER.fullmatch(text))
        or (not column_format.dotted_dates and _UNPADDED_DOTTED_DATE.fullmatch(text))
    ):
        parts = enumerate(text.split("."))
        value = sum(int(part) / 1e5**position for position, part in parts)
        return Term(*match.span(), TermKind.NUMBER, (re.sub(r"(\.0)+$", "", text),), value=value)
    if match["period"]:
        return _parse_period(match)
    if match["date"]:
        return _parse_date(match, column_format)
    value, suffix = parse_number(match, column_format.decimal_comma), match["suffix"]
    # The suffix is a key of its own, so that 100M matches "100 m". Adding 0.0 normalizes -0.0.
    keys = (f"{value + 0.0:.15g}", *([suffix.lower()] if suffix else []))
    kind = TermKind.ORDINAL if match["ordinal"] else TermKind.NUMBER
    return Term(*match.span(), kind, keys, value=apply_scale(value, suffix))


@lru_cache(2**14)
def _normalize_word(
    text: str, language: str
) -> tuple[TermKind, tuple[str, ...], str, float | None]:
    """Return the `kind`, `keys`, `word` and `value` of a term that is written in letters."""
    word = fold_text(text)
    if (value := _NUMBER_WORDS.get(word)) is not None:
        kind = TermKind.ORDINAL if word in _ORDINALS.split() else TermKind.NUMBER
        return kind, (str(value),), word, value
    if number := get_month_numbers(language).get(word):
        month = MONTHS[number - 1]
        return TermKind.WORD, (month,), word if word in get_month_numbers(ENGLISH) else month, None
    return TermKind.WORD, (_strip_plural(word),), word, None


def _strip_plural(word: str) -> str:
    """Return a stem that a word's singular and plural share. It need not be a real word."""
    if len(word) > 3 and word.endswith("s") and not word.endswith("ss"):
        word = word[:-1]
    if len(word) > 3 and word.endswith(("ie", "che", "she", "sse", "xe")):
        return word[:-2] + "y" if word.endswith("ie") else word[:-1]
    return word


def _parse_date(match: re.Match[str], column_format: ColumnFormat) -> Term:
    fields = _DIGITS.findall(match["date"])
    if match["iso"]:
        year, month, day = map(int, fields)
    elif match["numeric"]:
        month, day, year = int(fields[0]), int(fields[1]), _parse_year(fields[2])
        if month > 12 or (day <= 12 and (column_format.day_first or match["mark"] == ".")):
            month, day = day, month
    else:
        names = _LETTERS.findall(fold_text(match["date"]))
        month = next(filter(None, map(get_month_numbers(column_format.language).get, names)), 0)
        fields.sort(key=lambda field: len(field) > 2)
        day = int(fields.pop(0)) if len(fields[0]) <= 2 else 0
        year = _parse_year(fields[0]) if fields else 0
    if not (1 <= month <= 12 and day <= 31):  # A code or a score that resembles a date.
        keys = tuple(str(int(field)) for field in _DIGITS.findall(match[0]))
        return Term(*match.span(), TermKind.NUMBER, keys, value=float(keys[0]))
    time = match["time"]
    seconds = parse_clock(time) * 60 ** (2 - time.count(":")) if time else 0
    return _build_date(match, year, month, day, min(seconds, 86_399))


def _parse_period(match: re.Match[str]) -> Term:
    """Parse a quarter or a half-year."""
    year_text = match["year_before"] or match["year_after"] or match["short_year"] or ""
    name = fold_text(match[0].replace(year_text, "", 1))
    year = _parse_year(_DIGITS.findall(year_text)[0]) if year_text else 0
    digit = _DIGITS.search(name)
    number = int(digit[0]) if digit else _NUMBER_WORDS[_LETTERS.findall(name)[0]]
    letter, month_count = ("h", 6) if re.search(r"h\d|\dh", name) else ("q", 3)
    keys = (f"{letter}{number}", *([str(year)] if year else []))
    duration = month_count * 31 * _DAY
    return Term(*match.span(), TermKind.DATE, keys, "", year + (number - 1) * duration, duration)


def _build_date(match: re.Match[str], year: int, month: int, day: int, seconds: float = 0) -> Term:
    """Build a date term. A missing `year` or `day` is 0."""
    value = year + ((month - 1) * 31 + max(day - 1, 0) + seconds / 86_400) * _DAY
    keys = (MONTHS[month - 1], *(str(field) for field in (day, year) if field))
    return Term(
        *match.span(), TermKind.DATE, keys, value=value, duration=_DAY if day else 31 * _DAY
    )


def _parse_year(digits: str) -> int:
    """Parse a year. Two digits follow the spreadsheet convention: 30 is 1930, and 29 is 2029."""
    year = int(digits)
    return year if len(digits) > 2 else year + (1900 if year >= 30 else 2000)
