"""The cache interface for serialized explanations, and its in-memory implementation."""

from typing import Protocol

from cachetools import TTLCache

MAX_MEMORY_BYTES = 16 * 2**20


class Cache(Protocol):
    """A best-effort key-value store: any entry may be evicted, and a failure is a miss."""

    async def get(self, key: str) -> bytes | None: ...
    async def put(self, key: str, value: bytes) -> None: ...


class MemoryCache:
    """An LRU cache of at most `MAX_MEMORY_BYTES`, whose entries expire after `ttl_seconds`."""

    def __init__(self, ttl_seconds: int) -> None:
        self._entries: TTLCache[str, bytes] = TTLCache(MAX_MEMORY_BYTES, ttl_seconds, getsizeof=len)

    async def get(self, key: str) -> bytes | None:
        return self._entries.get(key)

    async def put(self, key: str, value: bytes) -> None:
        if len(value) <= MAX_MEMORY_BYTES:  # `TTLCache` raises ValueError for a larger one.
            self._entries[key] = value
