"""Layouts: trees of modules, serialized in reverse Polish order."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch


class Signature(NamedTuple):
    arity: int
    """The number of attention maps that the module pops from the stack."""
    is_terminal: bool = False
    """True if the module outputs answer logits and ends the layout. Others output a map."""
    uses_text: bool = False


# The paper's Table I. The order defines the module ids in weights and targets.
SIGNATURES = {
    "find": Signature(0, uses_text=True),
    "filter": Signature(1, uses_text=True),
    "relocate": Signature(1, uses_text=True),
    "and": Signature(2),
    "or": Signature(2),
    "exist": Signature(1, is_terminal=True),
    "is_present": Signature(1, is_terminal=True),
    "count": Signature(1, is_terminal=True),
    "equal_to": Signature(2, is_terminal=True),
    "greater_than": Signature(2, is_terminal=True),
    "less_than": Signature(2, is_terminal=True),
    "describe": Signature(1, is_terminal=True, uses_text=True),
    "compare": Signature(2, is_terminal=True, uses_text=True),
}
MODULE_NAMES = tuple(SIGNATURES)
NULL_MODULE = 0
"""The id of layout padding and of the decoder's start token. Module ids start at 1."""

Layout = tuple[str, ...]


def encode_layout(layout: Layout) -> list[int]:
    return [MODULE_NAMES.index(name) + 1 for name in layout]


def decode_layout(module_ids: Sequence[int]) -> Layout:
    """Return the module names for `module_ids`, without padding."""
    return tuple(MODULE_NAMES[id_ - 1] for id_ in module_ids if id_ != NULL_MODULE)


class LayoutNode(NamedTuple):
    name: str
    inputs: tuple[int, ...]
    """The indices of the earlier nodes whose maps are its inputs."""
    height: int
    """The length of the longest path to a leaf."""


@lru_cache(maxsize=4096)
def build_tree(layout: Layout) -> tuple[LayoutNode, ...]:
    """Return one node for each module of `layout`.

    Raises ValueError unless every map is consumed and only the last module is terminal.
    """
    nodes: list[LayoutNode] = []
    stack: list[int] = []
    for index, name in enumerate(layout):
        arity, is_terminal, _ = SIGNATURES[name]
        if len(stack) < arity or is_terminal != (index == len(layout) - 1):
            raise ValueError(f"{name} is invalid at index {index} of layout {layout}")
        inputs = tuple(reversed([stack.pop() for _ in range(arity)]))
        height = max((nodes[child].height + 1 for child in inputs), default=0)
        nodes.append(LayoutNode(name, inputs, height))
        stack.append(index)
    if len(stack) != 1:
        raise ValueError(f"layout {layout} has {len(stack)} roots; expected 1")
    return tuple(nodes)


def build_validity_mask(max_modules: int) -> torch.Tensor:
    """Return the mask [step, stack size, module id] for constrained decoding.

    An entry is true if a valid layout of at most `max_modules` modules can continue with that id.
    """
    mask = torch.zeros(max_modules, max_modules + 1, len(MODULE_NAMES) + 1, dtype=torch.bool)
    for step, stack_size in product(range(max_modules), range(max_modules + 1)):
        if step and not stack_size:
            mask[step, stack_size, NULL_MODULE] = True
            continue
        for module_id, (arity, is_terminal, _) in enumerate(SIGNATURES.values(), 1):
            # Each remaining step but the last can merge two maps, and the last can consume two.
            can_finish = step < max_modules - 1 and stack_size - arity + 1 <= max_modules - step
            is_valid = stack_size == arity if is_terminal else stack_size >= arity and can_finish
            mask[step, stack_size, module_id] = is_valid
    return mask
