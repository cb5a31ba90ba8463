"""The 13 neural modules. Each runs on a batch of instances from any layouts and images.

An attention map holds each cell's degree of membership in a set of objects, from 0 to 1. The
fraction of an object in a cell is a separate tensor, `ImageEncoding.mass`. `and` and `or` are
therefore parameter-free fuzzy logic, and a set's size is a sum. All operations are smooth, so
Integrated Gradients needs few integration steps.

The attribute names of submodules and parameters are released weight keys, and cannot be renamed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.image_encoder import ImageEncoding

_EPSILON = 1e-10
_BIAS_GAIN = 4
"""Scales a single term, such as a bias, so that it trains as fast as a sum over many features."""
_WRONG_TYPE_LOGIT = -8.0
"""The logit of an answer of the wrong type, such as "red" from `count`."""


class ModuleInputs(NamedTuple):
    """The inputs of a batch of instances of one module."""

    images: ImageEncoding
    image_indices: Tensor
    """[instance]: the index of each instance's image in `images`."""
    texts: Tensor
    """[instance, word_width]: the attention-weighted word embeddings."""
    maps: Sequence[Tensor]
    """One attention map [instance, cell] for each input."""

    def select_images(self, values: Tensor) -> Tensor:
        """Gather `values` [image, ...] into [instance, ...]."""
        return values.index_select(0, self.image_indices)

    def count_objects(self) -> list[Tensor]:
        """Return the soft object count [instance] of each input map."""
        mass = self.select_images(self.images.mass)
        return [(mass * attention_map).sum(1) for attention_map in self.maps]

    def compute_pooling_weights(self, input_index: int) -> Tensor:
        """Return weights [instance, 1, cell] that average over the object in one input map."""
        weights = self.select_images(self.images.mass) * self.maps[input_index] + _EPSILON
        return (weights / weights.sum(1, keepdim=True))[:, None]


class Find(nn.Module):
    """Attends to the cells that match the text. As `filter`, it multiplies by its input map."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.text = _create_text_projection(config, config.module_width + 1)

    def forward(self, inputs: ModuleInputs) -> Tensor:
        query: Tensor = self.text(inputs.texts)
        features = inputs.select_images(inputs.images.features)
        matches = ((query[:, None, 1:] @ features.mT)[:, 0] + _BIAS_GAIN * query[:, :1]).sigmoid()
        return matches * inputs.maps[0] if inputs.maps else matches


class Similarity(nn.Module):
    """Computes the log-odds that two objects are equal in the attributes that the text selects.

    `relocate` and `compare` share one instance, so "same color" is learned once.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.text = _create_text_projection(config, config.attribute_size + 1)

    def forward(self, texts: Tensor, differences: Tensor) -> Tensor:
        """Map attribute `differences` [instance, pair, attribute] to log-odds [instance, pair]."""
        query: Tensor = self.text(texts)
        return _BIAS_GAIN * query[:, :1] - (query[:, None, 1:] @ differences.square().mT)[:, 0] / 4


class Relocate(nn.Module):
    """Attends to the objects related to an anchor object by direction, distance or similarity."""

    def __init__(self, config: ModelConfig, similarity: Similarity) -> None:
        super().__init__()
        self.split_sizes = [config.attribute_size, 2, 1, 1]
        self.text = _create_text_projection(config, sum(self.split_sizes))
        self.likeness = similarity

    def forward(self, inputs: ModuleInputs) -> Tensor:
        projection: Tensor = self.text(inputs.texts)
        query, direction, distance_weight, exclusion = projection.split(self.split_sizes, 1)
        attributes = inputs.select_images(inputs.images.attributes)
        positions = inputs.select_images(inputs.images.positions)
        anchor_weights = inputs.compute_pooling_weights(0)
        offsets = positions - anchor_weights @ positions
        scores = _BIAS_GAIN * direction[:, None] @ offsets.mT + query[:, None] @ attributes.mT / 8
        scores = scores[:, 0] - distance_weight * offsets.square().mean(2) / 64
        scores = scores + self.likeness(inputs.texts, attributes - anchor_weights @ attributes)
        # A text-dependent gate excludes the anchor itself. In training the anchor map is detached,
        # or `find` would learn to attenuate this module's output instead of locating the anchor.
        anchor_map = inputs.maps[0].detach() if self.training else inputs.maps[0]
        return torch.sigmoid(scores) * (1 - anchor_map * torch.sigmoid(exclusion + 3))


class And(nn.Module):
    def forward(self, inputs: ModuleInputs) -> Tensor:
        return inputs.maps[0] * inputs.maps[1]


class Or(nn.Module):
    def forward(self, inputs: ModuleInputs) -> Tensor:
        return 1 - (1 - inputs.maps[0]) * (1 - inputs.maps[1])


