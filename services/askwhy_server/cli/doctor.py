"""`askwhy doctor`"""

import textwrap
from dataclasses import asdict
from typing import Any

import click

from askwhy import InvalidInput, limits, to_dict
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, Context
from askwhy_server.attribution.model_checks import run_model_checks
from askwhy_server.cli import context_options, options, output
from askwhy_server.context import probes
from askwhy_server.context.kinds import get_kind
from askwhy_server.reporting.formatting import escape_control_characters


def _parse_example(question: str | None, **context: Any) -> tuple[Context, list[str]] | None:
    """Return the user's context and three questions of different lengths, or None if not given."""
    if question is None and all(value in (None, ()) for value in context.values()):
        return None
    if question is None:
        raise InvalidInput("give a QUESTION with the context, or neither")
    limits.check_question(question)
    prefixed_questions = [
        f"{phrase} {question}" for phrase in ("Tell me,", "I would like to know:")
    ]
    return context_options.read_context_argument(**context).message, [question, *prefixed_questions]


@click.command(cls=context_options.ContextCommand)
@options.create_option_group(
    "example",
    _parse_example,
    ["question", *context_options.CONTEXT_NAMES],
    click.argument("question", required=False),
    *context_options.CONTEXT_OPTIONS,
)
@options.json_option
@options.add_service_options
def doctor(
    example: tuple[Context, list[str]] | None, as_json: bool, service: options.Service
) -> int:
    """Check that a model's gradients and batching are valid. A failed check exits with status 1.

    It uses built-in questions, unless QUESTION and a context are given.
    """
    with service.open_client() as client:
        model = client.describe(kind=get_kind(example[0] if example else Context()))
        # If the model supports images, use one, which also exercises its image encoder.
        kind = CONTEXT_KIND_IMAGE if CONTEXT_KIND_IMAGE in model.kinds else model.kinds[0]
        checks = run_model_checks(client, *(example or probes.create_example(kind)))
    passed = all(check.passed for check in checks)
    if as_json:
        results = [asdict(check) for check in checks]
        output.print_json({**to_dict(model), "passed": passed, "checks": results})
    else:
        heading = f"{model.model} ({model.runtime}, baseline {model.baseline!r})"
        click.echo(escape_control_characters(heading))
        for check in checks:
            tag = click.style("ok  ", "green") if check.passed else click.style("FAIL", "red")
            click.echo(f"{tag}  {check.name:<17} {check.deviation:.1e} (limit {check.limit:.2g})")
            if check.fix:
                click.echo(textwrap.indent(click.wrap_text(check.fix, width=72), " " * 6))
    return 0 if passed else 1
