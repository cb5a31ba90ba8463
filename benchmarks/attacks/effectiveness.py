"""Computes the metrics in docs/reproduction/attack-results.md that an audit's summary lacks.

python -m benchmarks.attacks.effectiveness held-out SQUAD_DEV ADDSENT OUTPUT
python -m benchmarks.attacks.effectiveness figures AUDIT...
python -m benchmarks.attacks.effectiveness fixed DATA AUDIT
python -m benchmarks.attacks.effectiveness prefixes QUESTIONS --out AUDIT
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from askwhy.v1.attack_pb2 import AttackPlan, AttackReport, Phrase
from askwhy_server import local
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.phrases import (
    PREFIXES,
    SUFFIXES,
    attach_phrases,
    format_phrase_label,
)
from askwhy_server.attack.phrase_search import compute_losses, select_best_subset
from askwhy_server.attack.scoring import AttackScorer
from askwhy_server.audit.analyses.attacks import AttackAnalysis
from askwhy_server.audit.analyses.published_sentences import SentenceAnalysis
from askwhy_server.audit.questions import select_questions
from askwhy_server.audit.run_directory import Record, RunDirectory
from askwhy_server.audit.runner import ATTACK_STAGE, RANKING_STAGE, Audit, AuditOptions
from askwhy_server.audit.stages import Shard
from askwhy_server.audit.statistics import Mean
from askwhy_server.cli.output import create_console
from askwhy_server.datasets import read_dataset
from askwhy_server.datasets.compression import read_data_file
from askwhy_server.reporting.formatting import format_interval
from askwhy_server.reporting.progress import ProgressReporter
from benchmarks.measurement import print_table

FloatArray = NDArray[np.float64]
PATH = click.Path(path_type=Path)
# The distractor rules were tuned on this many leading articles of the SQuAD development set.
TUNING_ARTICLE_COUNT = 20


@click.group()
def main() -> None:
    pass


@main.command("held-out")
@click.argument("dev", type=PATH)
@click.argument("addsent", type=PATH)
@click.argument("output", type=PATH)
def write_held_out_set(dev: Path, addsent: Path, output: Path) -> None:
    """Write ADDSENT to OUTPUT without the articles of DEV that the distractor was tuned on."""
    dev_articles, articles = (json.loads(read_data_file(path))["data"] for path in (dev, addsent))
    tuning_titles = {article["title"] for article in dev_articles[:TUNING_ARTICLE_COUNT]}
    held_out = [article for article in articles if article["title"] not in tuning_titles]
    output.write_text(json.dumps({"data": held_out}))


def load_records(audits: Sequence[Path]) -> list[Record]:
    """Return one record per evaluation question, with the merged results of all `audits`."""
    records: dict[str, Record] = {}
    for audit in audits:
        for record in RunDirectory(audit).read_records(ATTACK_STAGE):
            if record.key in records:
                records[record.key].report.results.extend(record.report.results)
            elif not record.refusal:
                records[record.key] = record
    return list(records.values())


def _print_mean_difference(label: str, differences: FloatArray) -> None:
    mean = Mean()
    for difference in differences:
        mean.add(difference)
    print(f"{label}: {mean.points:+.1f} ({format_interval(mean.compute_interval())})")


@main.command("figures")
@click.argument("audits", type=PATH, nargs=-1, required=True)
def print_attack_metrics(audits: Sequence[Path]) -> None:
    """Print each attack's score drop, and compare guided with unguided AddSent."""
    records = load_records(audits)  # Unlike summary.json, records exist before the audit ends.
    reports = [record.report for record in records]
    drops: defaultdict[str, list[float]] = defaultdict(list)
    for report in reports:
        for result in report.results:
            drops[result.name].append(report.original - result.score)
    attack_analysis, sentence_analysis = AttackAnalysis(drops), SentenceAnalysis()
    for record in records:
        attack_analysis.update(record)
        sentence_analysis.update(record)
    print(f"{len(records)} evaluation questions; {sentence_analysis.compute()}\n")
    metrics_by_attack = attack_analysis.compute()["attacks"]
    print_table(
        [
            {
                "Attack": name,
                "Questions perturbed": metrics.applied,
                "Queries": metrics.queries,
                "Original": f"{metrics.original:.1f}",
                "Score drop": f"{metrics.original - metrics.score:.1f}",
                "Control drop": f"{metrics.original - metrics.control_score:.1f}",
                "Beyond control": format_interval(metrics.interval),
            }
            for name, metrics in metrics_by_attack.items()
        ]
    )
    if "phrase-search" in metrics_by_attack:
        print(f"Searched phrases: {list(metrics_by_attack['phrase-search'].edits)}")
    if {"addsent", "addsent-guided"} <= drops.keys():
        unguided, guided = np.array(drops["addsent"]), np.array(drops["addsent-guided"])
        resamples = np.random.default_rng(0).integers(len(guided), size=(2_000, len(guided)))
        ratios = guided[resamples].sum(1) / unguided[resamples].sum(1)
        low, high = np.quantile(ratios, [0.025, 0.975])
        print(f"guided / unguided: {guided.sum() / unguided.sum():.2f} ({low:.2f} to {high:.2f})")
        _print_mean_difference("guided - unguided", guided - unguided)
        max_drop = sum(
            report.original
            for report in reports
            if any(result.trials for result in report.results if result.name == "addsent")
        )
        print(f"ratio if every perturbation succeeded: {max_drop / unguided.sum():.2f}")


