"""Encoder-decoder models. The encoder mixes the context with the question, so none is cached."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from askwhy.v1.types_pb2 import Source
from askwhy_server.context.base import TextContext
from askwhy_server.inference.adapters.base import TokenInputs, build_token_features, to_tensors
from askwhy_server.inference.adapters.generative.decoding import (
    AnswerTokens,
    Generation,
    advance_generations,
)
from askwhy_server.inference.adapters.generative.language_model import (
    LabelTarget,
    LanguageModelAdapter,
    LanguageNetwork,
    ModelInputs,
    PromptContext,
    run_library_generate,
)
from askwhy_server.inference.adapters.generative.lockstep import (
    LockstepBatch,
    LockstepState,
    decode_in_lockstep,
)
from askwhy_server.inference.adapters.generative.query import (
    GenerativeQuery,
    SourceInputs,
    compute_source_bias,
)
from askwhy_server.inference.adapters.pretrained import interpolate_output
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import Batch, Operation, Row, SharedContext


class DecoderInputs(NamedTuple):
    ids: Tensor
    states: Tensor
    """The encoder's output."""
    mask: Tensor
    """Of the encoder's tokens: [row, token], or an additive bias [row, 1, query, token]."""
    cache: Any = None


class EncoderDecoderNetwork(LanguageNetwork):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self._tokenizer, config = model, tokenizer, model.generation_config
        start_id = config.decoder_start_token_id
        self.start_id: int = config.bos_token_id if start_id is None else start_id

    def run_encoder(self, batch: Batch[TokenInputs, Any, Any]) -> tuple[Tensor]:
        encoder, (ids, baseline_ids, mask) = self.model.get_encoder(), batch.inputs
        with interpolate_output(encoder.get_input_embeddings(), baseline_ids, batch.alphas):
            return (encoder(input_ids=ids, attention_mask=mask)[0],)

    def run_decode_step(self, inputs: DecoderInputs, use_cache: bool = True) -> tuple[Tensor, Any]:
        has_experts = hasattr(self.model.config, "num_experts")
        output_class: Any = MoEModelOutput if has_experts else BaseModelOutput
        output = self.model(
            decoder_input_ids=inputs.ids,
            encoder_outputs=output_class(last_hidden_state=inputs.states),
            attention_mask=inputs.mask,
            cache=inputs.cache,
            use_cache=use_cache,
        )
        return output.logits, output.cache

    def compute_label_logits(self, batch: Batch[Any, LabelTarget, Any]) -> Tensor:
        ids = nn.functional.pad(batch.target.labels[:, :-1], (1, 0), value=self.start_id)
        if isinstance(batch.inputs, SourceInputs):  # The bias applies to cross-attention.
            states = batch.shared.expand(len(ids), -1, -1)
            bias = compute_source_bias(batch.alphas, batch.inputs.key_sources).to(states.dtype)
            mask = bias[:, None, None].expand(-1, 1, ids.shape[1], -1)
        else:
            (states,), mask = self.run_encoder(batch), batch.inputs.mask
        return self.run_decode_step(DecoderInputs(ids, states, mask), use_cache=False)[0]

    def generate_with_library(self, inputs: tuple[ModelInputs, Any]) -> tuple[Tensor, Tensor]:
        return run_library_generate(self.model, *inputs, self._tokenizer)


