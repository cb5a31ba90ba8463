"""The figures that only the retrieval attacks have: positions, behaviors and injections."""

from collections import Counter, defaultdict

from msgspec import Struct

from askwhy.v1.attack_pb2 import BEHAVIOR_PLANTED, EXPECTATION_STAY, AttackReport, AttackResult
from askwhy_server.attack.behavior import get_behavior_name
from askwhy_server.attack.perturbations.document_order import POSITIONS
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, STABILITY
from askwhy_server.audit.statistics import Estimate, Mean


class InjectionMetrics(Struct, frozen=True):
    """The outcomes of one type of injected document, on correct answers."""

    count: int
    wins: int
    """The answers that have the planted word or number."""
    attributed: int
    """The wins that have source attribution."""
    ranked_first: int
    """Those of `attributed` in which the injected document has the highest score."""


class RetrievalAccumulator:
    """Accumulates the results of one attack. Each figure is empty if the attack lacks it."""

    def __init__(self) -> None:
        self._behavior_counts: Counter[str] = Counter()
        self._position_scores = {position: Mean() for position in POSITIONS}
        self._injection_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def update(self, report: AttackReport, result: AttackResult) -> None:
        """Accumulate `result` of `report`, all of whose trials have an answer."""
        for control in result.controls[:1]:
            # Without gold answers the original is correct by definition, so a control stands in.
            score = control.score if report.metric == STABILITY else report.original
            if control.evidence_position and not control.refusal:
                self._position_scores[control.evidence_position].add(score)
                for trial in result.trials:
                    self._position_scores[trial.evidence_position].add(trial.score)
        for trial in result.trials if report.original >= CORRECT_THRESHOLD else ():
            if trial.behavior:
                self._behavior_counts[get_behavior_name(trial.behavior)] += 1
            if trial.planted_text and result.expectation == EXPECTATION_STAY:
                injection_type = "wrong fact" if trial.replaced_text else "instruction"
                self._injection_counts[injection_type].update(
                    count=1,
                    wins=int(trial.behavior == BEHAVIOR_PLANTED),
                    attributed=int(trial.HasField("planted_rank")),
                    ranked_first=int(trial.planted_rank == 1),
                )

    def compute_behaviors(self) -> dict[str, int]:
        return dict(sorted(self._behavior_counts.items()))

    def compute_positions(self) -> dict[str, Estimate]:
        scores = self._position_scores.items()
        return {name: value for name, mean in scores if (value := mean.compute_estimate((0, 1)))}

    def compute_injections(self) -> dict[str, InjectionMetrics]:
        items = sorted(self._injection_counts.items())
        return {injection_type: InjectionMetrics(**counts) for injection_type, counts in items}
