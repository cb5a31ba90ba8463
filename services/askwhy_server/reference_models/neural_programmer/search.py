"""Finds every program that produces a given answer.

Programs are stored as a graph, since many pass through the same rows: a node is a row selection
before a step, and each four-edge path from START_NODE to END_NODE is a program. Programs are
canonical, with `reset` in every step before the first effective one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from askwhy.errors import InvalidInput
from askwhy_server.datasets.metrics.denotations import DenotationItem
from askwhy_server.reference_models.neural_programmer import operators
from askwhy_server.reference_models.neural_programmer.matching import Mentions
from askwhy_server.reference_models.neural_programmer.operators import (
    COMPARISONS,
    NUM_STEPS,
    Operator,
    Step,
)
from askwhy_server.reference_models.neural_programmer.table import (
    Column,
    IndexedTable,
    RowIndices,
    to_row_indices,
)

END_NODE, START_NODE = 0, 1
_MAX_VISITED_CELLS = 4 * 10**8  # A few seconds. 5,000 rows of 20 columns stay below it.
_LAST_STEP = NUM_STEPS - 1
_POSITIONAL_OPERATORS = Operator.PREV, Operator.NEXT, Operator.FIRST, Operator.LAST
_BLANK_CELL, _OTHER_CELL = -1, -2

_Transition = tuple[int, Step, bool]
"""An edge's `target`, `step` and `is_no_op`."""


class Edge(NamedTuple):
    """A step between two nodes. `is_no_op` is true if it leaves the selection unchanged."""

    step_index: int
    source: int
    target: int
    step: Step
    is_no_op: bool = False


def search_programs(
    table: IndexedTable,
    mentions: Mentions,
    answer: Sequence[DenotationItem],
    *,
    allow_zero_count: bool = True,
) -> list[Edge]:
    """Return the edges of all programs that produce `answer`, sorted by step index.

    Raises InvalidInput if the search would take more than a few seconds.
    """
    edges = _ProgramSearch(table, mentions, answer).build_graph(allow_zero_count)
    return sorted(edges, key=lambda edge: edge.step_index)