class EncoderDecoderAdapter(LanguageModelAdapter):
    network: EncoderDecoderNetwork

    @staticmethod
    def supports_architecture(architecture: str, config: Any) -> bool:
        return (
            config.is_encoder_decoder
            and architecture in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values()
        )

    def get_model_class(self) -> Any:
        return transformers.AutoModelForSeq2SeqLM

    def build_network(self, model: Any) -> EncoderDecoderNetwork:
        self.network = EncoderDecoderNetwork(model, self.files.tokenizer)
        # The others expand the mask themselves, and would not take a bias in its place.
        self.has_source_gradients = bool(model._supports_sdpa)
        return self.network

    def tokenize_question(self, question: str, context: PromptContext) -> "EncoderDecoderQuery":
        return EncoderDecoderQuery(self, question, context)

    def encode_context(self, backend: Backend, source: Tensor) -> Tensor:
        inputs = TokenInputs(source, source, torch.ones_like(source))
        return backend.run(
            EncoderDecoderNetwork.run_encoder, Batch(inputs.mask.float(), inputs, None, None)
        )[0]

    def predict(
        self, backend: Backend, batch: Batch[TokenInputs, None, None]
    ) -> list[Generation | Row]:
        (states,), (ids, baseline_ids, mask) = (
            backend.run(EncoderDecoderNetwork.run_encoder, batch),
            batch.inputs,
        )
        start_ids, rows = (
            np.array([self.network.start_id]),
            torch.where(batch.alphas > 0, ids, baseline_ids),
        )
        generations = [
            self.start_generation(start_ids, row[row_mask > 0].numpy())
            for row, row_mask in zip(rows, mask, strict=True)
        ]
        return _Decoding(generations, states, mask).start_decoding(backend)

    def decode_step(
        self, backend: Backend, states: Sequence[LockstepState]
    ) -> list[Generation | Row]:
        return decode_in_lockstep(backend, states)


class _Decoding(LockstepBatch):
    def __init__(self, generations: list[Generation], states: Tensor, mask: Tensor) -> None:
        super().__init__(generations)
        self._states, self._mask, self._cache = states, mask, None

    def run_step(self, backend: Backend) -> list[Generation]:
        ids = torch.tensor([[(g.ids or g.prompt_ids)[-1]] for g in self.generations])
        inputs = DecoderInputs(ids, self._states, self._mask, self._cache)
        logits, self._cache = backend.run(EncoderDecoderNetwork.run_decode_step, inputs)
        return advance_generations(self.generations, logits)


class EncoderDecoderQuery(GenerativeQuery):
    def __init__(
        self, adapter: EncoderDecoderAdapter, question: str, context: PromptContext
    ) -> None:
        self._tokens = tokens = adapter.text_prompt.tokenize(
            context.text, question, context.conversation
        )
        self._adapter, self._context, self.rules, self.prompt_ids = (
            adapter,
            context.context,
            adapter.rules,
            tokens.ids,
        )
        self.features = build_token_features(tokens.question_offsets)
        adapter.check_length(len(tokens.ids))
        is_question = np.zeros(len(tokens.ids), bool)
        is_question[tokens.question_slice] = True
        baseline_ids = np.where(is_question, adapter.baseline_id, tokens.ids)
        inputs = TokenInputs(*to_tensors(tokens.ids, baseline_ids, np.ones_like(tokens.ids)))
        self._row = self.prediction_row = Row(Operation.PREDICT, inputs, is_question)
        if adapter.needs_library_search:
            self.prediction_row = Row.for_reference(*(ModelInputs(ids[None]) for ids in inputs[:2]))

    def build_forced_row(self, tokens: AnswerTokens, operation: Operation) -> Row:
        labels = np.array(tokens.given + tokens.scored)
        target = LabelTarget(*to_tensors(labels, np.arange(len(labels)) >= len(tokens.given)))
        return replace(self._row, operation=operation, target=target)

    def build_source_row(self, target: Sequence[int], sources: Sequence[Source]) -> Row:
        assert isinstance(self._context, TextContext)
        key_sources = torch.from_numpy(
            self._tokens.map_sources(self._context.locate_sources(sources))
        )
        row, (ids, _, mask) = self.build_gradient_row(target), self._row.inputs
        shared = SharedContext(hashlib.sha256(self.prompt_ids.tobytes()).hexdigest(), ids[None])
        row = row.with_sources(SourceInputs(ids, mask, key_sources), len(sources))
        return replace(row, context=shared, token_length=len(row.target.labels) + len(ids) // 8)

    def build_reference_row(self) -> Row:
        is_plain = not self._adapter.text_prompt.has_chat_template
        ids = self._adapter.files.tokenizer(self._tokens.text, add_special_tokens=is_plain)[
            "input_ids"
        ]
        return Row.for_reference(ModelInputs(torch.tensor([ids])))
