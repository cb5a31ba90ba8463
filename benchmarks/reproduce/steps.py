"""Runs the steps whose records are missing or stale. A step is a sequence of commands."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from askwhy.errors import AskwhyError
from askwhy_server.reference_models import get_bundled_directory
from benchmarks.reproduce.outputs import read_outputs
from benchmarks.reproduce.records import StepRecord, read_record, write_record

_EXECUTABLES = {"askwhy": [sys.executable, "-m", "askwhy_server"], "python": [sys.executable]}
_COMPLETION_MARKER = ".recorded"


@dataclass(frozen=True)
class Step:
    name: str
    commands: Sequence[str]
    """$DATA expands to the data directory and $OUT to the step's output directory. A final
    `> FILE` redirects standard output."""
    bundled_network: str = ""
    """The network whose bundled weights the step measures, if any."""

    @property
    def data_files(self) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\$DATA/(\S+)", " ".join(self.commands))))

    def compute_weights_digest(self) -> str:
        if not self.bundled_network:
            return ""
        paths = get_bundled_directory(self.bundled_network).glob("*.safetensors")
        return "".join(map(_hash_file, sorted(paths)))

    def is_current(self, record: StepRecord) -> bool:
        """Return whether `record` was measured with this step's commands and weights."""
        has_same_commands = record.commands == list(self.commands)
        return has_same_commands and record.weights_digest == self.compute_weights_digest()


@dataclass(frozen=True)
class Directories:
    data: Path | None
    work: Path
    results: Path

    def find_data_file(self, name: str) -> Path | None:
        """Return the path of `name` or `name`.gz in `data`, or None if neither exists."""
        paths = (self.data / f"{name}{suffix}" for suffix in ("", ".gz") if self.data)
        return next((path for path in paths if path.is_file()), None)

    def create_empty_record(self, step: Step) -> StepRecord:
        paths = {name: self.find_data_file(name) for name in step.data_files}
        data_digests = {name: _hash_file(path) for name, path in paths.items() if path}
        return StepRecord(1, list(step.commands), step.compute_weights_digest(), data_digests)

    def get_output_directory(self, step: Step) -> Path:
        """Return a directory keyed by the commands, weights and data, so no stale run resumes."""
        record = self.create_empty_record(step)
        key = json.dumps([record.commands, record.weights_digest, record.data_digests]).encode()
        return self.work / f"{step.name}-{hashlib.sha256(key).hexdigest()[:8]}"


def run_steps(
    steps: Sequence[Step],
    directories: Directories,
    redo_names: Collection[str],
    data_sources: Mapping[str, str],
) -> bool:
    """Run the stale `steps` and those in `redo_names`. Return whether none failed.

    A step that fails, or whose data is missing, keeps its existing record.
    """
    find_data_file = directories.find_data_file
    runnable_names = {step.name for step in steps if all(map(find_data_file, step.data_files))}
    # Reset every redo first, so that a run without --redo completes an interrupted one.
    for step in steps:
        if step.name in runnable_names and step.name in redo_names:
            output_directory = directories.get_output_directory(step)
            if (output_directory / _COMPLETION_MARKER).exists():
                shutil.rmtree(output_directory)
            output_directory.mkdir(parents=True, exist_ok=True)

    is_successful = True
    for step in steps:
        record = read_record(directories.results, step.name)
        output_directory = directories.get_output_directory(step)
        has_results = record is not None and not record.failure_reason
        is_incomplete = (
            output_directory.exists() and not (output_directory / _COMPLETION_MARKER).exists()
        )
        needs_run = is_incomplete or step.name in redo_names
        if record and has_results and step.is_current(record) and not needs_run:
            data_digests = directories.create_empty_record(step).data_digests
            has_other_data = step.name in runnable_names and record.data_digests != data_digests
            hint = f", on other data; REDO={step.name} uses yours" if has_other_data else ""
            _log_status(step, f"recorded{hint}")
            continue
        if step.name in runnable_names:
            failure_reason = _run_step(step, directories)
            is_successful &= not failure_reason
        else:
            missing_names = [name for name in step.data_files if not find_data_file(name)]
            failure_reason = f"the data directory lacked {' and '.join(missing_names)}"
            for name in missing_names:
                _log_status(step, f"needs $DATA/{name}, from {data_sources[name.split('/')[0]]}")
        if failure_reason:
            _log_status(step, f"not run: {failure_reason}{'; its record is kept' * has_results}")
            if not has_results:
                record = StepRecord(1, [*step.commands], failure_reason=failure_reason)
                write_record(directories.results, step.name, record)
    return is_successful


def _run_step(step: Step, directories: Directories) -> str:
    """Run the remaining commands of `step` and write its record. Return a failure reason or ""."""
    output_directory = directories.get_output_directory(step)
    output_directory.mkdir(parents=True, exist_ok=True)
    for number, command in enumerate(step.commands, 1):
        if not (marker := output_directory / f".done-{number}").exists():
            _log_status(step, command)
            if status := _run_command(command, directories, output_directory):
                return f"command {number} ended with status {status}"
            marker.touch()
    record = directories.create_empty_record(step)
    try:
        read_outputs(output_directory, record)
    except (AskwhyError, OSError, ValueError) as error:
        _log_status(step, f"{error}; delete {output_directory} to restart the step")
        return "its output could not be read"
    write_record(directories.results, step.name, record)
    (output_directory / _COMPLETION_MARKER).touch()
    _log_status(step, "done")
    return ""


def _run_command(command: str, directories: Directories, output_directory: Path) -> int:
    """Run `command` without a shell, and return its exit status."""

    def expand_variables(argument: str) -> str:
        prefix, variable, name = argument.partition("$DATA/")
        if variable:
            return f"{prefix}{directories.find_data_file(name)}"
        return argument.replace("$OUT", str(output_directory))

    program, *arguments = map(expand_variables, shlex.split(command))
    with ExitStack() as stack:
        stdout = None
        if arguments[-2:-1] == [">"]:
            arguments, stdout = arguments[:-2], stack.enter_context(Path(arguments[-1]).open("wb"))
        command_line = [*_EXECUTABLES[program], *arguments]
        process = stack.enter_context(subprocess.Popen(command_line, stdout=stdout))
        try:
            return process.wait()
        finally:
            process.wait()  # The child also receives Ctrl-C; training then saves a checkpoint.


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _log_status(step: Step, message: str) -> None:
    click.echo(f"{step.name}: {message}", err=True)
