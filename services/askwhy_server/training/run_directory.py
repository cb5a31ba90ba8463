"""A training run's output directory: the checkpoint, the run record and the resume state."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy_server.storage.atomic import remove_temporary_files, write_atomically
from askwhy_server.storage.checkpoint import (
    CONFIG_FILENAME,
    WEIGHTS_FILENAME,
    Checkpoint,
    decode_versioned,
    is_checkpoint,
)
from askwhy_server.training.weights import read_weights, write_tensors

RECORD_FILENAME = "training.json"
STATE_FILENAME = "resume.safetensors"
FORMAT = 1


class RunRecord(msgspec.Struct):
    """The contents of `training.json`."""

    identity: dict[str, Any] = msgspec.field(name="run")
    """Everything that determines the result: the network, data digests, seed and settings."""
    step: int = 0
    steps: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """The CPU time of the main process."""
    history: list[dict[str, Any]] = msgspec.field(default_factory=list)
    """For each evaluation: its `step`, the mean `training` metrics since the last, and `dev`."""
    format: int = FORMAT

    @property
    def is_finished(self) -> bool:
        return 0 < self.steps <= self.step


def acquire_lock(directory: Path) -> AbstractContextManager[object]:
    """Create and lock `directory` without waiting. The lock is released on exiting the result."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / ".lock", blocking=False).acquire()
    except Timeout:
        raise InvalidInput(f"another `askwhy train` is writing to {directory}") from None


def open_run(directory: Path, identity: dict[str, Any]) -> tuple[RunRecord, dict[str, Tensor]]:
    """Return the record and the trainer state in the locked `directory`, and delete stale files.

    The state is empty for a new or finished run. A run with another `identity` is rejected.
    """
    for filename in (STATE_FILENAME, WEIGHTS_FILENAME, CONFIG_FILENAME, RECORD_FILENAME):
        remove_temporary_files(directory / filename)
    if is_checkpoint(directory):
        Checkpoint.open(directory, identity["network"])
    state: dict[str, Tensor] = {}
    source = f"the run in {directory}"
    try:
        if (directory / STATE_FILENAME).exists():
            with safe_open(directory / STATE_FILENAME, "pt") as file:
                record_json = (file.metadata() or {}).get("record", "")
                state = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        elif (directory / RECORD_FILENAME).exists():
            record_json = (directory / RECORD_FILENAME).read_bytes()
        elif is_checkpoint(directory) or (directory / WEIGHTS_FILENAME).exists():
            raise InvalidInput(f"training would overwrite {directory}'s model; give a new --out")
        else:
            return RunRecord(identity), state
        record = decode_versioned(record_json, RunRecord, FORMAT, source)
    except (SafetensorError, msgspec.DecodeError) as error:
        raise InvalidInput(f"{source} is damaged ({error}); give a new --out") from None
    for name, value in identity.items():
        if (stored_value := record.identity.get(name, value)) != value:
            raise InvalidInput(
                f"{directory} contains a run with {name} {stored_value}, not {value}; "
                "repeat its command to resume it, or give a new --out"
            )
    if not (state or record.is_finished):
        raise InvalidInput(f"{directory} has no {STATE_FILENAME} to resume from; give a new --out")
    if not state:
        read_weights(Checkpoint.open(directory))  # Raises if a finished run's model is damaged.
    return record, state


def save_run(
    checkpoint: Checkpoint, weights: dict[str, Tensor], record: RunRecord, state: dict[str, Tensor]
) -> None:
    """Write all files of a run. `state` is written first and deleted last, for crash safety."""
    directory, record_json = checkpoint.directory, msgspec.json.encode(record)
    write_tensors(directory / STATE_FILENAME, state, {"record": record_json.decode()})
    write_tensors(directory / WEIGHTS_FILENAME, weights)
    checkpoint.write_config(directory)
    with write_atomically(directory / RECORD_FILENAME) as path:
        path.write_bytes(msgspec.json.format(record_json) + b"\n")
    if record.is_finished:
        (directory / STATE_FILENAME).unlink()
