"""Finds the rows that aggregate other rows: totals, subtotals and means.

A row is an aggregate only if its numbers equal the sums or means of adjacent rows. A label never
excludes a row. It only selects the rows to check, since ordinary rows often add up by chance.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from askwhy_server.context.tables.number_parsing import AMBIGUOUS_NUMBER, parse_numeric_cell

_MEAN_LABEL = re.compile(r"(?i)\b(?:average|avg|mean)\b")
AGGREGATE_LABEL = re.compile(
    rf"{_MEAN_LABEL.pattern}|\b(?:(?:sub)?total[sei]?|sum|overall|all|career|(?:eind)?totaal"
    r"|(?:zwischen|gesamt)?summe|(?:gesamt)?ergebnis|(?:ins)?gesamt|summa|suma|somme|soma|totalt"
    r"|combined|razem|celkem|összesen|yhteensä|toplam|jumlah|итого?|всего)\b"
    r"|[合小总總][计計]|[합소총]계|المجموع|الإجمالي"
)
_MAX_RELATIVE_ERROR = 1e-3
_POWERS_OF_TEN = 10.0 ** np.arange(-6, 13)
_MIN_SIGNIFICANT_SUM = 20  # Smaller integers often add up by chance.
_MAX_GROUP_STARTS = 100
# If failed checks outnumber matches by this much, only the last few rows can be aggregates.
_MAX_NET_FAILURES, _LAST_ROW_COUNT = 20, 4

_Floats = NDArray[np.float64]


def find_aggregate_indices(rows: Sequence[Sequence[str]]) -> set[int]:
    """Return the indices of the aggregate rows. Both meanings of numbers like 1,250 are tried."""
    has_label = [bool(AGGREGATE_LABEL.search("\t".join(row))) for row in rows]
    if not any(has_label) and all(map(all, rows)):
        return set()
    is_ambiguous = any(AMBIGUOUS_NUMBER.search("\t".join(row)) for row in rows)
    results = []
    for decimal_comma in {False, is_ambiguous}:
        parse_cell = cache(partial(parse_numeric_cell, decimal_comma=decimal_comma))
        values = np.array([list(map(parse_cell, row)) for row in rows])
        precisions = _find_precisions(values).min(0)
        aggregates: set[int] = set()
        for step in (1, -1, 1):  # Below their groups, above them, and then a grand total below.
            order = [index for index in range(len(rows))[::step] if index not in aggregates]
            aggregates |= _scan_rows(rows, values, precisions, has_label, order)
        results.append(aggregates or (_find_outline_rows(values) if has_label[-1] else set()))
    return max(results, key=len)


def _find_precisions(values: _Floats) -> _Floats:
    """Return the largest power of ten that divides each of `values`: 0.1 for 2.5, 100 for 300."""
    precisions = np.full(values.shape, _POWERS_OF_TEN[0])
    numbers = np.nan_to_num(values)
    for power in _POWERS_OF_TEN:
        precisions[np.isclose(numbers, (numbers / power).round() * power, 1e-14, 0)] = power
    return precisions


def _scan_rows(
    rows: Sequence[Sequence[str]],
    values: _Floats,
    precisions: _Floats,
    has_label: Sequence[bool],
    order: Sequence[int],
) -> set[int]:
    """Return the rows that aggregate a run of the rows before them in `order`.

    `values` is [row, column], with NaN where a cell is not a number. `precisions` has the value
    of each column's last significant digit.
    """
    addends = np.stack([np.nan_to_num(values), ~np.isnan(values)], 1)  # [row, sum or count, column]
    running_total = np.zeros_like(addends[0])
    group_starts = [running_total]  # A stack of earlier running totals, the outermost group first.
    previous_row, follows_aggregate = [""] * len(rows[0]), False
    labels, label_votes, max_group_size, net_failures = {}, Counter[str](), 0, 0
    last_rows = set(order[-_LAST_ROW_COUNT:])
    for index in order:
        row, label, group_size = rows[index], "", 0
        column = _find_label_column(row, previous_row, values[index], has_label[index])
        is_checked = net_failures < _MAX_NET_FAILURES or index in last_rows
        if column is not None and is_checked:
            label, groups = row[column], (running_total - np.array(group_starts))[..., column:]
            sizes = _match_groups(
                label, values[index, column:], precisions[column:], groups, follows_aggregate
            )
            group_size = int(sizes.max())
            label_votes[label] += (vote := 1 if group_size else -1)
            net_failures -= vote
        if follows_aggregate := bool(group_size):
            labels[index], max_group_size = label, max(max_group_size, group_size)
            del group_starts[np.flatnonzero(sizes)[-1] + 1 :]
        else:
            running_total, previous_row = running_total + addends[index], list(row)
        if group_size or label:
            group_starts[1:] = [*group_starts[1:][-_MAX_GROUP_STARTS:], running_total]
    # Reject chance matches: copies of single rows, and labels that are mostly ordinary values.
    matches = {index for index in labels if max_group_size > 1 and label_votes[labels[index]] > 0}
    return matches if net_failures < _MAX_NET_FAILURES else matches & last_rows


def _find_label_column(
    row: Sequence[str], previous_row: Sequence[str], values: _Floats, has_label: bool
) -> int | None:
    """Return the column of an aggregate's label, or None if `row` has a name of its own.

    Without a label, the first cell that differs from `previous_row` must be empty.
    """
    if not has_label and all(row):
        return None
    changed_columns = [column for column, cell in enumerate(row) if cell != previous_row[column]]
    for column, cell in enumerate(row):
        if has_label and AGGREGATE_LABEL.search(cell):
            return column
        if cell != previous_row[column] and math.isnan(values[column]) and re.search(r"\w", cell):
            return None
    return next((column for column in changed_columns[:1] if not row[column]), None)


def _match_groups(
    label: str, values: _Floats, precisions: _Floats, groups: _Floats, follows_aggregate: bool
) -> _Floats:
    """Return for each group its row count if `values` aggregates it, and otherwise 0.

    `groups` is [group, sum or count, column].
    """
    is_number = np.nan_to_num(values) != 0
    values, (sums, counts) = values[is_number], groups[..., is_number].swapaxes(0, 1)
    is_fraction = values % 1 != 0
    if _MEAN_LABEL.search(label):
        # "Average" is also a rating, and a mean is a typical value. So it must follow a total, or
        # have two decimals or more where the sum of at least three rows is an integer.
        decimals = np.array([len(f"{value:f}".rstrip("0").partition(".")[2]) for value in values])
        matches = abs(values - sums / counts.clip(1)) <= 0.501 / 10.0**decimals
        matches &= follows_aggregate | ((decimals > 1) & (sums % 1 == 0) & (counts > 2))
    else:
        # Each addend and the sum may be rounded. Decimal addends may have an integer sum.
        precisions = precisions[is_number]
        sum_precisions = np.where(is_fraction, precisions, precisions.clip(1))
        rounding_errors = 0.501 * (counts * precisions + sum_precisions)
        matches = abs(values - sums) <= rounding_errors.clip(max=_MAX_RELATIVE_ERROR * abs(values))
    sizes: _Floats = (counts * matches).max(1, initial=0)
    is_significant = (matches & (is_fraction | (abs(values) >= _MIN_SIGNIFICANT_SUM))).any(1)
    has_evidence = (2 * matches.sum(1) > len(values)) | (is_significant & bool(label))
    sizes[~np.where(sizes > 1, has_evidence, matches.all(1))] = 0
    return sizes


def _find_outline_rows(values: _Floats) -> set[int]:
    """Return the grand total and group headings of a pivot table that has one label column.

    Its headings look like data, but each is the sum of the next rows, and they add up to the last.
    """
    for *column, total in np.nan_to_num(values).T.tolist():
        headings, remainder = [], 0.0
        for index, value in enumerate(column):
            if abs(remainder) > 0.011:
                remainder -= value
            elif value:
                headings.append(index)
                remainder = value
        heading_sum = sum(column[index] for index in headings)
        is_total = math.isclose(total, heading_sum, rel_tol=_MAX_RELATIVE_ERROR)
        if is_total and abs(remainder) <= 0.011 and 1 < len(headings) < len(column) / 2:
            return {*headings, len(column)}
    return set()
