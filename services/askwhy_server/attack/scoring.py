"""Scoring of predictions on perturbed inputs. An attack's score never exceeds the original."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from askwhy.errors import AskwhyError
from askwhy.v1.attack_pb2 import (
    EXPECTATION_CHANGE,
    EXPECTATION_STAY,
    AttackResult,
    Expectation,
    Trial,
)
from askwhy.v1.model_pb2 import Prediction
from askwhy_server.attack.behavior import check_behavior, classify_behavior
from askwhy_server.attack.perturbations.base import Attack, Perturbation
from askwhy_server.datasets import Metric
from askwhy_server.datasets.metrics import FreeTextMetric

CORRECT_THRESHOLD = 0.5
"""The minimum metric score of a correct answer."""
STABILITY = "stability"

Outcome = Prediction | AskwhyError
PerturbationOutcomes = Sequence[tuple[Perturbation, Outcome]]

_NUMBER = re.compile(r"[-+$€£]?\d[\d.,]*%?|zero|one|two|three|four|five|six|seven|eight|nine|ten")


def _classify_answer(answer: str) -> str:
    text = answer.strip().rstrip(".!").lower()
    if text in {"yes", "no"}:
        return "yes/no"
    return "number" if _NUMBER.fullmatch(text) else "text" if text else "no answer"


class AttackScorer:
    """Scores the predictions for the perturbations of one question with `metric`.

    `answer` is the prediction for the unperturbed question. `references` is `gold`, or `answer`
    itself if `gold` is None. `original` is the score of `answer` against `references`.
    """

    def __init__(self, metric: Metric, answer: str, gold: Sequence[str] | None) -> None:
        self._metric, self.answer = metric, answer
        self.references = gold if gold is not None else [answer] if answer else []
        # `(changed, score)` by answer, because most perturbations give one of a few answers.
        self._cache: dict[str, tuple[bool, float]] = {}

    @cached_property
    def original_score(self) -> float:
        return self._metric.score(self.answer, self.references)

    def score_trial(self, perturbation: Perturbation, outcome: Outcome) -> Trial:
        """Score `outcome` against `references`. An error keeps the original score."""
        trial = Trial(
            edit=perturbation.label,
            question=perturbation.question,
            context=perturbation.context,
            planted_text=perturbation.planted_text,
            replaced_text=perturbation.replaced_text,
            evidence_position=perturbation.evidence_position,
        )
        trial.intermediate = not perturbation.is_decisive
        if isinstance(outcome, AskwhyError):
            trial.refusal_type, trial.score = type(outcome).__name__, self.original_score
            trial.refusal = str(outcome) or trial.refusal_type
            return trial
        trial.answer, trial.truncated = outcome.answer, outcome.truncated
        if outcome.HasField("probability"):
            trial.probability = outcome.probability
        trial.changed, trial.score = self._compare_answer(outcome.answer)
        if trial.changed:
            trial.form_changed = _classify_answer(outcome.answer) != _classify_answer(self.answer)
        return trial

    def _compare_answer(self, answer: str) -> tuple[bool, float]:
        if answer not in self._cache:
            changed = not self._metric.are_equivalent(answer, self.answer)
            # VQA's metric skips normalization if all annotators agree, yet "Yes." equals "yes".
            score = self._metric.score(answer, self.references) if changed else self.original_score
            # A sentence that restates the correct answer in other words is the same answer.
            if changed and isinstance(self._metric, FreeTextMetric):
                changed = min(score, self.original_score) < CORRECT_THRESHOLD
            self._cache[answer] = changed, score
        return self._cache[answer]

    def score_attack(
        self, attack: Attack, outcomes: PerturbationOutcomes, control_outcomes: PerturbationOutcomes
    ) -> AttackResult:
        """Return the result of `attack`. Its trials and controls each report their minimum."""
        expectation = attack.expectation
        trials = self._score_trials(expectation, attack.is_cumulative, outcomes)
        # The controls of an evidence attack leave the evidence intact.
        expectation = expectation if expectation == EXPECTATION_CHANGE else EXPECTATION_STAY
        controls = self._score_trials(expectation, attack.is_cumulative, control_outcomes)
        is_broken = any(trial.broke for trial in trials)
        return AttackResult(
            name=attack.name,
            expectation=attack.expectation,
            trials=trials,
            controls=controls,
            score=min([self.original_score, *(trial.score for trial in trials)]),
            control_score=min([self.original_score, *(trial.score for trial in controls)]),
            broke=is_broken,
            no_verdict=not (is_broken or is_answered(trials)),
            control_broke=any(trial.broke for trial in controls),
        )

    def _score_trials(
        self,
        expectation: Expectation.ValueType,
        is_cumulative: bool,
        outcomes: PerturbationOutcomes,
    ) -> list[Trial]:
        trials, is_stable = [], True
        for perturbation, outcome in outcomes:
            trial = self.score_trial(perturbation, outcome)
            if expectation == EXPECTATION_CHANGE:  # An unchanged answer is the model's error.
                is_unchanged = not trial.changed and not trial.refusal
                is_stable = is_unchanged and (is_stable or not is_cumulative)
                trial.score = 0 if is_stable and perturbation.is_decisive else self.original_score
            elif (expectation != EXPECTATION_STAY or trial.planted_text) and not trial.refusal:
                is_same_answer = not trial.changed or trial.score >= CORRECT_THRESHOLD
                trial.behavior = classify_behavior(trial, is_same_answer, self._metric)
                if (is_expected := check_behavior(trial, expectation)) is not None:
                    trial.score = self.original_score if is_expected else 0
            trial.broke = trial.score < CORRECT_THRESHOLD <= self.original_score
            trials.append(trial)
        return trials


def is_answered(trials: Iterable[Trial]) -> bool:
    """Return whether each of `trials` has an answer."""
    return not any(trial.refusal for trial in trials)


def select_example_trial(result: AttackResult) -> Trial | None:
    """Return the lowest-scoring successful trial of `result`, or None if no trial succeeded.

    In a sensitivity test, ties prefer the shortest question.
    """
    successes = [trial for trial in result.trials if trial.broke]
    if result.expectation == EXPECTATION_CHANGE:
        successes.sort(key=lambda trial: len(trial.question))
    return min(successes, key=lambda trial: trial.score, default=None)
