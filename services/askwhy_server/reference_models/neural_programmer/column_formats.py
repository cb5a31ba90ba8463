"""Infers each column's number and date format from its unambiguous cells."""

import re
from dataclasses import replace
from typing import NamedTuple

from askwhy_server.context.tables.number_parsing import AMBIGUOUS_NUMBER
from askwhy_server.context.tables.parsed_table import ParsedTable
from askwhy_server.reference_models.neural_programmer.months import ENGLISH, detect_language
from askwhy_server.reference_models.neural_programmer.terms import (
    VERSION_NUMBER,
    ColumnFormat,
    match_short_date,
)

_AMOUNT = re.compile(r"[^\w.,]{0,4}(?:[A-Z]{3} ?)?(\d[\d.,]{0,40})(?<![.,])(?: ?[^\d.,]{1,12})?")
_NUMERIC_DATE = re.compile(
    r"(?<![\d/-])(\d\d?)([/-]) ?(\d\d?)\2 ?(?:\d{4}|(?:(?<=/)|(?<=\d\d-\d\d-))\d\d)(?!\d)"
)
_PERIOD_ABBREVIATION = re.compile(r"(?i)\b([qtkh])[1-4]\b")
_GROUPED_INTEGER = re.compile(r"\d{1,3}([.,])(?:\d{2,3}\1)+\d{3}")
_DECIMAL = re.compile(r"(?:\d+|\d{1,3}(?:[.,]\d{3})+)([.,])\d+")
_VERSION_NAME = re.compile(r"(?i)\b(?:versions?|ver|release|build|firmware)\b")
_DATE_NAME = re.compile(r"(?i)\b(?:dates?|datum|data|fecha)\b")
_DATE_FIX = "write dates as 2020-04-03 or 3 April 2020"


class FormatAmbiguity(NamedTuple):
    """A second format that fits a column, and the error message that explains the ambiguity."""

    alternative: ColumnFormat
    message: str


class _Evidence(NamedTuple):
    """A column's net votes, positive for decimal comma or day first, and its ambiguous cells."""

    comma_votes: int
    day_votes: int
    ambiguous_numbers: list[str]
    ambiguous_dates: list[str]
    has_integers: bool


def infer_column_formats(table: ParsedTable) -> list[tuple[ColumnFormat, FormatAmbiguity | None]]:
    """Return each column's format, and its ambiguity if it has one.

    The column's own cells take precedence, then the other columns, then the file's separator.
    """
    columns = [set(cells) for cells in zip(*table.rows, strict=True)]
    evidence = list(map(_collect_evidence, columns))
    comma_votes = sum(item.comma_votes for item in evidence)
    day_votes = sum(item.day_votes for item in evidence)
    return [
        _resolve_format(name, cells, item, comma_votes, day_votes, table.is_semicolon_separated)
        for name, cells, item in zip(table.columns, columns, evidence, strict=True)
    ]


def _collect_evidence(cells: set[str]) -> _Evidence:
    comma_votes, day_votes, numbers, dates, has_integers = 0, 0, [], [], False
    for cell in cells:
        if date := _NUMERIC_DATE.search(cell):
            first, second = int(date[1]), int(date[3])
            if max(first, second) > 12:
                day_votes += 1 if first > 12 else -1
            elif first != second:
                dates.append(date[0])
        elif amount := _AMOUNT.fullmatch(cell):
            if AMBIGUOUS_NUMBER.fullmatch(digits := amount[1]):
                numbers.append(digits)
            elif match := _GROUPED_INTEGER.fullmatch(digits):
                comma_votes += 1 if match[1] == "." else -1
            elif match := _DECIMAL.fullmatch(digits):
                comma_votes += 1 if match[1] == "," else -1
            has_integers |= digits.isdigit()
    return _Evidence(comma_votes, day_votes, numbers, dates, has_integers)


