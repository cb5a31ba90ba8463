"""Attention over shared prefixes, for decoders that use transformers' attention interface.

The model runs without a cache of its own. Each layer calls `PrefixAttention.attend` with the keys
and values of the new tokens only, and the cached ones are read where they are: all rows of a
context, and all query heads of a group, become the query axis of one product. So a prefix's KV
cache is never copied, and rows of different contexts share every other product of a batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from askwhy_server.inference.batch import Array

IMPLEMENTATION_NAME = "askwhy_prefix"
_MASKED_LOGIT = -30_000.0  # Finite in float16.
# For more queries than this, a fused kernel is worth a copy of the prefix.
_MAX_UNFUSED_QUERIES = 256
# Over a longer prefix, attention weights would outgrow all other activations, so the backward pass
# computes them again.
_MAX_STORED_WEIGHT_KEYS = 3072
_UNSUPPORTED_ARGUMENTS = ("position_bias", "indices", "block_indices", "sinks")


class PrefixCache(NamedTuple):
    layers: list[tuple[Tensor, Tensor]]
    """Each layer's keys and values [1, key head, token, head size]."""
    ids: Array
    has_image: bool = False


class PrefixEncodingComplete(Exception):
    """Stops a forward pass after the last layer's keys and values, which are all that it needs."""


@dataclass
class PrefixAttention:
    """The state of one forward pass."""

    groups: Sequence[tuple[PrefixCache | None, slice]]
    """Each prefix, and the rows that follow it."""
    query_positions: Tensor
    """[row, token]"""
    key_positions: Tensor
    """[row, past token + token]. Padding has a position after every query."""
    past: Tensor | None = None
    """[row, past token, width]: all layers' keys and values of the tokens after the prefix."""
    key_bias: Tensor | None = None
    """[row, prefix token + token], if there is one group."""
    stop_after_layers: int | None = None
    """Set when encoding a prefix, which is a single row without padding."""
    new_layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    window_sizes: set[int] = field(default_factory=set)
    _past_offset: int = 0
    _masks: dict[tuple[int, int | None], Tensor] = field(default_factory=dict)

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`query` [row, head, token, head size] -> [row, token, head, head size]"""
        layer_index = len(self.new_layers)
        # Under autocast, float32 rotary positions widen the queries and keys.
        query, key = query.to(value.dtype), key.to(value.dtype)
        self.new_layers.append((key, value))
        if len(self.new_layers) == self.stop_after_layers:
            raise PrefixEncodingComplete
        self.window_sizes |= {window} if window else set()
        key, value = self._prepend_past(key), self._prepend_past(value)
        outputs = []
        for group_index, (prefix, rows) in enumerate(self.groups):
            cached = prefix.layers[layer_index] if prefix else (key[:1, :, :0], value[:1, :, :0])
            tensors = query[rows], key[rows], value[rows], *cached
            is_plain = softcap is None and sinks is None
            prefix_length, query_count = cached[0].shape[2], query.shape[2]
            # A causal kernel computes the prefix's queries too, which is wasteful if they are many.
            if (
                is_plain
                and self.stop_after_layers
                and prefix_length <= query_count
                and (window or torch.inf) >= prefix_length + key.shape[2]
            ):
                outputs.append(_attend_fused(*tensors, None, scale))
                continue
            # A layer that shares keys may compute only the last queries.
            mask = self._get_mask(group_index, window)[:, :, -query_count:]
            if is_plain and (query_count > _MAX_UNFUSED_QUERIES or self.stop_after_layers):
                mask = mask if self.key_bias is None else mask + self.key_bias[:, None, None]
                outputs.append(_attend_fused(*tensors, mask.to(query.dtype), scale))
            else:
                attend: Callable[..., Tensor] = _attend_without_copy
                if torch.is_grad_enabled() and prefix_length > _MAX_STORED_WEIGHT_KEYS:
                    attend = partial(checkpoint, attend, use_reentrant=False)
                outputs.append(attend(*tensors, mask, self.key_bias, scale, softcap, sinks))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _prepend_past(self, new: Tensor) -> Tensor:
        if self.past is None:
            return new
        start, self._past_offset = (
            self._past_offset,
            self._past_offset + new.shape[1] * new.shape[3],
        )
        past = self.past[..., start : self._past_offset].unflatten(2, (new.shape[1], -1))
        return torch.cat([past.transpose(1, 2).to(new.dtype), new], 2)

    def _get_mask(self, group_index: int, window: int | None) -> Tensor:
        """The additive mask [row, 1, query, key], which all layers with that window share."""
        if (group_index, window) not in self._masks:
            prefix, rows = self.groups[group_index]
            queries, own_keys = self.query_positions[rows, None, :, None], self.key_positions[rows]
            prefix_keys = torch.arange(len(prefix.ids) if prefix else 0, device=own_keys.device)
            keys = torch.cat([prefix_keys.expand(len(own_keys), -1), own_keys], 1)[:, None, None]
            is_visible = (
                (keys <= queries) & (keys > queries - window) if window else keys <= queries
            )
            self._masks[group_index, window] = torch.where(is_visible, 0.0, _MASKED_LOGIT)
        return self._masks[group_index, window]


_active: ContextVar[PrefixAttention] = ContextVar("prefix_attention")


def run_prefix_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that transformers calls under `IMPLEMENTATION_NAME`."""
    if attention_mask is not None or any(
        options.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS
    ):
        raise NotImplementedError("this model computes its own attention mask or bias")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    window, softcap, sinks = map(options.get, ("sliding_window", "softcap", "s_aux"))
    return _active.get().attend(query, key, value, scale, window, softcap, sinks), None


