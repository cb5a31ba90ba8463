"""The unattacked score and the explanation diagnostics, over both splits."""

from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Mean


class OriginalScoreAnalysis(Analysis):
    includes_selection_split = True

    def __init__(self) -> None:
        self._score, self._same_as_baseline, self._unconverged_count = Mean(), Mean(), 0
        self._truncated_count = 0

    def update(self, record: Record) -> None:
        self._score.add(record.report.original)
        self._same_as_baseline.add(record.report.explanation.trust.same_as_baseline)
        self._unconverged_count += not record.report.explanation.converged
        self._truncated_count += record.report.explanation.truncated

    def compute(self) -> SummaryFields:
        return {
            "count": self._score.count,
            "original": self._score.points,
            "same_as_baseline": self._same_as_baseline.points,
            "unconverged": self._unconverged_count,
            "truncated": self._truncated_count,
        }
