"""Reads the step records for the results page, and collects the verdict on each finding."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from askwhy_server.reporting.formatting import format_interval
from benchmarks.reproduce.estimates import MetricEstimate
from benchmarks.reproduce.records import StepRecord, read_record
from benchmarks.reproduce.verdicts import NOT_RUN

TableRow = dict[str, str]
MODEL_TITLES = {
    "neural-programmer-audit": "Neural Programmer",
    "show-ask-attend": "Show-Ask-Attend",
    "qanet-audit": "QANet",
    "dmn-audit": "Dynamic Modular Network",
    "distilbert": "DistilBERT",
    "roberta": "RoBERTa",
    "blip": "BLIP",
}
"""Each model's title, by the name of its audit step. A `model` parameter is one of these keys."""


def format_estimate(estimate: MetricEstimate) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(estimate.value, *estimate.bounds)


def format_difference(estimate: MetricEstimate) -> str:
    return f"{estimate.value:+.1f} ({format_interval(estimate.bounds)})"


class Results:
    """The records in `directory`, indexed by step name."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.verdicts: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """The verdicts by model title and finding, which `record_verdict` adds to."""

    def __getitem__(self, step_name: str) -> StepRecord:
        placeholder = StepRecord(1, [], failure_reason="it has no record yet")
        return read_record(self._directory, step_name) or placeholder

    def format_not_run(self, step_name: str) -> str:
        reason = self[step_name].failure_reason or f"step `{step_name}` does not measure it"
        return f"{NOT_RUN}: {reason}"

    def record_verdict(self, model: str, finding: str, verdict: str) -> str:
        """Store `verdict` ("label" or "label: reason") for the summary; return it as Markdown."""
        label, colon, reason = verdict.partition(":")
        self.verdicts[MODEL_TITLES[model]][finding] = label
        return f"**{label}**{colon}{reason}"

    def build_finding_row(
        self,
        model: str,
        name: str,
        published: str,
        measured: MetricEstimate | None,
        classify: Callable[[MetricEstimate], str],
        step_name: str = "",
        formatter: Callable[[MetricEstimate], str] = format_estimate,
    ) -> TableRow:
        """Build the row of finding `name`. `measured` is from `step_name` (default: `model`)."""
        verdict = classify(measured) if measured else self.format_not_run(step_name or model)
        return {
            "Finding": name,
            "Paper": published,
            "Here": formatter(measured) if measured else "",
            "Sample": f"{measured.count:,}" if measured else "",
            "Verdict": self.record_verdict(model, name, verdict),
        }
