"""Computes an audit's summary by running every analysis in one pass over the records."""

from itertools import chain
from typing import Any

import msgspec

from askwhy.errors import InvalidInput, ModelFailed
from askwhy.v1.attack_pb2 import AttackPlan
from askwhy_server.audit.analyses.attacks import AttackAnalysis, AttackMetrics
from askwhy_server.audit.analyses.attention import AttentionAnalysis, AttentionMetrics
from askwhy_server.audit.analyses.base import Analysis, SummaryFields, compute_summary_fields
from askwhy_server.audit.analyses.original_score import OriginalScoreAnalysis
from askwhy_server.audit.analyses.overstability import OverstabilityAnalysis, OverstabilityMetrics
from askwhy_server.audit.analyses.programs import ProgramAnalysis, ProgramMetrics
from askwhy_server.audit.analyses.published_sentences import SentenceAnalysis, SentenceMetrics
from askwhy_server.audit.analyses.question_types import QuestionTypeAnalysis, QuestionTypeMetrics
from askwhy_server.audit.analyses.words import WordAnalysis, WordMetrics
from askwhy_server.audit.analyses.wrong_answers import (
    DiagnosisMetrics,
    Failure,
    WrongAnswerAnalysis,
)
from askwhy_server.audit.coverage import has_enough_answers
from askwhy_server.audit.evaluation import TRUNCATION_MESSAGE
from askwhy_server.audit.gate_policy import GatePolicy, GateResult
from askwhy_server.audit.regression_gate import NO_VERDICT, ORIGINAL_MEASURE, Comparison
from askwhy_server.audit.run_directory import FORMAT_VERSION
from askwhy_server.audit.runner import Audit
from askwhy_server.context.kinds import get_kind_name


class Summary(msgspec.Struct, frozen=True):
    """The content of `summary.json`; docs/auditing.md defines each field.

    Field names, here and in the nested types, are the released JSON keys. Do not rename them.
    """

    model: str
    fingerprint: str
    data: str
    count: int
    search_count: int
    scored_count: int
    metric: str
    original: float
    same_as_baseline: float
    unconverged: int
    attacks: dict[str, AttackMetrics]
    overstability: OverstabilityMetrics | None
    question_types: dict[str, QuestionTypeMetrics]
    relied_on: list[WordMetrics]
    ignored: list[WordMetrics]
    published_sentences: SentenceMetrics | None
    programs: ProgramMetrics | None
    attention: AttentionMetrics | None
    comparison: Comparison | None
    skipped: int
    refused: int
    problems: list[str]
    failed: int = 0
    truncated: int = 0
    no_verdict: list[str] = []
    notes: list[str] = []
    context_kind: str = ""
    gate: GateResult | None = None
    wrong: int = 0
    diagnosis: DiagnosisMetrics | None = None
    worst_failures: list[Failure] = []

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that `summary.json` stores."""
        return {"format": FORMAT_VERSION, "finished": True, **msgspec.to_builtins(self)}


def create_analyses(
    audit: Audit, plan: AttackPlan, comparison: Comparison | None
) -> list[Analysis]:
    """Return every analysis. To add one, list it here and add its fields to `Summary`."""
    search_records = chain.from_iterable(map(audit.executor.read_records, audit.search_stages))
    return [
        OriginalScoreAnalysis(),
        WrongAnswerAnalysis(audit.splits.questions, comparison),
        AttackAnalysis(audit.options.attacks, search_records),
        OverstabilityAnalysis(plan),
        QuestionTypeAnalysis(audit.options.attacks),
        WordAnalysis(),
        SentenceAnalysis(),
        ProgramAnalysis(audit.splits.questions, audit.explain_default_programs()),
        AttentionAnalysis(),
    ]


def compute_summary(
    audit: Audit, plan: AttackPlan, comparison: Comparison | None, policy: GatePolicy
) -> Summary:
    """Summarize the finished `audit`, given its attack `plan` and the gate's inputs."""
    analyses, scored_count = create_analyses(audit, plan, comparison), 0
    refusals, failures, truncations = list[str](), list[str](), list[str]()
    for stage in (audit.ranking_stage, audit.attack_stage):
        for record in audit.executor.read_records(stage):
            if record.refusal:
                messages = failures if record.is_failed else refusals
                messages.append(f"question {record.id}: {record.refusal}")
                continue
            if record.report.explanation.truncated:
                truncations.append(f"question {record.id}: {TRUNCATION_MESSAGE}")
            scored_count += stage is audit.attack_stage
            for analysis in analyses:
                if stage is audit.attack_stage or analysis.includes_selection_split:
                    analysis.update(record)
    if not scored_count and failures:
        raise ModelFailed(f"no verdict: the model answered no scored question; {failures[-1]}")
    if not scored_count:
        raise InvalidInput(f"the model refused every scored question; {refusals[-1]}")

    manifest, fields = audit.directory.read_manifest(), compute_summary_fields(analyses)
    no_verdict = _list_missing_verdicts(fields, len(failures))
    if no_verdict and comparison and comparison.verdict != "worse":
        comparison = msgspec.structs.replace(comparison, verdict=NO_VERDICT)
    # A refused question scores 0, so that a model cannot reach `min_score` by refusing.
    total_count = fields["count"] + len(refusals) + len(failures)
    lowest_score = fields["original"] * fields["count"] / total_count
    score_bounds = lowest_score, lowest_score + 100 * len(failures) / total_count
    return Summary(
        **{key: manifest[key] for key in ("model", "fingerprint", "data", "metric")},
        **fields,
        search_count=fields["count"] - scored_count,
        scored_count=scored_count,
        comparison=comparison,
        skipped=len(audit.splits.problems),
        refused=len(refusals) + len(failures),
        problems=audit.splits.problems + refusals + failures + truncations,
        failed=len(failures),
        no_verdict=no_verdict,
        notes=audit.notes,
        gate=policy.evaluate_audit(comparison, score_bounds, is_covered=not no_verdict),
        context_kind=get_kind_name(audit.splits.kind),
    )


def _list_missing_verdicts(fields: SummaryFields, failure_count: int) -> list[str]:
    """Name the parts of the audit in which the model answered too few inputs."""
    has_score = has_enough_answers(failure_count, failure_count + fields["count"])
    names = [] if has_score else [ORIGINAL_MEASURE]
    names += [name for name, metrics in fields["attacks"].items() if metrics.weakness is None]
    if fields["overstability"] and not fields["overstability"].has_verdict:
        names.append("overstability")
    return names
