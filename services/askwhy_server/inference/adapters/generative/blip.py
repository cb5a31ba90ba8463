"""BLIP for visual QA. An image is encoded once, down to its cross-attention keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import BlipForQuestionAnswering, BlipImageProcessorPil

from askwhy.limits import check_size
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, Source
from askwhy_server.context.base import BaseContext
from askwhy_server.context.image import find_regions
from askwhy_server.inference.adapters.base import (
    Adapter,
    ImageInputs,
    PreprocessedImage,
    TokenInputs,
    build_token_features,
    to_tensors,
)
from askwhy_server.inference.adapters.generative.decoding import (
    AnswerTokens,
    DecodingRules,
    Generation,
    select_next_tokens,
    sum_label_log_probs,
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
from askwhy_server.inference.adapters.pretrained import PretrainedFiles, interpolate_output
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.batch import (
    Batch,
    Operation,
    Row,
    SharedContext,
    list_context_groups,
    stack_padded,
)
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import Network, set_graph_name


class ImageCache(NamedTuple):
    """Each [layer, 1, head, patch, head size]."""

    keys: Tensor
    values: Tensor


class BlipTarget(NamedTuple):
    """Each [row, token]."""

    decoder_ids: Tensor
    labels: Tensor
    target_mask: Tensor


class DecoderInputs(NamedTuple):
    states: Tensor
    """The question encoder's output, with its `mask`."""
    mask: Tensor
    decoder_ids: Tensor


type BlipBatch = Batch[TokenInputs | SourceInputs, BlipTarget, Any]


def _project_heads(attention: Any, projection: nn.Module, states: Tensor) -> Tensor:
    """[row, token, hidden] -> [row, head, token, head size]"""
    heads: Tensor = projection(states).unflatten(-1, (attention.num_attention_heads, -1))
    return heads.transpose(1, 2)


