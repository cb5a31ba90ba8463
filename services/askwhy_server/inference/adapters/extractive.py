"""Any Hugging Face model that answers with a span of the passage."""

import math
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForQuestionAnswering

from askwhy.errors import InvalidInput
from askwhy.limits import check_size
from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_PASSAGE, Context
from askwhy_server.context import probes
from askwhy_server.context.base import BaseContext
from askwhy_server.inference.adapters import spans
from askwhy_server.inference.adapters.base import (
    Adapter,
    Predictor,
    build_token_features,
    to_tensors,
)
from askwhy_server.inference.adapters.pretrained import PretrainedFiles, interpolate_output
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import Array, Batch, Operation, Row, split_rows
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import (
    Network,
    Padding,
    set_graph_name,
)

_MASKED_LOGIT = -1e30
_QUESTION_SEQUENCE, _PASSAGE_SEQUENCE = 0, 1


class PairInputs(NamedTuple):
    """A question and a window of the passage, each [row, token]."""

    ids: Tensor
    baseline_ids: Tensor
    type_ids: Tensor
    mask: Tensor
    span_mask: Tensor
    """True where an answer may start or end."""


type PairBatch = Batch[PairInputs, spans.SpanTarget, None]


def _normalize_boundaries(output: Any, span_mask: Tensor) -> tuple[Tensor, Tensor]:
    starts, ends = (
        logits.float().masked_fill(~span_mask, _MASKED_LOGIT).log_softmax(-1)
        for logits in (output.start_logits, output.end_logits)
    )
    return starts, ends


