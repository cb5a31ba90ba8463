import pytest
import torch

from askwhy.errors import InvalidInput
from askwhy_server.inference.backends.devices import CPU, choose_device, get_batch_limits
from askwhy_server.inference.config import ModelSettings


def choose_device_with_fake_gpus(gpu_count, **settings):
    device, _ = choose_device(
        ModelSettings(**settings), lambda index: None if index < gpu_count else "no such GPU"
    )
    return device


@pytest.mark.parametrize(
    ("gpu_count", "device", "expected_device"),
    [(0, "auto", "cpu"), (1, "auto", "cuda:0"), (1, "cpu", "cpu"), (2, "cuda:1", "cuda:1")],
)
def test_explicit_device_is_used_and_auto_prefers_a_gpu(gpu_count, device, expected_device):
    assert choose_device_with_fake_gpus(gpu_count, device=device) == torch.device(expected_device)


@pytest.mark.parametrize(
    ("gpu_count", "settings", "expected_message"),
    [
        (0, {"device": "cuda"}, "cannot run on cuda: no such GPU"),
        (1, {"device": "cuda:1"}, "cannot run on cuda:1"),
        (1, {"device": "gpu"}, "device must be auto, cpu, cuda or cuda:N"),
        (1, {"precision": "int8"}, "precision must be one of"),
        (0, {"precision": "float16"}, "float16 needs a CUDA device"),
    ],
)
def test_invalid_or_unavailable_setting_is_rejected(gpu_count, settings, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        choose_device_with_fake_gpus(gpu_count, **settings)


def test_round_width_is_larger_on_a_gpu():
    gpu_limits = get_batch_limits(torch.device("cuda"))
    assert get_batch_limits(CPU).round_width < 8 <= gpu_limits.round_width


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a GPU")
def test_cli_rejects_cuda_without_a_gpu(tiny_model, cli):
    model = tiny_model("distilbert")
    result = cli("explain", "Who?", "--passage", "Mara", "--model", model, "--device", "cuda")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert result.err.startswith("askwhy: cannot run on cuda: ")
