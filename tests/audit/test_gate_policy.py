"""`--max-drop`, `--min-score` and `--junit`."""

import itertools
import math
import shlex
import shutil
from pathlib import Path
from string import Template
from xml.etree import ElementTree

import pytest
import yaml
from scipy.stats import multinomial

import askwhy_server
from askwhy import InvalidInput
from askwhy_server.audit.gate_policy import GatePolicy
from askwhy_server.audit.regression_gate import Comparison, _PairedScores, _Score
from tests.attack import rule_based_models
from tests.attack.rule_based_models import ROBUST_MODEL
from tests.processes import ROOT

FAST_OPTIONS = ("--attack", "stop-words", "--no-overstability", "--search", 0)


class FailsOnBakers(rule_based_models.RobustModel):
    def answers(self, passage):
        return ["unknown"] * 4 if "baker" in passage else super().answers(passage)


class RefusesBakers(rule_based_models.RobustModel):
    def tokenize(self, question):
        if "baker" in question:
            raise InvalidInput("question is not understood")
        return super().tokenize(question)


def apply_policy(differences, max_drop, hidden_count=0):
    scores = _PairedScores()
    for index, difference in enumerate(differences):
        scores.add(_Score(difference <= 0), _Score(difference >= 0), index)
    for index in range(hidden_count):
        scores.add(_Score(1), _Score(1, is_known=False), -1 - index)
    measure = scores.compute_difference(0.95, False, max_drop or 0, len(differences))
    comparison = Comparison(measure.verdict, "", False, measure.count, 1, {"original": measure}, [])
    return GatePolicy(max_drop).evaluate_audit(comparison, (50, 50), is_covered=True)


def read_cases(path):
    suite = ElementTree.parse(path).getroot().find("testsuite")
    cases = {case.get("name"): case[0].tag for case in suite}
    counts = [int(suite.get(name)) for name in ("failures", "errors", "skipped")]
    assert counts == [[*cases.values()].count(tag) for tag in ("failure", "error", "skipped")]
    assert int(suite.get("tests")) == len(cases)
    return cases


@pytest.mark.parametrize(
    ("loss_count", "count", "max_drop", "expected"),
    [
        (2, 20, None, "passed"),
        (2, 20, 5, "inconclusive"),
        (2, 20, 30, "passed"),
        (20, 1000, None, "failed"),
        (20, 1000, 5, "passed"),
        (20, 1000, 2.5, "inconclusive"),
        (20, 1000, 1, "failed"),
        (0, 1000, 0, "inconclusive"),
    ],
)
def test_outcome_depends_on_interval_and_tolerance(loss_count, count, max_drop, expected):
    differences = [-1] * loss_count + [0] * (count - loss_count)
    assert apply_policy(differences, max_drop).outcome == expected