class _ProgramSearch:
    def __init__(
        self, table: IndexedTable, mentions: Mentions, answer: Sequence[DenotationItem]
    ) -> None:
        self._table, self._mentions, self._answer = table, mentions, answer
        self._items_by_column = {
            index: item_indices
            for index, column in enumerate(table.columns)
            if (item_indices := match_answer_items(column, answer))
        }
        self._nodes: dict[tuple[int, RowIndices], int | None] = {}
        self._successors: dict[RowIndices, dict[RowIndices, list[Step]]] = {}
        self._edges: list[Edge] = []
        # Nodes 1 to 4 are the whole table before each step. Node 5 has the answer's row count.
        self._node_count, self._visited_cell_count = START_NODE + NUM_STEPS + 1, 0

    def build_graph(self, allow_zero_count: bool) -> list[Edge]:
        edges, count_node = self._edges, START_NODE + NUM_STEPS
        expected_count = self._answer[0].value if len(self._answer) == 1 else None
        for step, rows in self._iterate_initial_selections():
            if len(rows) == expected_count and (rows or allow_zero_count):
                edges.append(Edge(_LAST_STEP - 1, START_NODE + _LAST_STEP - 1, count_node, step))
            if self._items_by_column and rows and step.operator is not Operator.RESET:
                for step_index in range(_LAST_STEP):
                    if target := self._visit_node(step_index + 1, rows):
                        edges.append(Edge(step_index, START_NODE + step_index, target, step))
        if any(edge.target == count_node for edge in edges):
            edges.append(Edge(_LAST_STEP, count_node, END_NODE, Step(Operator.COUNT)))
        for step_index in range(NUM_STEPS) if self._items_by_column else ():
            for transition in self._find_transitions(step_index, self._table.data_rows):
                edges.append(Edge(step_index, START_NODE + step_index, *transition))
        for step_index in reversed(range(_LAST_STEP)):
            source = START_NODE + step_index
            if any(edge.source == source + 1 for edge in edges):
                edges.append(Edge(step_index, source, source + 1, Step(Operator.RESET)))
        return edges

    def _iterate_initial_selections(self) -> Iterator[tuple[Step, RowIndices]]:
        """Yield each step that selects from the whole table, with its result."""
        yield Step(Operator.RESET), self._table.data_rows
        for index, column in enumerate(self._table.columns):
            yield Step(Operator.SELECT, index), self._mentions.rows[index]
            yield Step(Operator.MFE, index), column.most_frequent_rows
            for pivot in range(len(self._mentions.pivots)):
                masks = operators.compare_to_pivot(self._table, index, self._mentions, pivot)
                for operator, mask in zip(COMPARISONS, masks, strict=True):
                    yield Step(operator, index, pivot), to_row_indices(mask)

    def _visit_node(self, step_index: int, rows: RowIndices) -> int | None:
        """Return the node for `rows` before `step_index`, or None if it cannot reach the answer."""
        if (step_index, rows) not in self._nodes:
            node = None
            if transitions := self._find_transitions(step_index, rows):
                node, self._node_count = self._node_count, self._node_count + 1
                self._edges += [Edge(step_index, node, *transition) for transition in transitions]
            self._nodes[step_index, rows] = node
        return self._nodes[step_index, rows]

    def _find_transitions(self, step_index: int, rows: RowIndices) -> list[_Transition]:
        if step_index == _LAST_STEP:
            return [
                (END_NODE, Step(Operator.PRINT, column), False)
                for column, item_indices in self._items_by_column.items()
                if all(item_indices[row] != _OTHER_CELL for row in rows)
                and len({item_indices[row] for row in rows} - {_BLANK_CELL}) == len(self._answer)
            ]
        return [
            (target, step, next_rows == rows)
            for next_rows, steps in self._get_successors(rows).items()
            if len(next_rows) >= len(self._answer)
            and (target := self._visit_node(step_index + 1, next_rows))
            for step in steps
        ]

    def _get_successors(self, rows: RowIndices) -> dict[RowIndices, list[Step]]:
        """Return the selections one refining step from `rows`, with the steps that give each."""
        if rows in self._successors:
            return self._successors[rows]
        self._visited_cell_count += (len(rows) + 20) * (len(self._table.columns) + 20)
        if self._visited_cell_count > _MAX_VISITED_CELLS:
            raise InvalidInput(
                "the table is too large to search for a program that gives this answer; "
                "keep only the columns that you need"
            )
        successors = self._successors[rows] = defaultdict(list)
        for step in map(Step, _POSITIONAL_OPERATORS):
            successors[operators.execute_step(step, rows, self._table, self._mentions)].append(step)
        if len(rows) > 1:
            extreme_rows = operators.find_extreme_rows(self._table.sort_keys, rows).tolist()
            for operator, column_rows in zip(
                (Operator.MAX, Operator.MIN), extreme_rows, strict=True
            ):
                for column, row in enumerate(column_rows):
                    if row >= 0:
                        successors[row,].append(Step(operator, column))
        return successors


def match_answer_items(column: Column, answer: Sequence[DenotationItem]) -> list[int]:
    """Return each row's index into `answer`, negative for other cells; [] if an item is missing."""
    index_by_text = {item.text: index for index, item in enumerate(answer)}
    index_by_value = {item.identity: index for index, item in enumerate(answer)}
    indices = [
        index_by_value.get(item.identity, index_by_text.get(item.text, _OTHER_CELL))
        if text.strip()
        else _BLANK_CELL
        for text, item in zip(column.entry_texts, column.entry_items, strict=True)
    ]
    is_complete = answer and len(set(indices) - {_BLANK_CELL, _OTHER_CELL}) >= len(answer)
    return np.array(indices)[column.row_entries].tolist() if is_complete else []
