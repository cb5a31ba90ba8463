"""Times a default audit of WikiTableQuestions, and analyzes how it differs from the paper.

python -m benchmarks.attacks.audit_tables time random-split-1-dev.tsv --out AUDIT
python -m benchmarks.attacks.audit_tables differences random-split-1-dev.tsv AUDIT
"""

import json
import os
import resource
import subprocess
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

import click

from askwhy import Client, InvalidInput
from askwhy.v1.types_pb2 import CONTEXT_KIND_TABLE, Context
from askwhy_server import local
from askwhy_server.attack.overstability import restrict_vocabulary
from askwhy_server.attack.vocabulary import fold_case, is_content_word, split_words
from askwhy_server.audit.analyses.programs import get_operator_steps
from askwhy_server.audit.run_directory import SUMMARY_FILENAME, RunDirectory
from askwhy_server.audit.runner import ATTACK_STAGE, RANKING_STAGE, accumulate_words
from askwhy_server.audit.statistics import Mean
from askwhy_server.datasets import read_dataset
from askwhy_server.inference.config import DEFAULT_MODELS
from benchmarks.measurement import print_table, time_call
from benchmarks.reproduce.estimates import MetricEstimate, write_metrics
from benchmarks.reproduce.studies import STUDIES

PATH = click.Path(path_type=Path)


@click.group()
def main() -> None:
    pass


@main.command("time")
@click.argument("data", type=PATH)
@click.option("--out", "directory", type=PATH, required=True, help="A new audit directory.")
@click.option("--model", default=DEFAULT_MODELS[CONTEXT_KIND_TABLE])
@click.option("--limit", type=int)
def time_audit(data: Path, directory: Path, model: str, limit: int | None) -> None:
    """Time `askwhy audit` end to end, from model loading to the written report."""
    if directory.exists():
        raise click.ClickException(f"--out {directory} exists; resuming would understate the time")
    command = [sys.executable, "-m", "askwhy_server", "audit", data, "--out", directory]
    command += ["--model", model, *(["--limit", str(limit)] if limit else [])]
    seconds, _ = time_call(subprocess.run, command, stdout=sys.stderr, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    row = {
        "Questions": json.loads((directory / SUMMARY_FILENAME).read_text())["count"],
        "Wall seconds": round(seconds),
        "CPU seconds": round(usage.ru_utime + usage.ru_stime),
        "Peak MB": usage.ru_maxrss // 1024,
        "Directory MB": round(sum(file.stat().st_size for file in directory.rglob("*")) / 2**20),
        "Cores": len(os.sched_getaffinity(0)),
        "Load average": f"{os.getloadavg()[2]:.1f}",
    }
    print_table([row])


@main.command("differences")
@click.argument("data", type=PATH)
@click.argument("audit", type=PATH)
@click.option("--out", "output_directory", type=PATH, help="A directory for the metrics.")
def analyze_differences(data: Path, audit: Path, output_directory: Path | None) -> None:
    """Print the default operator rate per step, and an overstability curve.

    Unlike the audit's curve, this one always keeps the question words that match the table.
    """
    dataset, run_directory = read_dataset(data), RunDirectory(audit)
    examples = {example.id: example for example in dataset.examples}
    ranking = accumulate_words(run_directory.read_records(RANKING_STAGE)).rank_words()
    paper_sizes = STUDIES[CONTEXT_KIND_TABLE].curve
    original, curve = Mean(), {size: Mean() for size in paper_sizes}
    default_rates: defaultdict[str, Mean] = defaultdict(Mean)
    with local(run_directory.read_manifest()["model"]) as client:
        for record in run_directory.read_records(ATTACK_STAGE):
            if record.refusal:
                continue
            for number, step in enumerate(get_operator_steps(record.report.explanation), 1):
                default_rates[f"step {number}"].add(step.value == step.baseline_value)
                if step.value != "reset":
                    default_rates["other than reset"].add(step.value == step.baseline_value)
            example = examples[record.id]
            matches = _find_table_matches(example.question, example.load_context().table.csv)
            sizes = [len(matches) + size for size in paper_sizes]
            # A duplicated word takes its last rank, so blank out the matches in `ranking`.
            top_words = ("" if word in matches else word for word in ranking[: max(paper_sizes)])
            perturbations = restrict_vocabulary(example.question, [*matches, *top_words], sizes)
            # The client rejects an empty question, and the network ignores punctuation.
            questions = [perturbation.question or "?" for perturbation in perturbations]
            answers = _predict_answers(client, questions, example.load_context())
            original.add(record.report.original)
            for mean, answer in zip(curve.values(), answers, strict=True):
                mean.add(dataset.metric.score(answer, example.answers or ()))
    means = {f"default operators, {name}": mean for name, mean in sorted(default_rates.items())}
    means["curve with matches kept, original"] = original
    means |= {f"curve with matches kept, {size} words": mean for size, mean in curve.items()}
    print_table(
        [{"": name, "Count": mean.count, "%": f"{mean.points:.1f}"} for name, mean in means.items()]
    )
    if output_directory:
        metrics = {name: MetricEstimate(mean.points, mean.count) for name, mean in means.items()}
        write_metrics(output_directory, metrics)


def _predict_answers(client: Client, questions: list[str], context: Context) -> list[str]:
    """Return each question's answer, or "" if the model rejects it for an ambiguous cell."""
    try:
        return [result.answer for result in client.predict_many(questions, context=context)]
    except InvalidInput:
        if len(questions) == 1:
            return [""]
    return [_predict_answers(client, [question], context)[0] for question in questions]


def _find_table_matches(question: str, table_csv: str) -> list[str]:
    """Return the numbers of `question`, and its content words that occur in `table_csv`."""
    table_words = _extract_table_words(table_csv)
    return sorted(
        word
        for word in {fold_case(word.text) for word in split_words(question)}
        if word[0].isdigit() or (is_content_word(word) and word in table_words)
    )


@cache
def _extract_table_words(table_csv: str) -> set[str]:
    return {fold_case(word.text) for word in split_words(table_csv.replace(",", " "))}


if __name__ == "__main__":
    main()
