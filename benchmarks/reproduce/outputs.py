"""Extracts a step's record from the files that its commands wrote."""

from collections import defaultdict
from pathlib import Path

import msgspec
from google.protobuf import json_format
from msgspec.structs import replace

from askwhy import network_steps
from askwhy.colors import split_question
from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy_server.attack.perturbations.addsent import ADDSENT, ADDSENT_GUIDED
from askwhy_server.attack.perturbations.phrases import PREFIX, SUFFIX
from askwhy_server.attack.perturbations.published import (
    ADDSENT_PUBLISHED,
    omits_high_attribution_word,
)
from askwhy_server.attack.perturbations.row_order import ROW_ORDER
from askwhy_server.attack.perturbations.subject import SUBJECT
from askwhy_server.attack.scoring import CORRECT_THRESHOLD
from askwhy_server.audit.analyses.attention import AttentionMetrics
from askwhy_server.audit.analyses.programs import ProgramMetrics
from askwhy_server.audit.evaluation import Evaluation
from askwhy_server.audit.run_directory import SUMMARY_FILENAME, RunDirectory
from askwhy_server.audit.runner import ATTACK_STAGE
from askwhy_server.audit.statistics import Mean
from askwhy_server.audit.summary import Summary
from benchmarks.reproduce.comparison import compare_with_paper
from benchmarks.reproduce.estimates import (
    METRICS_FILENAME,
    MetricEstimate,
    MetricsFile,
    estimate_clustered_rate,
)
from benchmarks.reproduce.records import AttackScores, StepRecord
from benchmarks.reproduce.studies import STUDIES

_MAX_RANKED_WORDS = 10
_EDITED_ONLY_ATTACKS = {
    attack.name for study in STUDIES.values() for attack in study.attacks if attack.edited_only
}


def read_outputs(output_directory: Path, record: StepRecord) -> None:
    """Add the content of every known file in `output_directory` to `record`."""
    if not (names := [name for name in _READERS if (output_directory / name).exists()]):
        raise FileNotFoundError(f"{output_directory} holds none of {', '.join(_READERS)}")
    for name in names:
        _READERS[name](output_directory / name, record)


def _read_benchmark(path: Path, record: StepRecord) -> None:
    record.metrics |= msgspec.json.decode(path.read_bytes(), type=MetricsFile).metrics


def _read_evaluation(path: Path, record: StepRecord) -> None:
    evaluation = msgspec.json.decode(path.read_bytes(), type=Evaluation)
    record.metric = evaluation.metric
    record.metrics["score"] = MetricEstimate(evaluation.score, evaluation.count)
    record.refused_count += evaluation.refused


def _read_explanation(path: Path, record: StepRecord) -> None:
    text = path.read_text("utf-8")
    explanation = json_format.Parse(text, Explanation(), ignore_unknown_fields=True)
    if selections := network_steps.get_selections(explanation):
        for pieces in network_steps.build_alignment_matrix(explanation):
            row = {"": pieces[0].text}
            for step, piece in zip(selections, pieces, strict=True):
                if step.significant:
                    header = f"{step.name}: {step.value} ({step.baseline_value})"
                    row[header] = network_steps.format_matrix_cell(piece.score)
            record.example_rows.append(row)
    elif steps := explanation.steps:
        record.example_rows = [_build_module_row(explanation.question, step) for step in steps]
    else:
        words = explanation.words
        record.example_rows = [{"Word": word.text, "Score": f"{word.score:+.2f}"} for word in words]
    record.answer, record.outline = explanation.answer, network_steps.format_outline(explanation)


def _build_module_row(question: str, step: Step) -> dict[str, str]:
    top_pieces = network_steps.select_top_pieces(split_question(question, step))
    top_words = " ".join(piece.text for piece in top_pieces)
    return {
        "Module": step.value,
        "Attends to": network_steps.format_attended_words(question, step),
        "Its choice is attributed to": network_steps.describe_insignificance(step) or top_words,
    }


