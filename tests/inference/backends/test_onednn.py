import copy
import platform
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from askwhy_server.inference.adapters import custom
from askwhy_server.inference.backends import onednn
from askwhy_server.inference.backends.devices import CPU
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.backend_factory import BackendSelection, create_backend

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="prepacking needs x86 Linux"
)


def build_network():
    return nn.Sequential(nn.Linear(300, 700), nn.Tanh(), nn.Linear(700, 260)).requires_grad_(False)


@pytest.fixture
def weights_path(tmp_path):
    return tmp_path / "weights.safetensors"


@pytest.fixture
def reference_network():
    torch.manual_seed(0)
    return build_network()


@pytest.fixture
def mapped_network(reference_network, weights_path):
    """A copy of `reference_network` whose weights are memory-mapped from `weights_path`."""
    save_file(reference_network.state_dict(), weights_path)
    network = build_network()
    network.load_state_dict(load_file(weights_path), assign=True)
    return network


def assert_outputs_and_gradients_close(network, reference_network):
    inputs = torch.randn(2, 9, 300, requires_grad=True)
    actual, expected = (
        (outputs, *torch.autograd.grad(outputs.square().sum(), inputs))
        for outputs in (network(inputs), reference_network(inputs))
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_prepacking_preserves_results_and_releases_file_pages(
    mapped_network, reference_network, weights_path
):
    assert_outputs_and_gradients_close(mapped_network, reference_network)
    onednn.use_onednn(mapped_network)
    assert mapped_network[0].packed and mapped_network[2].packed
    mappings = psutil.Process().memory_maps()
    assert [mapping.rss for mapping in mappings if mapping.path == str(weights_path)] == [0]
    assert_outputs_and_gradients_close(mapped_network, reference_network)
    expected_weights = reference_network.state_dict()
    torch.testing.assert_close(mapped_network.state_dict(), expected_weights, atol=0, rtol=0)


def test_network_over_the_size_limit_is_not_prepacked(
    mapped_network, reference_network, monkeypatch
):
    monkeypatch.setattr(onednn, "PACKED_BYTES", 2 * mapped_network[2].weight.nbytes)
    onednn.use_onednn(mapped_network)
    assert not mapped_network[2].packed and not mapped_network[0].packed
    assert_outputs_and_gradients_close(mapped_network, reference_network)


@pytest.mark.parametrize("prepack_first", [False, True])
def test_in_place_update_of_mapped_weights_takes_effect(
    mapped_network, reference_network, prepack_first
):
    if prepack_first:
        onednn.use_onednn(mapped_network)
    for network in (mapped_network, reference_network):
        network[0].weight.mul_(2)
    if not prepack_first:
        onednn.use_onednn(mapped_network)
    assert_outputs_and_gradients_close(mapped_network, reference_network)


def test_prepacked_network_can_be_copied_and_trained(mapped_network, reference_network):
    onednn.use_onednn(mapped_network)
    assert_outputs_and_gradients_close(copy.deepcopy(mapped_network), reference_network)
    inputs = torch.randn(4, 300)
    for network in (mapped_network, reference_network):
        network.requires_grad_()(inputs).sum().backward()
    torch.testing.assert_close(mapped_network[0].weight.grad, reference_network[0].weight.grad)


def test_prepacked_network_supports_bias_only_training(mapped_network, reference_network):
    onednn.use_onednn(mapped_network)
    inputs = torch.randn(4, 300)
    for network in (mapped_network, reference_network):
        network[0].bias.requires_grad_()
        network(inputs).sum().backward()
    torch.testing.assert_close(mapped_network[0].bias.grad, reference_network[0].bias.grad)


def test_weights_in_memory_or_of_a_deleted_file_are_prepacked_and_kept(
    mapped_network, reference_network, weights_path
):
    weights_path.unlink()
    for network in (mapped_network, copy.deepcopy(reference_network)):
        onednn.use_onednn(network)
        assert network[0].packed
        assert_outputs_and_gradients_close(network, reference_network)
        assert network[0].weight.equal(reference_network[0].weight)


def test_bfloat16_changes_only_a_backward_pass_that_allows_it(mapped_network, reference_network):
    onednn.use_onednn(mapped_network, bfloat16=True)
    assert_outputs_and_gradients_close(mapped_network, reference_network)
    inputs = torch.randn(9, 300, requires_grad=True)
    exact_outputs = mapped_network(inputs)
    with onednn.allow_rounded_backward(True):
        outputs = mapped_network(inputs)
    actual, expected = (torch.autograd.grad(y.sum(), inputs)[0] for y in (outputs, exact_outputs))
    assert outputs.equal(exact_outputs)
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.01


def test_custom_network_reflects_weight_updates_through_data(
    mapped_network, reference_network, monkeypatch
):
    monkeypatch.setattr(custom, "_call_factory", lambda _: mapped_network)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    mapped_network.kind, mapped_network.pad_id = "passage", 0
    adapter = custom.CustomAdapter("module:build")
    create_backend("model", adapter, ModelSettings(), BackendSelection(CPU, None))
    assert isinstance(mapped_network[0], onednn.OneDnnLinear)
    for network in (mapped_network, reference_network):
        network[0].weight.data += 0.01  # Like a LoRA merge, this does not increment `_version`.
    assert_outputs_and_gradients_close(mapped_network, reference_network)
