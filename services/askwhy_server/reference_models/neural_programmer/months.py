"""Month names from Unicode's CLDR, through Babel, and detection of a column's language."""

import re
import unicodedata
from collections.abc import Collection
from functools import cache

from babel.dates import get_month_names

ENGLISH = "en"
MONTHS = [name.lower() for name in get_month_names(locale=ENGLISH).values()]
# No two of these locales use one name for different months, as Croatian and Polish do.
_LOCALES = "en de de_AT fr es it pt nl pl sv da nb fi cs ro el ru uk tr"
_SPREADSHEET_ABBREVIATIONS = {"sept": 9, "mrz": 3}
# A month name, optionally within a date: "Montag, 4. März 2019", "4 de marzo", "janv.-19".
_MONTH_CELL = re.compile(
    r"(?P<day>(?:\D{2,16} )?\d\d?(?:\.|er|º)?[-/\s]?(?:de )?)?(?P<name>[^\W\d_]{3,12})\.?"
    r"(?P<year>[-/\s](?:del? )?['’]?\d\d(?:\d\d)?(?:\D.{0,20})?)?"
)


def fold_text(text: str) -> str:
    """Return `text` case-folded and without accents."""
    characters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(character for character in characters if not unicodedata.combining(character))


@cache
def get_month_numbers(language: str) -> dict[str, int]:
    """Map lowercase month names in `language` and English, with and without accents, to 1-12."""
    return _SPREADSHEET_ABBREVIATIONS | {
        spelling.rstrip("."): number
        for locale in (language, ENGLISH)
        for width in ("wide", "abbreviated")
        for context in ("format", "stand-alone")
        for number, name in get_month_names(width, context, locale).items()
        for spelling in (name.lower(), fold_text(name), unicodedata.normalize("NFD", name.lower()))
    }


def detect_language(cells: Collection[str]) -> str:
    """Return the language in which most `cells` with letters are months or dates, or English."""
    text_cells = [fold_text(cell) for cell in cells if cell.lower() != cell.upper()]
    dates = list(filter(None, map(_MONTH_CELL.fullmatch, text_cells)))
    names = [date["name"] for date in dates]
    is_month_column = 2 * len(dates) > len(text_cells) and len(set(names)) <= 4 * len(MONTHS)
    if not is_month_column or get_month_numbers(ENGLISH).keys() >= set(names):
        return ENGLISH

    def find_months(language: str) -> list[int]:
        return list(filter(None, map(get_month_numbers(language).get, names)))

    language = max(_LOCALES.split(), key=lambda language: len(find_months(language)))
    months = find_months(language)
    # A single name may be another word, as in "Set 12", "12 Pro" and "Mars 96".
    has_days = all(date["day"] and (date["year"] or len(date["name"]) > 3) for date in dates)
    is_confirmed = 2 * len(months) > len(text_cells) and (len(set(months)) > 1 or has_days)
    return language if is_confirmed else ENGLISH
