"""The adapter interface: how one family of networks tokenizes, predicts and decodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import FEATURE_KIND_QUESTION_TOKEN, Feature, Prediction, Query
from askwhy.v1.types_pb2 import Context, Source
from askwhy_server.context.base import BaseContext, Kind
from askwhy_server.inference.backends.base import Backend, BatchLimits
from askwhy_server.inference.batch import AnyBatch, Array, Row, SharedContext, split_rows
from askwhy_server.inference.network import Graph, Network, score_targets

INVALID_TARGET = "target does not fit this question and context; pass on the one that Predict gave"


class Predictor(Protocol):
    def predict_sync(self, context: Context, queries: Sequence[Query]) -> list[Prediction]: ...


class PreprocessedContext(Protocol):
    """A context in the form that an adapter needs. The runner caches it by digest."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True)
class PreprocessedImage:
    shared: SharedContext
    nbytes: int


class ImageInputs(NamedTuple):
    pixels: Tensor


class TokenInputs(NamedTuple):
    """Each [row, token]."""

    ids: Tensor
    baseline_ids: Tensor
    """`ids`, with the baseline token in place of each question token."""
    mask: Tensor
    """Zero on padding."""


class TokenizedQuery(ABC):
    """One question about one context."""

    features: list[Feature]

    @abstractmethod
    def build_prediction_rows(self, answer: str | None) -> list[Row]:
        """The rows that find the most probable answer, or that score `answer` if it is given."""

    @abstractmethod
    def decode_prediction(self, answer: str | None, outputs: Sequence[Any]) -> Prediction:
        """The answer, its probability and its target, from the outputs of those rows."""

    @abstractmethod
    def build_gradient_row(self, target: Sequence[int]) -> Row:
        """The `GRADIENT` row for `target`, which comes from a caller and must be validated."""

    def build_source_row(self, target: Sequence[int], sources: Sequence[Source]) -> Row:
        """The `GRADIENT` row whose features are `sources`. Needs `has_source_gradients`."""
        raise NotImplementedError

    def build_reference_row(self) -> Row:
        """The `REFERENCE` row, if the adapter `has_reference`. It decodes as a prediction does."""
        raise NotImplementedError

    def focus_target(self, target: Sequence[int], focus: str) -> list[int]:
        """The target of the part `focus` of an answer, if the adapter `is_generative`."""
        raise NotImplementedError


class Adapter[Preprocessed: PreprocessedContext](ABC):
    """The constructor loads no weights, so that serving an ONNX export needs none in torch."""

    kinds: tuple[Kind, ...]
    baseline: str
    """A description of what replaces each question token at alpha 0."""
    accepts_prompt = is_generative = has_source_gradients = has_reference = False
    batches_contexts = False
    """Its graphs accept `ContextGroups`, so that rows of different contexts can share a batch."""
    accepts_probes = True
    """False if the network may reject the built-in contexts, for example for lack of a column."""
    path_graph: Graph | None = None
    """If set, it maps `PathInputs` to the outputs of `predict`, then of `compute_gradients`."""
    owns_weights = True
    """False if other code holds the network, and may change its weights while it is served."""
    cpu_limits: BatchLimits | None = None
    """Overrides the default batch limits on a CPU, for any backend."""

    @abstractmethod
    def load_network(self) -> Network: ...

    @abstractmethod
    def get_identity(self) -> object:
        """A version and everything but the weights that determines results, as JSON data."""

    @abstractmethod
    def preprocess_context(self, context: BaseContext[Any]) -> Preprocessed:
        """Decode and validate a context of one of `kinds`."""

    @abstractmethod
    def tokenize_question(self, question: str, context: Preprocessed) -> TokenizedQuery: ...

    @abstractmethod
    def predict(self, backend: Backend, batch: AnyBatch) -> Sequence[Any]:
        """Execute a batch of `PREDICT` rows, and return one output or `DECODE` row for each."""

    def load_gpu_network(self, device: torch.device, precision: str) -> Network:
        """As `load_network`. A large family loads straight to `device`, in 16 bits if stored so."""
        return self.load_network()

    def encode_context(self, backend: Backend, source: Any) -> object:
        """Compute `Batch.shared` from the `source` of a row's `SharedContext`."""
        raise NotImplementedError

    def extend_context(self, backend: Backend, source: Any, cached: Iterable[Any]) -> object:
        """What `encode_context` gives, if one of the `cached` encodings saves work, or None."""
        return None

    def decode_step(self, backend: Backend, states: Sequence[Any]) -> Sequence[Any]:
        """Advance the generations of `DECODE` rows. Returns what `predict` does."""
        raise NotImplementedError

    def score_targets(self, backend: Backend, batch: AnyBatch) -> Sequence[Any]:
        """For each `SCORE` row: its log probabilities, and optionally its `greedy_gap`."""
        return split_rows(backend.run(score_targets, batch))

    def predict_reference(self, backend: Backend, source: Any) -> Any:
        """The output of one `REFERENCE` row."""
        raise NotImplementedError

    def calibrate_model(self, predictor: Predictor) -> None:
        """Measure properties that the model's files do not state. Called once, after loading."""
        return

    def close(self) -> None:
        """Undo any change to objects that other code holds."""
        return

    def save(self, directory: Path) -> None:
        """Write the files that the constructor reads. Only a network of static graphs can."""
        raise InvalidInput("this kind of model cannot be exported; run it with --backend torch")


def to_tensors(*arrays: Array) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


def build_token_features(offsets: Sequence[tuple[int, int]]) -> list[Feature]:
    """One feature for each token's start and end in the question."""
    return [Feature(kind=FEATURE_KIND_QUESTION_TOKEN, start=a, end=b) for a, b in offsets]


def build_vocabulary_features(tokens: Sequence[tuple[int, int, int]], pad_id: int) -> list[Feature]:
    """One feature for each token's id, start and end. A token with `pad_id` is unknown."""
    return [
        Feature(kind=FEATURE_KIND_QUESTION_TOKEN, start=start, end=end, unknown=token_id == pad_id)
        for token_id, start, end in tokens
    ]
