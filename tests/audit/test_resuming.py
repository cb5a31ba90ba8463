import signal
import subprocess
from functools import partial

import pytest

from askwhy import Client
from tests.attack import rule_based_models
from tests.processes import ASKWHY, ROOT, wait_until

ATTACK_OPTIONS = ("--attack", "phrase-search", "--attack", "reduction")


def read_files(directory):
    files = (file for file in directory.rglob("*.*") if file.is_file() and file.stem[0] != ".")
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


@pytest.fixture
def start_audit(get_address, tmp_path):
    processes = []

    def start_process(data, name, *options):
        server = get_address(rule_based_models.FIRST_WORD)
        command = [*ASKWHY, "audit", data, "--out", tmp_path / name, "--server", server, *options]
        processes.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def test_audit_killed_ten_times_matches_uninterrupted_audit(run_audit, start_audit, tmp_path):
    data, output_directory = (
        rule_based_models.write_jsonl(
            tmp_path / "more.jsonl", rule_based_models.generate_records(90)
        ),
        tmp_path / "killed",
    )

    def has_progressed(process, initial_chunk_count):
        chunk_count = len(list(output_directory.glob("*/*.jsonl")))
        return chunk_count > initial_chunk_count + 1 or process.poll() is not None

    for attempt in range(10):
        chunk_count = len(list(output_directory.glob("*/*.jsonl")))
        process = start_audit(data, "killed", *ATTACK_OPTIONS, "--shard", f"0/{1 + attempt % 2}")
        wait_until(partial(has_progressed, process, chunk_count))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    # Shard 1 runs twice, and the shard count differs from both earlier ones.
    shards = [
        start_audit(data, "killed", *ATTACK_OPTIONS, "--shard", f"{index}/3")
        for index in (0, 1, 2, 1)
    ]
    assert [shard.wait() for shard in shards] == [0] * 4
    assert read_files(output_directory) == read_files(
        run_audit("clean", *ATTACK_OPTIONS, data=data).directory
    )


def test_concurrent_shards_in_new_directory_match_single_process(
    run_audit, start_audit, data, tmp_path
):
    shards = [
        start_audit(data, "together", *ATTACK_OPTIONS, "--shard", f"{index}/3")
        for index in range(3)
    ]
    assert [shard.wait() for shard in shards] == [0] * 3
    assert read_files(tmp_path / "together") == read_files(
        run_audit("clean", *ATTACK_OPTIONS).directory
    )


def test_last_sequential_shard_writes_report(run_audit):
    results = [run_audit("out", *ATTACK_OPTIONS, "--shard", f"{index}/3") for index in (2, 0, 1)]
    assert [(result.status, result.summary["finished"]) for result in results] == [
        (0, False),
        (0, False),
        (0, True),
    ]
    assert results[-1].summary == run_audit("whole", *ATTACK_OPTIONS, "--concurrency", 4).summary


def test_finished_audit_makes_no_explain_or_attack_calls(run_audit, monkeypatch):
    first = run_audit("out", *ATTACK_OPTIONS)
    monkeypatch.delattr(Client, "attack")
    monkeypatch.delattr(Client, "explain")
    assert run_audit("out", *ATTACK_OPTIONS).summary == first.summary


def test_directory_of_different_audit_is_not_overwritten(run_audit, tmp_path):
    options = "--limit", 4, "--attack", "suffix"
    before = read_files(run_audit("out", *options).directory)
    for result, message in [
        (run_audit("out", *options, "--attack", "prefix"), "differs in --attack"),
        (
            run_audit("out", *options, "--limit", 5),
            "differs in the questions (their contexts, --limit",
        ),
        (
            run_audit("out", *options, model=rule_based_models.ROBUST_MODEL),
            "an audit of another model",
        ),
        (run_audit(".", *options), "holds other files"),
    ]:
        assert result.status == 2 and message in result.err
    assert read_files(tmp_path / "out") == before


def test_audit_stops_when_model_is_replaced(run_audit, get_address, monkeypatch):
    explain, calls = Client.explain, iter(range(1_000))
    with Client(get_address(rule_based_models.ROBUST_MODEL)) as replacement:

        def explain_with_replacement(self, *arguments, **options):
            return explain(self if next(calls) < 6 else replacement, *arguments, **options)

        monkeypatch.setattr(Client, "explain", explain_with_replacement)
        result = run_audit("out")
    assert result.status == 2 and "replaced during the audit" in result.err
    assert set(read_files(result.directory)) == {"manifest.json", "attribute-search/000000.jsonl"}


@pytest.mark.parametrize("content", ["", "{broken"])
def test_corrupt_chunk_is_reported_and_recomputed_after_deletion(run_audit, content):
    options = "--limit", 4, "--attack", "suffix"
    first = run_audit("out", *options)
    (chunk := first.directory / "attack" / "000000.jsonl").write_text(content)
    assert "000000.jsonl is damaged" in run_audit("out", *options).err
    chunk.unlink()
    assert run_audit("out", *options).summary == first.summary


@pytest.mark.parametrize("option", ["--shard=3/3", "--shard=1", "--shard=0/0", "--search=30"])
def test_invalid_option_is_rejected_before_directory_is_created(run_audit, option):
    result = run_audit("out", option)
    assert (result.status, result.directory.exists()) == (2, False)
    assert option.partition("=")[0] in result.err
