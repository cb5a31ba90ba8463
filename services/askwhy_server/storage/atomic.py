"""Atomic file writes: a crash leaves either the old file or the complete new one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(target: Path, temporary_directory: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, which is synced and renamed to `target` if the block succeeds.

    `temporary_directory` must be on the file system of `target`, and defaults to its parent.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    filename = f".{target.name}.{secrets.token_hex(8)}.draft"
    temporary_path = (temporary_directory or target.parent) / filename
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(target: Path) -> None:
    """Delete the temporary files of killed writers of `target`. No writer may be running."""
    for path in target.parent.glob(f".{target.name}.*.draft"):
        path.unlink()
