"""Released audit directories reopen, resume and serve as baselines for `--against`."""

import pytest

from askwhy import Client
from tests.released.comparison import (
    assert_superset,
    drop_changed_attacks,
    drop_removed_keys,
    read_json,
    read_json_lines,
    read_snapshot,
)
from tests.released.inspection import run_json_command

AUDITS = read_snapshot("audits")
TOLERANCE = 1e-3

pytestmark = pytest.mark.parametrize("name", AUDITS)


def assert_same_results(directory, expected_directory, select_values=drop_changed_attacks):
    expected_summary = drop_removed_keys(read_json(expected_directory / "summary.json"))
    del expected_summary["comparison"]  # It is null without --against.
    assert_superset(
        read_json(directory / "summary.json"), select_values(expected_summary), TOLERANCE
    )
    for file_name in ("failures.jsonl", "unchanged.jsonl"):
        expected_rows = read_json_lines(expected_directory / file_name)
        assert_superset(
            select_values(read_json_lines(directory / file_name)), select_values(expected_rows)
        )


def test_finished_audit_is_summarized_from_stored_records(
    cli, working_directory, released_directory, monkeypatch, name
):
    directory = working_directory / "audits" / name
    for file_name in ("summary.json", "report.html", "failures.jsonl", "unchanged.jsonl"):
        (directory / file_name).unlink()
    chunks = {path: path.read_bytes() for path in directory.glob("*/*.jsonl")}
    monkeypatch.delattr(Client, "explain")
    monkeypatch.delattr(Client, "attack")
    output = run_json_command(cli, *AUDITS[name]["command"], "--out", directory)
    assert_same_results(directory, released_directory / "audits" / name, lambda value: value)
    assert output == read_json(directory / "summary.json")
    assert {path: path.read_bytes() for path in directory.glob("*/*.jsonl")} == chunks
    assert (directory / "report.html").is_file()


def test_interrupted_audit_resumes_to_released_results(
    cli, working_directory, released_directory, name
):
    directory = working_directory / "audits" / name
    for pattern in ("summary.json", "attack/000000.jsonl", "phrases-2/*", "default-programs/*"):
        for path in directory.glob(pattern):
            path.unlink()
    run_json_command(cli, *AUDITS[name]["command"], "--out", directory)
    assert_same_results(directory, released_directory / "audits" / name)


def test_new_audit_matches_released_audit_and_gates_against_it(cli, working_directory, name):
    baseline, directory = (working_directory / "audits" / part for part in (name, "new"))
    command = *AUDITS[name]["command"], "--out", directory, "--against", baseline
    if name != "passages":  # These checkpoints were trained on the audited file.
        refusal = cli(*command)
        assert refusal.status == 2
        assert "was trained on" in refusal.err
        (working_directory / command[command.index("--model") + 1] / "training.json").unlink()
    output = run_json_command(cli, *command)
    assert_superset(output["comparison"], AUDITS[name]["comparison"], TOLERANCE)
    assert_same_results(directory, baseline)
    manifest, expected_manifest = (read_json(d / "manifest.json") for d in (directory, baseline))
    assert set(manifest.pop("known_attacks")) >= set(expected_manifest.pop("known_attacks"))
    assert_superset(manifest, expected_manifest | {"askwhy": manifest["askwhy"]})
    for path in baseline.glob("*/*.jsonl"):
        records = read_json_lines(directory / path.relative_to(baseline))
        for record, expected_record in zip(records, read_json_lines(path), strict=True):
            assert record.keys() >= expected_record.keys()
            assert record["key"] == expected_record["key"]
