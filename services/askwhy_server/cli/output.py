"""Prints results to standard output, and progress and status messages to standard error."""

import json
from collections.abc import Mapping

import click
from google.protobuf.message import Message
from rich import progress
from rich.console import Console

from askwhy import to_dict
from askwhy_server.reporting.formatting import escape_control_characters


def create_console(stderr: bool = False) -> Console:
    """Create a console with markup disabled, so that "[red]" in user text prints literally."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_status(line: str) -> None:
    """Print `line` to standard error, with control characters escaped."""
    click.echo(escape_control_characters(line), err=True)


def print_json(result: Message | Mapping[str, object]) -> None:
    click.echo(json.dumps(to_dict(result) if isinstance(result, Message) else result, indent=2))


def create_progress_bar() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=create_console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=False,
    )
