"""Differentiable execution of the operators on soft row selections, and the paper's loss."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from askwhy_server.datasets.metrics.denotations import DenotationItem
from askwhy_server.reference_models.neural_programmer.matching import MAX_PIVOTS, Mentions
from askwhy_server.reference_models.neural_programmer.network import Selections
from askwhy_server.reference_models.neural_programmer.operators import (
    NUM_STEPS,
    Operator,
    compare_to_pivot,
)
from askwhy_server.reference_models.neural_programmer.search import match_answer_items
from askwhy_server.reference_models.neural_programmer.table import IndexedTable

_MAX_COUNT_LOSS, _LOOKUP_LOSS_SCALE, _SOFTMIN_SHARPNESS = 3.0, 50.0, 5.0
_EPSILON, _MAX_PROBABILITY = 1e-30, 1 - 1e-6


class TableBatch(NamedTuple):
    """The zero-padded tensors of a batch of tables. Masks are [batch, column, row] by default."""

    cell_mask: Tensor
    data_mask: Tensor
    """[batch, row]"""
    neighbors: Tensor
    """[batch, prev or next, row]: the 1-based index of the adjacent data row, or 0."""
    filter_masks: Tensor
    """[batch, select or mfe, column, row]"""
    comparison_masks: Tensor
    """[batch, pivot, comparison, column, row]"""
    value_mask: Tensor
    sorted_rows: Tensor
    """[batch, max or min, column, row]: row indices, the most extreme first."""
    gold_items: Tensor
    """[batch, column, row]: the 1-based index of the answer item that a cell equals, or 0."""
    gold_counts: Tensor
    """[batch]: the answer as a row count, or 0."""

    @classmethod
    def from_examples(
        cls, examples: Sequence[tuple[IndexedTable, Mentions, Sequence[DenotationItem]]]
    ) -> Self:
        """Pad and stack (table, mentions, answer) triples."""
        size, grid = (
            len(examples),
            np.max([table.sort_keys.shape[1:] for table, _, _ in examples], 0),
        )
        cell_mask, gold_items = np.zeros((size, *grid), bool), np.zeros((size, *grid), np.int64)
        data_mask, neighbors = (
            np.zeros((size, grid[1]), bool),
            np.zeros((size, 2, grid[1]), np.int64),
        )
        filter_masks, sort_keys = (
            np.zeros((size, 2, *grid), bool),
            np.full((size, 2, *grid), np.inf),
        )
        comparison_masks = np.zeros((size, MAX_PIVOTS, 4, *grid), bool)
        gold_counts = np.zeros(size, np.float32)
        for index, (table, mentions, answer) in enumerate(examples):
            columns, rows = map(slice, table.sort_keys.shape[1:])
            cell_mask[index, columns, rows], data_mask[index, rows] = True, table.is_data
            sort_keys[index, :, columns, rows] = table.sort_keys
            neighbors[index, :, rows] = table.neighbors + 1
            for column_index, column in enumerate(table.columns):
                filter_masks[index, 0, column_index, list(mentions.rows[column_index])] = True
                filter_masks[index, 1, column_index, list(column.most_frequent_rows)] = True
                item_indices = match_answer_items(column, answer) or -1
                gold_items[index, column_index, rows] = np.add(item_indices, 1).clip(0)
                for pivot in range(len(mentions.pivots)):
                    masks = compare_to_pivot(table, column_index, mentions, pivot)
                    comparison_masks[index, pivot, :, column_index, rows] = masks
            if len(answer) == 1 and answer[0].value in range(1, len(table.rows) + 1):
                gold_counts[index] = answer[0].value
        arrays = [cell_mask, data_mask, neighbors, filter_masks, comparison_masks]
        arrays += [sort_keys[:, 0] < np.inf, sort_keys.argsort(-1, kind="stable")]
        return cls(*map(torch.from_numpy, (*arrays, gold_items, gold_counts)))


def execute_soft_program(selections: Selections, tables: TableBatch) -> tuple[Tensor, Tensor]:
    """Return the expected count [batch] and each cell's print probability [batch, column, row]."""
    operator_probs, column_probs, pivot_probs = (tensor.float().exp() for tensor in selections)
    data_rows = rows = tables.data_mask.float()
    comparisons = (pivot_probs.mT[..., None, None] * tables.comparison_masks).sum(1)
    filters = torch.cat([tables.filter_masks, comparisons], 1)
    for step in range(NUM_STEPS - 1):
        weights = column_probs[:, step, None, :, None]
        candidates = (rows[:, None] * tables.value_mask)[:, None].expand_as(tables.sorted_rows)
        sorted_extremes = _select_first(candidates.gather(3, tables.sorted_rows))
        extremes = torch.zeros_like(sorted_extremes).scatter(3, tables.sorted_rows, sorted_extremes)
        sources = rows[:, None].expand_as(tables.neighbors)
        shifted = functional.pad(torch.zeros_like(sources), (1, 0))
        shifted = shifted.scatter_add(2, tables.neighbors, sources)[..., 1:].clamp(max=1)
        ends = torch.stack([_select_first(rows), _select_first(rows.flip(1)).flip(1)], 1)
        results = [data_rows[:, None], (weights * filters).sum(2), shifted, ends]
        rows_by_operator = torch.cat([*results, (weights * extremes).sum(2)], 1)
        rows = (operator_probs[:, step, : Operator.COUNT, None] * rows_by_operator).sum(1)
    print_probs = operator_probs[:, -1, Operator.PRINT, None, None] * column_probs[:, -1, :, None]
    return operator_probs[:, -1, Operator.COUNT] * rows.sum(1), print_probs * rows[:, None]


def compute_soft_loss(selections: Selections, tables: TableBatch) -> Tensor:
    """Return [batch]. An answer that is a count and a cell takes the softmin of both losses."""
    counts, print_probs = execute_soft_program(selections, tables)
    row_counts, cell_counts = tables.cell_mask[:, 0].sum(1), tables.cell_mask.sum((1, 2))
    count_loss = ((counts - tables.gold_counts) ** 2 / 2 / row_counts).clamp(max=_MAX_COUNT_LOSS)

    print_probs, gold = print_probs.flatten(1), tables.gold_items.flatten(1)
    negative_loss = -(torch.log1p(-print_probs.clamp(max=_MAX_PROBABILITY)) * (gold == 0)).sum(1)
    item_probs = print_probs.new_ones(len(gold), gold.shape[1] + 1)  # [batch, 1 + item]
    item_probs = item_probs.scatter_reduce(1, gold, print_probs, "amax", include_self=False)
    positive_loss = -(item_probs[:, 1:] + _EPSILON).log().sum(1)
    lookup_loss = _LOOKUP_LOSS_SCALE / cell_counts * (negative_loss + positive_loss)

    exponents = -_SOFTMIN_SHARPNESS * count_loss, -_SOFTMIN_SHARPNESS * lookup_loss
    softmin = (-torch.logaddexp(*exponents) / _SOFTMIN_SHARPNESS).relu()
    is_count, is_cell = tables.gold_counts > 0, gold.any(1)
    return torch.where(is_count & is_cell, softmin, count_loss * is_count + lookup_loss * is_cell)


def _select_first(rows: Tensor) -> Tensor:
    """Multiply each row's probability by the probability that no earlier row is selected."""
    log_unselected = torch.log1p(-rows.clamp(max=_MAX_PROBABILITY))
    return rows * functional.pad(log_unselected[..., :-1], (1, 0)).cumsum(-1).exp()
