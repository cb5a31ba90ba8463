"""A run directory that the first release wrote can be reread, resumed and compared with."""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from askwhy import Client
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from benchmarks.reproduce import comparison
from tests.released.comparison import assert_superset, drop_changed_attacks

RELEASED = Path(__file__).with_name("released")
SUMMARY = json.loads((RELEASED / "audit/summary.json").read_text())


@pytest.fixture(scope="module")
def server_address():
    model = ModelSettings("tests.audit.released.model:Lookup", device="cpu")
    with serve_in_background(ServerSettings(model=model)) as running_server:
        yield running_server.address


@pytest.fixture
def stored_directory(tmp_path):
    return shutil.copytree(RELEASED / "audit", tmp_path / "old")


@pytest.fixture
def run_stored_audit(cli, server_address):
    def run_command(output_directory, *options):
        data = RELEASED / "questions.csv"
        result = cli(
            "audit", data, "--out", output_directory, "--server", server_address, "--json", *options
        )
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run_command


def test_report_is_regenerated_with_every_stored_metric(
    run_stored_audit, stored_directory, monkeypatch
):
    monkeypatch.delattr(Client, "attack")
    monkeypatch.delattr(Client, "explain")
    monkeypatch.setattr("askwhy_server.audit.runner.version", lambda name: "9.0")
    summary = run_stored_audit(stored_directory)
    paper = CliRunner().invoke(comparison.main, [str(stored_directory)]).stdout
    assert_superset(summary | {"paper": json.loads(paper)}, SUMMARY)
    assert "paper" not in summary


def test_audit_resumes_with_its_original_attacks(run_stored_audit, stored_directory):
    for name in ("summary.json", "attack/000001.jsonl", "attribute-scored/000001.jsonl"):
        (stored_directory / name).unlink()
    summary = run_stored_audit(stored_directory)
    assert (list(summary["attacks"]), summary["count"]) == (list(SUMMARY["attacks"]), 6)
    assert_superset(summary["attacks"], drop_changed_attacks(SUMMARY["attacks"]))
    assert_superset(summary["overstability"], SUMMARY["overstability"])


def test_stored_audit_serves_as_gate_reference(run_stored_audit, stored_directory, tmp_path):
    summary = run_stored_audit(tmp_path / "new", "--against", stored_directory)
    result = summary["comparison"]
    assert (result["count"], result["same_model"]) == (6, True)
    assert list(result["measures"]) == ["original", *SUMMARY["attacks"]]
    row_order = summary["attacks"]["row-order"]  # The model raises if the columns are shuffled.
    assert (row_order["weakness"], row_order["control_score"]) == (False, None)
