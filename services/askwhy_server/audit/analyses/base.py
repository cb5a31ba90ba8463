"""The interface of an analysis."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from askwhy_server.audit.run_directory import Record

SummaryFields = dict[str, Any]


class Analysis(ABC):
    """Reduces a stream of records to fields of the summary."""

    includes_selection_split = False
    """Whether `update` also receives the selection split, whose records have no attack results."""

    @abstractmethod
    def update(self, record: Record) -> None:
        """Accumulate `record`. Refused questions are never passed."""

    @abstractmethod
    def compute(self) -> SummaryFields:
        """Return the `Summary` fields by name; a value is None if the analysis does not apply."""


def compute_summary_fields(analyses: Iterable[Analysis]) -> SummaryFields:
    return {name: value for analysis in analyses for name, value in analysis.compute().items()}
