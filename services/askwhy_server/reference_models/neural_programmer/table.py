"""Indexes a table for the operators: each cell's matching keys and comparison value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from askwhy_server.context.tables import ParsedTable
from askwhy_server.context.tables.aggregate_rows import AGGREGATE_LABEL
from askwhy_server.context.tables.number_parsing import ACCOUNTING_NEGATIVE
from askwhy_server.datasets.metrics.denotations import DenotationItem
from askwhy_server.reference_models.neural_programmer.column_formats import infer_column_formats
from askwhy_server.reference_models.neural_programmer.months import ENGLISH, MONTHS, detect_language
from askwhy_server.reference_models.neural_programmer.terms import (
    ColumnFormat,
    Term,
    TermKind,
    get_quarter,
    is_bare_quarter,
    is_year,
    parse_terms,
)

RowIndices = tuple[int, ...]
"""In ascending order."""
Keys = tuple[str, ...]

NUM_COLUMN_FEATURES = 9
_SERIAL_DATE_RANGE = 25_569, 54_789  # 1 January 1970 and 2050, as spreadsheet serial numbers.
_PERIOD_KEYS = "q1", "q2", "q3", "q4", "h1", "h2"

CellType = IntEnum("CellType", "TEXT NUMBER YEAR DATE TEXT_WITH_NUMBER", start=0)


class Column:
    """A column's parsed name and cells. An entry is one of its distinct cell texts."""

    def __init__(
        self,
        name: str,
        name_language: str,
        cells: Sequence[str],
        is_data: NDArray[np.bool_],
        column_format: ColumnFormat,
    ) -> None:
        self.name, self.name_terms = name, parse_terms(name, ColumnFormat(language=name_language))
        self.holds_versions = column_format.versions
        entry_by_text = {text: entry for entry, text in enumerate(dict.fromkeys(cells))}
        self.entry_texts = list(entry_by_text)
        self.row_entries = np.array([entry_by_text[text] for text in cells])
        self.entries_by_keys: dict[Keys, list[int]] = defaultdict(list)
        self.entries_by_key: dict[str, list[int]] = defaultdict(list)
        values, cell_types, value_ids = [], [], []
        for entry, text in enumerate(self.entry_texts):
            terms = [] if text == "#DIV/0!" else parse_terms(text, column_format)
            keys = tuple(key for term in terms for key in term.keys)
            self.entries_by_keys[keys].append(entry)
            value, cell_type = _classify_cell(terms)
            quarters = filter(None, map(get_quarter, terms)) if cell_type is CellType.DATE else ()
            for key in {*keys, *quarters}:
                self.entries_by_key[key].append(entry)
            value_ids.append(self.entries_by_keys[keys][0] if keys else -1)  # Equal keys, equal id.
            values.append(-abs(value) if ACCOUNTING_NEGATIVE.fullmatch(text) else value)
            cell_types.append(cell_type)
        self.values = np.array(values)[self.row_entries]
        """[row], NaN where a cell has no number or date."""
        row_value_ids = np.array(value_ids)[self.row_entries]
        is_filled = is_data & (row_value_ids >= 0)
        counts = np.bincount(row_value_ids[is_filled], minlength=len(self.entry_texts))
        is_most_frequent = (counts[row_value_ids] == counts.max()) & (counts.max() > 1)
        self.most_frequent_rows = to_row_indices(is_filled & is_most_frequent)
        filled_types = np.array(cell_types)[self.row_entries][is_filled]
        filled_count = max(1, len(filled_types))
        self.type_fractions = np.bincount(filled_types, minlength=len(CellType)) / filled_count
        self.distinct_fraction = np.count_nonzero(counts) / filled_count

    def has_type(self, *cell_types: CellType) -> bool:
        """Return whether one of `cell_types` covers over half of the filled data cells."""
        return any(self.type_fractions[cell_type] > 0.5 for cell_type in cell_types)

    @property
    def has_months(self) -> bool:
        return not self.entries_by_key.keys().isdisjoint(MONTHS)

    @property
    def could_match_periods(self) -> bool:
        """Whether a question's quarter or half-year could match the name or a cell as a date."""
        keys = self.entries_by_key.keys() | {term.keys[0] for term in self.name_terms}
        return self.could_be_serial_dates or not keys.isdisjoint(_PERIOD_KEYS)

    @property
    def holds_quarter_numbers(self) -> bool:
        """Whether the column is named "Quarter" and holds only the values 1 to 4."""
        is_named = any(term.word in ("quarter", "qtr") for term in self.name_terms)
        return is_named and bool(np.isin(self.values[~np.isnan(self.values)], (1, 2, 3, 4)).all())

    @property
    def could_be_serial_dates(self) -> bool:
        """Whether the values could be spreadsheet dates that were saved without their format."""
        is_outside = (self.values < _SERIAL_DATE_RANGE[0]) | (self.values >= _SERIAL_DATE_RANGE[1])
        return self.has_type(CellType.NUMBER) and not is_outside.any()

    @cached_property
    def entry_items(self) -> list[DenotationItem]:
        return [DenotationItem.from_text(text) for text in self.entry_texts]


