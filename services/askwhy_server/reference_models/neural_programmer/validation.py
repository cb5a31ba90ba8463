"""Rejects an answer that depends on cells whose meaning the table does not determine."""

import numpy as np

from askwhy.errors import InvalidContext
from askwhy_server.reference_models.neural_programmer.matching import Mentions, find_mentions
from askwhy_server.reference_models.neural_programmer.operators import (
    COMPARISONS,
    Program,
    execute_program,
    find_first_effective_step,
)
from askwhy_server.reference_models.neural_programmer.table import CellType, IndexedTable
from askwhy_server.reference_models.neural_programmer.terms import (
    TermKind,
    get_quarter,
    is_bare_quarter,
    is_year,
)


def check_ambiguous_columns(
    program: Program, table: IndexedTable, question: str, items: list[str]
) -> None:
    """Raise InvalidContext if the answer `items` changes under a column's alternative format."""
    for step in program[find_first_effective_step(program) : -1]:
        if step.operator.reads_column and (ambiguity := table.ambiguities[step.column]):
            mentions = find_mentions(question, table.alternative)
            if execute_program(program, table.alternative, mentions) != items:
                name = table.columns[step.column].name[:60]
                raise InvalidContext(f"table: in column {name!r}, {ambiguity.message}")


def check_serial_dates(program: Program, table: IndexedTable, mentions: Mentions) -> None:
    """Raise InvalidContext if a question's date needs a column that may hold serial numbers."""
    dates = {
        index: term
        for index, term in enumerate(mentions.terms)
        if (term.kind is TermKind.DATE or is_year(term))
        and not any(index in name_terms for name_terms in mentions.name_terms)
        and not (
            is_bare_quarter(term)
            and any(term.keys[0] in column.entries_by_key for column in table.columns)
        )
    }
    if not dates:
        return
    steps = [
        step for step in program[find_first_effective_step(program) :] if step.operator.reads_column
    ]
    if any(map(get_quarter, dates.values())):
        has_date_column = any(column.has_months for column in table.columns)
    else:
        has_date_column = any(
            column.has_type(CellType.DATE, CellType.YEAR) for column in table.columns
        )
    if has_date_column:  # Then only a column that is compared with a date must hold dates.
        pivots = {pivot for pivot, index in enumerate(mentions.pivots) if index in dates}
        indices = [
            step.column for step in steps if step.operator in COMPARISONS and step.pivot in pivots
        ]
    else:
        indices = [step.column for step in steps]
        indices += [index for index, name_terms in enumerate(mentions.name_terms) if name_terms]
    for column in (table.columns[index] for index in sorted(indices)):
        if column.could_be_serial_dates:
            raise InvalidContext(
                f"table: in column {column.name[:60]!r}, {np.nanmin(column.values):.0f} could "
                "be a date saved as a number; format the column as dates and save it again"
            )
