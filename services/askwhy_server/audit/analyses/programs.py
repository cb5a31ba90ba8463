"""Attributes a program's operators to words, or to the table alone (paper A, sections 5.4, 5.5)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from askwhy.v1.attribution_pb2 import Explanation, Step, Word
from askwhy.v1.types_pb2 import CHOICE_KIND_OPERATOR
from askwhy_server.attack.vocabulary import SELECTION_VOTES, fold_case, get_top_inputs
from askwhy_server.audit.analyses.base import Analysis, SummaryFields
from askwhy_server.audit.questions import AuditQuestion
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.statistics import Mean

_MAX_LIST_LENGTH = 10
_MIN_TRIGGER_COUNT = 6
_TOP_COLUMN_COUNT = 3


class OperatorMetrics(Struct, frozen=True):
    name: str
    count: int
    """The number of significant selections of this operator."""
    triggers: dict[str, int]
    """For each word or [marker], the number of those selections where it scored in the top two."""


class DefaultProgram(Struct, frozen=True):
    """The operators that the model selects for an empty question, on `tables` tables."""

    operators: list[str]
    tables: int
    column_names: dict[str, int]
    """For each column name, the number of tables where it scored in an operator's top three."""


class ProgramMetrics(Struct, frozen=True):
    operators: list[OperatorMetrics]
    default_programs: list[DefaultProgram]
    same_as_baseline: float
    """The percentage of operators that are also selected for the baseline input."""
    same_as_default: float | None
    """The percentage of operators that the table's default program has at the same index."""


def get_operator_steps(explanation: Explanation) -> list[Step]:
    return [step for step in explanation.steps if step.kind == CHOICE_KIND_OPERATOR]


class ProgramAnalysis(Analysis):
    """`defaults` maps the tables of `questions` to the explanations of their default programs."""

    includes_selection_split = True

    def __init__(
        self, questions: Iterable[AuditQuestion], defaults: Mapping[Path | None, Explanation]
    ) -> None:
        self._tables = {question.key: question.example.table for question in questions}
        self._default_steps = {table: get_operator_steps(defaults[table]) for table in defaults}
        self._operator_counts: Counter[str] = Counter()
        self._trigger_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._prior_labels: set[str] = set()
        self._same_as_baseline, self._same_as_default = Mean(), Mean()

    def update(self, record: Record) -> None:
        steps = get_operator_steps(record.report.explanation)
        default_steps = self._default_steps.get(self._tables[record.key], ())
        for step, default_step in zip(steps, default_steps, strict=False):
            self._same_as_default.add(step.value == default_step.value)
        for step in steps:
            self._same_as_baseline.add(step.value == step.baseline_value)
            if step.significant:
                self._operator_counts[step.value] += 1
                self._prior_labels |= {
                    f"[{marker.label}]" for marker in step.markers if marker.prior
                }
                self._trigger_counts[step.value].update(
                    fold_case(feature.text) if isinstance(feature, Word) else f"[{feature.label}]"
                    for feature in get_top_inputs(step, SELECTION_VOTES)
                )

    def compute(self) -> SummaryFields:
        operators = [
            OperatorMetrics(name, count, self._select_triggers(name))
            for name, count in self._operator_counts.most_common()
        ]
        rates = self._same_as_baseline.points, self._same_as_default.rate
        metrics = ProgramMetrics(operators, self._group_default_programs(), *rates)
        return {"programs": metrics if self._same_as_baseline.count else None}

    def _select_triggers(self, operator: str) -> dict[str, int]:
        return {
            trigger: count
            for trigger, count in self._trigger_counts[operator].most_common(_MAX_LIST_LENGTH)
            if count >= _MIN_TRIGGER_COUNT and trigger not in self._prior_labels
        }

    def _group_default_programs(self) -> list[DefaultProgram]:
        table_counts: Counter[tuple[str, ...]] = Counter()
        columns: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for steps in self._default_steps.values():
            program = tuple(step.value for step in steps)
            table_counts[program] += 1
            column_names = {
                " ".join(fold_case(feature.label).split())
                for step in steps
                for feature in get_top_inputs(step, _TOP_COLUMN_COUNT)
                if not isinstance(feature, Word)
            }
            columns[program].update(sorted(column_names))
        return [
            DefaultProgram([*program], count, dict(columns[program].most_common(_MAX_LIST_LENGTH)))
            for program, count in table_counts.most_common()
        ]
