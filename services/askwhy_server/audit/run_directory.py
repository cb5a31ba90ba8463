"""The run directory, which holds all of an audit's state. Every file is written atomically."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout
from google.protobuf import json_format
from msgspec import Struct

from askwhy.errors import InvalidContext, InvalidInput, ModelChanged
from askwhy.v1.attack_pb2 import AttackReport
from askwhy_server.storage.atomic import write_atomically

FORMAT_VERSION = 1
MANIFEST_FILENAME = "manifest.json"
SUMMARY_FILENAME = "summary.json"
KNOWN_ATTACKS_KEY = "known_attacks"
SCORING_KEY = "scoring"
"""The manifest key of `Metric.identifier`, which `resolve_metric` checks before a run starts."""
REMOTE_KEY = "remote"
"""Only a remote model's manifest has this key. Its value identifies the attribution model."""
_LOCK_DIRECTORY, _TEMPORARY_DIRECTORY = ".locks", ".unfinished"
_MAX_TEMPORARY_FILE_AGE_SECONDS = 600
# A directory that has only these entries counts as empty.
_IGNORED_ENTRIES = {_LOCK_DIRECTORY, _TEMPORARY_DIRECTORY, "lost+found", ".DS_Store", ".gitkeep"}
# The manifest keys that must match for a run to resume, with their names in error messages.
_IDENTITY_KEYS = {
    "fingerprint": "the model",
    "data_hash": "the data file",
    "questions": "the questions (their contexts, --limit, --seed)",
    REMOTE_KEY: "--attribution-model",
    "search": "--search",
    "metric": "the metric",
    "attacks": "--attack",
    "seed": "--seed",
    "phrase_position": "--phrase-position",
    "overstability": "--no-overstability",
    "max_trials": "--max-trials",
}
# The manifest keys that may differ between attempts. Every other key must match.
_INFORMATIONAL_KEYS = {"model", "data", "askwhy", KNOWN_ATTACKS_KEY, SCORING_KEY}


class Record(Struct, frozen=True):
    """The result of one stage for one question: one line of a chunk file."""

    id: str
    key: str
    report: AttackReport
    refusal: str = ""
    """The error message if the question has no answer. `report` is then empty."""
    refusal_type: str = ""
    """The class of that error. Version 0.1.0 stored none."""

    @property
    def is_rejected(self) -> bool:
        """Whether the question is invalid for the model."""
        return self.refusal_type in {InvalidInput.__name__, InvalidContext.__name__}

    @property
    def is_failed(self) -> bool:
        """Whether the question has no answer although it is not known to be invalid."""
        return bool(self.refusal) and not self.is_rejected

    def to_json(self) -> str:
        report = json_format.MessageToDict(self.report, preserving_proto_field_name=True)
        fields = {"id": self.id, "key": self.key, "refusal": self.refusal, "report": report}
        return json.dumps(fields | ({"refusal_type": self.refusal_type} if self.refusal else {}))

    @classmethod
    def from_json(cls, line: bytes) -> Self:
        fields = json.loads(line)
        report = json_format.ParseDict(fields["report"], AttackReport(), ignore_unknown_fields=True)
        return cls(
            fields["id"], fields["key"], report, fields["refusal"], fields.get("refusal_type", "")
        )


