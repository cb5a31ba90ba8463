"""Executes the fifteen operators exactly, on discrete row selections."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from askwhy_server.reference_models.neural_programmer.matching import Mentions
from askwhy_server.reference_models.neural_programmer.table import (
    CellType,
    IndexedTable,
    RowIndices,
    to_row_indices,
)
from askwhy_server.reference_models.neural_programmer.terms import TermKind, is_year

NUM_STEPS = 4
_DATE_EPSILON = 1e-9  # In years: below one second, and above floating-point error.


class Operator(IntEnum):
    """RESET to LEQ select from the whole table, PREV to MIN refine, and the last two answer."""

    RESET = 0
    SELECT = 1
    MFE = 2
    GREATER = 3
    LESSER = 4
    GEQ = 5
    LEQ = 6
    PREV = 7
    NEXT = 8
    FIRST = 9
    LAST = 10
    MAX = 11
    MIN = 12
    COUNT = 13
    PRINT = 14

    @property
    def reads_column(self) -> bool:
        return self in _COLUMN_OPERATORS


COMPARISONS = (Operator.GREATER, Operator.LESSER, Operator.GEQ, Operator.LEQ)
_COLUMN_OPERATORS = frozenset(
    (Operator.SELECT, Operator.MFE, *COMPARISONS, Operator.MAX, Operator.MIN, Operator.PRINT)
)


class Step(NamedTuple):
    """One program step. `pivot` is an index into `Mentions.pivots`."""

    operator: Operator
    column: int = 0
    pivot: int = 0


Program = Sequence[Step]


def find_first_effective_step(program: Program) -> int:
    """Return the index of the last step that selects from the whole table, or 0 if none does."""
    return max(
        (index for index, step in enumerate(program) if step.operator <= Operator.LEQ), default=0
    )


def execute_program(program: Program, table: IndexedTable, mentions: Mentions) -> list[str]:
    """Return the answer's items: a row count, or the distinct non-blank cells."""
    rows = table.data_rows
    for step in program[find_first_effective_step(program) : -1]:
        rows = execute_step(step, rows, table, mentions)
    if program[-1].operator is Operator.COUNT:
        return [str(len(rows))]
    cells = (table.rows[row][program[-1].column].strip() for row in rows)
    return list(dict.fromkeys(filter(None, cells)))


def execute_step(
    step: Step, rows: RowIndices, table: IndexedTable, mentions: Mentions
) -> RowIndices:
    """Return the rows that are selected after applying `step` to the selected `rows`."""
    match step.operator:
        case Operator.RESET:
            return table.data_rows
        case Operator.SELECT:
            return mentions.rows[step.column]
        case Operator.MFE:
            return table.columns[step.column].most_frequent_rows
        case Operator.PREV | Operator.NEXT:
            neighbors = table.neighbors[step.operator - Operator.PREV].take(rows).tolist()
            return tuple(row for row in dict.fromkeys(neighbors) if row >= 0)
        case Operator.FIRST:
            return rows[:1]
        case Operator.LAST:
            return rows[-1:]
        case Operator.MAX | Operator.MIN:
            sort_keys = table.sort_keys[step.operator - Operator.MAX, step.column]
            row = int(find_extreme_rows(sort_keys, rows)) if rows else -1
            return (row,) if row >= 0 else ()
    if step.pivot >= len(mentions.pivots):
        return ()
    masks = compare_to_pivot(table, step.column, mentions, step.pivot)
    return to_row_indices(masks[step.operator - Operator.GREATER])


def find_extreme_rows(sort_keys: NDArray[np.float64], rows: RowIndices) -> NDArray[np.intp]:
    """Reduce [..., row] to the first of `rows` with the lowest key, or -1 if all keys are inf."""
    indices = np.array(rows)
    selected_keys = sort_keys[..., indices]
    extreme_rows: NDArray[np.intp] = indices[selected_keys.argmin(-1)]
    return np.where(selected_keys.min(-1) < np.inf, extreme_rows, -1)


def compare_to_pivot(
    table: IndexedTable, column_index: int, mentions: Mentions, pivot: int
) -> NDArray[np.bool_]:
    """Return the [comparison, row] mask of the data rows that satisfy each of COMPARISONS.

    A date is an interval, so June 2005 is neither before nor after 2005.
    """
    column = table.columns[column_index]
    term = (mentions.version_terms if column.holds_versions else mentions.terms)[
        mentions.pivots[pivot]
    ]
    values, start, duration = column.values, term.value or 0.0, term.duration
    if term.kind is TermKind.DATE:
        lacks_year = (values < 1) | (start < 1)
        values = np.where(lacks_year, values % 1 + start // 1, values)
    elif is_year(term) and column.has_type(CellType.DATE):
        duration = 1
    low, high = (
        (start - _DATE_EPSILON, start + duration - _DATE_EPSILON) if duration else (start, start)
    )
    return np.stack([values > high, values < low, values >= low, values <= high]) & table.is_data