def _read_audit(path: Path, record: StepRecord) -> None:
    directory = RunDirectory(path.parent)
    summary = msgspec.convert(directory.read_json(SUMMARY_FILENAME), Summary)
    count, metrics = summary.scored_count, record.metrics
    record.metric, metrics["audited"] = (
        summary.metric,
        MetricEstimate(summary.original, summary.count),
    )
    record.refused_count += summary.refused
    record.search_count = summary.search_count
    for name, attack in summary.attacks.items():
        if attack.weakness is None or attack.control_score is None:
            raise ValueError(f"{name} has too few answers; repeat the audit's command")
        scores = attack.original, attack.score, attack.control_score, attack.interval
        record.attacks[name] = AttackScores(count, *scores, attack.applied, attack.weakness)
        if name in (PREFIX.name, SUFFIX.name):
            metrics |= {
                edit: MetricEstimate(score, count) for edit, score in attack.control_edits.items()
            }
    paper = compare_with_paper(directory)
    for finding in (*paper.findings, *paper.phrases):
        if (measured := finding.here) and finding.interval:
            is_edited_only = finding.name in _EDITED_ONLY_ATTACKS
            sample_size = summary.attacks[ROW_ORDER.name].applied if is_edited_only else count
            scores = measured.original or 0, measured.value, measured.control or 0, finding.interval
            record.paper_attacks[finding.name] = AttackScores(sample_size, *scores)
    if subject := summary.attacks.get(SUBJECT.name):
        metrics["subject of all"] = MetricEstimate(subject.unchanged_of_all, count)
    if (overstability := summary.overstability) and overstability.original:
        top_words = overstability.ranking[:_MAX_RANKED_WORDS]
        record.overstability = replace(overstability, ranking=top_words)
    if summary.programs:
        record.programs = _remove_multiword_names(summary.programs)
    if summary.attention:
        metrics |= _flatten_attention_metrics(summary.attention)
        record.better_predictor = summary.attention.better
    metrics |= _compute_record_metrics(directory)


def _remove_multiword_names(programs: ProgramMetrics) -> ProgramMetrics:
    default_programs = []
    for program in programs.default_programs:
        counts = {name: count for name, count in program.column_names.items() if " " not in name}
        default_programs.append(replace(program, column_names=counts))
    return replace(programs, default_programs=default_programs)


def _flatten_attention_metrics(metrics: AttentionMetrics) -> dict[str, MetricEstimate]:
    estimates = {"any word effect": metrics.any_word_effect}
    for name, agreement in {"answer": metrics.with_answer, "choices": metrics.with_choices}.items():
        estimates[f"{name} correlation"] = agreement.correlation
        estimates[f"{name} top word"] = agreement.same_top_word
    for name, predictor in (metrics.forecasts | {"advantage": metrics.advantage}).items():
        estimates[f"{name} correlation"] = predictor.correlation
        estimates[f"{name} effect"] = predictor.top_word_effect
    return {
        name: MetricEstimate(estimate.mean, estimate.count, estimate.interval)
        for name, estimate in estimates.items()
        if estimate
    }


def _compute_record_metrics(directory: RunDirectory) -> dict[str, MetricEstimate]:
    """Compute the rates over correct answers whose counts and intervals the summary lacks."""
    unchanged_rate, guidance_gain = Mean(), Mean()
    clusters: defaultdict[str, list[list[bool]]] = defaultdict(list)
    for report in (record.report for record in directory.read_records(ATTACK_STAGE)):
        if report.original < CORRECT_THRESHOLD:
            continue
        results = {result.name: result for result in report.results if result.trials}
        if subject := results.get(SUBJECT.name):
            unchanged_count = sum(not trial.changed for trial in subject.trials)
            unchanged_rate.add(unchanged_count / len(subject.trials))
        if ADDSENT.name in results and ADDSENT_GUIDED.name in results:
            guidance_gain.add(results[ADDSENT_GUIDED.name].broke - results[ADDSENT.name].broke)
        if published := results.get(ADDSENT_PUBLISHED.name):
            clusters["fooled"].append([trial.broke for trial in published.trials])
            failures = defaultdict(list)
            for trial in published.trials:
                failures[omits_high_attribution_word(report.explanation, trial.edit)].append(
                    not trial.broke
                )
            for is_lacking, outcomes in failures.items():
                clusters["lacking failed" if is_lacking else "others failed"].append(outcomes)
    metrics = {name: estimate_clustered_rate(outcomes) for name, outcomes in clusters.items()}
    if unchanged_rate.count:
        metrics["subject of right"] = MetricEstimate(unchanged_rate.points, unchanged_rate.count)
    if count := guidance_gain.count:
        metrics["guidance"] = MetricEstimate(
            guidance_gain.points, count, guidance_gain.compute_interval()
        )
    return metrics


_READERS = {
    METRICS_FILENAME: _read_benchmark,
    "evaluation.json": _read_evaluation,
    "explanation.json": _read_explanation,
    f"audit/{SUMMARY_FILENAME}": _read_audit,
}
