"""`make reproduce`: step execution, verdicts and the rendered results page."""

import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from scipy.stats import binomtest

from benchmarks.reproduce import __main__ as entry_point
from benchmarks.reproduce import steps, verdicts
from benchmarks.reproduce.estimates import (
    MetricEstimate,
    compute_wilson_interval,
    estimate_clustered_rate,
    estimate_difference,
)
from benchmarks.reproduce.page import IMAGE_FILENAME, PAGE_FILENAME, render_files
from benchmarks.reproduce.plan import DATA_SOURCES, STEPS
from benchmarks.reproduce.records import AttackScores, StepRecord, read_record, write_record
from benchmarks.reproduce.steps import Directories, Step, run_steps
from tests.attack import rule_based_models

RESULTS = Path("benchmarks/results")
RECORDED_STEP_NAMES = [path.stem for path in RESULTS.glob("*.json")]
SCRIPT = """
import json, pathlib, sys
name, data, out = sys.argv[1:]
root = pathlib.Path(sys.argv[0]).parent
with (root / "log").open("a") as log:
    print(name, file=log)
if (root / f"fail-{name}").exists():
    sys.exit(3)
figures = {"score": {"value": float(open(data).read()), "count": 10}}
pathlib.Path(out, "figures.json").write_text(json.dumps({"format": 1, "figures": figures}))
"""


class StepHarness:
    """Creates and runs steps whose commands log their name and report their data file's number."""

    def __init__(self, root):
        self.root, self.data = root, root / "my data" / "squad" / "number"
        self.directories = Directories(root / "my data", root / "work", root / "results")
        self.data.parent.mkdir(parents=True)
        self.data.write_text("40")
        (root / "script.py").write_text(SCRIPT)

    def create_step(self, name, *commands, bundled_network=""):
        script = shlex.quote(str(self.root / "script.py"))
        lines = [
            f"python -S {script} {command} $DATA/squad/number $OUT"
            for command in commands or [name]
        ]
        return Step(name, lines, bundled_network)

    def run(self, *selected_steps, redo=()):
        (log := self.root / "log").write_text("")
        self.is_successful = run_steps(selected_steps, self.directories, redo, DATA_SOURCES)
        return log.read_text().split()

    def read_score(self, name):
        return read_record(self.directories.results, name).metrics["score"].value


@pytest.fixture
def harness(tmp_path):
    return StepHarness(tmp_path)


def test_committed_page_matches_committed_records():
    for name, text in render_files(RESULTS).items():
        assert Path("docs/reproduction", name).read_text("utf-8") == text, "run `make reproduce`"


def test_image_has_one_curve_per_audit_with_overstability():
    curves = ElementTree.parse(Path("docs/reproduction", IMAGE_FILENAME)).findall(".//{*}polygon")
    assert len(curves) == sum(
        bool(read_record(RESULTS, name).overstability) for name in RECORDED_STEP_NAMES
    )


def test_records_contain_no_paths_or_dataset_text():
    steps_by_name = {step.name: step for step in STEPS}
    for step in (steps_by_name[name] for name in RECORDED_STEP_NAMES):
        assert not re.search(r"""[\s"=]/\w""", (RESULTS / f"{step.name}.json").read_text("utf-8"))
        record = read_record(RESULTS, step.name)
        words = [*record.overstability.ranking] if record.overstability else []
        if programs := record.programs:
            words += [word for operator in programs.operators for word in operator.triggers]
            words += [
                word for program in programs.default_programs for word in program.column_names
            ]
        assert [word for word in words if len(word.split()) > 1] == []
        assert not (record.example_rows and step.data_files)


def test_missing_metric_is_reported_as_not_run_with_reason(tmp_path):
    write_record(
        tmp_path, "qanet-score", StepRecord(1, [], failure_reason="the data directory lacked it")
    )
    write_record(
        tmp_path,
        "qanet-audit",
        StepRecord(1, [], metrics={"others failed": MetricEstimate(40, 100)}),
    )
    page = render_files(tmp_path)[PAGE_FILENAME]
    assert "| F1 | 84.6 |  |  | **not run**: the data directory lacked it |" in page
    assert "| Accuracy | 33.5 |  |  | **not run**: it has no record yet |" in page
    assert "| 63.0 |  |  | **not run**: step `qanet-audit` does not measure it |" in page
    assert "| 40.0 | 40.0 (30.9 to 49.8) | 100 | **reproduced** |" in page
    assert "| QANet | reproduced | " in page


