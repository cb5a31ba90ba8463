"""Detects a table's header row and its repetitions, and assigns unique column names."""

import re
from collections.abc import Sequence
from itertools import islice, zip_longest
from statistics import median_high

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.rows import HEADER_SEARCH_ROWS, Row

_NUMERIC_CELL = re.compile(r"[-+−($€£ ]*\d[\d.,:/' \xa0-]*[%)$€£]?")
_DIGIT = re.compile(r"\d")
_YEAR = re.compile(r"(19|20)\d\d")
_PAGE_MARKER = re.compile(
    r"(?i)\b(?:page|seite|p[aá]gina) \d|\bcont(?:inued|['’]?d)\b|^\d+ of \d+$|^- ?\d+ ?-$"
)


def find_header(rows: Sequence[Row]) -> int:
    """Return the index of the header in `rows`. Raise InvalidInput if it is ambiguous.

    The rows above the header are titles or notes, which fill one or two cells.
    """
    index = _count_title_rows(rows[:HEADER_SEARCH_ROWS])
    if _is_two_row_header(rows[index : index + HEADER_SEARCH_ROWS]):
        raise InvalidInput(
            f"lines {rows[index].line} and {rows[index + 1].line} both look like column names; "
            "keep one header row that names every column"
        )
    return index


def _is_two_row_header(rows: Sequence[Row]) -> bool:
    """Return whether a numeric column has an empty first cell and a name in the second row."""
    if len(rows) < 3 or not _could_be_header(rows[1:]):
        return False
    return any(
        not group_name
        and any(map(str.isalpha, name))
        and (values := set(cells) - {"", name})
        and all(map(_NUMERIC_CELL.fullmatch, values))
        for group_name, name, *cells in zip(*(row.cells for row in rows), strict=False)
    )


def _count_title_rows(rows: Sequence[Row]) -> int:
    filled_counts = [sum(map(bool, row.cells)) for row in rows]
    index = next((index for index, count in enumerate(filled_counts) if count > 1), 0)
    # Two-cell notes such as "Exported:,1 May" are shorter records, or precede a blank row.
    wide_index = next((index for index, count in enumerate(filled_counts) if count > 2), index)
    if (
        wide_index > index
        and median_high(count for count in filled_counts if count > 1) > 2
        and (_starts_block(rows, wide_index) or _is_longer_record(rows, wide_index))
        and _could_be_header(rows[wide_index:])
    ):
        return wide_index
    if index == 0:
        return 0

    previous_row, row = rows[index - 1 : index + 1]
    could_be_header, is_wide = _could_be_header(rows[index:]), filled_counts[index] > 2
    if _starts_block(rows, index) and (could_be_header or index > 1 or is_wide):
        return index
    if _is_longer_record(rows, index):
        if could_be_header or len(row.cells) > 2:
            return index
    elif not could_be_header or (not is_wide and row.cells[0] and not previous_row.cells[0]):
        return index - 1  # The previous row is a header with missing names.
    elif not _is_above_later_column(previous_row, row) and (
        _has_names_above_numbers(rows[index:]) or (index > 1 and is_wide)
    ):
        return index
    raise InvalidInput(
        f"line {previous_row.line} could be a title or the header; "
        "remove the title, or name every column and quote cells that hold the separator"
    )


def _is_above_later_column(previous_row: Row, row: Row) -> bool:
    """Return whether the only cell of `previous_row` is right of the first filled cell of `row`.

    It is then as likely a column's name as a centered title.
    """
    column = next(column for column, cell in enumerate(previous_row.cells) if cell)
    return any(row.cells[:column])


def _starts_block(rows: Sequence[Row], index: int) -> bool:
    """Return whether a blank row precedes `rows[index]` in a file that is not double-spaced."""
    is_double_spaced = len(rows) > index + 1 and all(row.follows_blank_row for row in rows[1:])
    return rows[index].follows_blank_row and not is_double_spaced


def _is_longer_record(rows: Sequence[Row], index: int) -> bool:
    return len(rows[index].cells) > len(rows[index - 1].cells)


def _has_names_above_numbers(rows: Sequence[Row]) -> bool:
    """Return whether a column has numbers below its first cell, or digits only below that cell."""
    return any(
        any(map(_NUMERIC_CELL.fullmatch, cells))
        or (not _DIGIT.search(name) and 2 * len(list(filter(_DIGIT.search, cells))) > len(cells))
        for name, *cells in zip_longest(*(row.cells for row in rows), fillvalue="")
        if name
    )


def _could_be_header(rows: Sequence[Row]) -> bool:
    """Return whether the first row has no numeric cells, other than years above non-years."""
    next_cells = dict(enumerate(rows[1].cells)) if len(rows) > 1 else {}
    return all(
        _YEAR.fullmatch(cell) and not _YEAR.fullmatch(next_cells.get(column, cell))
        for column, cell in enumerate(rows[0].cells)
        if _NUMERIC_CELL.fullmatch(cell)
    )


def is_repeated_header(header: Sequence[str], cells: Sequence[str]) -> bool:
    """Return whether `cells` repeats `header`, as after a page break or in concatenated files."""
    # A concatenated file's byte-order mark precedes its first name and that name's opening quote.
    mismatches = (
        name
        for name, cell in zip_longest(header, cells, fillvalue="")
        if name.strip('\ufeff" ').casefold() != cell.strip('\ufeff" ').casefold()
    )
    if len(changed_names := list(islice(mismatches, 2))) > 1:
        return False
    # One column, such as an added index, may differ if enough names match.
    match_count = sum(any(map(str.isalpha, name)) for name in header if name not in changed_names)
    return match_count >= 1 + len(changed_names) + any(changed_names)


def find_repeated_headers(header: Sequence[str], rows: Sequence[Sequence[str]]) -> set[int]:
    """Return the indices of the `rows` that repeat `header`.

    The result is empty where a cell may legitimately equal its column's name: in a single-column
    table, or in a survey export that marks a selected option that way.
    """
    indices = {index for index, row in enumerate(rows) if is_repeated_header(header, row)}
    if len(header) < 2 or not indices:
        return set()
    names_in_data = {
        name
        for index, row in enumerate(rows)
        for name, cell in zip(header, row, strict=False)
        if name == cell and index not in indices and any(map(str.isalpha, name))
    }
    return set() if len(names_in_data) > 1 else indices


def find_page_breaks(titles: Sequence[Row], header: Row, body: Sequence[Row]) -> set[int]:
    """Return the indices in `body` of repeated headers, and of titles and page numbers above."""
    indices = find_repeated_headers(header.cells, [row.cells for row in body])
    title_texts = {" ".join(row.cells).strip() for row in titles}
    name_count = sum(map(bool, header.cells))
    for index in reversed(range(len(body) if indices else 0)):
        if index + 1 in indices or index + 1 == len(body):  # The last page has a number too.
            text = " ".join(body[index].cells).strip()
            is_short = sum(map(bool, body[index].cells)) < name_count
            if text in title_texts or (is_short and _PAGE_MARKER.search(text)):
                indices.add(index)
    return indices


def assign_column_names(header: Sequence[str]) -> list[str]:
    """Return unique names: a second "Gold" is "Gold 2", and an unnamed third column "column 3"."""
    names: list[str] = []
    for position, cell in enumerate(header, 1):
        name = stem = cell or f"column {position}"
        suffix = 1
        while name in names or (name != cell and name in header):
            suffix += 1
            name = f"{stem} {suffix}"
        names.append(name)
    return names
