"""Parses numbers, amounts of money and clock times in their common spellings."""

import math
import re

from babel import Locale
from babel.numbers import parse_decimal

_SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_SCALE_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9}
_DECIMAL_LOCALES = {".": Locale("en"), ",": Locale("de")}

CLOCK_PATTERN = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,6})?(?:\s?[ap]\.?m\b)?"
_DIGITS_PATTERN = r"""
    \d{1,3}(?:[ \xa0\u2009\u202f'’]\d{3}){1,9}(?:[.,]\d{1,30})?
  | [1-9]\d{0,2}(?:(?:,\d\d){0,9},\d{3}|(?:,\d{3}){1,9})(?:\.\d{1,30})?(?!,\d)
  | [1-9]\d{0,2}(?:\.\d{3}){1,9}(?:,\d{1,30})?
  | \d{1,30}(?:[.,]\d{1,30})?
  | (?<![\w.])\.\d{1,30}
"""
NUMBER_PATTERN = rf"""
    (?P<clock>{CLOCK_PATTERN})(?!\d)
  | (?P<minus>(?<![\w)%])[-−–](?=[$€£¥₹]?\.?\d))?(?P<money>[$€£¥₹]\ ?(?P<inner_minus>[-−])?)?
    (?P<digits>{_DIGITS_PATTERN})(?!\d)(?P<exponent>e[-+]?\d\d?\b)?
    (?:(?P<ordinal>(?:st|nd|rd|th)\b)|\s?(?P<scale>{"|".join(_SCALES)}|(?(money)(?:bn|[kmb])|(?!)))\b
      | (?P<suffix>(?-i:[kKMB]|bn))\b)?
"""
"""Compile with re.VERBOSE and re.IGNORECASE."""
AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
"""Digits whose only mark may be a decimal mark or a thousands separator."""

_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)"
ACCOUNTING_NEGATIVE = re.compile(
    rf"{_CURRENCY}? ?\({_CURRENCY}? ?\d[\d.,\s]*(?:{_CURRENCY}|%)?\)"
    rf"|[-−] ?{_CURRENCY} ?\d[\d.,\s]*|(?!\d{{4}}-)\d(?:[\d.,]*\d)?-"
)
"""A cell with a detached sign: (120), -USD 5 or 120.50-, but not the open range 1990-."""
_NUMERIC_CELL = re.compile(
    rf"(?:\W|{_CURRENCY}){{0,4}}?(?>{NUMBER_PATTERN})(?![-–/.]\d)", re.VERBOSE | re.IGNORECASE
)


def parse_number(match: re.Match[str], decimal_comma: bool) -> float:
    """Return the value of a match of NUMBER_PATTERN, without the scale of its `suffix` group.

    `decimal_comma` resolves an AMBIGUOUS_NUMBER. A clock time is returned in seconds.
    """
    if match["clock"]:
        return parse_clock(match["clock"])
    digits = re.sub(r"[^\d.,]", "", match["digits"])
    last_mark = "," if digits.rfind(",") > digits.rfind(".") else "."
    if AMBIGUOUS_NUMBER.fullmatch(match["digits"]):
        decimal_mark = "," if decimal_comma else "."
    else:  # A repeated mark groups thousands.
        decimal_mark = last_mark if digits.count(last_mark) < 2 else ".,".replace(last_mark, "")
    value = float(parse_decimal(digits + (match["exponent"] or ""), _DECIMAL_LOCALES[decimal_mark]))
    value = apply_scale(value, match["scale"])
    return -value if match["minus"] or match["inner_minus"] else value


def apply_scale(value: float, scale: str | None) -> float:
    """Multiply `value` by a scale such as "million" or "k", rounding to 15 significant digits."""
    if not scale:
        return value
    return float(f"{value * (_SCALES | _SCALE_SUFFIXES).get(scale.casefold(), 1):.15g}")


def parse_clock(text: str) -> float:
    """Return a match of CLOCK_PATTERN in units of its last field."""
    fields = [float(field) for field in re.findall(r"\d+\.?\d*", text.replace(",", "."))]
    if meridiem := re.search("[ap]", text.lower()):
        fields[0] = fields[0] % 12 + 12 * (meridiem[0] == "p")
    return sum(field * 60**power for power, field in enumerate(reversed(fields)))


def parse_numeric_cell(cell: str, decimal_comma: bool = False) -> float:
    """Return the number that `cell` starts with, or NaN for text, a numeric date or a score."""
    if not (match := _NUMERIC_CELL.match(cell)):
        return math.nan
    value = apply_scale(parse_number(match, decimal_comma), match["suffix"])
    return -abs(value) if ACCOUNTING_NEGATIVE.fullmatch(cell) else value