def test_page_marks_records_of_stale_weights(tmp_path):
    (step,) = (step for step in STEPS if step.name == "neural-programmer-score")
    write_record(tmp_path, step.name, StepRecord(1, list(step.commands), "earlier"))
    assert f"# {step.name}: recorded for earlier weights" in render_files(tmp_path)[PAGE_FILENAME]


def test_recorded_step_is_skipped_without_its_work_directory(harness):
    assert harness.run(harness.create_step("a")) == ["a"]
    harness.directories = Directories(
        harness.directories.data, harness.root / "elsewhere", harness.directories.results
    )
    assert harness.run(harness.create_step("a"), harness.create_step("b")) == ["b"]
    assert harness.read_score("a") == 40


def test_incomplete_step_resumes_at_failed_command(harness):
    selected_steps = harness.create_step("a", "train", "audit"), harness.create_step("b")
    (harness.root / "fail-audit").touch()
    assert harness.run(*selected_steps) == ["train", "audit", "b"]
    assert not harness.is_successful
    assert (
        read_record(harness.directories.results, "a").failure_reason
        == "command 2 ended with status 3"
    )
    (harness.root / "fail-audit").unlink()
    assert harness.run(*selected_steps) == ["audit"]
    assert harness.is_successful
    assert harness.read_score("a") == 40


def test_changed_commands_or_weights_rerun_step(harness, monkeypatch):
    monkeypatch.setattr(steps, "get_bundled_directory", lambda _: harness.root)
    (weights := harness.root / "weights.safetensors").write_text("first")
    assert harness.run(harness.create_step("a", "old", bundled_network="qanet")) == ["old"]
    assert harness.run(step := harness.create_step("a", "new", bundled_network="qanet")) == ["new"]
    assert harness.run(step) == []
    weights.write_text("second")
    assert harness.run(step) == ["new"]


def test_changed_data_is_reported_and_used_only_with_redo(harness, capsys):
    harness.run(step := harness.create_step("a"))
    harness.data.write_text("70")
    assert harness.run(step) == []
    assert "recorded, on other data; REDO=a uses yours" in capsys.readouterr().err
    assert harness.run(step, redo=["a"]) == ["a"]
    assert harness.read_score("a") == 70


def test_default_run_completes_failed_redo_and_keeps_records(harness):
    selected_steps = harness.create_step("a"), harness.create_step("b"), harness.create_step("c")
    harness.run(*selected_steps)
    (harness.root / "fail-b").touch()
    assert harness.run(*selected_steps, redo=["a", "b"]) == ["a", "b"]
    assert harness.read_score("b") == 40
    (harness.root / "fail-b").unlink()
    assert harness.run(*selected_steps) == ["b"]


def test_missing_data_is_reported_with_source_and_records_are_kept(harness, capsys):
    harness.run(harness.create_step("a"))
    harness.data.unlink()
    assert harness.run(harness.create_step("a"), harness.create_step("b"), redo=["a"]) == []
    assert harness.is_successful
    assert f"b: needs $DATA/squad/number, from {DATA_SOURCES['squad']}" in capsys.readouterr().err
    assert harness.read_score("a") == 40
    assert (
        read_record(harness.directories.results, "b").failure_reason
        == "the data directory lacked squad/number"
    )


def test_gzipped_data_file_is_accepted(harness):
    harness.data.rename(harness.data.with_suffix(".gz"))
    assert harness.run(harness.create_step("a")) == ["a"]


def _run_reproduce(harness, *options):
    directories = {
        "data": harness.directories.data,
        "work": harness.directories.work,
        "results": harness.directories.results,
    }
    paths = [f"--{name}={path}" for name, path in (directories | {"docs": harness.root}).items()]
    return CliRunner().invoke(entry_point.main, [*paths, *options])


def test_page_is_written_when_step_fails(harness, monkeypatch):
    monkeypatch.setattr(
        entry_point, "STEPS", [harness.create_step("qanet-score"), harness.create_step("roberta")]
    )
    (harness.root / "fail-roberta").touch()
    assert _run_reproduce(harness).exit_code == 1
    page = (harness.root / PAGE_FILENAME).read_text("utf-8")
    assert "| F1 | 84.6 | 40.0 (16.8 to 68.7) | 10 | **lower** |" in page
    assert "Its audit was not run: command 1 ended with status 3." in page