def _project_keys_values(block: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    attention = block.self
    keys, values = (_project_heads(attention, p, states) for p in (attention.key, attention.value))
    return keys, values


def _apply_attention(
    block: Any, states: Tensor, memory: tuple[Tensor, Tensor], mask: Tensor | None = None
) -> Tensor:
    queries = _project_heads(block.self, block.self.query, states)
    attended = nn.functional.scaled_dot_product_attention(queries, *memory, mask)
    output: Tensor = block.output(attended.transpose(1, 2).flatten(2), states)
    return output


def _apply_self_attention(block: Any, states: Tensor, mask: Tensor) -> Tensor:
    return _apply_attention(block, states, _project_keys_values(block, states), mask)


def _attend_to_images(
    block: Any, states: Tensor, images: Any, layer_index: int, bias: Tensor | None
) -> Tensor:
    """Tokens attend to their image independently, so flattening its rows avoids copying keys."""
    queries, attended = block.self.query(states), []
    for image, rows in list_context_groups(images):
        heads = queries[rows].flatten(0, 1).unflatten(-1, (block.self.num_attention_heads, -1))
        memory = image.keys[layer_index], image.values[layer_index]
        output = nn.functional.scaled_dot_product_attention(
            heads.transpose(0, 1)[None], *memory, bias
        )
        attended.append(output[0].transpose(0, 1).flatten(1))
    result: Tensor = block.output(torch.cat(attended).view_as(states), states)
    return result


class BlipNetwork(Network):
    """Uses the stock layers, but not their forward, which projects the image in every call."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @set_graph_name("encode")
    def encode_image(self, inputs: ImageInputs) -> tuple[Tensor, Tensor]:
        patches = self.model.vision_model(pixel_values=inputs.pixels)[0]
        blocks = [layer.crossattention for layer in self.model.text_encoder.encoder.layer]
        keys, values = zip(*(_project_keys_values(block, patches) for block in blocks), strict=True)
        return torch.stack(keys), torch.stack(values)

    @set_graph_name("question")
    def encode_question(self, batch: BlipBatch) -> tuple[Tensor]:
        encoder, inputs, patch_bias = self.model.text_encoder, batch.inputs, None
        if isinstance(inputs, SourceInputs):
            states = encoder.embeddings(input_ids=inputs.ids)
            patch_bias = compute_source_bias(batch.alphas, inputs.key_sources)
            patch_bias = patch_bias.repeat_interleave(states.shape[1], 0)
        else:
            embedding = encoder.embeddings.word_embeddings
            with interpolate_output(embedding, inputs.baseline_ids, batch.alphas):
                states = encoder.embeddings(input_ids=inputs.ids)
        for index, layer in enumerate(encoder.encoder.layer):
            states = _apply_self_attention(layer.attention, states, inputs.mask[:, None, None, :])
            states = _attend_to_images(
                layer.crossattention, states, batch.shared, index, patch_bias
            )
            states = layer.feed_forward_chunk(states)
        return (states,)

    def generate_with_library(self, inputs: tuple[Tensor, Tensor, int]) -> tuple[Tensor, Tensor]:
        """Stock `generate` for a question's ids and an image, and its tokens' log probabilities."""
        (ids, pixels), model = (tensor.to(self.model.device) for tensor in inputs[:2]), self.model
        options = {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, pixels, max_new_tokens=inputs[2], **options)
        answer_ids, log_probs = output.sequences[0, 1:], torch.cat(output.logits).log_softmax(-1)
        return answer_ids, log_probs.gather(1, answer_ids[:, None])[:, 0]

    @set_graph_name("next_token")
    def predict_next_token(self, inputs: DecoderInputs) -> tuple[Tensor, Tensor]:
        return select_next_tokens(self.model.text_decoder.cls(self._run_decoder(inputs)[:, -1]))

    def compute_log_probs(self, batch: BlipBatch) -> Tensor:
        decoder_ids, labels, target_mask = batch.target
        inputs = DecoderInputs(*self.encode_question(batch), batch.inputs.mask, decoder_ids)
        logits = self.model.text_decoder.cls(self._run_decoder(inputs))
        return sum_label_log_probs(logits, labels, target_mask)

    def _run_decoder(self, inputs: DecoderInputs) -> Tensor:
        decoder = self.model.text_decoder.bert
        states: Tensor = decoder.embeddings(input_ids=inputs.decoder_ids)
        indices = torch.arange(states.shape[1], device=states.device)
        causal_mask, question_mask = (
            indices[None] <= indices[:, None],
            inputs.mask[:, None, None, :],
        )
        for layer in decoder.encoder.layer:
            states = _apply_self_attention(layer.attention, states, causal_mask)
            memory = _project_keys_values(layer.crossattention, inputs.states)
            states = _apply_attention(layer.crossattention, states, memory, question_mask)
            states = layer.feed_forward_chunk(states)
        return states


@dataclass(frozen=True)
class SizedImage(PreprocessedImage):
    size: tuple[int, int]


class BlipAdapter(Adapter[SizedImage]):
    kinds = (CONTEXT_KIND_IMAGE,)
    is_generative = has_source_gradients = has_reference = batches_contexts = True

    @staticmethod
    def supports_architecture(architecture: str, config: Any) -> bool:
        return architecture == "BlipForQuestionAnswering"

    def __init__(self, files: PretrainedFiles, settings: ModelSettings) -> None:
        self.files, self.baseline, config = (
            files,
            files.tokenizer.pad_token,
            files.config.text_config,
        )
        self.start_id: int = config.bos_token_id
        stop_ids, max_tokens = (config.sep_token_id,), settings.max_answer_tokens
        self.rules = DecodingRules(files, stop_ids, max_tokens, config.vocab_size)
        self._processor: Any = files.load_processor(BlipImageProcessorPil)

    def load_network(self) -> Network:
        return BlipNetwork(self.files.load_model(BlipForQuestionAnswering))

    def get_identity(self) -> object:
        processor = self._processor.to_json_string()
        return ["blip", 1, self.files.get_identity(), processor, self.rules.max_tokens]

    def save(self, directory: Path) -> None:
        self.files.save(directory)
        self._processor.save_pretrained(directory)

    def preprocess_context(self, context: BaseContext[Image]) -> SizedImage:
        image = context.decode()
        pixels = self._processor(image, return_tensors="np")["pixel_values"]
        inputs = ImageInputs(torch.from_numpy(np.ascontiguousarray(pixels, np.float32)))
        return SizedImage(SharedContext(context.digest, inputs), inputs.pixels.nbytes, image.size)

    def tokenize_question(self, question: str, context: SizedImage) -> "BlipQuery":
        return BlipQuery(self, question, context)

    def encode_context(self, backend: Backend, source: ImageInputs) -> ImageCache:
        return ImageCache(*backend.run(BlipNetwork.encode_image, source))

    def predict(self, backend: Backend, batch: BlipBatch) -> list[Generation | Row]:
        (states,) = backend.run(BlipNetwork.encode_question, batch)
        generations = [Generation(self.rules, np.array([self.start_id]))] * len(states)
        return _Decoding(generations, states, batch.inputs.mask).start_decoding(backend)

    def decode_step(
        self, backend: Backend, states: Sequence[LockstepState]
    ) -> list[Generation | Row]:
        return decode_in_lockstep(backend, states)

    def predict_reference(self, backend: Backend, source: tuple[Tensor, Tensor]) -> Generation:
        inputs = *source, self.rules.max_tokens + 1
        generation = Generation(self.rules, np.array([self.start_id]))
        return generation.append_tokens(*backend.run(BlipNetwork.generate_with_library, inputs))


class _Decoding(LockstepBatch):
    def __init__(self, generations: list[Generation], states: Tensor, mask: Tensor) -> None:
        super().__init__(generations)
        self._states, self._mask = states, mask

    def run_step(self, backend: Backend) -> list[Generation]:
        decoder_ids = stack_padded(
            [np.r_[g.prompt_ids, g.ids].astype(np.int64) for g in self.generations]
        )
        inputs = DecoderInputs(self._states, self._mask, torch.from_numpy(decoder_ids))
        ids, log_probs = backend.run(BlipNetwork.predict_next_token, inputs)
        rows = zip(self.generations, ids[:, None], log_probs[:, None], strict=True)
        return [generation.append_tokens(*token) for generation, *token in rows]


class BlipQuery(GenerativeQuery):
    def __init__(self, adapter: BlipAdapter, question: str, image: SizedImage) -> None:
        tokens, tokenizer = adapter.files.tokenize(question), adapter.files.tokenizer
        check_size("question", len(tokens), adapter.files.max_tokens - 2, "tokens")
        self.features, self.rules = build_token_features(tokens.offsets), adapter.rules
        self._adapter, self._question, self._image = adapter, question, image
        self.prompt_ids = ids = np.array(
            [tokenizer.cls_token_id, *tokens.ids, tokenizer.sep_token_id]
        )
        is_question = np.pad(np.ones(len(tokens), bool), 1)
        baseline_ids = np.where(is_question, tokenizer.pad_token_id, ids)
        inputs = TokenInputs(*to_tensors(ids, baseline_ids, np.ones(len(ids), bool)))
        self.prediction_row = Row(Operation.PREDICT, inputs, is_question, image.shared)

    def build_forced_row(self, tokens: AnswerTokens, operation: Operation) -> Row:
        labels = np.array(tokens.given + tokens.scored)
        decoder_ids, target_mask = (
            np.r_[self._adapter.start_id, labels[:-1]],
            np.arange(len(labels)) >= len(tokens.given),
        )
        target = BlipTarget(*to_tensors(decoder_ids, labels, target_mask))
        return replace(self.prediction_row, operation=operation, target=target)

    def build_source_row(self, target: Sequence[int], sources: Sequence[Source]) -> Row:
        config, row = self._adapter.files.config.vision_config, self.build_gradient_row(target)
        side = config.image_size // config.patch_size
        centers = ((np.indices((side, side)) + 0.5) / side).reshape(2, -1)[::-1].T
        # The first key is the class token, which belongs to no region.
        key_sources = torch.from_numpy(np.r_[0, find_regions(centers, self._image.size, sources)])
        return row.with_sources(
            SourceInputs(row.inputs.ids, row.inputs.mask, key_sources), len(sources)
        )

    def build_reference_row(self) -> Row:
        ids = self._adapter.files.tokenizer(self._question, return_tensors="pt")["input_ids"]
        return Row.for_reference((ids, self._image.shared.source.pixels))
