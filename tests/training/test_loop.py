import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from askwhy import InvalidInput
from askwhy_server.reference_models import NETWORKS, find_checkpoint
from askwhy_server.reference_models.training import resolve_settings, train_network
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training import run_directory
from askwhy_server.training.settings import serialize_settings
from askwhy_server.training.task import TrainingJob
from askwhy_server.training.weights import load_weights
from tests.training import linear_task
from tests.training.linear_task import Settings


@pytest.fixture(autouse=True)
def register_linear_task(monkeypatch):
    monkeypatch.setitem(NETWORKS, "line", "line")
    monkeypatch.setitem(sys.modules, linear_task.MODULE, linear_task)


@pytest.fixture
def data_path(tmp_path):
    # Batches of 5, 5, 5 and 1: two processes get unequal shards, and once an empty one.
    np.savetxt(path := tmp_path / "x.txt", np.linspace(-1, 1, 16))
    return path


def train_linear_model(
    data_path, out, seed=0, on_step=lambda _: None, precision="auto", **settings
):
    job = TrainingJob(data_path, out, seed=seed)
    return train_network("line", job, Settings(**settings), "cpu", precision, on_step)


def read_scalar_weights(directory):
    return {
        name: weight.item() for name, weight in load_file(directory / "weights.safetensors").items()
    }


def create_crash_callback(step):
    def raise_at_step(record):
        if record.step == step:
            raise MemoryError

    return raise_at_step


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_training_converges_and_records_history(data_path, tmp_path, precision):
    record = train_linear_model(data_path, tmp_path / "run", precision=precision)
    weights = read_scalar_weights(tmp_path / "run")
    assert (weights["line.weight"], weights["line.bias"]) == pytest.approx((3, 1), abs=0.02)
    assert [entry["step"] for entry in record.history] == [100, 200, 300]
    assert record.history[-1]["dev"] == {"slope": weights["line.weight"]}
    assert Checkpoint.open(tmp_path / "run").config == {"inputs": 1}
    assert not (tmp_path / "run" / run_directory.STATE_FILENAME).exists()


