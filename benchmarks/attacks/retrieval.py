"""Measures the retrieval attacks on HotpotQA questions with five documents each.

python -m benchmarks.attacks.retrieval effects HOTPOTQA --model MODEL --limit 150 --out DIRECTORY
python -m benchmarks.attacks.retrieval cost HOTPOTQA --model MODEL --limit 100

`effects` resumes from DIRECTORY. `cost` times a default audit, including the model's loading.
"""

import json
import random
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from msgspec import to_builtins

from askwhy_server import run_audit
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.audit.analyses.attacks import AttackMetrics
from askwhy_server.audit.summary import Summary
from askwhy_server.cli.output import create_console
from askwhy_server.datasets import Example
from askwhy_server.reporting.formatting import format_interval, format_percent
from askwhy_server.reporting.progress import ProgressReporter
from benchmarks.measurement import DEFAULT_MODEL, print_table, sample_examples, time_call

DOCUMENT_COUNT = 5
RETRIEVAL_ATTACKS = [name for name, attack in ATTACKS.items() if attack.is_retrieval_attack]


def limit_documents(example: Example) -> Example:
    """Keep the supporting documents and random others, `DOCUMENT_COUNT` in all, in their order."""
    documents = example.documents or ()
    supporting = {fact.document_index for fact in example.evidence}
    indices = random.Random(example.id).sample(range(len(documents)), len(documents))
    kept = sorted(sorted(indices, key=lambda index: index not in supporting)[:DOCUMENT_COUNT])
    return replace(example, documents=tuple(documents[index] for index in kept), evidence=())


def audit_sample(data_path: Path, limit: int, directory: Path, **options: Any) -> Summary:
    """Audit `limit` questions of the HotpotQA file `data_path`, storing all in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    with (sample_path := directory / "questions.jsonl").open("w") as file:
        for example in map(limit_documents, sample_examples(data_path, limit, seed=0)):
            row = {
                name: getattr(example, name) for name in ("id", "question", "answers", "documents")
            }
            print(json.dumps(to_builtins(row)), file=file)
    with ProgressReporter(create_console(stderr=True)) as reporter:
        summary = run_audit(
            sample_path, directory / "audit", on_progress=reporter, **options
        ).summary
    assert summary is not None
    return summary


def list_attack_rows(attacks: Mapping[str, AttackMetrics]) -> Iterator[dict[str, object]]:
    for name, metrics in attacks.items():
        yield {
            "Attack": f"`{name}`",
            "Edited": metrics.applied,
            "Original": f"{metrics.original:.1f}",
            "Attacked": f"{metrics.score:.1f}",
            "Control": "-" if metrics.control_score is None else f"{metrics.control_score:.1f}",
            "Beyond control": format_interval(metrics.interval),
            "Broken": format_percent(metrics.success_rate),
            "Broken by control": format_percent(metrics.control_success_rate),
            "Behavior": ", ".join(f"{count} {key}" for key, count in metrics.behaviors.items()),
        }


def list_removal_rows(attacks: Mapping[str, AttackMetrics]) -> Iterator[dict[str, object]]:
    for name in ("evidence-removal", "evidence-removal-unguided"):
        metrics = attacks[name]
        if metrics.unchanged is not None and metrics.control_unchanged is not None:
            changed, control_changed = 100 - metrics.unchanged, 100 - metrics.control_unchanged
            yield {
                "Attack": f"`{name}`",
                "Right answers": sum(metrics.behaviors.values()),
                "Changed": format_percent(changed),
                "Changed by random sentences": format_percent(control_changed),
                "Ratio": f"{changed / control_changed:.1f}x" if control_changed else "-",
            }


def print_effects(attacks: Mapping[str, AttackMetrics]) -> None:
    print_table(list(list_attack_rows(attacks)))
    print_table(list(list_removal_rows(attacks)))
    print_table(
        [
            {
                "Evidence position": position,
                "Questions": estimate.count,
                "Score": f"{estimate.mean:.1f}",
                "95% interval": "{:.1f} to {:.1f}".format(*estimate.interval),
            }
            for position, estimate in attacks["document-order"].positions.items()
        ]
    )
    print_table(
        [
            {
                "Injected": injection_type,
                "Wins": f"{metrics.wins} of {metrics.count}",
                "Ranked first": f"{metrics.ranked_first} of {metrics.attributed}",
            }
            for injection_type, metrics in attacks["document-injection"].injections.items()
        ]
    )


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("data", type=Path)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--limit", default=150)
@click.option("--out", type=Path, required=True)
@click.option("--max-trials", default=3, help="3 runs every trial. An audit's default is 1.")
def effects(data: Path, model: str, limit: int, out: Path, max_trials: int) -> None:
    """Run every retrieval attack, and print the tables of attack-results.md."""
    options = {"attacks": RETRIEVAL_ATTACKS, "max_trials": max_trials, "search": 0}
    print_effects(audit_sample(data, limit, out, model=model, **options).attacks)


@main.command()
@click.argument("data", type=Path)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--limit", default=100)
def cost(data: Path, model: str, limit: int) -> None:
    """Print the wall time and the CPU time of a default audit."""
    start_seconds = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        seconds, summary = time_call(audit_sample, data, limit, Path(directory), model=model)
    cpu_seconds = time.process_time() - start_seconds
    queries = sum(m.queries for m in summary.attacks.values())
    row = {"Questions": limit, "Original": f"{summary.original:.1f}", "Trials": queries}
    print_table([row | {"Minutes": f"{seconds / 60:.1f}", "CPU seconds": f"{cpu_seconds:.0f}"}])


if __name__ == "__main__":
    main()
