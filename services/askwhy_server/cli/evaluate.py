"""`askwhy evaluate`"""

from pathlib import Path
from typing import Any

import click
import msgspec

from askwhy_server import api
from askwhy_server.cli import options, output
from askwhy_server.cli.metric_options import add_metric_options
from askwhy_server.reporting.audit_view import format_evaluation
from askwhy_server.reporting.formatting import format_problems
from askwhy_server.reporting.progress import ProgressReporter


@click.command()
@click.argument("data", type=options.FILE)
@click.option("--limit", type=click.IntRange(1), help="Score a random sample of this size.")
@options.seed_option
@add_metric_options
@options.json_option
@options.add_service_options
def evaluate(data: Path, as_json: bool, service: options.Service, **arguments: Any) -> None:
    """Score a model on DATA with that set's metric, --metric or --judge (docs/data.md)."""
    reporter = ProgressReporter(output.create_console(stderr=True))
    with service.open_api_arguments() as model_arguments, reporter:
        result = api.evaluate(data, on_progress=reporter, **arguments, **model_arguments)
    for message in format_problems(data, result.problems):
        output.print_status(message)
    if as_json:
        output.print_json(msgspec.to_builtins(result))
    else:
        click.echo(format_evaluation(result))