class CorruptChunk(InvalidInput):
    """A chunk file cannot be parsed, or holds the records of other questions."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged; delete it and run that audit again")


class RunDirectory:
    """Reads and writes an audit's files. Every `name` parameter is relative to `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def initialize_run(self, manifest: dict[str, Any]) -> None:
        """Write `manifest` for a new run, or check that it matches the stored manifest."""
        self.check_usable()
        (self.path / _TEMPORARY_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with self.acquire_lock(MANIFEST_FILENAME, timeout_seconds=60):
            if not self.has_file(MANIFEST_FILENAME):
                self.write_json(MANIFEST_FILENAME, {"format": FORMAT_VERSION} | manifest)
        stored_manifest = self.read_manifest()
        identity_keys = (key for key in manifest if key not in _INFORMATIONAL_KEYS)
        changed_keys = [key for key in identity_keys if stored_manifest.get(key) != manifest[key]]
        remedy = "choose another --out, or delete that directory"
        if changed_keys == ["fingerprint"]:
            raise ModelChanged(
                f"{self.path} holds an audit of another model, or of this one as another version "
                f"of askwhy ran it; {remedy}"
            )
        if "questions" in changed_keys and "search" in changed_keys:
            changed_keys.remove("search")  # Its default depends on the number of questions.
        if changed_keys:
            causes = ", ".join(_IDENTITY_KEYS.get(key, key) for key in changed_keys)
            raise InvalidInput(
                f"{self.path} holds another audit (it differs in {causes}); "
                f"repeat its command to resume it, {remedy}"
            )

    def check_usable(self) -> None:
        """Raise `InvalidInput` unless `path` is absent, empty, or an audit in a known format."""
        if self.path.is_file():
            raise InvalidInput(f"{self.path} is a file; choose a new or empty directory as --out")
        # List before testing for the manifest: a concurrent shard writes it before other files.
        names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else set()
        if self.has_file(MANIFEST_FILENAME):
            self.read_manifest()
        elif names - _IGNORED_ENTRIES:
            raise InvalidInput(f"{self.path} holds other files; choose a new or empty --out")

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read_manifest(self) -> dict[str, Any]:
        return self.read_json(MANIFEST_FILENAME)

    def read_json(self, name: str) -> dict[str, Any]:
        """Read the JSON object in the file `name`, and check its format version."""
        try:
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
            version = content["format"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InvalidInput(f"{self.path} is not an audit: it has no readable {name}") from None
        if version != FORMAT_VERSION:
            raise InvalidInput(
                f"{self.path} is not an audit in format {FORMAT_VERSION}; run a new one"
            )
        return content

    def read_chunk(self, name: str) -> list[Record]:
        try:
            return list(map(Record.from_json, (self.path / name).read_bytes().splitlines()))
        except (ValueError, KeyError, TypeError, json_format.ParseError):
            raise CorruptChunk(self.path / name) from None

    def read_records(self, stage_name: str) -> Iterator[Record]:
        """Yield the records of every stored chunk of the stage `stage_name`, in order."""
        for path in sorted((self.path / stage_name).glob("*.jsonl")):
            yield from self.read_chunk(f"{stage_name}/{path.name}")

    def write_json(self, name: str, value: object) -> None:
        with self.open_for_writing(name) as file:
            file.write(f"{json.dumps(value, indent=2, allow_nan=False)}\n".encode())

    def write_chunk(self, name: str, records: Iterable[Record]) -> None:
        """Write `records`, unless a duplicate shard wrote `name`: later stages may have read it."""
        if not self.has_file(name):
            self.replace_chunk(name, records)

    def replace_chunk(self, name: str, records: Iterable[Record]) -> None:
        with self.open_for_writing(name) as file:
            file.writelines(f"{record.to_json()}\n".encode() for record in records)

    def delete_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def write_if_absent(self, name: str, content: bytes) -> None:
        if not self.has_file(name):
            with self.open_for_writing(name) as file:
                file.write(content)

    @contextmanager
    def open_for_writing(self, name: str) -> Iterator[BinaryIO]:
        """Yield a temporary file that replaces the file `name` if the block succeeds."""
        writer = write_atomically(self.path / name, self.path / _TEMPORARY_DIRECTORY)
        with writer as temporary_path, temporary_path.open("wb") as file:
            yield file

    def remove_temporary_files(self) -> None:
        """Delete the temporary files that killed processes left."""
        for path in (self.path / _TEMPORARY_DIRECTORY).iterdir():
            with suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _MAX_TEMPORARY_FILE_AGE_SECONDS:
                    path.unlink()

    @contextmanager
    def acquire_lock(self, name: str, timeout_seconds: float = 0) -> Iterator[bool]:
        """Lock the file `name`. Yield False if it is still locked after `timeout_seconds`.

        Locks only prevent duplicate work, so a file system without lock support yields True.
        Soft locks are disabled, because they outlive a process that is killed on another host.
        """
        lock_path = self.path / _LOCK_DIRECTORY / name.replace("/", "-").partition(".")[0]
        lock, is_available = FileLock(lock_path, fallback_to_soft=False), True
        try:
            lock.acquire(timeout_seconds)
        except OSError as error:
            is_available = not isinstance(error, Timeout)
        try:
            yield is_available
        finally:
            lock.release()