def test_seed_determines_weights(data_path, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        train_linear_model(data_path, tmp_path / name, seed, steps=20, noisy=True)
    assert (
        read_scalar_weights(tmp_path / "a")
        == read_scalar_weights(tmp_path / "b")
        != read_scalar_weights(tmp_path / "c")
    )


def test_crashed_run_resumes_from_last_checkpoint_to_identical_weights(data_path, tmp_path):
    train_linear_model(data_path, tmp_path / "uninterrupted", steps=30, noisy=True)
    with pytest.raises(MemoryError):
        train_linear_model(
            data_path, tmp_path / "resumed", on_step=create_crash_callback(15), steps=30, noisy=True
        )
    steps = []
    train_linear_model(
        data_path,
        tmp_path / "resumed",
        on_step=lambda record: steps.append(record.step),
        steps=30,
        noisy=True,
    )
    assert steps == list(range(11, 31))
    assert read_scalar_weights(tmp_path / "resumed") == read_scalar_weights(
        tmp_path / "uninterrupted"
    )


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_after_current_step(
    data_path, tmp_path, monkeypatch, signal_number
):
    train_linear_model(data_path, tmp_path / "uninterrupted", steps=30, noisy=True)
    monkeypatch.setenv("TEST_SIGNAL_STEP", "6")
    monkeypatch.setenv("TEST_SIGNAL_NUMBER", str(int(signal_number)))
    stopped = train_linear_model(data_path, tmp_path / "resumed", steps=30, noisy=True)
    assert (stopped.step, stopped.is_finished) == (7, False)
    assert train_linear_model(data_path, tmp_path / "resumed", steps=30, noisy=True).is_finished
    assert read_scalar_weights(tmp_path / "resumed") == read_scalar_weights(
        tmp_path / "uninterrupted"
    )


def test_finished_run_is_not_retrained(data_path, tmp_path):
    first = train_linear_model(data_path, tmp_path / "run", steps=5)
    job = TrainingJob(data_path, tmp_path / "run", log=(messages := []).append)
    second = train_network("line", job, Settings(steps=5), on_step=create_crash_callback(1))
    assert serialize_settings(second) == serialize_settings(first)
    assert messages == [
        f"The run in {job.output_directory} had already finished; to train again, give a new --out"
    ]


@pytest.mark.parametrize("file", ["network.json", "weights.safetensors"])
def test_finished_run_with_missing_model_file_is_rejected(data_path, tmp_path, file):
    train_linear_model(data_path, tmp_path / "run", steps=1)
    (tmp_path / "run" / file).unlink()
    with pytest.raises(InvalidInput, match=file):
        train_linear_model(data_path, tmp_path / "run", steps=1)


def test_only_temporary_files_of_the_run_are_removed(data_path, tmp_path):
    (out := tmp_path / "run").mkdir()
    for name in (".resume.safetensors.5e37.draft", ".notes.txt.5e37.draft"):
        (out / name).write_text("partial")
    train_linear_model(data_path, out, steps=1)
    assert [path.name for path in out.glob("*.draft")] == [".notes.txt.5e37.draft"]


@pytest.mark.parametrize(
    ("source", "expected"), [("/home/mara/resnet", "resnet"), ("maker/resnet", "maker/resnet")]
)
def test_record_omits_local_directories(data_path, tmp_path, source, expected):
    train_linear_model(
        data_path, tmp_path / "run", steps=1, source=source, vectors_path=Path("home/glove.txt")
    )
    text = (tmp_path / "run" / run_directory.RECORD_FILENAME).read_text()
    assert json.loads(text)["run"]["source"] == expected
    assert json.loads(text)["run"]["vectors"] == "glove.txt"
    assert str(tmp_path) not in text


def test_directory_of_different_run_is_rejected_and_unmodified(data_path, tmp_path):
    train_linear_model(data_path, out := tmp_path / "run", steps=5)
    original_weights = read_scalar_weights(out)
    with pytest.raises(InvalidInput, match=r"with rate 0\.1, not 0\.2"):
        train_linear_model(data_path, out, steps=5, learning_rate=0.2)
    with pytest.raises(InvalidInput, match="with seed 0, not 1"):
        train_linear_model(data_path, out, 1, steps=5)
    with pytest.raises(InvalidInput, match="a checkpoint of line, not of qanet"):
        train_network("qanet", TrainingJob(data_path, out), Settings())
    data_path.write_text("1\n2\n")
    with pytest.raises(InvalidInput, match="with data digest"):
        train_linear_model(data_path, out, steps=5)
    (out / run_directory.RECORD_FILENAME).unlink()
    with pytest.raises(InvalidInput, match=r"would overwrite .* model"):
        train_linear_model(data_path, out, steps=5)
    assert read_scalar_weights(out) == original_weights


def test_locked_run_directory_is_rejected(data_path, tmp_path):
    with (
        run_directory.acquire_lock(tmp_path / "run"),
        pytest.raises(InvalidInput, match="another `askwhy"),
    ):
        train_linear_model(data_path, tmp_path / "run")


def test_diverged_weights_are_not_saved(data_path, tmp_path):
    data_path.write_text("1\nnan\n")
    with pytest.raises(InvalidInput, match="diverged"):
        train_linear_model(data_path, tmp_path / "run", steps=3)
    assert not (tmp_path / "run" / "weights.safetensors").exists()


def test_overrides_are_parsed_and_validated_by_type():
    overrides = ["steps=7", "noisy=true", "rate=1e-3"]
    assert resolve_settings("line", "small", overrides) == Settings(7, 0.001, True)
    for override, cause in (
        ("stepz=7", "one of steps, rate, noisy"),
        ("steps", "give NAME=VALUE"),
        ("steps=many", "`steps`"),
        ("steps=0", ">= 1"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            resolve_settings("line", "small", [override])
    with pytest.raises(InvalidInput, match="no preset 'huge'; use small"):
        resolve_settings("line", "huge", [])


@pytest.mark.parametrize(
    ("file", "corrupt", "cause"),
    [
        (
            "network.json",
            lambda content: content.replace(b'"format":1', b'"format":9'),
            "format 9.*upgrade",
        ),
        ("network.json", lambda _: b'{"format":2,"network":{}}', "format 2.*upgrade"),
        (
            "network.json",
            lambda content: content.replace(b'"line"', b'"other"'),
            "unknown network 'other'",
        ),
        ("network.json", lambda content: content[:-3], "damaged .network.json"),
        ("weights.safetensors", lambda content: content[:-3], "damaged .weights.safetensors"),
        (
            "weights.safetensors",
            lambda content: content.replace(b"unused", b"unseen"),
            "do not match the configuration",
        ),
    ],
)
def test_invalid_checkpoint_error_names_the_cause(data_path, tmp_path, file, corrupt, cause):
    train_linear_model(data_path, out := tmp_path / "run", steps=1)
    network = linear_task.LinearTask(TrainingJob(data_path, out), Settings()).network
    (out / file).write_bytes(corrupt((out / file).read_bytes()))
    with pytest.raises(InvalidInput, match=cause):
        load_weights(find_checkpoint(str(out)), network)


def run_with_torchrun(*arguments):
    launch = ["torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", *launch, "-m", "tests.training.linear_task"]
    command += ["train", "line"]
    return subprocess.run(
        [*command, *map(str, arguments), "--device", "cpu", "--json"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )


def test_two_processes_resume_single_process_run_to_same_weights(data_path, tmp_path):
    train_linear_model(data_path, tmp_path / "one", steps=30)
    with pytest.raises(MemoryError):
        train_linear_model(data_path, tmp_path / "two", on_step=create_crash_callback(15), steps=30)
    process = run_with_torchrun(
        data_path, "--out", tmp_path / "two", "--set", "steps=30", "--seed", 0
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Resuming at step 10") == 1
    assert process.stderr.count("Gloo threads at exit: 0") == 2  # A live thread can abort Python.
    output = json.loads(process.stdout)
    assert (output["step"], output["history"][-1]["training"]["undefined"]) == (30, None)
    assert read_scalar_weights(tmp_path / "two") == pytest.approx(
        read_scalar_weights(tmp_path / "one"), abs=1e-5
    )


def test_input_error_ends_all_processes_and_is_reported_once(data_path, tmp_path):
    data_path.write_text("?")
    process = run_with_torchrun(data_path, "--out", tmp_path / "run")
    assert process.returncode != 0
    assert process.stderr.count("contains a question mark") == 1
    assert json.loads(process.stdout) == {"error": f"{data_path} contains a question mark"}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_training_converges_on_gpu_in_mixed_precision(data_path, tmp_path):
    train_network("line", TrainingJob(data_path, tmp_path / "run"), Settings(), "cuda")
    assert read_scalar_weights(tmp_path / "run")["line.weight"] == pytest.approx(3, abs=0.05)
