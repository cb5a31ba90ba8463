"""Serves a QANet. Each passage window is encoded once, independently of the question."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unicodedata import is_normalized, normalize

import numpy as np
from torch import Tensor

from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_PASSAGE
from askwhy_server.context.base import BaseContext
from askwhy_server.inference.adapters import spans
from askwhy_server.inference.adapters.base import Adapter, build_token_features, to_tensors
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.devices import SMALL_NETWORK_LIMITS
from askwhy_server.inference.batch import Array, Batch, Operation, Row, SharedContext, split_rows
from askwhy_server.inference.network import Network, interpolate_embeddings, set_graph_name
from askwhy_server.reference_models.qanet.config import CheckpointConfig
from askwhy_server.reference_models.qanet.network import EncodedText, QANet
from askwhy_server.reference_models.qanet.words import (
    NULL_TOKEN,
    PAD_TOKEN,
    EncodedWords,
    Vocabulary,
    find_token_offsets,
)
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.weights import load_weights

MAX_CONTEXT_TOKENS = spans.WINDOW_TOKENS - 1
# In a narrower network an integration step costs too little to be worth saving.
_MIN_COSTLY_HIDDEN_SIZE = 64


class WordInputs(NamedTuple):
    """Batched `EncodedWords` and their mask. The field names are ONNX input names."""

    ids: Tensor
    characters: Tensor
    spelling: Tensor
    """The hashed trigrams."""
    mask: Tensor | None = None


class WindowEncoding(NamedTuple):
    states: Tensor
    keys: Tensor


type QuestionBatch = Batch[WordInputs, spans.SpanTarget, WindowEncoding]


class QANetGraphs(QANet, Network):
    """QANet with the graphs that a backend executes."""

    @set_graph_name("window")
    def encode_window(self, inputs: WordInputs) -> tuple[Tensor, Tensor]:
        return self.encode(self.embedding(*inputs[:3]), None)[:2]

    @set_graph_name("ends")
    def score_boundaries(self, batch: QuestionBatch) -> tuple[Tensor, Tensor]:
        embeddings = self.embedding(*batch.inputs[:3])
        embeddings = interpolate_embeddings(embeddings.new_zeros(()), embeddings, batch.alphas)
        question = self.encode(embeddings, batch.inputs.mask)
        return self.predict_span(EncodedText(*batch.shared, None), question)

    def compute_log_probs(self, batch: QuestionBatch) -> Tensor:
        return spans.gather_span_log_probs(batch.target.span, *self.score_boundaries(batch))


@dataclass(frozen=True)
class QANetPassage(spans.TokenizedPassage):
    """`ids` are indices into `words`, whose first row is the null token."""

    words: EncodedWords
    digest: str

    @cached_property
    def is_decomposed(self) -> bool:
        """Whether accents are combining characters, as in text from some PDF files."""
        return is_normalized("NFD", self.text) and not is_normalized("NFC", self.text)

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(array.nbytes for array in self.words)


class QANetAdapter(Adapter[QANetPassage]):
    kinds = (CONTEXT_KIND_PASSAGE, CONTEXT_KIND_DOCUMENTS)
    baseline = "the padding word"
    # The layers are so small that the overhead of a call equals four integration steps.
    cpu_limits = SMALL_NETWORK_LIMITS
    path_graph = staticmethod(spans.predict_with_gradients)

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self.config = checkpoint, checkpoint.parse_config(CheckpointConfig)
        self.vocabulary = Vocabulary(self.config.words)
        if self.config.model.hidden_size >= _MIN_COSTLY_HIDDEN_SIZE:
            self.cpu_limits = replace(SMALL_NETWORK_LIMITS, round_width=12)

    def load_network(self) -> QANetGraphs:
        return load_weights(self._checkpoint, QANetGraphs(self.config))

    def get_identity(self) -> object:
        return ["qanet", 1, self._checkpoint.config]

    def save(self, directory: Path) -> None:
        self._checkpoint.write_config(directory)

    def preprocess_context(self, context: BaseContext[str]) -> QANetPassage:
        text, indices = context.decode(), {NULL_TOKEN: 0}
        offsets = find_token_offsets(text)
        documents = spans.get_documents(context, len(offsets))
        ids = [indices.setdefault(text[start:end], len(indices)) for start, end in offsets]
        words = self.vocabulary.encode(list(indices))
        arrays = np.array(ids, np.int64), np.array(offsets, np.int64).reshape(-1, 2)
        return QANetPassage(text, *arrays, words, context.digest, documents=documents)

    def tokenize_question(self, question: str, context: QANetPassage) -> "QANetQuery":
        return QANetQuery(self, question, context)

    def encode_context(self, backend: Backend, source: tuple[QANetPassage, int]) -> WindowEncoding:
        passage, offset = source
        indices = np.r_[0, passage.ids[offset : offset + MAX_CONTEXT_TOKENS]]
        inputs = WordInputs(*to_tensors(*passage.words.select_rows(indices[None])))
        return WindowEncoding(*backend.run(QANetGraphs.encode_window, inputs))

    def predict(self, backend: Backend, batch: QuestionBatch) -> list[tuple[Array, ...]]:
        return split_rows(backend.run(QANetGraphs.score_boundaries, batch))


class QANetQuery(spans.WindowedQuery):
    _passage: QANetPassage

    def __init__(self, adapter: QANetAdapter, question: str, passage: QANetPassage) -> None:
        super().__init__(passage, MAX_CONTEXT_TOKENS, 1, adapter.config.may_abstain)
        offsets = find_token_offsets(question)
        self.features = build_token_features(offsets)
        # Trigram matching requires the question to use the passage's Unicode normalization form.
        texts = (question[start:end] for start, end in offsets)
        tokens = [normalize("NFD" if passage.is_decomposed else "NFC", text) for text in texts]
        words = adapter.vocabulary.encode(tokens or [PAD_TOKEN])
        self._inputs = WordInputs(*to_tensors(*words, np.ones(len(words.ids), bool)))
        self._attribution_mask = np.full(len(words.ids), bool(offsets))

    def _build_window_row(self, offset: int) -> Row:
        key, source = f"{self._passage.digest} {offset}", (self._passage, offset)
        shared = SharedContext(key, source, self._count_tokens(offset))
        return Row(Operation.PREDICT, self._inputs, self._attribution_mask, shared)


create_adapter = QANetAdapter
"""The entry point that the loader calls with a checkpoint."""