def _resolve_format(
    name: str,
    cells: set[str],
    evidence: _Evidence,
    comma_votes: int,
    day_votes: int,
    semicolons: bool,
) -> tuple[ColumnFormat, FormatAmbiguity | None]:
    """Combine a column's `evidence` with the whole table's `comma_votes` and `day_votes`."""
    number = min(evidence.ambiguous_numbers, default="")
    has_point = "." in number
    # No decimal format writes both 12,500 and 980.
    is_grouped = evidence.has_integers and any(
        text[-1] == "0" for text in evidence.ambiguous_numbers
    )
    if is_grouped and not has_point and not semicolons:
        comma_votes = 0  # Another column's "1,2" is then a list, not a decimal.
    comma_votes, day_votes = evidence.comma_votes or comma_votes, evidence.day_votes or day_votes
    if not comma_votes and semicolons and (is_grouped or (has_point and evidence.has_integers)):
        comma_votes = 1 if has_point else -1
    language = detect_language(cells)
    short_dates, ambiguous_month = _detect_short_dates(cells, language)
    column_format = ColumnFormat(
        decimal_comma=comma_votes > 0 if comma_votes else semicolons,
        day_first=day_votes > 0 if day_votes else semicolons,
        short_dates=short_dates,
        language=language,
        periods=_could_hold_periods(cells),
        dotted_dates=bool(_DATE_NAME.search(name)),
        versions=_holds_versions(name, cells),
    )
    if evidence.ambiguous_dates and not day_votes:
        message = (
            f"{min(evidence.ambiguous_dates)} could have the day or the month first; {_DATE_FIX}"
        )
        alternative = replace(column_format, day_first=not semicolons)
    elif ambiguous_month:
        message = f"{ambiguous_month} could end in a year or a day; {_DATE_FIX}"
        alternative = replace(column_format, short_dates=False)
    elif number and not comma_votes and (semicolons or (has_point and is_grouped)):
        fix = "remove thousands separators, or give every number the same decimals"
        if semicolons:
            fix = "save it as XLSX, or with commas between cells and no thousands separators"
        mark = "point" if has_point else "comma"
        message = f"the {mark} in {number} could mark decimals or thousands; {fix}"
        alternative = replace(column_format, decimal_comma=not semicolons)
    else:
        return column_format, None
    return column_format, FormatAmbiguity(alternative, message)


def _holds_versions(name: str, cells: set[str]) -> bool:
    """Return whether the column's name, a cell like 1.2.3, or 3.10 beside 3.1 implies versions."""
    numbers = {match[0] for cell in cells if (match := VERSION_NUMBER.search(cell))}
    if not numbers or _DATE_NAME.search(name) or re.search(r"\.0\d", " ".join(numbers)):
        return False
    if _VERSION_NAME.search(name):
        return True
    majors = {number.removesuffix(".10") for number in numbers if number.endswith(".10")}
    has_patch = any(re.fullmatch(r"\d\.\d\d?\.\d\d?", number) for number in numbers)
    return has_patch or any({f"{major}.1", f"{major}.9"} & numbers for major in majors)


def _could_hold_periods(cells: set[str]) -> bool:
    """Return False where T2 or K2 is rare in the column, and so probably a name, not a quarter."""
    letters = [match[1].lower() for match in map(_PERIOD_ABBREVIATION.search, cells) if match]
    return set(letters) <= {"q"} or 2 * len(letters) > len(cells - {""})


def _detect_short_dates(cells: set[str], language: str) -> tuple[bool, str]:
    """Return `ColumnFormat.short_dates`, and a cell such as Nov-10 if 10 could also be a day."""
    dates = []
    for cell in cells:
        if date := match_short_date(cell, language):
            dates.append(date)
        elif cell.isdigit() and len(cell) > 4:  # A column of numbers, some resembling 20101103.
            return False, ""
    if language != ENGLISH:
        return bool(dates), ""
    named_dates = [date for date in dates if not date["month"].isdigit()]
    years = [int(date["year"]) for date in named_dates]
    # Years repeat across months, whereas days seldom do.
    if named_dates and len(set(years)) == len(years) and all(1 <= year <= 31 for year in years):
        return True, min((date[0] for date in named_dates if "-" in date[0]), default="")
    return not all(map(_is_season, dates)), ""


def _is_season(date: re.Match[str]) -> bool:
    """Return whether `date` is a pair of consecutive years, such as 2010-11."""
    return date.lastgroup == "month" and date["month"] == f"{(int(date['year']) + 1) % 100:02}"
