"""Detects the separator of CSV or TSV text and splits the text into records."""

import _csv
import re
from collections import Counter
from collections.abc import Iterator
from importlib.util import module_from_spec
from itertools import islice
from typing import Any

from askwhy.errors import InvalidInput
from askwhy_server.context.tables.rows import (
    HEADER_SEARCH_ROWS,
    HeaderPredicate,
    Row,
    SheetLimits,
    check_limit,
    drop_blank_rows,
)

_SEPARATOR_NAMES = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars"}
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SEPARATOR_DECLARATION = re.compile(r'"?sep=([^\r\n"])"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_NON_DECIMAL_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_SAMPLE_LENGTH = 2**16
_QUOTE_ERROR = 'a quote is unclosed or misplaced; inside a quoted cell, write " as ""'

# The default field size limit, 131,072 characters, is below the passage limit. It is module state,
# so raise it in a private instance of the parser module, not in the host process's `csv`.
_CSV_SPEC: Any = _csv.__spec__
_private_csv = module_from_spec(_CSV_SPEC)
_CSV_SPEC.loader.exec_module(_private_csv)
_private_csv.field_size_limit(2**31 - 1)


def read_delimited_rows(
    text: str, limits: SheetLimits, is_header: HeaderPredicate | None
) -> list[Row]:
    """Return the non-blank rows of `text`. See `read_sheet` for the parameters."""
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # A Markdown code fence.
        text = text[text.index("\n") : text.rindex("```")]
    if declaration := _SEPARATOR_DECLARATION.match(text):
        separator, text = declaration[1], text[declaration.end() :]
    else:
        separator = _detect_separator(text[:_SAMPLE_LENGTH], is_header)
    # Strip trailing empty rows: a spreadsheet can export a million formatted ones.
    last_line = _LINE.match(text, len(text.rstrip(f"{separator} \r\n")))
    text = text[: last_line.end()] if last_line else text
    rows = drop_blank_rows(split_records(text, separator, limits), limits)
    if '\\"' in text and any(
        row.parse_error for row in rows
    ):  # MySQL and Spark escape quotes this way.
        escaped_rows = drop_blank_rows(split_records(text, separator, limits, escape="\\"), limits)
        if not any(row.parse_error for row in escaped_rows):
            return escaped_rows
    return rows


def split_records(
    text: str,
    separator: str,
    limits: SheetLimits | None = None,
    *,
    exact: bool = False,
    escape: str | None = None,
) -> Iterator[Row]:
    """Yield each record. After a quoting error, yield an error row and resume on the next line.

    With `exact`, leading spaces are kept and no malformed line is repaired. `escape` is the
    character that escapes a quote, if any.
    """
    offset = line_number = first_line = 0
    dialect = {"delimiter": separator, "escapechar": escape, "skipinitialspace": not exact}

    def read_lines(start: int) -> Iterator[str]:
        nonlocal offset, line_number
        for match in _LINE.finditer(text, start):
            offset, line_number, line = match.end(), line_number + 1, match[0]
            if limits:
                # Fail before allocating millions of cells. The factor allows for quoted separators.
                check_limit(line.count(separator) // 100, limits.columns, "columns")
                if line_number - first_line > limits.rows:
                    raise _private_csv.Error  # An unclosed quote would consume the whole file.
            yield line

    while offset < len(text):
        record_start, first_line = offset, line_number + 1
        try:
            for cells in _private_csv.reader(read_lines(record_start), strict=True, **dialect):
                yield Row(first_line, cells, separator=separator)
                record_start, first_line = offset, line_number + 1
        except _private_csv.Error:
            line_number = first_line - 1
            line = next(read_lines(record_start))
            cells = [] if exact else _split_malformed_line(line, separator)
            yield Row(first_line, cells, None if cells else _QUOTE_ERROR, separator=separator)


def _split_malformed_line(line: str, separator: str) -> list[str]:
    """Return the cells of a line with invalid quoting, or [] if they are ambiguous."""
    unpadded = re.sub(rf'" +(?={re.escape(separator)}|[\r\n]|$)', '"', line)
    dialect = {"delimiter": separator, "strict": True, "skipinitialspace": True}
    try:
        return list(next(_private_csv.reader([unpadded], **dialect)))
    except _private_csv.Error:
        # Most TSV writers never quote, so a quote in TSV is ordinary text.
        return line.split("\t") if separator == "\t" else []


def _detect_separator(sample: str, is_header: HeaderPredicate | None) -> str:
    """Return the separator that yields a known header, or else the most rows of equal width."""
    scores: dict[str, tuple[float, int]] = {}  # Consistency, then column count.
    for separator in _SEPARATOR_NAMES:
        records = islice(split_records(sample, separator), 20 * HEADER_SEARCH_ROWS)
        rows = list(
            islice(
                (row for row in records if row.parse_error or any(row.cells)),
                2 * HEADER_SEARCH_ROWS,
            )
        )
        if is_header and any(is_header(row.cells) for row in rows):
            return separator
        widths = [len(row.cells) for row in rows if len(row.cells) > 1]
        if not widths:
            continue
        title_count = next(index for index, row in enumerate(rows) if len(row.cells) > 1)
        if separator != "," and title_count and 2 * len(widths) < len(rows):
            continue  # A stray character in a single-column table.
        ((width, frequency),) = Counter(widths).most_common(1)
        # Unsplit rows below the titles lower the score. It is a fraction of the row count, because
        # a wrong separator splits multiline cells into extra rows.
        unsplit_count = len(rows) - title_count - len(widths)
        scores[separator] = (frequency + len(widths) - unsplit_count) / len(rows), width
        if separator == ";":
            cells = [cell for row in rows[title_count + 1 :] for cell in row.cells]
            has_decimal_commas = bool(cells) and not any(map(_NON_DECIMAL_COMMA.search, cells))
    best_score, _ = max(scores.values(), default=(0, 0))
    tied = [separator for separator, (score, _) in scores.items() if score == best_score] or [","]
    if len(tied) == 1 or tied[0] == "\t":
        return tied[0]
    if tied == [",", ";"] and has_decimal_commas:
        return ";"
    first, second, *_ = sorted(tied, key=scores.__getitem__, reverse=True)
    if scores[first] > scores[second]:
        return first
    raise InvalidInput(
        f"both {_SEPARATOR_NAMES[first]} and {_SEPARATOR_NAMES[second]} could separate the "
        f"columns; add a first line 'sep={first}' or 'sep={second}'"
    )
