"""Content digests of files."""

import hashlib
from pathlib import Path
from typing import Any

import xxhash


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal XXH3-128 digest of the file at `path`, read in chunks."""
    algorithm: Any = xxhash.xxh3_128
    with path.open("rb") as file:
        return str(hashlib.file_digest(file, algorithm).hexdigest())
