"""The messages that `askwhy audit` prints to standard error."""

import re
from pathlib import Path

import pytest

from askwhy_server.datasets import read_dataset
from askwhy_server.reporting.progress import ProgressReporter
from tests.attack import rule_based_models
from tests.tiny import PASSAGE, QUESTION


class ConstantModel(rule_based_models.FirstWord):
    def compute_logits(self, words, fact_ids):
        return 0 * words[:, 0, 2:5] - 1


@pytest.fixture
def run_audit(cli, tmp_path):
    default_data = rule_based_models.write_jsonl(
        tmp_path / "data.jsonl", rule_based_models.generate_records(30)
    )

    def run_command(name, *options, model=rule_based_models.FIRST_WORD, data=default_data):
        fast_options = ("--attack", "prefix", "--no-overstability", "--model", model)
        return cli("audit", data, "--out", tmp_path / name, *fast_options, *options)

    return run_command


def test_last_line_reports_gate_outcome(run_audit, tmp_path):
    assert "gate" not in run_audit("old").err.replace(str(tmp_path), "")
    reference = tmp_path / "old"
    same = run_audit("same", "--against", reference)
    worse = run_audit("worse", "--against", reference, model=f"{__name__}:ConstantModel")
    assert [(result.status, result.err.splitlines()[-1]) for result in (same, worse)] == [
        (0, f"The gate passed: inconclusive against {reference}."),
        (1, f"The gate failed: worse against {reference}."),
    ]


def test_keyboard_interrupt_prints_resume_hint(run_audit, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressReporter, "__call__", raise_interrupt)
        result = run_audit("out")
    assert (result.status, result.err) == (130, "Stopped. The same command resumes.\n")
    assert run_audit("out").status == 0


def test_invalid_rows_and_missing_gold_column_are_reported(run_audit, tmp_path):
    data = tmp_path / "user.csv"
    data.write_text(f"question,passage,key\n{QUESTION},{PASSAGE},Voss\n" + f",{PASSAGE},x\n" * 12)
    messages = run_audit("out", data=data, model="examples.sentence_picker:build").err.splitlines()
    assert sum("question is empty" in message for message in messages) == 10
    assert messages[10] == f"{data}: and 2 more"
    assert "must be named 'answers'" in messages[11]


def test_documented_csv_parses_to_documented_answers(tmp_path):
    (data := tmp_path / "user.csv").write_text(
        re.findall(r"```csv\n(.*?)```", Path("docs/auditing.md").read_text(), re.DOTALL)[0]
    )
    assert [example.answers for example in read_dataset(data).examples] == [
        ("Mara Voss",),
        ("1911", "in 1911"),
    ]
