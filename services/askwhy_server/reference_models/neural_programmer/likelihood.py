"""The marginal likelihood of the programs that produce the gold answer."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from askwhy_server.reference_models.neural_programmer.network import Selections
from askwhy_server.reference_models.neural_programmer.operators import (
    COMPARISONS,
    NUM_STEPS,
    Operator,
)
from askwhy_server.reference_models.neural_programmer.search import END_NODE, START_NODE, Edge

ProgramGraph = NDArray[np.int32]
"""[edge, 8]: step index, source, target, operator, column, comparison, pivot and is_no_op.

The column and the comparison are 1-based, and 0 where the operator has none.
"""


def encode_graph(edges: Sequence[Edge]) -> ProgramGraph:
    """Pack the result of `search_programs` into one array."""
    records = []
    for step_index, source, target, (operator, column, pivot), is_no_op in edges:
        column = column + 1 if operator.reads_column else 0
        comparison = operator - Operator.GREATER + 1 if operator in COMPARISONS else 0
        records.append((step_index, source, target, operator, column, comparison, pivot, is_no_op))
    return np.array(records, np.int32).reshape(-1, 8)


class GraphBatch(NamedTuple):
    """The disjoint union of a batch's graphs. `batch_indices` is [edge], `node_offsets` [batch]."""

    batch_indices: Tensor
    edges: Tensor
    node_offsets: Tensor
    node_count: int

    @classmethod
    def from_graphs(cls, graphs: Sequence[ProgramGraph]) -> Self:
        node_counts = np.array([graph[:, 1:3].max(initial=START_NODE) + 1 for graph in graphs])
        node_offsets = node_counts.cumsum() - node_counts
        batch_indices = np.repeat(np.arange(len(graphs)), [len(graph) for graph in graphs])
        edges = np.concatenate(graphs).astype(np.int64)
        edges[:, 1:3] += node_offsets[batch_indices, None]
        tensors = map(torch.from_numpy, (batch_indices, edges, node_offsets))
        return cls._make([*tensors, int(node_counts.sum())])


def compute_likelihood(
    selections: Selections, graphs: GraphBatch, power: float = 1.0, step_weight: float = 1.0
) -> Tensor:
    """Return [batch]: the sum over each graph's paths of their probability raised to `power`.

    A path is multiplied by `step_weight` for each step other than reset, and again for a no-op.
    """
    batch_indices = graphs.batch_indices
    step, source, target, operator, column, comparison, pivot, is_no_op = graphs.edges.unbind(1)
    log_probs = (
        selections.operators[batch_indices, step, operator].float()
        + functional.pad(selections.columns, (1, 0))[batch_indices, step, column]
        + functional.pad(selections.pivots, (0, 0, 1, 0))[batch_indices, comparison, pivot]
    )
    penalty_counts = is_no_op + ((operator > Operator.RESET) & (operator < Operator.COUNT))
    weights = (power * log_probs).exp() * step_weight**penalty_counts
    mass = weights.new_zeros(graphs.node_count).index_fill(0, graphs.node_offsets + START_NODE, 1)
    for _ in range(NUM_STEPS):
        mass = torch.zeros_like(mass).index_add(0, target, mass[source] * weights)
    return mass[graphs.node_offsets + END_NODE]
