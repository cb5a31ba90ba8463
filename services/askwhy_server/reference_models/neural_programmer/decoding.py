"""Decodes a program from the controller's log probabilities for one question."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from askwhy_server.inference.batch import Array
from askwhy_server.reference_models.neural_programmer.operators import (
    COMPARISONS,
    Operator,
    Program,
    Step,
    find_first_effective_step,
)
from askwhy_server.reference_models.neural_programmer.search import END_NODE, START_NODE, Edge


class SelectionLogProbs(NamedTuple):
    """One batch row of `network.Selections`."""

    operators: Array
    columns: Array
    pivots: Array

    def get_step_log_probs(self, step_index: int, step: Step) -> tuple[float, float, float]:
        """Return the log probabilities of the operator, column and pivot of `step`."""
        operator, column, pivot = step
        return (
            float(self.operators[step_index, operator]),
            float(self.columns[step_index, column]),
            float(self.pivots[operator - Operator.GREATER, pivot])
            if operator in COMPARISONS
            else 0.0,
        )


def decode_greedy_program(log_probs: SelectionLogProbs) -> list[Step]:
    """Return the most probable operator, column and pivot at every step."""
    operators, columns, pivots = (array.argmax(1).tolist() for array in log_probs)
    pivot_by_operator = dict(zip(COMPARISONS, pivots, strict=True))
    return [
        Step(Operator(operator), column, pivot_by_operator.get(operator, 0))
        for operator, column in zip(operators, columns, strict=True)
    ]


def decode_best_path(log_probs: SelectionLogProbs, edges: Sequence[Edge]) -> list[Step]:
    """Return the most probable program in the search graph `edges`, by Viterbi decoding.

    A step whose operator reads no column gets that step's most probable column.
    """
    best_paths: dict[int, tuple[float, list[Step]]] = {START_NODE: (0.0, [])}
    for step_index, source, target, step, _ in edges:
        if source not in best_paths:
            continue
        if not step.operator.reads_column:
            step = step._replace(column=int(log_probs.columns[step_index].argmax()))
        log_prob, steps = best_paths[source]
        log_prob += np.dot(log_probs.get_step_log_probs(step_index, step), _get_step_mask(step))
        if log_prob > best_paths.get(target, (-math.inf,))[0]:
            best_paths[target] = log_prob, [*steps, step]
    return best_paths[END_NODE][1]


def compute_effect_mask(program: Program) -> Array:
    """Return [step, 3]: whether each step's operator, column and pivot affect the answer."""
    mask = np.array([_get_step_mask(step) for step in program])
    mask[: find_first_effective_step(program)] = False
    return mask


def _get_step_mask(step: Step) -> tuple[bool, bool, bool]:
    return True, step.operator.reads_column, step.operator in COMPARISONS
