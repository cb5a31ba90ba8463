"""The entry point: dispatches the subcommand, and maps errors to a message and an exit status."""

import gc
import importlib
import json
import os
import sys
import traceback
import warnings
from contextlib import suppress
from typing import NoReturn

import click

from askwhy_server.cli import exit_status

COMMANDS = {
    "explain": "Show which words of a question the model used.",
    "ui": "Open a page on which to explain, edit and attack answers.",
    "attack": "Run adversarial attacks on one question.",
    "evaluate": "Score a model on a data set.",
    "audit": "Attack a whole data set and write a report.",
    "doctor": "Check that a model's gradients and batching are valid.",
    "train": "Train one of the reference models.",
    "scenes": "Generate images of shapes, with questions about them.",
    "export": "Export a model as ONNX graphs.",
    "serve": "Run the services.",
}
# Suppress library logging on standard error, unless the user has set these variables.
_LOG_LEVELS = {
    "GRPC_VERBOSITY": "NONE",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


class LazyGroup(click.Group):
    """Lists subcommands from stubs, and imports a subcommand's module only when it is invoked."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, remaining_args = super().resolve_command(ctx, args)
        if name:
            command = getattr(importlib.import_module(f"askwhy_server.cli.{name}"), name)
        return name, command, remaining_args


@click.group(
    cls=LazyGroup,
    commands=[click.Command(name, short_help=summary) for name, summary in COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="askwhy")
def askwhy() -> None:
    """See which words of a question your QA model used, and where that makes it fail."""


def main() -> NoReturn:
    """Exit status: 0 success, 1 failed gate or check, 2 invalid input, 3 incomplete, 130 SIGINT."""
    for name, value in _LOG_LEVELS.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(50_000)  # Imports allocate long-lived objects that each collection scans.
    warnings.showwarning = _print_warning
    try:
        status = askwhy(prog_name="askwhy", standalone_mode=False)
        sys.stdout.flush()
        sys.exit(status)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(exit_status.INVALID_INPUT)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except click.Abort:
        sys.exit(exit_status.INTERRUPTED)
    except Exception as error:
        _exit_with_error(_describe_error(error), exit_status.get_exit_status(error))


def _describe_error(error: Exception) -> str:
    """Return the message for `error`. Print its traceback first if it is unexpected."""
    from askwhy.errors import AskwhyError  # Imports gRPC, so it follows `_LOG_LEVELS`.

    if isinstance(error, AskwhyError):
        return str(error)
    if isinstance(cause := exit_status.find_disk_error(error) or error, OSError):
        is_disk_error = cause is exit_status.find_disk_error(cause)
        subject = cause.filename or ("the disk is full or failing" if is_disk_error else None)
        return f"{subject}: {cause.strerror}" if subject else str(cause)
    if isinstance(error, MemoryError):
        return "out of memory"
    with suppress(OSError):
        traceback.print_exception(error)
    return f"unexpected {type(error).__name__}: {error}"


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"askwhy: warning: {_format_line(str(message))}", err=True)


def _format_line(message: str) -> str:
    return "".join(filter(str.isprintable, " ".join(message.split())))


def _exit_with_error(message: str, status: int) -> NoReturn:
    line = _format_line(message)
    json_line = f"{json.dumps({'error': line})}\n" if "--json" in sys.argv else ""
    for stream, text in ((sys.stderr, f"askwhy: {line}\n"), (sys.stdout, json_line)):
        try:
            stream.write(text)
            stream.flush()
        except OSError:  # Python would flush the stream again at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
