"""Case-insensitive lookup of the images, tables and annotations that a data file refers to."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


class FileFinder:
    """Resolves paths case-insensitively, and caches each directory listing that it needs."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find_path(self, path: Path) -> Path | None:
        """Return `path` if it exists, else its only case-insensitive match, else None."""
        # Before Python 3.14, Path.exists raises on an overlong name, such as an inline table.
        if os.path.exists(path):  # noqa: PTH110
            return path
        resolved_path = Path()
        for part in path.parts:
            if not os.path.exists(resolved_path / part):  # noqa: PTH110
                if len(names := self._get_listing(resolved_path).get(part.casefold(), [])) != 1:
                    return None
                part = names[0]
            resolved_path /= part
        return resolved_path

    def find_first(self, candidates: Iterable[Path]) -> Path | None:
        """Return the first of `candidates` that `find_path` resolves, or None."""
        return next(filter(None, map(self.find_path, candidates)), None)

    def list_directory(self, directory: Path) -> dict[str, Path]:
        """Return the sorted entries of `directory` by case-folded name, or {} if it is missing."""
        path = self.find_path(directory) or directory
        return {key: path / names[0] for key, names in self._get_listing(path).items()}

    def _get_listing(self, directory: Path) -> dict[str, list[str]]:
        if directory not in self._listings:
            listing = self._listings[directory] = defaultdict(list)
            _, directory_names, file_names = next(os.walk(directory), (directory, [], []))
            for name in sorted([*directory_names, *file_names]):
                listing[name.casefold()].append(name)
        return self._listings[directory]
