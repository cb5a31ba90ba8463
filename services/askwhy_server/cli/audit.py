"""`askwhy audit`"""

from typing import Any, get_args

import click

from askwhy.errors import InfrastructureError
from askwhy_server.api import run_audit
from askwhy_server.attack.phrase_templates import PhrasePosition
from askwhy_server.audit.gate_policy import FAILED, INCONCLUSIVE
from askwhy_server.audit.regression_gate import NO_VERDICT
from askwhy_server.audit.training_files import TRAINING_DIRECTORY
from askwhy_server.cli import exit_status, options, output
from askwhy_server.cli.attack import attack_option
from askwhy_server.cli.metric_options import add_metric_options
from askwhy_server.reporting.audit_view import render_audit_summary
from askwhy_server.reporting.gate_findings import format_gate_status
from askwhy_server.reporting.progress import ProgressReporter


@click.command()
@click.argument("data", type=options.FILE)
@click.option(
    "--out", type=options.DIRECTORY, required=True, help="A new directory, or one to resume."
)
@click.option("--limit", type=click.IntRange(1), help="Audit a random sample of this size.")
@options.seed_option
@attack_option
@click.option("--shard", metavar="I/N", help="Run shard I of N, counted from 0.")
@click.option("--against", type=options.DIRECTORY, help="An earlier --out. Exit with 1 if worse.")
@click.option(
    "--max-drop",
    type=float,
    metavar="POINTS",
    help="With --against: pass only if a larger loss is ruled out.",
)
@click.option("--min-score", type=float, metavar="POINTS", help="Exit with 1 below this score.")
@click.option("--junit", type=options.FILE, help="Write the gate's checks as JUnit XML.")
@click.option(
    "--search",
    type=click.IntRange(0),
    help="How many questions choose the words and phrases.  [default: 30%, at most 1,000]",
)
@click.option(
    "--phrase-position",
    type=click.Choice(get_args(PhrasePosition)),
    default="both",
    show_default=True,
    help="Where phrase-search may insert a phrase.",
)
@click.option(
    "--overstability/--no-overstability",
    default=None,
    help="Run or skip the overstability test.  [default: run it, except with documents]",
)
@click.option(
    "--max-trials",
    type=click.IntRange(1),
    help="Trials of each retrieval attack on a question.  [default: 1 with documents, else all]",
)
@click.option(
    "--training-questions",
    type=click.IntRange(1),
    help="Write training files from this many questions outside --limit (docs/fine-tuning.md).",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 64),
    help="Questions in flight at once.  [default: 8 for a GPU or a very small network, else 1]",
)
@add_metric_options
@options.json_option
@options.add_service_options
def audit(as_json: bool, service: options.Service, **arguments: Any) -> int:
    """Attack the questions in DATA and write a report (docs/auditing.md).

    DATA is a public set, or your own CSV, XLSX or JSON Lines with the columns question, answers,
    and one of passage, documents, table and image (docs/data.md).
    """
    arguments |= {"on_warning": output.print_status}
    reporter = ProgressReporter(output.create_console(stderr=True))
    try:
        with service.open_api_arguments() as model_arguments, reporter:
            result = run_audit(**arguments, **model_arguments, on_progress=reporter)
    except KeyboardInterrupt:
        output.print_status("Stopped. The same command resumes.")
        raise click.Abort from None
    except InfrastructureError as error:
        raise type(error)(f"{error}. No verdict; the same command resumes.") from None
    if (summary := result.summary) is None:
        output.print_status(
            f"Shard {arguments['shard']} is done. The last to finish writes the report."
        )
        if as_json:
            output.print_json({"finished": False, "chunks_left": result.remaining_chunk_count})
        return 0
    if as_json:
        output.print_json(summary.to_json())
    else:
        output.create_console().print(render_audit_summary(summary))
    if arguments["training_questions"]:
        output.print_status(f"Training files: {arguments['out'] / TRAINING_DIRECTORY}")
    output.print_status(f"Report: {result.report_path}")
    outcome = summary.gate.outcome if summary.gate else None
    if outcome:
        output.print_status(format_gate_status(summary, arguments["against"]))
    elif summary.no_verdict:
        output.print_status(f"No verdict on {', '.join(summary.no_verdict)}: too few answers.")
    if outcome in {FAILED, INCONCLUSIVE}:
        return exit_status.FAILED_CHECK
    return exit_status.INCOMPLETE if summary.no_verdict or outcome == NO_VERDICT else 0
