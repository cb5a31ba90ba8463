"""How often published AddSent sentences fail against a correct answer (paper A, section 6.3)."""

from msgspec import Struct

from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.perturbations.published import omits_high_attribution_word
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, is_answered
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Mean


class SentenceMetrics(Struct, frozen=True):
    """The size of two groups of sentences, and each group's attack failure rate in percent."""

    lacking: int
    """The number of sentences that omit a noun or adjective with high attribution."""
    lacking_failed: float | None
    others: int
    others_failed: float | None


class SentenceAnalysis(Analysis):
    def __init__(self) -> None:
        self._failure_rates = {True: Mean(), False: Mean()}  # Keyed by `lacks_key_word`.

    def update(self, record: Record) -> None:
        report = record.report
        for result in report.results:
            if ATTACKS[result.name].needs_variants and report.original >= CORRECT_THRESHOLD:
                for trial in result.trials if is_answered(result.trials) else ():
                    group = omits_high_attribution_word(report.explanation, trial.edit)
                    self._failure_rates[group].add(not trial.broke)

    def compute(self) -> SummaryFields:
        lacking, others = self._failure_rates[True], self._failure_rates[False]
        metrics = SentenceMetrics(lacking.count, lacking.rate, others.count, others.rate)
        return {"published_sentences": metrics if lacking.count or others.count else None}
