"""`askwhy explain --data`: explains every row of a data file, to JSON Lines."""

import json
import sys
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from askwhy import Client, to_dict
from askwhy.errors import AskwhyError, Unavailable
from askwhy.formatting import format_count
from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server.audit.progress import ProgressTracker
from askwhy_server.cli import exit_status, options, output
from askwhy_server.datasets import Example, read_dataset
from askwhy_server.model_client.retries import RetryPolicy
from askwhy_server.reporting.formatting import format_problems
from askwhy_server.reporting.progress import ProgressReporter

_CONCURRENCY = 4


def explain_data(
    path: Path, system: str | None, service: options.Service, request_options: Mapping[str, Any]
) -> int:
    """Print one JSON line for each row of `path`. `system` replaces the rows' system messages.

    Returns the exit status: 0, or 2 if only invalid rows failed, or 3.
    """
    dataset = read_dataset(path)
    examples = [row if system is None else replace(row, system=system) for row in dataset.examples]
    problems, status = list(dataset.problems), exit_status.INVALID_INPUT if dataset.problems else 0
    console = output.create_console(stderr=True)
    console.is_interactive &= not sys.stdout.isatty()  # A progress bar would overwrite the lines.
    with service.open_client() as client, ProgressReporter(console) as reporter:
        # Fails once if there is no such server or model.
        policy = RetryPolicy(not client.describe(kind=examples[0].kind).remote)
        for problem in dataset.problems:
            click.echo(json.dumps({"id": None, "error": problem}))
        tracker = ProgressTracker(reporter, len(examples))
        with closing(_explain_examples(client, policy, examples, request_options)) as results:
            for example, result in zip(examples, results, strict=True):
                if isinstance(result, AskwhyError):
                    fields: dict[str, Any] = {"error": str(result)}
                    problems.append(f"question {example.id}: {result}")
                    status = max(status, exit_status.get_exit_status(result))
                else:
                    fields = {"logged": example.logged_answer is not None, **to_dict(result)}
                click.echo(json.dumps({"id": example.id, **fields}))
                tracker.record_work("Explaining", 1)
    for message in format_problems(path, problems):
        output.print_status(message)
    row_count = len(examples) + len(dataset.problems)
    output.print_status(
        f"Explained {row_count - len(problems):,} of {format_count(row_count, 'row')}."
    )
    return status


def _explain_examples(
    client: Client,
    policy: RetryPolicy,
    examples: Sequence[Example],
    request_options: Mapping[str, Any],
) -> Generator[Explanation | AskwhyError]:
    """Yield each result in order. Once a server stays unavailable, later rows get that error."""
    outages = list[Unavailable]()

    def explain_example(example: Example) -> Explanation | AskwhyError:
        if outages:
            return outages[0]
        try:
            context, answer = example.load_context(), example.logged_answer
            explain = partial(client.explain, context=context, answer=answer, traffic="audit")
            return policy.call(partial(explain, example.question, **request_options))
        except AskwhyError as error:
            if isinstance(error, Unavailable):
                outages.append(error)
            return error

    pool = ThreadPoolExecutor(_CONCURRENCY)
    try:
        yield from pool.map(explain_example, examples)
    finally:
        policy.close()
        pool.shutdown(wait=False, cancel_futures=True)
