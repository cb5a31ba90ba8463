"""Layout validity, the layout policy, module semantics and the batched executor."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.image_encoder import ImageEncoding, Whitening
from askwhy_server.reference_models.dmn.layouts import (
    MODULE_NAMES,
    build_tree,
    decode_layout,
    encode_layout,
)
from askwhy_server.reference_models.dmn.modules import ModuleInputs
from askwhy_server.reference_models.dmn.network import ModularNetwork
from benchmarks.reference_models.dmn import execute_unbatched

CONFIG = ModelConfig(
    words=list("abcdefg"),
    answers=["red", "no", "3", "0", "yes", "1", "2"],
    word_width=6,
    lstm_width=8,
    module_width=8,
)


def create_random_network(seed=0, **overrides):
    torch.manual_seed(seed)
    network = ModularNetwork(replace(CONFIG, **overrides)).eval().requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(std=0.3)
    return network


def encode_random_questions(network, row_count):
    lengths = torch.randint(1, 9, (row_count, 1))
    mask = torch.arange(8) < lengths
    return network.encoder(torch.randint(1, 8, (row_count, 8)) * mask, mask)


def is_valid_layout(layout):
    try:
        return bool(build_tree(layout))
    except ValueError:
        return False


@settings(max_examples=40, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**31), max_modules=st.integers(2, 16), map_bias=st.floats(-3, 6))
def test_sampled_layouts_are_valid_and_batched_execution_matches_unbatched(
    seed, max_modules, map_bias
):
    network = create_random_network(seed, max_modules=max_modules)
    network.decoder.choice.bias[1:6] += (
        map_bias  # Favoring non-terminal modules gives larger trees.
    )
    question = encode_random_questions(network, 24)
    module_ids = network.decoder.generate_layouts(question, sample=True)
    layouts = [decode_layout(row) for row in module_ids.tolist()]
    assert all(is_valid_layout(layout) and len(layout) <= max_modules for layout in layouts)

    images = network.sight(torch.randint(256, (3, 24, 36, 3)))
    image_indices = torch.randint(3, (24,))
    texts = network.decoder(question, module_ids).texts.requires_grad_()
    output = network.executor(layouts, texts, images, image_indices)
    expected = execute_unbatched(network.executor, layouts, texts, images, image_indices)
    assert expected.isfinite().all()
    assert 0 <= output.maps.min() <= output.maps.max() <= 1
    torch.testing.assert_close(output.logits, expected, rtol=1e-3, atol=1e-3)
    gradients = (
        torch.autograd.grad(logits.sum(), texts)[0] for logits in (output.logits, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-2)


def test_policy_support_equals_set_of_valid_layouts():
    network = create_random_network(max_modules=4)
    sequences = (itertools.product(MODULE_NAMES, repeat=length) for length in range(1, 5))
    valid_layouts = filter(is_valid_layout, itertools.chain(*sequences))
    layouts = torch.tensor([[*encode_layout(layout), 0, 0][:4] for layout in valid_layouts])
    ids = torch.tensor([[1, 2, 3]]).expand(len(layouts), -1)
    logits = network.decoder(network.encoder(ids, ids > 0), layouts).logits
    log_policy = network.decoder.compute_log_policy(logits, layouts)
    probabilities = log_policy.gather(2, layouts[..., None]).sum((1, 2)).exp()
    assert probabilities.min() > 0
    assert probabilities.sum().item() == pytest.approx(1)


def test_teacher_forcing_argmax_matches_greedy_decoding():
    network = create_random_network(lstm_layers=2)
    network.decoder.choice.bias[1:6] += 1
    question = encode_random_questions(network, 16)
    layouts = network.decoder.generate_layouts(question)
    logits = network.decoder(question, layouts).logits
    assert network.decoder.compute_log_policy(logits, layouts).argmax(2).equal(layouts)


def test_build_tree_preserves_input_order_and_computes_heights():
    nodes = build_tree(("find", "relocate", "find", "filter", "less_than"))
    assert [node.inputs for node in nodes] == [(), (0,), (), (2,), (1, 3)]
    assert [node.height for node in nodes] == [0, 1, 0, 1, 2]


@pytest.mark.parametrize(
    "layout", ["", "find", "count", "find find count", "find count count", "find and exist"]
)
def test_build_tree_rejects_invalid_layout(layout):
    assert not is_valid_layout(tuple(layout.split()))


def run_module(name, *bit_strings, config=CONFIG):
    """Run module `name` on a 4-cell image of 3 objects, the last of which spans two cells."""
    module = ModularNetwork(config).executor.get_module(name)
    features, attributes, positions = (torch.zeros(1, 4, size) for size in (8, 5, 2))
    image = ImageEncoding(features, attributes, torch.tensor([[1, 1, 0.5, 0.5]]), positions, (2, 2))
    maps = [torch.tensor([[float(bit) for bit in bits]]) for bits in bit_strings]
    return module(ModuleInputs(image, torch.tensor([0]), torch.zeros(1, 6), maps))[0]


@pytest.mark.parametrize(
    ("name", "maps", "expected"),
    [
        ("count", ["0000"], "0"),
        ("count", ["0011"], "1"),
        ("count", ["1111"], "3"),
        ("exist", ["0000"], "no"),
        ("exist", ["0011"], "yes"),
        ("is_present", ["0100"], "yes"),
        ("equal_to", ["1000", "0011"], "yes"),
        ("equal_to", ["1100", "0011"], "no"),
        ("greater_than", ["1100", "0011"], "yes"),
        ("greater_than", ["1000", "0011"], "no"),
        ("less_than", ["1000", "0111"], "yes"),
        ("less_than", ["1100", "0011"], "no"),
    ],
)
def test_terminal_modules_answer_from_object_counts(name, maps, expected):
    assert CONFIG.answers[run_module(name, *maps).argmax()] == expected


@pytest.mark.parametrize("style", ["clevr", "vqa"])
def test_modules_return_answers_in_dataset_spelling(style):
    config = replace(CONFIG, answers=["Red", "No", "Yes.", "none", "One", "three"], style=style)
    calls = [("exist", "0000"), ("exist", "0011"), ("count", "0000"), ("count", "1111")]
    answers = [config.answers[run_module(*call, config=config).argmax()] for call in calls]
    assert answers == ["No", "Yes.", "none", "three"]


def test_and_computes_intersection_and_or_computes_union():
    assert run_module("and", "1100", "0110").tolist() == [0, 1, 0, 0]
    assert run_module("or", "1100", "0110").tolist() == [1, 1, 1, 0]


def test_word_attention_is_uniform_when_attention_is_disabled():
    network = create_random_network(attention=False)
    question = encode_random_questions(network, 4)
    layouts = torch.tensor([encode_layout(("find", "relocate", "find", "and", "count"))] * 4)
    weights = torch.tensor([0.25, 0.25, 0.25, 0, 0])[:, None]
    assert network.decoder(question, layouts).attention.equal(weights * question.mask[:, None])


def test_whitening_decorrelates_object_cells_and_tracks_running_statistics():
    torch.manual_seed(0)
    objects = torch.randn(4000, 2) @ torch.tensor([[3.0, 2.0], [0.0, 3.0]]) + 5
    cells = torch.cat([objects, torch.full((4000, 2), -5.0)])
    mass, whitening = (torch.arange(8000) < 4000).float(), Whitening(2)
    for _ in range(500):
        output = whitening(cells, mass)[:4000]
    torch.testing.assert_close(output.T.cov(), torch.eye(2), atol=0.11, rtol=0)
    torch.testing.assert_close(whitening.eval()(cells[:3], mass[:3]), output[:3], atol=0.01, rtol=0)
