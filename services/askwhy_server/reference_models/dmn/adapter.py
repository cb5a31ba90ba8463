"""Serves a Dynamic Modular Network. A target is an answer class, followed by the layout's ids."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import Choice, Prediction, Target
from askwhy.v1.types_pb2 import CHOICE_KIND_MODULE, CONTEXT_KIND_IMAGE, AttentionMap
from askwhy_server.context.base import BaseContext
from askwhy_server.inference.adapters.base import (
    INVALID_TARGET,
    Adapter,
    ImageInputs,
    PreprocessedImage,
    TokenizedQuery,
    build_vocabulary_features,
    to_tensors,
)
from askwhy_server.inference.adapters.classification import ClassTarget
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.devices import SMALL_NETWORK_LIMITS
from askwhy_server.inference.batch import Array, Batch, Operation, Row, SharedContext, split_rows
from askwhy_server.inference.network import Network
from askwhy_server.reference_models.dmn import layouts
from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.image_encoder import ImageEncoding
from askwhy_server.reference_models.dmn.network import ModularNetwork
from askwhy_server.reference_models.dmn.parser import parse_layout
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.reference_models.vocabulary import PAD_ID
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.weights import load_weights

# The modules' activations for this many pixels need about as much memory as one question token.
_PIXELS_PER_TOKEN = 40**2


class QuestionInputs(NamedTuple):
    ids: Tensor
    mask: Tensor
    module_ids: Tensor
    """[row, step]: the layout. With zero steps, the policy generates it."""


type QuestionBatch = Batch[QuestionInputs, ClassTarget, ImageEncoding | None]


class ModularGraphs(Network):
    """The graphs that a backend runs. All rows of a batch share one image."""

    def __init__(self, network: ModularNetwork) -> None:
        super().__init__()
        self.network = network

    def encode_image(self, inputs: ImageInputs) -> tuple[ImageEncoding]:
        backbone, pixels = self.network.backbone, inputs.pixels
        return (self.network.sight(backbone(pixels) if backbone else pixels),)

    def trace_execution(self, batch: QuestionBatch) -> tuple[Tensor, ...]:
        """Return the answers' log probabilities [row, answer], and a trace if there are modules.

        The trace is the modules' log probabilities [row, step], their ids [row, step], their word
        attention [row, step, token] and their attention maps [row, step, height, width].
        """
        network, (ids, mask, module_ids), image = self.network, batch.inputs, batch.shared
        question = network.encoder(ids, mask, batch.alphas)
        if image is None:
            return (network.compute_prior_logits(question).log_softmax(1),)
        if not module_ids.numel():
            module_ids = network.decoder.generate_layouts(question)
        image_indices = torch.zeros_like(module_ids[:, 0])
        decoded, output = network.execute_layouts(question, module_ids, image, image_indices)
        if network.config.parser:  # The parser is deterministic: each module has probability 1.
            module_log_probs = torch.zeros_like(module_ids, dtype=torch.float32)
        else:
            log_policy = network.decoder.compute_log_policy(decoded.logits, module_ids)
            module_log_probs = log_policy.gather(2, module_ids[..., None])[..., 0]
        # For display, weight the maps by mass. They are not normalized, so an empty set stays at 0.
        maps = output.maps * (image.mass / image.mass.max().clamp(min=1e-30)).sqrt()
        maps = maps[ids.new_tensor(output.map_indices)].unflatten(2, image.grid_size)
        return output.logits.log_softmax(1), module_log_probs, module_ids, decoded.attention, maps

    def compute_log_probs(self, batch: QuestionBatch) -> Tensor:
        """Return log p(answer | layout), then each log p(module | prefix), as [row, 1 + step]."""
        answer_log_probs, *trace = self.trace_execution(batch)
        return torch.cat([answer_log_probs.gather(1, batch.target.answer), *trace[:1]], 1)


def create_adapter(checkpoint: Checkpoint) -> "ModularAdapter":
    return ModularAdapter(checkpoint)


class ModularAdapter(Adapter[PreprocessedImage]):
    kinds = (CONTEXT_KIND_IMAGE,)
    baseline = "padding"
    cpu_limits = SMALL_NETWORK_LIMITS  # Per-operation overhead dominates, even at 20 rows a batch.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.config = checkpoint, checkpoint.parse_config(ModelConfig)
        self.vocabulary = self.config.create_vocabulary()
        self.classes = self.config.create_answer_classes()

    def load_network(self) -> Network:
        return ModularGraphs(load_weights(self._checkpoint, ModularNetwork(self.config)))

    def get_identity(self) -> object:
        return ["dmn", 1, self._checkpoint.config]

    def preprocess_context(self, context: BaseContext[Any]) -> PreprocessedImage:
        width, height = self.config.image_width, self.config.image_height
        pixels = ImageResize(width, height).decode_pixels(context.message.image)[None]
        inputs, token_cost = ImageInputs(torch.tensor(pixels)), width * height // _PIXELS_PER_TOKEN
        return PreprocessedImage(SharedContext(context.digest, inputs, token_cost), pixels.nbytes)

    def tokenize_question(self, question: str, context: PreprocessedImage) -> TokenizedQuery:
        return ModularQuery(self, question, context)

    def encode_context(self, backend: Backend, source: ImageInputs) -> ImageEncoding | None:
        if self.config.question_only:
            return None
        return backend.run(ModularGraphs.encode_image, source)[0]

    def predict(self, backend: Backend, batch: QuestionBatch) -> list[tuple[Array, ...]]:
        """Return the outputs of `ModularGraphs.trace_execution` for each row."""
        return split_rows(backend.run(ModularGraphs.trace_execution, batch))


class ModularQuery(TokenizedQuery):
    def __init__(self, adapter: ModularAdapter, question: str, image: PreprocessedImage) -> None:
        self._config, self._classes, self._image = adapter.config, adapter.classes, image
        self.features = build_vocabulary_features(adapter.vocabulary.tokenize(question), PAD_ID)
        self._ids = adapter.vocabulary.encode(question)
        self._fixed_layout: list[int] | None = None
        """The module ids, or None if the policy generates them."""
        if self._config.question_only:
            self._fixed_layout = []
        elif self._config.parser:
            self._fixed_layout = layouts.encode_layout(parse_layout(question, self._config.style))

    def build_prediction_rows(self, answer: str | None) -> list[Row]:
        return [self._build_row(self._fixed_layout or [])]

    def decode_prediction(self, answer: str | None, outputs: Sequence[Any]) -> Prediction:
        log_probs, *trace = outputs[0]
        label = int(log_probs.argmax()) if answer is None else self._classes.get_index(answer)
        choices = list(self._build_choices(trace)) if trace else []
        module_ids = layouts.encode_layout(tuple(choice.value for choice in choices))
        return Prediction(
            answer=self._config.answers[label],
            probability=math.exp(log_probs[label]),
            target=Target(ids=[label, *module_ids]),
            choices=choices,
        )

    def build_gradient_row(self, target: Sequence[int]) -> Row:
        layout = list(target[1:])
        if not (target and 0 <= target[0] < len(self._classes) and self._is_valid_layout(layout)):
            raise InvalidInput(INVALID_TARGET)
        row = replace(self._build_row(layout), target=ClassTarget(torch.tensor(target[:1])))
        # Each step is an output, so only layouts of equal length can share a batch.
        return replace(row, operation=Operation.GRADIENT, batch_group=len(layout))

    def _is_valid_layout(self, module_ids: list[int]) -> bool:
        if self._fixed_layout is not None:
            return module_ids == self._fixed_layout
        are_ids_valid = all(0 < module_id <= len(layouts.SIGNATURES) for module_id in module_ids)
        if len(module_ids) > self._config.max_modules or not are_ids_valid:
            return False
        try:
            return bool(layouts.build_tree(layouts.decode_layout(module_ids)))
        except ValueError:
            return False

    def _build_choices(self, trace: Sequence[Array]) -> Iterator[Choice]:
        """Yield a `Choice` for each module in one row's `trace`, without the batch's padding."""
        log_probs, module_ids, attention, maps = trace
        for step, node in enumerate(layouts.build_tree(layouts.decode_layout(module_ids.tolist()))):
            _, is_terminal, uses_text = layouts.SIGNATURES[node.name]
            (height, width), values = maps[step].shape, maps[step].ravel().tolist()
            attention_map = AttentionMap(height=height, width=width, values=values)
            yield Choice(
                name=f"module {step + 1}",
                kind=CHOICE_KIND_MODULE,
                value=node.name,
                probability=math.exp(log_probs[step]),
                affects_answer=True,
                inputs=node.inputs,
                attention=attention[step, : len(self.features)].tolist() if uses_text else None,
                map=None if is_terminal else attention_map,
            )

    def _build_row(self, module_ids: list[int]) -> Row:
        arrays = self._ids, np.ones(len(self._ids), bool), np.array(module_ids, np.int64)
        attribution_mask = np.full(len(self._ids), bool(self.features))
        inputs = QuestionInputs(*to_tensors(*arrays))
        return Row(Operation.PREDICT, inputs, attribution_mask, self._image.shared)
