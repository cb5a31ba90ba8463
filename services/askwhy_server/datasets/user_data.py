"""Builds examples from flat records: a user's questions, a chat log, MRQA or HotpotQA."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from askwhy.errors import InvalidInput
from askwhy_server.datasets.answers import parse_answers
from askwhy_server.datasets.builder import MAX_ROWS, DatasetBuilder
from askwhy_server.datasets.columns import (
    CONTEXT_FIELDS,
    Cell,
    extract_fields,
    has_answer_beside_gold,
    normalize_name,
)
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.documents import parse_history, parse_text_context
from askwhy_server.datasets.hotpotqa import locate_supporting_facts
from askwhy_server.datasets.metrics import METRICS, Metric, get_metric
from askwhy_server.datasets.metrics.accuracy import VQA_ANNOTATOR_COUNT
from askwhy_server.datasets.mrqa import flatten_mrqa_records


def read_user_data(
    records: Iterable[tuple[int, object]],
    data_directory: Path | None,
    digest: str,
    row_unit: str = "line",
) -> Dataset:
    """Build a dataset from `records`.

    Args:
        records: pairs of a row number and either a parsed record or its InvalidInput.
        data_directory: the directory that table and image paths are relative to. If it is None,
            a row with such a path is invalid.
        digest: the SHA-256 of the data file.
        row_unit: what the row numbers count, "line" (default), "question" or "row".
    """
    rows = list(islice(flatten_mrqa_records(records), MAX_ROWS + 1))
    builder = DatasetBuilder(len(rows), row_unit)
    # Decided for the whole file, so that a row without its gold answer does not use the logged one.
    layouts = {tuple(record) for _, record in rows if isinstance(record, dict)}
    is_answer_logged = any(map(has_answer_beside_gold, layouts))
    is_deepeval = any("retrievalcontext" in map(normalize_name, names) for names in layouts)
    file_metric: Metric | None = None
    for row_number, record in rows:
        with builder.process_row(row_number):
            if isinstance(record, InvalidInput):
                raise record
            if not isinstance(record, dict):
                raise InvalidInput('not a JSON object; write {"question": ..., "passage": ...}')
            fields = extract_fields(record, is_answer_logged)
            row_metric = _parse_metric(fields, file_metric)
            builder.add_example(_build_example(fields, data_directory, is_deepeval))
            file_metric = row_metric
    metric = file_metric or _select_default_metric(builder.examples)
    accepts_free_text = not file_metric and not any(example.image for example in builder.examples)
    return builder.build_dataset(metric, digest, accepts_free_text)


def _get_value(fields: dict[str, Cell], name: str) -> object:
    return fields[name].value if name in fields else None


def _get_string(fields: dict[str, Cell], name: str) -> str:
    if not isinstance(value := _get_value(fields, name), str | None):
        raise InvalidInput(f"{name} must be {'a path' if name in ('table', 'image') else 'text'}")
    return value or ""


def _build_example(
    fields: dict[str, Cell], data_directory: Path | None, is_deepeval: bool
) -> Example:
    text = parse_text_context(fields["text"], is_deepeval) if "text" in fields else None
    if len(kinds := [kind for kind in CONTEXT_FIELDS if kind in fields]) != 1:
        text_kind = "passage" if isinstance(text, str) else "documents"
        actual = " and ".join(kinds).replace("text", text_kind)
        actual = actual or "no passage, documents, table or image"
        raise InvalidInput(f"the row has {actual}; expected exactly one")
    # Backslashes are converted so that Windows paths resolve on every platform.
    paths = (_get_string(fields, kind).strip().replace("\\", "/") for kind in ("table", "image"))
    if data_directory is None and kinds != ["text"]:
        raise InvalidInput(f"the row names a file as its {kinds[0]}, which an upload lacks")
    table, image = (data_directory / path if data_directory and path else None for path in paths)
    logged_answer, facts = _get_value(fields, "logged_answer"), fields.get("supporting_facts")
    return Example(
        id=_get_string(fields, "id").strip(),
        question=_get_string(fields, "question"),
        answers=parse_answers(_get_value(fields, "answers")),
        passage=text if isinstance(text, str) else None,
        documents=text if isinstance(text, tuple) else None,
        table=table,
        image=image,
        system=_get_string(fields, "system") or None,
        history=parse_history(fields["history"].value) if "history" in fields else (),
        logged_answer=logged_answer if isinstance(logged_answer, str) else None,
        evidence=locate_supporting_facts(_get_value(fields, "text"), facts.value) if facts else (),
    )


def _parse_metric(fields: dict[str, Cell], previous: Metric | None) -> Metric | None:
    """Return the metric that `fields` names, or `previous` if it names none."""
    if not (name := _get_string(fields, "metric").strip().lower()):
        return previous
    metric = get_metric(name)
    if previous and previous != metric:
        conflict = f"metric is {name} but earlier rows use {previous.identifier}"
        raise InvalidInput(f"{conflict}; split the file")
    return metric


def _select_default_metric(examples: Sequence[Example]) -> Metric:
    if not any(example.table or example.image for example in examples):
        return METRICS["f1"]
    answer_counts = [len(example.answers) for example in examples if example.answers]
    has_vqa_answers = min(answer_counts, default=0) >= VQA_ANNOTATOR_COUNT
    is_visual = all(example.image for example in examples)
    return METRICS["vqa" if is_visual and has_vqa_answers else "accuracy"]