@pytest.mark.parametrize("count", [15, 30, 60])
def test_exact_probability_that_model_at_max_drop_passes_is_under_five_percent(count):
    probability = 0
    for losses, gains in itertools.product(range(count // 4), range(count // 3)):
        differences = [-1] * losses + [1] * gains + [0] * (count - losses - gains)
        if apply_policy(differences, 10).outcome == "passed":
            counts = losses, gains, count - losses - gains
            probability += multinomial.pmf(counts, count, [0.15, 0.05, 0.8])
    assert 0 < probability < 0.05


def test_missing_answers_that_could_hide_loss_do_not_pass():
    assert apply_policy([0] * 200, 3).outcome == "passed"
    assert apply_policy([0] * 200, 3, hidden_count=3).outcome == "no verdict"


@pytest.mark.parametrize(("max_drop", "expected"), [(15, "passed"), (4, "failed")])
def test_suggested_number_of_similar_questions_settles_gate(max_drop, expected):
    differences = [-1] * 3 + [1] + [0] * 21
    gate = apply_policy(differences, max_drop)
    copy_count = 1 + math.ceil(gate.more_questions / len(differences))
    assert gate.outcome == "inconclusive"
    assert apply_policy(differences * copy_count, max_drop).outcome == expected
    assert apply_policy(differences * (copy_count // 3), max_drop).outcome == "inconclusive"


def test_max_drop_stops_model_that_default_gate_passes(run_audit, tmp_path):
    reference = run_audit("reference", *FAST_OPTIONS, model=ROBUST_MODEL).directory
    junit = tmp_path / "results/junit.xml"

    def run_gate(*options):
        options = *FAST_OPTIONS, "--against", reference, "--junit", junit, *options
        return run_audit("candidate", *options, model=f"{__name__}:FailsOnBakers")

    default = run_gate()
    assert (default.status, default.summary["original"]) == (0, pytest.approx(100 * 26 / 30))
    assert "may be up to 27.4 points lower" in (default.directory / "report.html").read_text()
    assert set(read_cases(junit).values()) == {"system-out"}
    strict = run_gate("--max-drop", 5)
    assert (strict.status, strict.summary["gate"]["outcome"]) == (1, "inconclusive")
    assert strict.err.endswith("a loss of more than 5 points cannot be ruled out.\n")
    assert strict.summary["gate"]["more_questions"] > 30
    assert "more questions in both audits" in (strict.directory / "summary.md").read_text()
    assert read_cases(junit)["original"] == "failure"
    assert run_gate("--max-drop", 40).status == 0
    options = *FAST_OPTIONS, "--against", reference, "--max-drop", 0
    assert run_audit("reference", *options, model=ROBUST_MODEL).status == 0


def test_questions_that_share_context_count_less(run_audit, tmp_path):
    rows = list(rule_based_models.generate_records(30))
    copies = [row | {"question": row["question"] + "?" * n} for row in rows for n in range(3)]
    data = rule_based_models.write_jsonl(tmp_path / "shared.jsonl", copies)
    reference = run_audit("reference", *FAST_OPTIONS, model=ROBUST_MODEL, data=data).directory
    options = *FAST_OPTIONS, "--against", reference
    result = run_audit("candidate", *options, model=f"{__name__}:FailsOnBakers", data=data)
    measure = result.summary["comparison"]["measures"]["original"]
    assert (measure["count"], measure["contexts"], measure["verdict"]) == (90, 30, "inconclusive")
    assert apply_policy([-1] * 12 + [0] * 78, None).outcome == "failed"


def test_min_score_needs_no_reference_and_counts_refusals_as_wrong(run_audit, tmp_path):
    def run_gate(*options):
        options = *FAST_OPTIONS, "--junit", tmp_path / "junit.xml", *options
        result = run_audit("out", *options, model=f"{__name__}:RefusesBakers")
        return result.status, read_cases(tmp_path / "junit.xml")

    assert run_gate() == (0, {"coverage": "system-out", "gate": "skipped"})
    assert run_gate("--min-score", 90) == (1, {"min-score": "failure", "coverage": "system-out"})
    assert run_gate("--min-score", 100 * 26 / 30)[0] == 0


def test_failed_questions_that_decide_min_score_give_no_verdict():
    gates = (GatePolicy(None, floor).evaluate_audit(None, (78, 82), True) for floor in (78, 80, 83))
    assert [gate.outcome for gate in gates] == ["passed", "no verdict", "failed"]


@pytest.mark.parametrize(
    ("arguments", "gold", "message"),
    [
        ({"max_drop": 2}, True, "needs --against"),
        ({"max_drop": -1}, True, "--max-drop is -1"),
        ({"min_score": math.nan}, True, "--min-score is nan"),
        ({"min_score": "80"}, True, "--min-score is '80'"),
        ({"min_score": 80}, False, "needs gold answers"),
        ({"junit": "."}, True, "is a directory"),
    ],
)
def test_invalid_policy_is_rejected_before_audit_starts(tmp_path, arguments, gold, message):
    rows = rule_based_models.generate_records(3, gold)
    data = rule_based_models.write_jsonl(tmp_path / "data.jsonl", rows)
    with pytest.raises(InvalidInput, match=message):
        askwhy_server.run_audit(data, tmp_path / "out", model=ROBUST_MODEL, **arguments)
    assert not (tmp_path / "out").exists()


def test_commands_of_example_workflow_pass_equal_model_and_fail_worse_one(
    cli, data, tmp_path, monkeypatch
):
    workflow = yaml.safe_load((ROOT / "examples/gate-workflow.yml").read_text())
    commands = [step["run"] for step in workflow["jobs"]["gate"]["steps"] if "run" in step]
    monkeypatch.chdir(tmp_path)

    def run_workflow(candidate):
        shutil.rmtree("audit-candidate", ignore_errors=True)
        values = dict(zip(workflow["env"], (data, ROBUST_MODEL, candidate), strict=True))
        arguments = (shlex.split(Template(text).substitute(values)) for text in commands[1:3])
        return [cli(*words[1:], *FAST_OPTIONS).status for words in arguments]

    assert run_workflow(ROBUST_MODEL) == [0, 0]
    assert run_workflow(f"{__name__}:FailsOnBakers") == [0, 1]
    assert read_cases("audit-candidate/junit.xml")["original"] == "failure"
    assert Path(shlex.split(commands[3])[1]).read_text().startswith("## The gate did not pass")
