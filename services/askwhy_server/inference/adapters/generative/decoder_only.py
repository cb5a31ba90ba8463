"""Decoder-only language and vision-language models, with continuous batching across contexts."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from askwhy.errors import InvalidInput
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE
from askwhy_server.context.base import BaseContext, TextContext
from askwhy_server.inference.adapters.base import TokenInputs, to_tensors
from askwhy_server.inference.adapters.generative import prompts, speculative_decoding
from askwhy_server.inference.adapters.generative.decoder_network import (
    DecodeInputs,
    DecoderNetwork,
    PrefixInputs,
)
from askwhy_server.inference.adapters.generative.decoder_query import DecoderQuery
from askwhy_server.inference.adapters.generative.decoding import (
    Generation,
    advance_generations,
)
from askwhy_server.inference.adapters.generative.language_model import (
    LanguageModelAdapter,
    ModelInputs,
    PromptContext,
)
from askwhy_server.inference.adapters.generative.prefix_attention import PrefixCache
from askwhy_server.inference.adapters.pretrained import PretrainedFiles
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import (
    Array,
    Batch,
    Row,
    list_context_groups,
)
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.messages import has_context_placeholder

# Their image tokens are ordinary positions in one causal sequence, so a prefix can be cached.
VISION_MODEL_TYPES = {"idefics3", "smolvlm"}
_MIN_REUSED_TOKENS = 64
# A DummyLayer has no attention, or shares the keys and values of an earlier layer.
_KV_LAYER_TYPES = DynamicLayer, DynamicSlidingWindowLayer, DummyLayer


class _DecodeState(NamedTuple):
    generation: Generation
    prefix: PrefixCache | None
    past: Tensor
    """The keys and values of the tokens between the prefix and the last generated one."""


class DecoderOnlyAdapter(LanguageModelAdapter):
    network: DecoderNetwork

    @staticmethod
    def supports_architecture(architecture: str, config: Any) -> bool:
        return config.model_type in VISION_MODEL_TYPES or (
            not config.is_encoder_decoder
            and architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        )

    def __init__(self, files: PretrainedFiles, settings: ModelSettings) -> None:
        layers = transformers.DynamicCache(config=files.config).layers
        if not all(type(layer) in _KV_LAYER_TYPES for layer in layers):
            raise InvalidInput(
                f"{files.source} has recurrent or convolutional layers, whose state cannot be "
                "shared as a KV cache can; give it as --model package.module:factory "
                "(docs/models.md)"
            )
        is_visual, prompt = files.config.model_type in VISION_MODEL_TYPES, settings.prompt
        super().__init__(
            files, settings, files.load_processor(backend="pil") if is_visual else None
        )
        if is_visual:
            self.image_prompt = prompts.Prompt(
                files, self.processor, prompt or prompts.IMAGE_PROMPT, True
            )
            reads_text = prompt is None or has_context_placeholder(prompt)
            self.kinds = (*self.kinds, CONTEXT_KIND_IMAGE) if reads_text else (CONTEXT_KIND_IMAGE,)
        rope = getattr(files.config.get_text_config(), "rope_parameters", None) or {}
        is_longrope = rope.get("rope_type") == "longrope"
        self.rescale_threshold = (
            rope["original_max_position_embeddings"] if is_longrope else math.inf
        )
        """In a sequence of more tokens than this, every position is encoded differently."""

    def get_model_class(self) -> Any:
        if self.processor:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def build_network(self, model: Any) -> DecoderNetwork:
        self.network = DecoderNetwork(model, self.files.tokenizer)
        self.network.select_attention(self.files.source)
        self.batches_contexts = self.has_source_gradients = self.network.uses_prefix_attention
        return self.network

    def preprocess_context(self, context: BaseContext[Any]) -> PromptContext:
        if isinstance(context, TextContext):
            return super().preprocess_context(context)
        inputs = self.processor(
            text=self.processor.image_token,
            images=[context.decode()],
            add_special_tokens=False,
            return_tensors="np",
        )
        names = "input_ids", "pixel_values", "pixel_attention_mask"
        arrays = [inputs[name] for name in names if name in inputs]
        return PromptContext(context, image=ModelInputs(*to_tensors(*arrays)))

    def tokenize_question(self, question: str, context: PromptContext) -> DecoderQuery:
        return DecoderQuery(self, question, context)

    def encode_context(self, backend: Backend, source: ModelInputs) -> PrefixCache:
        return backend.run(DecoderNetwork.encode_prefix, PrefixInputs(source))

    def extend_context(
        self, backend: Backend, source: ModelInputs, cached: Iterable[PrefixCache]
    ) -> PrefixCache | None:
        """Reuses the longest cached run of leading tokens, as after deleting a sentence."""
        if (
            not self.batches_contexts
            or source.pixel_values is not None
            or self.rescale_threshold < math.inf
        ):
            return None
        ids = source.ids[0, :-1].numpy()
        matches = [
            (_count_common_tokens(ids, prefix.ids), prefix)
            for prefix in cached
            if not prefix.has_image
        ]
        length, prefix = max(matches, key=lambda match: match[0], default=(0, None))
        if prefix is None or length < _MIN_REUSED_TOKENS:
            return None
        layers = [(keys[:, :, :length], values[:, :, :length]) for keys, values in prefix.layers]
        return backend.run(
            DecoderNetwork.encode_prefix, PrefixInputs(source, PrefixCache(layers, ids[:length]))
        )

    def predict(
        self, backend: Backend, batch: Batch[TokenInputs, None, Any]
    ) -> list[Generation | Row]:
        logits, pasts = backend.run(DecoderNetwork.run_prefill, batch)
        ids = torch.where(batch.alphas > 0, batch.inputs.ids, batch.inputs.baseline_ids).numpy()
        lengths, states = batch.inputs.mask.sum(1).tolist(), []
        for prefix, rows in list_context_groups(batch.shared):
            for row in range(len(ids))[rows]:
                prompt_ids = np.r_[prefix.ids if prefix else ids[0, :0], ids[row, -lengths[row] :]]
                states.append(
                    _DecodeState(
                        self.start_generation(prompt_ids), prefix, pasts[row, -lengths[row] :]
                    )
                )
        generations = advance_generations([state.generation for state in states], logits)
        return [
            self._continue_decoding(s._replace(generation=g))
            for s, g in zip(states, generations, strict=True)
        ]

    def decode_step(
        self, backend: Backend, states: Sequence[_DecodeState]
    ) -> list[Generation | Row]:
        generations = [state.generation for state in states]
        draft_length = speculative_decoding.MAX_TOKENS_PER_PASS // len(states) - 1
        draft_length = max(min(draft_length, *(g.remaining_tokens for g in generations)), 0)
        drafts = [
            speculative_decoding.propose_draft(np.r_[g.prompt_ids, g.ids], draft_length).tolist()
            for g in generations
        ]
        ids = torch.tensor(
            [[g.ids[-1], *draft] for g, draft in zip(generations, drafts, strict=True)]
        )
        runs = [
            list(rows)
            for _, rows in groupby(range(len(states)), lambda row: id(states[row].prefix))
        ]
        groups = [(states[rows[0]].prefix, slice(rows[0], rows[-1] + 1)) for rows in runs]
        inputs = DecodeInputs(ids, [state.past for state in states], groups)
        logits, new_pasts = backend.run(DecoderNetwork.run_decode_step, inputs)
        outputs = []
        for state, new_past, generation in zip(
            states, new_pasts, advance_generations(generations, logits, drafts), strict=True
        ):
            past = torch.cat(
                [state.past, new_past[: len(generation.ids) - len(state.generation.ids)]]
            )
            outputs.append(self._continue_decoding(_DecodeState(generation, state.prefix, past)))
        return outputs

    def count_free_positions(self, prompt_length: int) -> float:
        threshold = self.rescale_threshold if prompt_length <= self.rescale_threshold else math.inf
        return min(self.files.max_tokens, threshold) - prompt_length

    def check_answer_length(self, prompt_length: int, answer_length: int) -> None:
        self.check_length(prompt_length + answer_length)
        if (excess := answer_length - self.count_free_positions(prompt_length)) > 0:
            raise InvalidInput(
                f"{self.files.source} rescales its positions after {self.rescale_threshold:,} "
                f"tokens, within the answer; shorten the context by {excess:,} tokens"
            )

    def _continue_decoding(self, state: _DecodeState) -> Generation | Row:
        if state.generation.is_finished:
            return state.generation
        is_rescaled = len(state.generation.prompt_ids) > self.rescale_threshold
        batch_group = is_rescaled if self.batches_contexts else (id(state.prefix), len(state.past))
        return Row.for_decoding(state, batch_group)

    def _get_vision_identity(self) -> object:
        return self.processor and [
            self.image_prompt.template,
            self.processor.image_processor.to_json_string(),
        ]


def _count_common_tokens(left: Array, right: Array) -> int:
    length = min(len(left), len(right))
    return int(np.r_[left[:length] != right[:length], True].argmax())
