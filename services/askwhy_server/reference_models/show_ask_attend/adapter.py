"""Serves a Show-Ask-Attend checkpoint. Each image is encoded once, for all integration steps."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import Struct, field
from torch import Tensor

from askwhy.v1.model_pb2 import Prediction
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE
from askwhy_server.context.base import BaseContext
from askwhy_server.datasets import METRICS
from askwhy_server.inference.adapters.base import Adapter, ImageInputs
from askwhy_server.inference.adapters.classification import (
    AnswerChoices,
    ClassBatch,
    ClassificationQuery,
    Classifier,
)
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.devices import SMALL_NETWORK_LIMITS
from askwhy_server.inference.batch import Array, SharedContext, split_rows
from askwhy_server.inference.network import interpolate_embeddings, set_graph_name
from askwhy_server.reference_models.show_ask_attend.network import ModelConfig, ShowAskAttend
from askwhy_server.reference_models.vision.backbone import Backbone
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.reference_models.vocabulary import AnswerClasses, Vocabulary
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.weights import load_weights

# Attention over this many input pixels uses about as much memory per row as one question token.
_PIXELS_PER_TOKEN = 128**2


class CheckpointConfig(Struct, frozen=True):
    """The `config` of `network.json`. `name=` pins a field's stored spelling."""

    model: ModelConfig = field(name="shape")
    image_resize: ImageResize = field(name="framing")
    backbone: dict[str, Any] | None
    """The ResNet's architecture, or None for a question-only network."""
    metric: str
    """The name of the metric that defines which answers are equal."""
    words: list[str]
    answers: list[str]

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise ValueError(f"the metric {self.metric!r} is unknown")
        sizes = len(Vocabulary(self.words)), len(self.answers)
        if sizes != (self.model.vocabulary_size, self.model.answer_count):
            raise ValueError("the lengths of words and answers do not match shape")


class ImageEncoding(NamedTuple):
    grid_features: Tensor
    keys: Tensor


class ShowAskAttendGraphs(Classifier):
    """The backbone and the network, with the graphs that a backend executes.

    By default the backbone has uninitialized weights, to be loaded from a checkpoint.
    """

    def __init__(self, config: CheckpointConfig, backbone: Backbone | None = None) -> None:
        super().__init__()
        self.backbone = backbone or (
            Backbone.from_architecture(config.backbone) if config.backbone else None
        )
        self.network = ShowAskAttend(config.model)

    @set_graph_name("encode")
    def encode_image(self, inputs: ImageInputs) -> tuple[Tensor, ...]:
        assert self.backbone
        return self.network.encode_grid(self.backbone(inputs.pixels))

    def compute_logits(self, batch: ClassBatch) -> Tensor:
        embed, (ids, baseline_ids, mask) = self.network.embedding, batch.inputs
        embeddings = interpolate_embeddings(embed(baseline_ids), embed(ids), batch.alphas)
        return self.network.compute_logits(embeddings, mask, *batch.shared or ())


class ShowAskAttendAdapter(Adapter[AnswerChoices]):
    kinds = (CONTEXT_KIND_IMAGE,)
    baseline = "padding"
    cpu_limits = SMALL_NETWORK_LIMITS  # An LSTM call's overhead equals about 20 integration steps.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.config = checkpoint, checkpoint.parse_config(CheckpointConfig)
        self.vocabulary = Vocabulary(self.config.words)
        self.classes = AnswerClasses(self.config.answers, METRICS[self.config.metric])

    def load_network(self) -> ShowAskAttendGraphs:
        return load_weights(self._checkpoint, ShowAskAttendGraphs(self.config))

    def get_identity(self) -> object:
        return ["show-ask-attend", 1, self._checkpoint.config]

    def preprocess_context(self, context: BaseContext[Any]) -> AnswerChoices:
        pixels = self.config.image_resize.decode_pixels(context.message.image)[None]
        token_cost = pixels[..., 0].size // _PIXELS_PER_TOKEN
        shared = SharedContext(context.digest, ImageInputs(torch.tensor(pixels)), token_cost)
        return AnswerChoices(self.config.answers, shared, pixels.nbytes)

    def tokenize_question(self, question: str, context: AnswerChoices) -> ClassificationQuery:
        return ShowAskAttendQuery(self, question, context)

    def encode_context(self, backend: Backend, source: ImageInputs) -> ImageEncoding | None:
        if not self.config.backbone:
            return None
        return ImageEncoding(*backend.run(ShowAskAttendGraphs.encode_image, source))

    def predict(self, backend: Backend, batch: ClassBatch) -> list[tuple[Array, ...]]:
        return split_rows(backend.run(ShowAskAttendGraphs.score_classes, batch))

    def save(self, directory: Path) -> None:
        self._checkpoint.write_config(directory)


class ShowAskAttendQuery(ClassificationQuery):
    """Accepts a given answer in any form that the training metric treats as equal to a class."""

    def __init__(self, adapter: ShowAskAttendAdapter, question: str, image: AnswerChoices) -> None:
        super().__init__(adapter.vocabulary, question, image)
        self._classes = adapter.classes

    def decode_prediction(self, answer: str | None, outputs: Sequence[tuple[Array]]) -> Prediction:
        label = None if answer is None else self._classes.answers[self._classes.get_index(answer)]
        return super().decode_prediction(label, outputs)


create_adapter = ShowAskAttendAdapter
"""The entry point that the loader calls with a checkpoint."""
