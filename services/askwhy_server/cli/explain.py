"""`askwhy explain`"""

import shutil
from pathlib import Path
from typing import Any

import click

from askwhy import limits
from askwhy.errors import InvalidInput
from askwhy_server.cli import context_options, options, output
from askwhy_server.reporting.page import render_explanation_page
from askwhy_server.reporting.terminal import render_explanation
from askwhy_server.storage.atomic import write_atomically

_TOLERANCE = click.FloatRange(limits.MIN_TOLERANCE, 1)
_STEP_COUNT = click.IntRange(1, limits.MAX_STEPS)


@click.command(cls=context_options.ContextCommand)
@click.argument("question", required=False)
@options.create_option_group(
    "context_values", dict, context_options.CONTEXT_NAMES, *context_options.CONTEXT_OPTIONS
)
@click.option("--data", type=options.FILE, help="Explain every row of this file, to JSON Lines.")
@click.option(
    "--attribute",
    type=click.Choice(["question", "context", "both"]),
    help="What gets scores. Default: both with documents, and otherwise question.",
)
@click.option("--answer", help="Explain this answer instead of the model's own.")
@click.option("--focus", help="Explain only this part of a generated answer.")
@click.option("--tolerance", type=_TOLERANCE, help="Maximum relative error.  [default: 0.02]")
@click.option("--steps", type=_STEP_COUNT, help="Use a midpoint Riemann sum with this many steps.")
@click.option("--verify", is_flag=True, help="Test words and sources by deleting them.")
@click.option("--html", type=options.FILE, help="Also write a self-contained page.")
@options.json_option
@options.add_service_options
def explain(
    question: str | None,
    context_values: dict[str, Any],
    data: Path | None,
    html: Path | None,
    as_json: bool,
    service: options.Service,
    **request_options: Any,
) -> int:
    """Show which parts of the context and which words of QUESTION gave the model's answer.

    Give QUESTION in quotes with its context, or give --data (docs/explaining.md).
    """
    if data:
        from askwhy_server.cli.explain_data import explain_data  # Deferred: it is slow to import.

        system = context_values.pop("system")
        answer = request_options.pop("answer")
        _refuse_with_data(question=question, html=html, answer=answer, **context_values)
        return explain_data(data, system, service, request_options)
    if question is None:
        raise InvalidInput("give a QUESTION, or --data FILE")
    limits.check_question(question)
    context = context_options.read_context_argument(**context_values)
    if html:
        prompt_file = click.get_current_context().params["prompt_file"]
        _check_page_path(html, [*context.files, context_values["history"], prompt_file])
    with service.open_client() as client, context.add_path_to_errors():
        explanation = client.explain(question, context=context.message, **request_options)
    if html:  # Before printing, so that a write error is the only JSON object on stdout.
        _write_page(html, render_explanation_page(explanation, context.message))
    if as_json:
        output.print_json(explanation)
    else:
        output.create_console().print(render_explanation(explanation, context.message))
    if html:
        output.print_status(f"Page: {html.resolve()}")
    return 0


def _refuse_with_data(**values: object) -> None:
    for name, value in values.items():
        if value not in (None, ()):
            parameter = "a QUESTION" if name == "question" else "--" + name.replace("_", "-")
            raise InvalidInput(f"--data cannot be combined with {parameter}")


def _check_page_path(path: Path, input_paths: list[Path | None]) -> None:
    directory = path.resolve().parent if path.is_symlink() else path.parent
    if not directory.is_dir():
        raise InvalidInput(f"cannot write {path}: directory {directory} does not exist")
    for input_path in filter(None, input_paths):
        if path.exists() and path.samefile(input_path):
            raise InvalidInput(f"--html would overwrite the input {input_path}")


def _write_page(path: Path, page: str) -> None:
    """Replace `path` atomically. A symbolic link is followed, and the file's mode is kept."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
            path.write_text(page, encoding="utf-8")
            return
        with write_atomically(path.resolve()) as temporary_path:
            if path.exists():
                temporary_path.touch()
                shutil.copymode(path, temporary_path)
            temporary_path.write_text(page, encoding="utf-8")
    except OSError as error:
        error.filename = str(path)
        raise