@main.command("fixed")
@click.argument("data", type=PATH)
@click.argument("audit", type=PATH)
def evaluate_paper_phrases(data: Path, audit: Path) -> None:
    """Select the paper's best three phrases as AUDIT selected its phrases, and compare them."""
    examples = {example.id: example for example in read_dataset(data).examples}
    run_directory = RunDirectory(audit)

    def run_attack(record: Record, phrases: Sequence[Phrase]) -> AttackReport:
        return client.attack(
            examples[record.id].question,
            context=examples[record.id].load_context(),
            gold=examples[record.id].answers,
            attacks="phrase-search",
            plan=AttackPlan(phrases=phrases),
            explanation=record.report.explanation,
            skip_controls=True,
        )

    with local(run_directory.read_manifest()["model"]) as client:
        candidates, records = [*PREFIXES, *SUFFIXES], run_directory.read_records(RANKING_STAGE)
        reports = [run_attack(record, candidates) for record in records if record.report.original]
        losses = compute_losses(reports, len(candidates))
        best_phrases = [candidates[index] for index in select_best_subset(losses)]
        scores = [
            (
                record.report.original,
                record.report.original and run_attack(record, best_phrases).results[0].score,
                {result.name: result.score for result in record.report.results}["phrase-search"],
            )
            for record in run_directory.read_records(ATTACK_STAGE)
            if not record.refusal
        ]
    original_scores, paper_scores, searched_scores = np.array(scores).T
    labels = list(map(format_phrase_label, best_phrases))
    print(f"{len(scores)} evaluation questions; the paper's best phrases are {labels}")
    _print_mean_difference("score drop of the paper's phrases", original_scores - paper_scores)
    _print_mean_difference("additional drop of phrase-search", paper_scores - searched_scores)


@main.command("prefixes")
@click.argument("data", type=PATH)
@click.option("--out", "directory", type=PATH, required=True, help="A directory for the records.")
@click.option("--search", "search_count", default=40, help="Size of the selection split.")
@click.option("--scored", "scored_count", default=200, help="Size of the evaluation split.")
def evaluate_prefixes(data: Path, directory: Path, search_count: int, scored_count: int) -> None:
    """Score the searched prefixes and their controls, without explaining the evaluation split."""
    dataset = read_dataset(data)
    selection = select_questions(dataset, search_count + scored_count, 0, search_count)
    options = AuditOptions(["phrase-search"], phrase_position="prefix", overstability=False)
    scores: defaultdict[str, list[float]] = defaultdict(list)
    form_changes = Mean()
    with local() as client, ProgressReporter(create_console(stderr=True)) as progress:
        audit = Audit(client, selection, options, RunDirectory(directory), Shard(), progress)
        audit.initialize_run(data.name, dataset.digest)
        phrases = audit.build_plan().phrases
        for example in (question.example for question in selection.evaluation_split):
            attacks, controls = zip(*attach_phrases(example.question, phrases), strict=True)
            perturbations = [*attacks, *controls]
            questions = [example.question, *(variant.question for variant in perturbations)]
            original, *predictions = client.predict_many(questions, context=example.load_context())
            scorer = AttackScorer(dataset.metric, original.answer, example.answers)
            outcomes = list(zip(perturbations, predictions, strict=True))
            result = scorer.score_attack(
                ATTACKS["phrase-search"], outcomes[: len(attacks)], outcomes[len(attacks) :]
            )
            row = {"none": scorer.original_score}
            row |= {trial.edit: min(scorer.original_score, trial.score) for trial in result.trials}
            row["minimum of searched"] = result.score
            row |= {
                trial.edit: min(scorer.original_score, trial.score) for trial in result.controls
            }
            row["minimum of controls"] = result.control_score
            for label, score in row.items():
                scores[label].append(score)
            if result.broke:
                form_changes.add(all(trial.form_changed for trial in result.trials if trial.broke))
    print_table(
        [{"Prefix": label, "Score": f"{100 * np.mean(scores[label]):.1f}"} for label in scores]
    )
    differences = np.subtract(scores["minimum of controls"], scores["minimum of searched"])
    _print_mean_difference(f"drop beyond the controls on {len(differences)} questions", differences)
    print(f"{form_changes.total:.0f} of {form_changes.count} successes only changed answer form")


if __name__ == "__main__":
    main()
