"""The record that each step stores in benchmarks/results: numbers and single words only.

Records are committed, so they must contain no text of a data set.
"""

import json
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import field

from askwhy.errors import InvalidInput
from askwhy_server.audit.analyses.overstability import OverstabilityMetrics
from askwhy_server.audit.analyses.programs import ProgramMetrics
from askwhy_server.audit.statistics import Interval
from askwhy_server.storage.atomic import write_atomically
from benchmarks.reproduce.estimates import MetricEstimate


class AttackScores(msgspec.Struct, omit_defaults=True):
    count: int
    original: float
    score: float
    control: float
    gap: Interval
    """The paired 95% interval of `control - score`."""
    edited_count: int | None = field(default=None, name="edited")
    is_weakness: bool = field(default=False, name="weakness")


class StepRecord(msgspec.Struct, omit_defaults=True):
    format: Literal[1]
    commands: list[str]
    weights_digest: str = field(default="", name="weights")
    """The digest of the bundled weights, if the step uses any."""
    data_digests: dict[str, str] = field(default={}, name="data")
    failure_reason: str = field(default="", name="not_run")
    """The reason why the step has no results, or "" if it has."""
    metric: str = ""
    refused_count: int = field(default=0, name="refused")
    """The number of refused questions. An evaluation scores them 0; an audit excludes them."""
    search_count: int = 0
    """The size of the audit's selection split."""
    metrics: dict[str, MetricEstimate] = field(default={}, name="figures")
    attacks: dict[str, AttackScores] = {}
    """The attack scores by the audit's definitions."""
    paper_attacks: dict[str, AttackScores] = field(default={}, name="as_paper")
    """The attack scores by paper A's definitions."""
    overstability: OverstabilityMetrics | None = field(default=None, name="curve")
    programs: ProgramMetrics | None = None
    better_predictor: str = field(default="", name="better_guide")
    """Whether attention or attribution predicts the effect of word deletion better."""
    example_rows: list[dict[str, str]] = field(default=[], name="shown")
    """The explanation of one of this project's example questions, as table rows."""
    answer: str = ""
    outline: str = ""
    """The program or the layout that produced `answer`."""


def read_record(directory: Path, step_name: str) -> StepRecord | None:
    """Read the record of `step_name` from `directory`. Return None if there is none."""
    if not (path := directory / f"{step_name}.json").exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=StepRecord)
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{path} is not a record in format 1 ({error}); delete it") from None


def write_record(directory: Path, step_name: str, record: StepRecord) -> None:
    """Write `record` to `directory`, with floats rounded to three decimals."""
    rounded = json.loads(
        msgspec.json.encode(record), parse_float=lambda text: round(float(text), 3)
    )
    with write_atomically(directory / f"{step_name}.json") as temporary_path:
        temporary_path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", "utf-8")
