"""The unit of work is a row: one sequence at one alpha. Rows are collated into typed batches."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

type Array = NDArray[Any]


class Operation(Enum):
    PREDICT = auto()
    """Find the most probable answer, through the adapter's `predict`."""
    DECODE = auto()
    """Continue a generation from `Row.state`, through the adapter's `decode_step`."""
    REFERENCE = auto()
    """Predict from `Row.state` with the unmodified library, through `predict_reference`."""
    PATH = auto()
    """Predict at alphas from 0 to 1, and differentiate the last's answer in the same passes."""
    SCORE = auto()
    """Compute the target's log probability."""
    GRADIENT = auto()
    """Compute the target's log probability and its gradient by the alphas."""


@dataclass(frozen=True)
class SharedContext:
    """The part of a context's computation that no question changes. It is cached under `key`."""

    key: str
    source: Any
    """The argument of the adapter's `encode_context`."""
    token_cost: int = 0
    """What the encoding adds to each row's cost, in tokens."""


@dataclass(frozen=True)
class Row:
    operation: Operation
    inputs: Any
    """A `NamedTuple` of tensors. Collation pads the first axis of each with zeros."""
    attribution_mask: NDArray[np.bool_]
    """[token]: true where the token is a feature."""
    context: SharedContext | None = None
    target: Any = None
    """A `NamedTuple` of tensors that fixes the answer, for `SCORE` and `GRADIENT`."""
    alpha: float = 1.0
    pad_left: bool = False
    batch_group: Hashable = None
    """Rows are batched only with an equal value, such as their length if padding is unsafe."""

    state: Any = None
    """What a `DECODE`, `REFERENCE` or `PATH` row has in place of `inputs`."""
    is_approximate: bool = False
    """Its backward pass may round."""
    token_length: int | None = None
    """The number of tokens, if `attribution_mask` covers other features."""

    @classmethod
    def for_decoding(cls, state: object, batch_group: Hashable) -> Self:
        return cls(Operation.DECODE, None, np.zeros(1, bool), batch_group=batch_group, state=state)

    @classmethod
    def for_reference(cls, inputs: object, baseline_inputs: object = None) -> Self:
        """It runs alone, on `baseline_inputs` if its alpha is 0."""
        state = inputs, baseline_inputs
        return cls(Operation.REFERENCE, None, np.zeros(1, bool), batch_group=object(), state=state)

    def with_sources(self, inputs: object, source_count: int) -> Self:
        """This row with one alpha for each source. It is batched only with its own copies."""
        mask = np.ones(source_count, bool)
        return replace(
            self,
            inputs=inputs,
            attribution_mask=mask,
            token_length=self.length,
            batch_group=object(),
        )

    @property
    def length(self) -> int:
        """The number of tokens, which a batch pads."""
        return self.token_length or len(self.attribution_mask)

    @property
    def context_cost(self) -> int:
        return self.context.token_cost if self.context else 0

    @property
    def token_count(self) -> int:
        return self.length + self.context_cost

    def select_features(self, padded: Iterable[Array]) -> Array:
        """Arrays [output, padded token] -> [array, output, feature]"""
        length = len(self.attribution_mask)
        tokens = slice(-length, None) if self.pad_left else slice(length)
        return np.array([array[:, tokens] for array in padded])[..., self.attribution_mask]


class Batch[Inputs, Target, Shared](NamedTuple):
    """The tensors of `alphas`, `inputs` and `target` have one row each on their first axis."""

    alphas: Tensor
    """[row, token]: each token's position between its baseline (0) and its embedding (1)."""
    inputs: Inputs
    target: Target
    shared: Shared
    """The context's encoding, or `ContextGroups`. It has no row axis, and stays on the device."""

    def map_rows(
        self, transform: Callable[[str, Tensor], Tensor]
    ) -> "Batch[Inputs, Target, Shared]":
        """Apply `transform(field_name, tensor)` to the per-row tensors only."""
        per_row = map_tensors(Batch(self.alphas, self.inputs, self.target, None), transform)
        return Batch(per_row.alphas, per_row.inputs, per_row.target, self.shared)


type AnyBatch = Batch[Any, Any, Any]


class ContextGroups(list[tuple[Any, slice]]):
    """For a batch of several contexts: each one's encoding, and its rows."""


def list_context_groups(shared: object) -> list[tuple[Any, slice]]:
    return shared if isinstance(shared, ContextGroups) else [(shared, slice(None))]


def collate_rows(rows: Sequence[Row], shared: object = None) -> AnyBatch:
    """Pad and stack `rows`, which must be batchable together."""
    # The rows of a path differ only in alpha, so each distinct one is padded once.
    keys = [(id(row.inputs), id(row.target)) for row in rows]
    distinct = dict(zip(keys, rows, strict=True))
    positions = {key: position for position, key in enumerate(distinct)}
    indices = np.array([positions[key] for key in keys])

    def stack_arrays(arrays: list[Array]) -> Tensor:
        return torch.from_numpy(stack_padded(arrays, rows[0].pad_left)[indices])

    def stack_fields(records: list[Any]) -> Any:
        columns = zip(*records, strict=True)
        return records[0]._make(stack_arrays([t.numpy() for t in column]) for column in columns)

    mask = stack_arrays([np.ones_like(row.attribution_mask) for row in distinct.values()])
    alphas = mask * torch.tensor([[row.alpha] for row in rows], dtype=torch.float32)
    inputs = stack_fields([row.inputs for row in distinct.values()])
    target = rows[0].target and stack_fields([row.target for row in distinct.values()])
    return Batch(alphas, inputs, target, shared)


def stack_padded(arrays: Sequence[Array], pad_left: bool = False) -> Array:
    """Arrays [length, ...] -> [row, greatest length, ...], padded with zeros."""
    shape = len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]
    stacked = np.zeros(shape, arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        start = len(row) - len(array) if pad_left else 0
        row[start : start + len(array)] = array
    return stacked


def split_rows(outputs: Iterable[Tensor]) -> list[tuple[Array, ...]]:
    """Copy `outputs` to the host, and group them by row."""
    return list(zip(*(output.numpy(force=True) for output in outputs), strict=True))


def map_tensors[T](record: T, transform: Callable[[str, Tensor], Tensor], name: str = "") -> T:
    """Apply `transform(field_name, tensor)` to the tensors of nested named tuples."""
    value: Any = record
    if isinstance(value, Tensor):
        value = transform(name, value)
    elif hasattr(value, "_fields"):
        fields = zip(value._fields, value, strict=True)
        value = value._make(map_tensors(field, transform, key) for key, field in fields)
    return value  # type: ignore[no-any-return]


def get_named_tensors(record: object) -> dict[str, Tensor]:
    """The tensors of nested named tuples, by field name."""
    tensors: dict[str, Tensor] = {}
    map_tensors(record, tensors.setdefault)
    return tensors
