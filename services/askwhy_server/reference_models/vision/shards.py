"""A directory of arrays indexed by digest, safe for concurrent readers and writers.

A shard is `NAME.npy` and `NAME.json`, which lists its digests. Both are written atomically, in that
order, so a reader never sees a partial shard.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash
from filelock import BaseFileLock, FileLock
from numpy.typing import NDArray

from askwhy_server.storage.atomic import write_atomically

type FeatureArray = NDArray[np.float16 | np.uint8]
# Each memory map uses a file descriptor, and the usual limit per process is 1,024.
_MAX_OPEN_SHARDS = 512


class ShardStore:
    """Maps a digest to a memory-mapped array in `directory`, which is created if missing."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._locations: dict[str, tuple[Path, int]] = {}
        self._index_paths: set[Path] = set()
        self._open_shard = lru_cache(_MAX_OPEN_SHARDS)(_map_array)
        self.refresh_index()

    def __contains__(self, digest: object) -> bool:
        return digest in self._locations

    def __getitem__(self, digest: str) -> FeatureArray:
        path, row_index = self._locations[digest]
        grid: FeatureArray = self._open_shard(path)[row_index]
        return grid

    def find_missing(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if digest not in self]

    def refresh_index(self) -> None:
        """Index the shards written since the last call, and ignore damaged ones."""
        for index_path in sorted(set(self.directory.glob("*.json")) - self._index_paths):
            with suppress(OSError, ValueError, EOFError):
                digests, path = json.loads(index_path.read_bytes()), index_path.with_suffix(".npy")
                if len(digests) == len(_map_array(path)):
                    self._index_paths.add(index_path)
                    for row_index, digest in enumerate(digests):
                        self._locations.setdefault(digest, (path, row_index))

    def create_lock(self, digests: Sequence[str], timeout: float) -> BaseFileLock:
        """Create the file lock of a group of `digests`. A negative `timeout` waits forever."""
        return FileLock(self._get_path(digests, ".lock"), timeout)

    def add_shard(self, digests: Sequence[str], grids: FeatureArray) -> None:
        """Write `grids` [image, y, x, channel], with one of `digests` for each image."""
        with write_atomically(self._get_path(digests, ".npy")) as path, path.open("wb") as file:
            np.save(file, grids)
        with write_atomically(self._get_path(digests, ".json")) as path:
            path.write_text(json.dumps(digests))
        self.refresh_index()

    def _get_path(self, digests: Sequence[str], suffix: str) -> Path:
        return self.directory / (xxhash.xxh3_128_hexdigest("".join(digests).encode()) + suffix)


def _map_array(path: Path) -> FeatureArray:
    return np.asarray(np.load(path, mmap_mode="r"))