def flatten_layers(layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Keys and values [row, head, token, head size] -> `PrefixAttention.past`"""
    return torch.cat([tensor.transpose(1, 2).flatten(2) for layer in layers for tensor in layer], 2)


def _attend_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prefix_key: Tensor,
    prefix_value: Tensor,
    mask: Tensor | None,
    scale: float,
) -> Tensor:
    """Without `mask`, attention is causal."""
    query_count = query.shape[2]
    if prefix_key.shape[2]:
        key = torch.cat([prefix_key.expand(len(key), -1, -1, -1).to(key.dtype), key], 2)
        value = torch.cat([prefix_value.expand(len(key), -1, -1, -1).to(key.dtype), value], 2)
    if mask is None:  # `is_causal` aligns the first query with the first key.
        query = functional.pad(query, (0, 0, key.shape[2] - query_count, 0))
    output = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[:, :, -query_count:].transpose(1, 2).contiguous()


def _attend_without_copy(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prefix_key: Tensor,
    prefix_value: Tensor,
    mask: Tensor,
    key_bias: Tensor | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    row_count, head_count, query_count, head_size = query.shape
    key_head_count, prefix_length = prefix_key.shape[1:3]
    # Each [key head, row, ..., head size]. A group's query heads share the query axis.
    queries, key, value = (
        tensor.to(prefix_key.dtype).transpose(0, 1)
        for tensor in (query.reshape(row_count, key_head_count, -1, head_size) * scale, key, value)
    )
    with torch.autocast(query.device.type, enabled=False):  # It would copy the prefix to float16.
        shape = key_head_count, row_count, head_count // key_head_count, query_count
        parts = queries.flatten(1, 2) @ prefix_key[0].mT, queries @ key.mT
        scores = torch.cat([part.view(*shape, part.shape[-1]) for part in parts], 4).float()
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        scores += mask
        if key_bias is not None:
            # Expanded, so that the backward pass first sums one axis, which is 30 times faster.
            scores += key_bias[:, None, None].expand(*shape[:3], 1, -1)
        if sinks is not None:
            sink_scores = sinks.view(key_head_count, 1, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sink_scores], 4)
        weights = scores.softmax(4).flatten(2, 3).to(value.dtype)
        sizes = [prefix_length, key.shape[2], int(sinks is not None)]
        prefix_weights, own_weights, _ = weights.split(sizes, 3)
        output: Tensor = prefix_weights.flatten(1, 2) @ prefix_value[0]
        output = output.unflatten(1, (row_count, -1)) + own_weights @ value
    output = output.transpose(0, 1).reshape(row_count, head_count, query_count, -1)
    return output.transpose(1, 2).contiguous()
