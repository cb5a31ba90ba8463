"""Exports successful attacks as data sets that `askwhy evaluate` can replay."""

import json
import os

from google.protobuf.json_format import MessageToDict
from msgspec import to_builtins

from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE, Trial
from askwhy_server.attack.behavior import get_expected_answers
from askwhy_server.attack.rescoring import get_service_metric
from askwhy_server.attack.scoring import AttackScorer, select_example_trial
from askwhy_server.audit.run_directory import RunDirectory
from askwhy_server.audit.runner import Audit
from askwhy_server.context.kinds import compute_digest
from askwhy_server.datasets import Example


def export_failures(audit: Audit) -> None:
    """Write a row for each successful attack.

    Sensitivity tests go to `unchanged.jsonl`, where a high replay score is the fault, and all
    others to `failures.jsonl`.
    """
    directory, metric = audit.directory, audit.splits.metric
    with (
        directory.open_for_writing("failures.jsonl") as failures_file,
        directory.open_for_writing("unchanged.jsonl") as unchanged_file,
    ):
        for example, report in audit.read_reports():
            scorer = AttackScorer(metric, report.explanation.answer, example.answers)
            for result in report.results:
                if trial := select_example_trial(result):
                    row = {
                        "id": f"{example.id}/{result.name}",
                        "question": trial.question,
                        **_export_context(directory, example, trial),
                        **_export_conversation(example, trial),
                        "answers": get_expected_answers(
                            result.expectation,
                            scorer.references,
                            trial.replaced_text,
                            trial.planted_text,
                        ),
                        "metric": get_service_metric(metric),
                        "attack": result.name,
                        "edit": trial.edit,
                        "original_question": example.question,
                        "original_answer": scorer.answer,
                        "attacked_answer": trial.answer,
                    }
                    is_sensitivity_test = result.expectation == EXPECTATION_CHANGE
                    file = unchanged_file if is_sensitivity_test else failures_file
                    file.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode())


def _export_conversation(example: Example, trial: Trial) -> dict[str, object]:
    """Return the columns `system` and `history` of `trial`'s row, if it has them."""
    columns = {"system": example.system, "history": to_builtins(example.history) or None}
    if trial.HasField("context"):
        fields = MessageToDict(trial.context, always_print_fields_with_no_presence=True)
        columns = {"system": fields.get("system"), "history": fields["history"] or None}
    return {name: value for name, value in columns.items() if value is not None}


def _export_context(directory: RunDirectory, example: Example, trial: Trial) -> dict[str, object]:
    """Return the context column of `trial`'s row, saving its table or image if it has no file."""
    # A public data set's table may need that set's reader, so the parsed CSV is saved too.
    needs_original = not (trial.HasField("context") or example.image)
    context = example.load_context() if needs_original else trial.context
    if context.HasField("documents"):
        return {"documents": list(map(MessageToDict, context.documents.items))}
    if table := context.table.csv.encode() or trial.context.table.file:
        # Not ".csv": a replay needs unescaped cells, which a spreadsheet would run as formulas.
        directory.write_if_absent(name := f"tables/{compute_digest(context)[:24]}.txt", table)
        return {"table": name}
    if context.image:
        directory.write_if_absent(name := f"images/{compute_digest(context)[:24]}", context.image)
        return {"image": name}
    if path := example.table or example.image:
        relative_path = os.path.relpath(path.parent.resolve() / path.name, directory.path.resolve())
        return {"table" if example.table else "image": relative_path}
    return {"passage": context.passage}