class BinaryModule(nn.Module):
    """The base class of the modules that answer yes or no."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        signs = [{"yes": 1.0, "no": -1.0}.get(answer, 0.0) for answer in _normalize_answers(config)]
        self.signs = nn.Buffer(torch.tensor(signs), persistent=False)
        self.bias = nn.Buffer(_WRONG_TYPE_LOGIT * (self.signs == 0), persistent=False)

    def compute_logits(self, log_odds: Tensor) -> Tensor:
        """Convert the `log_odds` [instance] of "yes" to logits [instance, answer]."""
        return self.bias + logsigmoid(log_odds[:, None] * self.signs) * self.signs.abs()


class CountPredicate(BinaryModule):
    """Tests whether a set is nonempty, or compares the object counts of two sets."""

    def __init__(self, config: ModelConfig, name: str) -> None:
        """`name` is exist, is_present, equal_to, greater_than or less_than."""
        super().__init__(config)
        self.name, self.log_sharpness = name, nn.Parameter(torch.zeros(()))

    def forward(self, inputs: ModuleInputs) -> Tensor:
        match self.name, inputs.count_objects():
            case "exist" | "is_present", [count]:
                margin = (2 * count + 1e-3).log()
            case "equal_to", [first, second]:
                margin = 0.75 - _compute_smooth_abs(first - second)
            case ("greater_than", [larger, smaller]) | ("less_than", [smaller, larger]):
                margin = larger - smaller - 0.5
        return self.compute_logits(margin * self.log_sharpness.exp())


class Compare(BinaryModule):
    """Tests whether two objects are equal in the attribute that the text selects."""

    def __init__(self, config: ModelConfig, similarity: Similarity) -> None:
        super().__init__(config)
        self.likeness = similarity

    def forward(self, inputs: ModuleInputs) -> Tensor:
        weights = inputs.compute_pooling_weights(0) - inputs.compute_pooling_weights(1)
        difference = weights @ inputs.select_images(inputs.images.attributes)
        return self.compute_logits(self.likeness(inputs.texts, difference)[:, 0])


class Count(nn.Module):
    """Scores each numeric answer by its distance from the input map's object count."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        answers = _normalize_answers(config)
        values = [float(text) if text.isdecimal() and len(text) <= 3 else -1.0 for text in answers]
        self.answer_values = nn.Buffer(torch.tensor(values), persistent=False)
        self.log_sharpness = nn.Parameter(torch.zeros(()))

    def forward(self, inputs: ModuleInputs) -> Tensor:
        (count,) = inputs.count_objects()
        is_non_numeric = self.answer_values < 0
        distances = _compute_smooth_abs(count[:, None] - self.answer_values)
        scores = (-distances * self.log_sharpness.exp()).masked_fill(is_non_numeric, -1e4)
        return scores.log_softmax(1).masked_fill(is_non_numeric, _WRONG_TYPE_LOGIT)


class Describe(nn.Module):
    """Classifies the attribute that the text selects, for the object in the input map."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.split_sizes = [config.attribute_size, config.module_width]
        self.text = _create_text_projection(config, sum(self.split_sizes))
        self.naming = nn.Linear(config.attribute_size, len(config.answers), bias=False)
        self.expecting = nn.Linear(config.module_width, len(config.answers))
        # Identity initialization gives each frequent answer its own attribute axis. Classifying
        # colors then trains the axes along which `compare` and `relocate` must separate them.
        nn.init.eye_(self.naming.weight)

    def forward(self, inputs: ModuleInputs) -> Tensor:
        pooled = inputs.compute_pooling_weights(0) @ inputs.select_images(inputs.images.attributes)
        gate, text_features = self.text(inputs.texts).split(self.split_sizes, 1)
        image_logits = self.naming(pooled[:, 0] * 2 * gate.sigmoid())
        return torch.add(image_logits, self.expecting(_BIAS_GAIN**2 * text_features))


def create_modules(config: ModelConfig) -> nn.ModuleDict:
    """Create the modules, keyed by name. `filter` has no entry: it shares the weights of `find`."""
    similarity, comparisons = Similarity(config), ("equal_to", "greater_than", "less_than")
    modules = {
        "find": Find(config),
        "relocate": Relocate(config, similarity),
        "and": And(),
        "or": Or(),
        **{name: CountPredicate(config, name) for name in ("exist", "is_present")},
        "count": Count(config),
        **{name: CountPredicate(config, name) for name in comparisons},
        "describe": Describe(config),
        "compare": Compare(config, similarity),
    }
    return nn.ModuleDict(modules)


def _create_text_projection(config: ModelConfig, output_size: int) -> nn.Linear:
    """Create the linear layer from a step's text vector to a module's `output_size` terms."""
    projection = nn.Linear(config.word_width, output_size)
    nn.init.orthogonal_(projection.weight, 2)
    nn.init.zeros_(projection.bias)
    return projection


def _normalize_answers(config: ModelConfig) -> list[str]:
    """Return `config.answers` with canonical spellings: "yes" for "Yes", and "2" for "two"."""
    classes = config.create_answer_classes()
    canonical = {
        classes.find_index(answer): answer for answer in ("yes", "no", *map(str, range(11)))
    }
    return [canonical.get(index, answer) for index, answer in enumerate(config.answers)]


def _compute_smooth_abs(values: Tensor) -> Tensor:
    """Approximate the absolute value by a function that is differentiable at 0."""
    return (values.square() + 0.25).sqrt()