class SpanNetwork(Network):
    def __init__(self, model: Any, uses_type_ids: bool, window_tokens: int) -> None:
        super().__init__()
        self.model = model
        self.uses_type_ids = (
            uses_type_ids and "token_type_ids" in signature(model.forward).parameters
        )
        self.padding = Padding(("alphas", *PairInputs._fields), window_tokens)

    @set_graph_name("ends")
    def score_boundaries(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """The log probabilities [row, token] of starting and of ending at each token."""
        inputs, encoder = batch.inputs, self.model
        type_ids = {"token_type_ids": inputs.type_ids} if self.uses_type_ids else {}
        with ExitStack() as stack:
            if self.model.config.is_encoder_decoder:
                # The decoders of BART and T5 read the input too, shifted right by one token.
                encoder = self.model.get_encoder()
                embedding = self.model.get_decoder().get_input_embeddings()
                shifted_ids, shifted_alphas = (
                    inputs.baseline_ids.roll(1, 1),
                    batch.alphas.roll(1, 1),
                )
                shifted_alphas[:, 0] = 1
                stack.enter_context(interpolate_output(embedding, shifted_ids, shifted_alphas))
            embedding = encoder.get_input_embeddings()
            stack.enter_context(
                interpolate_output(
                    embedding,
                    inputs.baseline_ids,
                    batch.alphas,
                    self.model.config.model_type == "xlnet",
                )
            )
            output = self.model(input_ids=inputs.ids, attention_mask=inputs.mask, **type_ids)
        return _normalize_boundaries(output, inputs.span_mask)

    def predict_with_library(self, inputs: tuple[Any, Tensor]) -> tuple[Tensor, Tensor]:
        """The stock forward pass on the tokenizer's own output for a pair."""
        encoding, span_mask = inputs
        return _normalize_boundaries(
            self.model(**encoding.to(self.model.device)), span_mask.to(self.model.device)
        )

    def compute_log_probs(self, batch: PairBatch) -> Tensor:
        return spans.gather_span_log_probs(batch.target.span, *self.score_boundaries(batch))


class ExtractiveAdapter(Adapter[spans.TokenizedPassage]):
    kinds = (CONTEXT_KIND_PASSAGE, CONTEXT_KIND_DOCUMENTS)
    has_reference, path_graph = True, staticmethod(spans.predict_with_gradients)

    @staticmethod
    def supports_architecture(architecture: str, config: Any) -> bool:
        return architecture.endswith(("ForQuestionAnswering", "ForQuestionAnsweringSimple")) and (
            config.model_type in AutoModelForQuestionAnswering._model_mapping._model_mapping
        )

    def __init__(self, files: PretrainedFiles, settings: ModelSettings) -> None:
        self.files, tokenizer = files, files.tokenizer
        if tokenizer.pad_token is None:
            raise InvalidInput(f"{files.source} has no padding token to use as the baseline")
        self.baseline, self.baseline_id = tokenizer.pad_token, tokenizer.pad_token_id
        self.may_abstain = self.allows_padding = True
        # RoBERTa and its variants reserve two of their positions for padding.
        self.window_tokens = min(spans.WINDOW_TOKENS, files.max_tokens - 2)
        pair = files.markup_tokenizer.encode("a", "a")
        self.pair_template: list[tuple[int | None, int, int]] = []
        """The parts of a pair: a sequence id (None for a special token), token id and type id."""
        for part in zip(pair.sequence_ids, pair.ids, pair.type_ids, strict=True):
            if part[0] is None or not self.pair_template or self.pair_template[-1][0] != part[0]:
                self.pair_template.append(part)

    def load_network(self) -> Network:
        uses_type_ids = "token_type_ids" in self.files.tokenizer.model_input_names
        model = self.files.load_model(AutoModelForQuestionAnswering)
        return SpanNetwork(model, uses_type_ids, self.window_tokens)

    def get_identity(self) -> object:
        return ["extractive", 1, self.files.get_identity(), self.may_abstain]

    def calibrate_model(self, predictor: Predictor) -> None:
        context, queries = (
            Context(passage=probes.PASSAGE),
            [Query(question=q) for q in probes.UNANSWERABLE_QUESTIONS],
        )
        batched = predictor.predict_sync(context, queries)
        # Convolutions and pooling read padding despite the mask, which changes the probability.
        (single,) = predictor.predict_sync(context, queries[:1])
        self.allows_padding = math.isclose(single.probability, batched[0].probability, rel_tol=1e-3)
        # No configuration states whether a model was trained to abstain.
        self.may_abstain = any(prediction.no_answer for prediction in batched)

    def save(self, directory: Path) -> None:
        self.files.save(directory)

    def preprocess_context(self, context: BaseContext[str]) -> spans.TokenizedPassage:
        tokens = self.files.tokenize(text := context.decode())
        ids, offsets = np.array(tokens.ids, np.int64), np.array(tokens.offsets).reshape(-1, 2)
        return spans.TokenizedPassage(
            text, ids, offsets, documents=spans.get_documents(context, len(ids))
        )

    def tokenize_question(self, question: str, context: spans.TokenizedPassage) -> "SpanQuery":
        return SpanQuery(self, question, context)

    def predict(self, backend: Backend, batch: PairBatch) -> list[tuple[Array, ...]]:
        return split_rows(backend.run(SpanNetwork.score_boundaries, batch))

    def predict_reference(self, backend: Backend, source: tuple[Any, Tensor]) -> tuple[Array, ...]:
        return split_rows(backend.run(SpanNetwork.predict_with_library, source))[0]


class SpanQuery(spans.WindowedQuery):
    def __init__(
        self, adapter: ExtractiveAdapter, question: str, passage: spans.TokenizedPassage
    ) -> None:
        tokens = adapter.files.tokenize(question)
        check_size("question", len(tokens), adapter.window_tokens * 2 // 3, "tokens")
        self.features = build_token_features(tokens.offsets)
        self._adapter, self._question, self._question_ids = (
            adapter,
            question,
            np.array(tokens.ids, np.int64),
        )
        sequence_ids = [sequence_id for sequence_id, _, _ in adapter.pair_template]
        max_context_tokens = adapter.window_tokens - len(tokens) - sequence_ids.count(None)
        leading = sequence_ids[: sequence_ids.index(_PASSAGE_SEQUENCE)]
        context_offset = leading.count(None) + len(tokens) * leading.count(_QUESTION_SEQUENCE)
        super().__init__(passage, max_context_tokens, context_offset, adapter.may_abstain)
        # XLNet puts its CLS token last.
        self._ends_with_cls = adapter.pair_template[-1][1] == adapter.files.tokenizer.cls_token_id

    def build_reference_row(self) -> Row:
        if len(self._window_offsets) > 1:
            raise InvalidInput("a reference prediction needs a passage that fits in one window")
        encoding = self._adapter.files.tokenizer(
            self._question, self._passage.text, return_tensors="pt"
        )
        span_mask = torch.tensor(
            [[index == _PASSAGE_SEQUENCE for index in encoding.sequence_ids()]]
        )
        span_mask[0, -1 if self._ends_with_cls else 0] = True
        return Row.for_reference((encoding, span_mask))

    def _get_null_index(self, offset: int) -> int:
        length = self._adapter.window_tokens - self._max_context_tokens + self._count_tokens(offset)
        return length - 1 if self._ends_with_cls else 0

    def _build_window_row(self, offset: int) -> Row:
        texts = self._question_ids, self._passage.ids[offset : offset + self._max_context_tokens]
        template = self._adapter.pair_template
        parts = [
            np.array([token]) if index is None else texts[index] for index, token, _ in template
        ]
        ids, lengths = np.concatenate(parts), [len(part) for part in parts]
        sequence_ids = np.repeat(
            [-1 if index is None else index for index, _, _ in template], lengths
        )
        is_question, span_mask = (
            sequence_ids == _QUESTION_SEQUENCE,
            sequence_ids == _PASSAGE_SEQUENCE,
        )
        span_mask[self._get_null_index(offset)] = True
        baseline_ids = np.where(is_question, self._adapter.baseline_id, ids)
        type_ids = np.repeat([type_id for _, _, type_id in template], lengths)
        inputs = PairInputs(*to_tensors(ids, baseline_ids, type_ids, np.ones_like(ids), span_mask))
        batch_group = None if self._adapter.allows_padding else len(ids)
        return Row(Operation.PREDICT, inputs, is_question, batch_group=batch_group)
