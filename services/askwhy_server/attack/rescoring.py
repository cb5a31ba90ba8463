"""Applies a judge to an attack report. It runs in the caller, because requests never name code."""

from collections.abc import Sequence

from askwhy.errors import convert_failure
from askwhy.v1.attack_pb2 import AttackReport, Trial
from askwhy.v1.model_pb2 import Prediction
from askwhy.v1.types_pb2 import Failure
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.base import Perturbation
from askwhy_server.attack.scoring import STABILITY, AttackScorer, Outcome
from askwhy_server.datasets import METRICS, Metric


def get_service_metric(metric: Metric) -> str:
    """Return the name to request from the attack service, or to write in a data file."""
    return metric.identifier if metric.identifier in METRICS else "contains"


def apply_metric(report: AttackReport, metric: Metric, gold: Sequence[str] | None) -> None:
    """Score `report` again in place, unless the attack service has `metric` itself."""
    if metric.identifier in METRICS:
        return
    scorer = AttackScorer(metric, report.explanation.answer, gold)
    report.metric = STABILITY if gold is None else metric.name
    report.original = scorer.original_score
    for result in report.results:
        trials, controls = (list(map(_parse_trial, ts)) for ts in (result.trials, result.controls))
        rescored = scorer.score_attack(ATTACKS[result.name], trials, controls)
        for trial, rescored_trial in zip(result.trials, rescored.trials, strict=True):
            if trial.HasField("planted_rank"):
                rescored_trial.planted_rank = trial.planted_rank
        for field_name in ("trials", "controls", "score", "control_score"):
            result.ClearField(field_name)
        result.broke = result.control_broke = result.no_verdict = False
        result.MergeFrom(rescored)
    for trial in report.curve:
        trial.CopyFrom(scorer.score_trial(*_parse_trial(trial)))


def _parse_trial(trial: Trial) -> tuple[Perturbation, Outcome]:
    context = trial.context if trial.HasField("context") else None
    perturbation = Perturbation(
        trial.edit,
        trial.question,
        context,
        not trial.intermediate,
        trial.planted_text,
        trial.replaced_text,
        trial.evidence_position,
    )
    if trial.refusal:
        return perturbation, convert_failure(
            Failure(message=trial.refusal, type=trial.refusal_type)
        )
    return perturbation, Prediction(
        answer=trial.answer,
        probability=trial.probability if trial.HasField("probability") else None,
        truncated=trial.truncated,
    )