def test_record_with_unknown_format_is_rejected(harness):
    harness.directories.results.mkdir()
    (harness.directories.results / "blip.json").write_text('{"format": 2, "commands": []}')
    result = _run_reproduce(harness, "--only=blip")
    assert result.exit_code == 2
    assert "blip.json is not a record in format 1" in result.output


def test_real_audit_populates_record_and_page(harness):
    rule_based_models.write_jsonl(
        harness.data.with_name("user.jsonl"), rule_based_models.generate_records(12)
    )
    command = f"askwhy audit $DATA/squad/user.jsonl --model {rule_based_models.FIRST_WORD}"
    step = Step(
        "distilbert",
        [f"{command} --out $OUT/audit --search 4 --attack prefix --json > $OUT/printed"],
    )
    harness.run(step)
    expected = json.loads((harness.directories.get_output_directory(step) / "printed").read_text())[
        "attacks"
    ]["prefix"]
    actual = read_record(harness.directories.results, step.name).attacks["prefix"]
    assert actual.count == 8
    assert (actual.score, actual.control, *actual.gap) == pytest.approx(
        (expected["score"], expected["control_score"], *expected["interval"]), abs=1e-3
    )
    files = render_files(harness.directories.results)
    assert f"| `prefix` | 8 | {actual.original:.1f} to {actual.score:.1f} |" in files[PAGE_FILENAME]
    assert "DistilBERT, 8 questions" in files[IMAGE_FILENAME]


@pytest.mark.parametrize(("success_count", "count"), [(0, 7), (7, 7), (947, 2831)])
def test_wilson_interval_matches_scipy(success_count, count):
    low, high = binomtest(success_count, count).proportion_ci(method="wilson")
    assert compute_wilson_interval(100 * success_count / count, count) == pytest.approx(
        (100 * low, 100 * high), abs=1e-9
    )


def test_perfectly_correlated_cluster_counts_as_one_sample():
    estimate = estimate_clustered_rate([[True] * 4] * 3 + [[False] * 4] * 7)
    assert (estimate.value, estimate.count) == (30, 40)
    assert estimate.bounds == pytest.approx(compute_wilson_interval(30, 10))


def test_difference_interval_matches_newcombe_example():
    estimate = estimate_difference(
        MetricEstimate(100 * 56 / 70, 70), MetricEstimate(100 * 48 / 80, 80)
    )
    assert (estimate.value, *estimate.bounds) == pytest.approx((20, 5.24, 33.39), abs=0.01)


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((35, 45), "reproduced"),
        ((41, 45), "higher"),
        ((5, 39), "lower"),
        ((25, 50), "inconclusive"),
    ],
)
def test_score_verdict_depends_on_interval(interval, expected):
    assert verdicts.classify_score(40, interval) == expected


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((5, 15), "reproduced"),
        ((11, 15), "stronger"),
        ((1, 9), "weaker"),
        ((-2, 9), "not reproduced"),
        ((-2, 15), "inconclusive"),
    ],
)
def test_effect_size_is_classified_only_if_significant(interval, expected):
    assert verdicts.classify_effect(10, interval) == expected


@pytest.mark.parametrize(
    ("score", "control", "gap", "expected"),
    [
        (40, 75, (30, 40), "reproduced"),
        (10, 75, (60, 70), "stronger"),
        (65, 75, (7, 13), "weaker"),
        (40, 41, (-2, 4), "not reproduced"),  # The control causes the same drop.
        (40, 55, (-5, 35), "inconclusive"),
    ],
)
def test_attack_verdict_uses_relative_drop_and_control(score, control, gap, expected):
    assert (
        verdicts.classify_attack(40, 20, 36, AttackScores(500, 80, score, control, gap)) == expected
    )


def test_small_ranking_sample_cannot_refute_overstability():
    assert verdicts.classify_overstability((5, 20), ranking_sample_size=450) == "not reproduced"
    assert verdicts.classify_overstability((5, 20), ranking_sample_size=6) == "inconclusive"
    assert verdicts.classify_overstability((55, 90), ranking_sample_size=6) == "reproduced"


def test_ablation_is_inconclusive_without_gain_over_question_only_model():
    assert verdicts.classify_ablation(10, (-1, 2), image_gain=(30, 40)) == "not reproduced"
    assert verdicts.classify_ablation(10, (-1, 2), image_gain=(-3, 1)) == "inconclusive"
