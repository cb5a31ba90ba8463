"""`run_audit` and `evaluate`: the Python interface of the commands `audit` and `evaluate`."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, get_args

from msgspec import Struct

from askwhy.channel import StrPath
from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS
from askwhy_server.attack.phrase_templates import PhrasePosition
from askwhy_server.audit.answers import export_answers
from askwhy_server.audit.client import AuditClient
from askwhy_server.audit.evaluation import Evaluation, evaluate_examples, select_labeled_examples
from askwhy_server.audit.failures import export_failures
from askwhy_server.audit.gate_policy import PASSED, GatePolicy
from askwhy_server.audit.progress import ProgressCallback, ProgressTracker
from askwhy_server.audit.questions import select_questions
from askwhy_server.audit.regression_gate import ReferenceAudit
from askwhy_server.audit.run_directory import SUMMARY_FILENAME, RunDirectory
from askwhy_server.audit.runner import Audit, AuditOptions, resolve_attack_names
from askwhy_server.audit.stages import Shard
from askwhy_server.audit.stored_metric import resolve_metric
from askwhy_server.audit.summary import Summary, compute_summary
from askwhy_server.audit.training_files import select_training_examples, write_training_files
from askwhy_server.audit.training_questions import describe_training_overlap
from askwhy_server.datasets import read_dataset
from askwhy_server.datasets.metrics.judge import JudgeFunction
from askwhy_server.reporting.audit_page import render_audit_page
from askwhy_server.reporting.formatting import format_problems
from askwhy_server.reporting.junit import check_junit_path, write_junit
from askwhy_server.reporting.markdown_summary import render_markdown_summary
from askwhy_server.server.metric_request import MetricRequest

_REPORT_FILENAME = "report.html"
_INTEGER_RANGES = {
    "limit": (1, math.inf),
    "seed": (-(2**63), 2**63 - 1),
    "search": (0, math.inf),
    "concurrency": (1, 64),
    "max_trials": (1, math.inf),
    "training_questions": (1, math.inf),
}


class AuditResult(Struct, frozen=True):
    """The result of `run_audit`."""

    summary: Summary | None
    """The content of `summary.json`, or None if other shards still have work."""
    report_path: Path | None = None
    """The absolute path of `report.html`, or None if `summary` is None."""
    gate_passed: bool | None = None
    """Whether `summary.gate` passed. None without `summary`, or `against` and `min_score`."""
    remaining_chunk_count: int = 0
    """The number of chunks that other shards have yet to attack."""


def run_audit(
    data: StrPath,
    out: StrPath,
    *,
    limit: int | None = None,
    seed: int = 0,
    attacks: str | Sequence[str] | None = None,
    shard: str | None = None,
    against: StrPath | None = None,
    max_drop: float | None = None,
    min_score: float | None = None,
    junit: StrPath | None = None,
    search: int | None = None,
    phrase_position: PhrasePosition = "both",
    overstability: bool | None = None,
    max_trials: int | None = None,
    training_questions: int | None = None,
    concurrency: int | None = None,
    metric: str | None = None,
    judge: str | JudgeFunction | None = None,
    on_progress: ProgressCallback | None = None,
    on_warning: Callable[[str], None] | None = None,
    client: AuditClient | None = None,
    **local_options: Any,
) -> AuditResult:
    """Attack the questions in `data`, and write the records and the report to `out`.

        result = run_audit("questions.csv", "audit-new", model="qanet", against="audit-old")
        assert result.gate_passed

    Args:
        data: a public data set, or a CSV, XLSX or JSON Lines file (docs/data.md).
        out: a new or empty directory, or the directory of the same audit to resume it.
        limit: the number of questions to sample. Default: all.
        seed: the seed of every random choice. Default: 0.
        attacks: attack names, such as "prefix". Default: by the kind of context (docs/attacks.md).
        shard: "I/N" to run shard I of N, counted from 0. The last shard writes the report.
        against: the directory of a finished audit to compare with.
        max_drop: pass only if a loss of more than these points against `against` is ruled out.
            Default: fail only on a significant loss.
        min_score: fail if the original score is below these points. Default: no floor.
        junit: a file to write the gate's checks to, as JUnit XML. Default: none.
        search: the number of questions on which words and phrases are chosen. Default: 30%, at
            most 1,000.
        phrase_position: where phrase-search may insert a phrase: "prefix", "suffix" or "both"
            (the default).
        overstability: whether to run the overstability test. Default: yes, except with documents.
        max_trials: the most trials of each retrieval attack on a question. Default: 1 with
            documents, otherwise all.
        training_questions: write training files from up to this many questions outside `limit`
            (docs/fine-tuning.md). Default: none.
        concurrency: the number of questions in flight, from 1 to 64. Default: 8 for a GPU or a
            very small network, otherwise 1.
        metric: a metric's name, such as "contains" (docs/data.md). Default: that of the audit in
            `out` or `against`, else by the data and the model.
        judge: instead of `metric`, a function, `package.module:function` or a generative model.
        on_progress: called with a `Progress` after each question, possibly on a worker thread.
        on_warning: called with each warning about the data, before the model is loaded, and
            with a remote model's estimated number of requests.
        client: an open `askwhy.Client`, which stays open. Default: run the model in this process.
        **local_options: `model` and the other arguments of `local`. Not allowed with `client`.

    Raises:
        InvalidInput: an argument or `data` is invalid. This is checked before a model is loaded,
            except for whether `out` holds a different audit.
        ModelChanged: `out` holds an audit of another model, or the model changed during the run.
        InfrastructureError: a server, network or device failed despite retries. Call again to
            resume. If the model itself fails on many inputs, `summary.no_verdict` says where.
        ModelFailed: the model fails on every question.
    """
    _check_integers(
        limit=limit, seed=seed, search=search, concurrency=concurrency, max_trials=max_trials
    )
    _check_integers(training_questions=training_questions)
    if phrase_position not in (positions := get_args(PhrasePosition)):
        raise InvalidInput(f"phrase_position is {phrase_position!r}; expected one of {positions}")
    current_shard = Shard() if shard is None else Shard.from_string(str(shard))
    directory = RunDirectory(Path(out))
    directory.check_usable()
    if junit is not None:
        check_junit_path(Path(junit))
    metric_request, dataset = MetricRequest(metric, judge), read_dataset(Path(data))
    stored_audits = [directory] if against is None else [directory, RunDirectory(Path(against))]
    dataset = dataset.override_metric(resolve_metric(metric_request.metric, dataset, stored_audits))
    splits = select_questions(dataset, limit, seed, search)
    policy = GatePolicy(max_drop, min_score)
    policy.check_arguments(against is not None, splits.is_labeled)
    model, examples = local_options.get("model"), [item.example for item in splits.questions]
    if model and (overlap := describe_training_overlap(Path(model), Path(data), examples)):
        if against is not None or min_score is not None:
            raise InvalidInput(f"{overlap}; the gate needs questions that it has not seen")
        if on_warning:
            on_warning(f"{overlap}, so its scores are too high")
    training_examples = (
        select_training_examples(dataset, splits, training_questions, seed)
        if training_questions
        else []
    )
    requested_names = [attacks] if isinstance(attacks, str) else attacks or ()
    attack_names = resolve_attack_names(requested_names, splits, directory)
    has_documents = splits.kind == CONTEXT_KIND_DOCUMENTS  # Each of their queries is expensive.
    overstability = not has_documents if overstability is None else overstability
    max_trials = max_trials or (1 if has_documents else None)
    options = AuditOptions(attack_names, seed, phrase_position, overstability, max_trials)
    reference = None if against is None else ReferenceAudit(RunDirectory(Path(against)), splits)
    if on_warning:
        for message in format_problems(Path(data), splits.problems):
            on_warning(message)
        if not splits.is_labeled:
            on_warning(
                f"{data}: too few gold answers to score; their column must be named 'answers'"
            )

    with metric_request.open_judge(), _open_client(client, local_options) as client:
        audit = Audit(client, splits, options, directory, current_shard, on_progress, concurrency)
        audit.initialize_run(os.fsencode(Path(data).name).decode(errors="replace"), dataset.digest)
        if on_warning and (request_count := audit.estimate_requests()) is not None:
            on_warning(
                f"This audit will send up to about {request_count:,} requests to the endpoint."
            )
        with closing(audit.retry_policy):  # After an error or Ctrl-C, no thread keeps retrying.
            plan = audit.run()
            if missing_chunks := audit.executor.find_missing_chunks(audit.attack_stage):
                return AuditResult(None, remaining_chunk_count=len(missing_chunks))
            comparison = reference.compare_with(directory, max_drop or 0) if reference else None
            summary = compute_summary(audit, plan, comparison, policy)
    export_failures(audit)
    if training_examples:
        write_training_files(audit, plan, training_examples, local_options.get("prompt"))
    with directory.open_for_writing(_REPORT_FILENAME) as file:
        # One pass over the records writes answers.jsonl and selects the page's examples.
        file.write(render_audit_page(summary, export_answers(audit)).encode())
    with directory.open_for_writing("summary.md") as file:
        file.write(render_markdown_summary(summary).encode())
    # The summary is written last, because it marks the audit as finished.
    directory.write_json(SUMMARY_FILENAME, summary.to_json())
    directory.remove_temporary_files()
    if junit is not None:
        write_junit(summary, Path(junit))
    gate_passed = summary.gate.outcome == PASSED if summary.gate else None
    return AuditResult(summary, Path(out, _REPORT_FILENAME).resolve(), gate_passed)


def evaluate(
    data: StrPath,
    *,
    limit: int | None = None,
    seed: int = 0,
    metric: str | None = None,
    judge: str | JudgeFunction | None = None,
    on_progress: ProgressCallback | None = None,
    client: AuditClient | None = None,
    **local_options: Any,
) -> Evaluation:
    """Score a model on `data` with that data set's metric, or with `metric` or `judge`.

        print(evaluate("questions.csv", model="qanet").score)

    Args:
        data: a public data set, or a CSV, XLSX or JSON Lines file (docs/data.md).
        limit: the number of questions to sample. Default: all.
        seed: the seed of that sample. Default: 0.
        metric: a metric's name, such as "contains" (docs/data.md). Default: by the data
            and the model.
        judge: instead of `metric`, a function, `package.module:function` or a generative model.
        on_progress: called with a `Progress` after each question, possibly on a worker thread.
        client: an open `askwhy.Client`, which stays open. Default: run the model in this process.
        **local_options: `model` and the other arguments of `local`. Not allowed with `client`.

    Raises:
        InvalidInput: an argument or `data` is invalid (checked before a model is loaded), or the
            model refused every question.
        ModelChanged: the model changed during the run.
        ModelFailed: the model failed on too many questions for a score.
        InfrastructureError: a server, network or device failed despite retries.
    """
    _check_integers(limit=limit, seed=seed)
    metric_request = MetricRequest(metric, judge)
    dataset = read_dataset(Path(data)).override_metric(metric_request.metric)
    examples = dataset.sample(limit, seed)
    labeled_count = len(select_labeled_examples(examples))
    with metric_request.open_judge(), _open_client(client, local_options) as client:
        tracker = ProgressTracker(on_progress, labeled_count)
        on_answer = partial(tracker.record_work, "Answering", 1)
        return evaluate_examples(client, dataset, examples, on_answer)


def _check_integers(**arguments: int | None) -> None:
    """Check `arguments` against `_INTEGER_RANGES`. All but `seed` may be None."""
    for name, value in arguments.items():
        low, high = _INTEGER_RANGES[name]
        is_default = value is None and name != "seed"
        if not (is_default or (isinstance(value, int) and low <= value <= high)):
            raise InvalidInput(f"{name} is {value!r}; expected an integer from {low} to {high}")


def _open_client(
    client: AuditClient | None, local_options: dict[str, Any]
) -> AbstractContextManager[AuditClient]:
    if client is None:
        from askwhy_server.server.local import local  # Deferred: it imports torch.

        return local(**local_options)
    if local_options:
        raise InvalidInput(f"unexpected arguments with client: {', '.join(local_options)}")
    return nullcontext(client)
