"""An export's manifest: its graphs and file digests, which detect corruption."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import xxhash

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.onnx_format import get_graph_filename
from askwhy_server.storage.digests import compute_file_digest

MANIFEST_FILENAME = "askwhy-export.json"
FORMAT = 1
"""Increment it when this file's fields, or the inputs or meaning of an exported graph, change."""


def is_export(source: str | Path) -> bool:
    return os.path.isfile(Path(source, MANIFEST_FILENAME))  # noqa: PTH113  It never raises, for any name.


@dataclass(frozen=True)
class Manifest:
    source: str
    """A hub or bundled name, or a directory's name without its parents."""
    graphs: list[str]
    files: dict[str, str]
    """The digest of every other file, by its path in the directory."""
    difference: float
    """The largest relative difference from torch that the check found."""
    written_with: dict[str, str]
    format: int = FORMAT

    @classmethod
    def read(cls, directory: Path) -> Self:
        try:
            fields = json.loads((directory / MANIFEST_FILENAME).read_bytes())
            if (version := int(fields["format"])) != FORMAT:
                raise InvalidInput(
                    f"{directory} has export format {version}, and this askwhy reads {FORMAT}; "
                    + ("upgrade askwhy, or " if version > FORMAT else "")
                    + "export the model again into a new directory"
                )
            manifest = cls(**fields)
            if {get_graph_filename(graph) for graph in manifest.graphs} < manifest.files.keys():
                return manifest
        except InvalidInput:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise _make_damage_error(directory, f"{MANIFEST_FILENAME} cannot be read")

    def write(self, directory: Path) -> None:
        (directory / MANIFEST_FILENAME).write_text(json.dumps(asdict(self), indent=2) + "\n")

    def check_files(self, directory: Path) -> None:
        for name, digest in self.files.items():
            if not (directory / name).is_file():
                raise _make_damage_error(directory, f"{name} is missing")
            if compute_file_digest(directory / name) != digest:
                raise _make_damage_error(directory, f"{name} has changed since it was written")

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps(self.files, sort_keys=True).encode())


def _make_damage_error(directory: Path, cause: str) -> InvalidInput:
    return InvalidInput(f"the export {directory} is damaged: {cause}; copy or export it again")
