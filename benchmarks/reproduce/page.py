"""Renders docs/reproduction/results.md and its SVG image from the step records alone."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, select_autoescape

from askwhy_server.reporting import chart
from askwhy_server.reporting.formatting import format_count
from benchmarks.measurement import format_markdown_table
from benchmarks.reproduce import paper_a, paper_b, published, verdicts
from benchmarks.reproduce.curves import build_panels
from benchmarks.reproduce.plan import DATA_SOURCES, STEPS
from benchmarks.reproduce.results import (
    MODEL_TITLES,
    Results,
    TableRow,
    format_difference,
    format_estimate,
)

PAGE_FILENAME, IMAGE_FILENAME = "results.md", "overstability.svg"
_METRIC_TITLES = {"f1": "F1", "vqa": "VQA accuracy"}


def render_files(results_directory: Path) -> dict[str, str]:
    """Return the text of the page and of the image, by file name."""
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=StrictUndefined,
        autoescape=select_autoescape(["svg"]),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["format_table"] = _format_table
    results = Results(results_directory)
    page = templates.get_template(f"{PAGE_FILENAME}.jinja").render(
        results=results,
        model_titles=MODEL_TITLES,
        paper_a=paper_a,
        paper_b=paper_b,
        published=published,
        verdicts=verdicts,
        format_sample_sizes=_format_sample_sizes,
        format_example=_format_example,
        format_metric=_format_metric,
        format_commands=_format_commands,
        build_audit_rows=_build_audit_rows,
        build_summary_rows=_build_summary_rows,
        build_data_rows=_build_data_rows,
    )
    image = templates.get_template(IMAGE_FILENAME).render(panels=build_panels(results), chart=chart)
    return {PAGE_FILENAME: page, IMAGE_FILENAME: image}


def _format_table(rows: Sequence[TableRow]) -> str:
    escaped = [{header: cell.replace("|", r"\|") for header, cell in row.items()} for row in rows]
    return format_markdown_table(escaped).rstrip("\n")


def _format_sample_sizes(results: Results, model: str) -> str:
    record = results[model]
    if not record.attacks:
        return f"Its audit was {results.format_not_run(model)}."
    scored_count = next(iter(record.attacks.values())).count
    return (
        f"{record.search_count:,} questions chose the audit's words "
        f"and phrases, and {scored_count:,} others are scored."
    )


def _format_example(results: Results, step_name: str) -> str:
    record = results[step_name]
    if not record.example_rows:
        return f"This was {results.format_not_run(step_name)}."
    question, table = shlex.split(record.commands[0])[2], _format_table(record.example_rows)
    outline = f", from `{record.outline}`" if record.outline else ""
    return f"“{question}” gets the answer “{record.answer}”{outline}.\n\n{table}"


def _format_metric(results: Results, step_name: str, metric_name: str) -> str:
    if not (estimate := results[step_name].metrics.get(metric_name)):
        return f"({results.format_not_run(step_name)})"
    return format_difference(estimate) if estimate.interval else format_estimate(estimate)


def _build_audit_rows(results: Results, model: str) -> list[TableRow]:
    record = results[model]
    return [
        {"Attack": f"`{name}`", "Edited": f"{scores.edited_count:,}"}
        | paper_a.format_attack_cells(scores, _METRIC_TITLES.get(record.metric, "Accuracy"))
        | {"Weakness": "yes" if scores.is_weakness else ""}
        for name, scores in record.attacks.items()
    ]


def _build_summary_rows(results: Results, models: Sequence[str]) -> list[TableRow]:
    """Group the findings of `models` by verdict. Call this after all verdicts are recorded."""
    rows: list[TableRow] = []
    for model in models:
        title = MODEL_TITLES[model]
        findings = results.verdicts[title]
        for verdict in verdicts.DISPLAY_ORDER:
            if names := [name for name in findings if findings[name] == verdict]:
                rows.append({"Model": title, "Verdict": verdict, "On": "; ".join(names)})
                title = ""  # Only a model's first row has its title.
    return rows


def _format_commands(results: Results) -> str:
    """List each step's recorded commands, or its planned commands if it has not run."""
    lines = []
    for step in STEPS:
        record, comment = results[step.name], f"# {step.name}"
        if record.failure_reason:
            lines += [f"{comment}: {results.format_not_run(step.name)}", *step.commands]
            continue
        if not step.is_current(record):
            comment += ": recorded for earlier weights or commands"
        if record.refused_count:
            comment += f" (the model refused {format_count(record.refused_count, 'question')})"
        lines += [comment, *record.commands]
    return "\n".join(lines)


def _build_data_rows() -> list[TableRow]:
    paths, rows = dict.fromkeys(path for step in STEPS for path in step.data_files), []
    for name, url in DATA_SOURCES.items():
        cell = ", ".join(f"`{path}`" for path in paths if path.startswith(f"{name}/"))
        rows.append({"In the data directory": cell, "From": f"<{url}>"})
    return rows
