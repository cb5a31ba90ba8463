"""Every interface warns when a model falls back to the CPU on a machine that has a GPU."""

import asyncio
import tomllib

import pytest
import torch

from askwhy import AsyncClient, DeviceWarning
from askwhy_server import local
from askwhy_server.inference.backends import devices, onnx_backend
from tests.processes import ROOT
from tests.tiny import PASSAGE, QUESTION

MODEL = "tests.fault_models:FaultFree"
EXPECTED_WARNING = "runs on the CPU although this machine has a GPU"
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without CUDA")


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_every_client_method_warns(unusable_gpu):
    async def call_async_method(address, method_name):
        async with AsyncClient(address) as async_client:
            await getattr(async_client, method_name)(QUESTION, passage=PASSAGE)

    with local(MODEL) as client:
        for method_name in ("explain", "predict", "attack"):
            with pytest.warns(DeviceWarning, match=EXPECTED_WARNING):
                getattr(client, method_name)(QUESTION, passage=PASSAGE)
            with pytest.warns(DeviceWarning, match=EXPECTED_WARNING):
                asyncio.run(call_async_method(client.address, method_name))
        with pytest.warns(DeviceWarning, match=EXPECTED_WARNING):
            list(client.explain_many([{"question": QUESTION, "passage": PASSAGE}]))
        with pytest.warns(DeviceWarning):
            assert EXPECTED_WARNING in client.describe().device_warning


@pytest.mark.filterwarnings("default::askwhy.DeviceWarning")
@pytest.mark.parametrize("command", ["explain", "attack", "doctor", "evaluate", "audit"])
def test_commands_warn_on_stderr(command, unusable_gpu, cli, tmp_path):
    arguments = [QUESTION, "--passage", PASSAGE]
    if command == "evaluate":
        arguments = [ROOT / "examples/questions.csv"]
    if command == "audit":
        arguments = [
            ROOT / "examples/questions.csv",
            "--out",
            tmp_path / "out",
            "--attack",
            "prefix",
        ]
    result = cli(command, *arguments, "--model", MODEL)
    assert f"askwhy: warning: {MODEL} {EXPECTED_WARNING}: " in result.err


def test_onnx_runtime_without_cuda_warns(unusable_gpu, onnx_export):
    with (
        local(onnx_export("distilbert"), backend="onnx") as client,
        pytest.warns(DeviceWarning, match="onnx-gpu"),
    ):
        client.describe()


def test_no_warning_when_the_cpu_is_selected_explicitly(unusable_gpu, monkeypatch):
    with local(MODEL, device="cpu") as client:
        assert not client.describe().HasField("device_warning")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with local(MODEL) as client:
        assert not client.describe().HasField("device_warning")


def test_cuda_libraries_are_preloaded_and_the_error_names_a_missing_library(monkeypatch, capsys):
    onnxruntime = onnx_backend.ort
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime, "preload_dlls", lambda: print("Failed to load libcurand.so.10")
    )
    assert "libcurand.so.10" in onnx_backend.get_cuda_error(0)
    assert "libcurand" not in capsys.readouterr().out


def test_gpu_extra_and_docker_image_provide_the_cuda_libraries():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["optional-dependencies"]["onnx-gpu"]
    assert any(
        requirement.startswith("onnxruntime-gpu[cuda,cudnn]") for requirement in requirements
    )
    gpu_stage = (ROOT / "Dockerfile").read_text().partition(" AS gpu")[2].partition("FROM ")[0]
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in gpu_stage
