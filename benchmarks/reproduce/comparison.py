"""Computes an audit's metrics by paper A's definitions, and pairs them with the paper's values.

python -m benchmarks.reproduce.comparison AUDIT_DIRECTORY
"""

from collections import defaultdict
from pathlib import Path

import click
import msgspec
from msgspec import Struct

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, CONTEXT_KIND_TABLE
from askwhy_server.attack.perturbations.addsent import ADDSENT
from askwhy_server.attack.perturbations.subject import SUBJECT
from askwhy_server.attack.scoring import is_answered
from askwhy_server.audit.analyses.attacks import AttackMetrics, is_scored
from askwhy_server.audit.analyses.published_sentences import SentenceMetrics
from askwhy_server.audit.run_directory import SUMMARY_FILENAME, Record, RunDirectory
from askwhy_server.audit.runner import ATTACK_STAGE
from askwhy_server.audit.statistics import Interval, Mean
from askwhy_server.audit.summary import Summary
from askwhy_server.context.kinds import CONTEXT_CLASSES
from benchmarks.reproduce import studies

_RateRow = tuple[str, float, float | None]
"""A finding's name, the published rate and the measured rate."""


class Measurement(Struct, frozen=True):
    value: float
    original: float | None = None
    """The unattacked score on the same questions, or None if `value` is not an attacked score."""
    control: float | None = None


class PaperFinding(Struct, frozen=True):
    name: str
    paper: Measurement
    here: Measurement | None
    """This audit's measurement, or None if it has none."""
    interval: Interval | None = None
    """The 95% interval of this audit's control score minus its attacked score."""


class PaperCurvePoint(Struct, frozen=True):
    words: int
    paper: float
    words_here: int
    """The largest vocabulary size on this audit's curve that does not exceed `words`."""
    here: float | None


class PaperComparison(Struct, frozen=True):
    network: str
    data: str
    differences: str
    findings: list[PaperFinding]
    phrases: list[PaperFinding]
    curve: list[PaperCurvePoint]


def compare_with_paper(directory: RunDirectory) -> PaperComparison:
    """Compare the finished audit in `directory` with the study of its kind of context."""
    summary = msgspec.convert(directory.read_json(SUMMARY_FILENAME), Summary)
    if summary.context_kind not in CONTEXT_CLASSES:
        raise InvalidInput(f"{directory.path} has no context_kind; repeat that audit's command")
    analysis = _PaperAnalysis(summary)
    for record in directory.read_records(ATTACK_STAGE):
        if not record.refusal:
            analysis.update(record)
    return analysis.compute()


class _PaperAnalysis:
    def __init__(self, summary: Summary) -> None:
        self._summary, self._kind = summary, CONTEXT_CLASSES[summary.context_kind].kind
        self._study = studies.STUDIES[self._kind]
        self._means: dict[studies.PublishedAttack, defaultdict[str, Mean]] = {
            attack: defaultdict(Mean)
            for attack in (*self._study.attacks, *self._study.phrases)
            if set(summary.attacks).issuperset(attack.attack_names)
        }

    def update(self, record: Record) -> None:
        results = {result.name: result for result in record.report.results}
        original_score = record.report.original
        for attack, means in self._means.items():
            attack_results = [results[name] for name in attack.attack_names]
            if not all(is_scored(item) and is_answered(item.controls) for item in attack_results):
                continue
            pairs = [
                (trial.score, control.score)
                for result in attack_results
                for trial, control in zip(result.trials, result.controls, strict=True)
                if attack.edits is None or trial.edit in attack.edits
            ]
            if pairs or not attack.edited_only:
                score, control_score = map(min, zip((original_score,) * 2, *pairs, strict=True))
                means["original"].add(original_score)
                means["score"].add(score)
                means["control"].add(control_score)
                means["gap"].add(control_score - score)

    def compute(self) -> PaperComparison:
        study, summary = self._study, self._summary
        for attack, means in self._means.items():
            metrics = (summary.attacks[name] for name in attack.attack_names)
            if any(item.weakness is None or item.control_score is None for item in metrics):
                means.clear()
        findings = [
            _compare_rate("Without an attack", study.original_score, summary.original),
            *map(self._compare_attack, study.attacks),
            *(_compare_rate(*row) for row in self._get_rate_rows(summary)),
        ]
        phrases, curve = list(map(self._compare_attack, study.phrases)), []
        if overstability := summary.overstability:
            for size, published_score in study.curve.items():
                point = overstability.find_point(size)
                curve.append(PaperCurvePoint(size, published_score, point.words, point.relative))
        description = study.network, study.data, study.differences
        return PaperComparison(*description, findings, phrases, curve)

    def _compare_attack(self, attack: studies.PublishedAttack) -> PaperFinding:
        published = Measurement(attack.score, self._study.original_score, attack.control_score)
        if not (means := self._means.get(attack)):
            return PaperFinding(attack.name, published, None)
        measured = Measurement(*(means[name].points for name in ("score", "original", "control")))
        return PaperFinding(attack.name, published, measured, means["gap"].compute_interval())

    def _get_rate_rows(self, summary: Summary) -> list[_RateRow]:
        if self._kind == CONTEXT_KIND_TABLE:
            rate = summary.programs and summary.programs.same_as_baseline
            return [("Default operators, %", studies.DEFAULT_OPERATOR_RATE, rate)]
        if self._kind == CONTEXT_KIND_IMAGE:
            subject = summary.attacks.get(SUBJECT.name)
            name, rate = "Same answer with another subject, % of", studies.SUBJECT_UNCHANGED_RATE
            return [
                (f"{name} right ones", rate, subject and subject.unchanged),
                (f"{name} all", rate, subject and subject.unchanged_of_all),
            ]
        addsent = summary.attacks.get(ADDSENT.name)
        return _get_sentence_rows(addsent, summary.published_sentences)


def _compare_rate(name: str, published: float, measured: float | None) -> PaperFinding:
    measurement = None if measured is None else Measurement(measured)
    return PaperFinding(name, Measurement(published), measurement)


def _get_sentence_rows(
    addsent: AttackMetrics | None, sentences: SentenceMetrics | None
) -> list[_RateRow]:
    success_rate = lacking_rate = other_rate = None
    if sentences:
        lacking_rate, other_rate = sentences.lacking_failed, sentences.others_failed
        failures = sentences.lacking * (lacking_rate or 0) + sentences.others * (other_rate or 0)
        success_rate = 100 - failures / (sentences.lacking + sentences.others)
    generated_rate = addsent.success_rate if addsent else None
    return [
        ("Generated sentences that fool it, %", studies.SENTENCE_SUCCESS_RATE, generated_rate),
        ("Published sentences that fool it, %", studies.SENTENCE_SUCCESS_RATE, success_rate),
        ("Those without a key word that fail, %", studies.LACKING_FAILURE_RATE, lacking_rate),
        ("The others that fail, %", studies.OTHER_FAILURE_RATE, other_rate),
    ]


@click.command()
@click.argument("audit", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(audit: Path) -> None:
    """Print the comparison of the finished AUDIT with paper A, as JSON."""
    try:
        click.echo(
            msgspec.json.format(msgspec.json.encode(compare_with_paper(RunDirectory(audit))))
        )
    except InvalidInput as error:
        raise click.UsageError(str(error)) from None


if __name__ == "__main__":
    main()
