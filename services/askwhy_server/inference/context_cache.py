"""Bounded caches for the work on a context, which many requests share."""

import threading
from collections.abc import Hashable

import numpy as np
import torch
from cachetools import Cache, LRUCache

# A smaller entry counts as this size, which bounds the number of entries.
_MIN_ENTRY_BYTES = 2**17


class ContextCache[Value]:
    """A thread-safe LRU cache of `max_bytes`. A larger entry is kept alone, until the next one."""

    def __init__(self, max_bytes: int) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[Hashable, tuple[Value, int]] = LRUCache(
            max_bytes, lambda entry: min(max_bytes, max(_MIN_ENTRY_BYTES, entry[1]))
        )

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def list_values(self) -> list[Value]:
        """Does not count as a use."""
        with self._lock:
            return [Cache.__getitem__(self._entries, key)[0] for key in self._entries]

    def put(self, key: Hashable, value: Value, byte_count: int) -> None:
        with self._lock:
            self._entries[key] = value, byte_count


def count_tensor_bytes(value: object) -> int:
    """The total size of the tensors and arrays in nested containers."""
    leaves = torch.utils._pytree.tree_leaves(value)
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor | np.ndarray))