class IndexedTable:
    """`source` without its repeated headers, indexed for matching and comparison.

    With `use_alternatives`, each ambiguous column is parsed in its alternative format.
    """

    def __init__(self, source: ParsedTable, *, use_alternatives: bool = False) -> None:
        self.source = source
        reasons = {row.row_index: row.reason for row in source.excluded_rows}
        indices = [
            index for index in range(len(source.rows)) if reasons.get(index) != "repeated header"
        ]
        self.is_data = np.array([index not in reasons for index in indices])
        """[row], False for aggregate rows, which only `select` can reach."""
        self.rows = _fill_group_names([source.rows[index] for index in indices], self.is_data)
        self.data_rows = to_row_indices(self.is_data)
        padded_rows, row_range = np.r_[-1, self.data_rows, -1], np.arange(len(indices))
        above, below = (
            np.searchsorted(self.data_rows, row_range, side) for side in ("left", "right")
        )
        self.neighbors = np.stack([padded_rows[above], padded_rows[below + 1]])
        """[prev or next, row]: the index of the nearest data row, or -1."""
        inferred_formats = infer_column_formats(replace(source, rows=self.rows))
        formats, self.ambiguities = zip(*inferred_formats, strict=True)
        name_language = detect_language(source.columns)
        self.columns = []
        for index, cells in enumerate(zip(*self.rows, strict=True)):
            ambiguity = use_alternatives and self.ambiguities[index]
            column_format = ambiguity.alternative if ambiguity else formats[index]
            name = source.columns[index]
            self.columns.append(Column(name, name_language, cells, self.is_data, column_format))
        languages = (*(column_format.language for column_format in formats), name_language)
        self.question_format = ColumnFormat(
            day_first=any(column_format.day_first for column_format in formats),
            language=next((language for language in languages if language != ENGLISH), ENGLISH),
            periods=any(column.could_match_periods for column in self.columns)
            and not any(column.holds_quarter_numbers for column in self.columns),
            dotted_dates=any(column_format.dotted_dates for column_format in formats),
        )
        values = np.stack([column.values for column in self.columns])
        self.sort_keys = np.nan_to_num(np.stack([-values, values]), nan=np.inf)
        """[max or min, column, row]: the lowest key is selected; cells without a value are inf."""

    @cached_property
    def alternative(self) -> "IndexedTable":
        return IndexedTable(self.source, use_alternatives=True)

    @property
    def nbytes(self) -> int:
        """An estimate of the memory in use, including `alternative` if it can be needed."""
        texts = [text for column in self.columns for text in column.entry_texts]
        size: int = 50 * self.sort_keys[0].size + 700 * len(texts) + 30 * sum(map(len, texts))
        return 2 * size if any(self.ambiguities) else size

    def compute_column_features(self) -> NDArray[np.float32]:
        """Return [column, NUM_COLUMN_FEATURES]. No feature depends on the order of the rows."""
        is_text = [column.has_type(CellType.TEXT) for column in self.columns]
        special_indices = 0, is_text.index(True) if any(is_text) else -1, len(is_text) - 1
        features = [
            [*column.type_fractions, column.distinct_fraction, *np.equal(index, special_indices)]
            for index, column in enumerate(self.columns)
        ]
        return np.array(features, np.float32)


def to_row_indices(mask: NDArray[np.bool_]) -> RowIndices:
    """Convert a boolean [row] mask to the indices of its true rows."""
    return tuple(np.flatnonzero(mask).tolist())


def _classify_cell(terms: Sequence[Term]) -> tuple[float, CellType]:
    """Return a cell's value, which is its date or else its first number, and its type."""
    numeric_terms = [term for term in terms if term.value is not None and not term.word]
    numeric_terms = [term for term in numeric_terms if not is_bare_quarter(term)] or numeric_terms
    for term in numeric_terms:
        if term.kind is TermKind.DATE:
            return term.value or 0.0, CellType.DATE
    if not numeric_terms:
        return np.nan, CellType.TEXT
    term = numeric_terms[0]
    if term is not terms[0] or len(terms) > 2:
        return term.value or 0.0, CellType.TEXT_WITH_NUMBER
    return term.value or 0.0, CellType.YEAR if is_year(term) else CellType.NUMBER


def _fill_group_names(rows: list[list[str]], is_data: NDArray[np.bool_]) -> list[list[str]]:
    """Copy a pivot table's group names, written once between subtotals, to every row of a group."""
    groups = [list(run) for keep, run in groupby(range(len(rows)), is_data.__getitem__) if keep]
    if len(groups) < 2:
        return rows
    filled_rows = [list(row) for row in rows]
    for column in range(len(rows[0]) - 1):
        names, name, start = dict[int, str](), "", 0
        for group in groups:
            cells = [row[column] for row in rows[start : group[-1] + 1]]  # With its headings.
            written_names = [cell for cell in cells if cell and not AGGREGATE_LABEL.search(cell)]
            name, start = [name, *written_names][-1], group[-1] + 1
            if not name or sum(map(bool, cells[-len(group) :])) > 1:
                return filled_rows
            names |= {index: rows[index][column] or name for index in group}
        for index, name in names.items():
            filled_rows[index][column] = name
    return filled_rows
