"""The rows of a question for a decoder-only model: a shared prefix, and the tokens after it."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from askwhy.v1.types_pb2 import Source
from askwhy_server.context.base import TextContext
from askwhy_server.context.image import find_regions
from askwhy_server.inference.adapters.base import TokenInputs, build_token_features, to_tensors
from askwhy_server.inference.adapters.generative.decoding import (
    AnswerTokens,
)
from askwhy_server.inference.adapters.generative.language_model import (
    LabelTarget,
    ModelInputs,
    PromptContext,
)
from askwhy_server.inference.adapters.generative.query import GenerativeQuery, SourceInputs
from askwhy_server.inference.batch import (
    Array,
    Operation,
    Row,
    SharedContext,
)

if TYPE_CHECKING:
    from askwhy_server.inference.adapters.generative.decoder_only import DecoderOnlyAdapter

# A query's attention to this many prefix tokens costs about as much as the rest of its pass.
_PREFIX_TOKENS_PER_TOKEN = 2048


class DecoderQuery(GenerativeQuery):
    def __init__(
        self, adapter: "DecoderOnlyAdapter", question: str, context: PromptContext
    ) -> None:
        prompt = adapter.image_prompt if context.image else adapter.text_prompt
        self._tokens = tokens = prompt.tokenize(context.text, question, context.conversation)
        self._adapter, self._context, self.rules = adapter, context, adapter.rules
        self.features = build_token_features(tokens.question_offsets)
        self.prompt_ids, question_start = tokens.ids, tokens.question_slice.start
        if context.image:
            index = tokens.ids.tolist().index(adapter.processor.image_token_id)
            self.prompt_ids = np.r_[
                tokens.ids[:index], context.image.ids[0].numpy(), tokens.ids[index + 1 :]
            ]
            question_start += len(self.prompt_ids) - len(tokens.ids)
        self._is_question = np.zeros(len(self.prompt_ids), bool)
        self._is_question[question_start : question_start + len(self.features)] = True
        adapter.check_answer_length(len(self.prompt_ids), self.rules.max_tokens)
        # The tokens before the question cannot depend on it.
        self._prefix_length = self._limit_prefix(question_start)
        self.prediction_row = self._build_row(Operation.PREDICT, [], self._prefix_length)
        if adapter.needs_library_search:
            baseline_ids = np.where(self._is_question, adapter.baseline_id, self.prompt_ids)
            self.prediction_row = Row.for_reference(
                *map(self._to_inputs, (self.prompt_ids, baseline_ids))
            )

    def build_forced_row(
        self, tokens: AnswerTokens, operation: Operation, prefix_length: int | None = None
    ) -> Row:
        answer_ids = (tokens.given + tokens.scored)[:-1]
        self._adapter.check_answer_length(len(self.prompt_ids), len(answer_ids))
        row = self._build_row(
            operation, answer_ids, self._prefix_length if prefix_length is None else prefix_length
        )
        return replace(
            row,
            target=LabelTarget(
                *to_tensors(np.array(tokens.scored), np.ones(len(tokens.scored), bool))
            ),
        )

    def build_source_row(self, target: Sequence[int], sources: Sequence[Source]) -> Row:
        context = self._context.context
        if isinstance(context, TextContext):
            key_sources = self._tokens.map_sources(context.locate_sources(sources))
        else:
            key_sources = self._map_image_tokens(sources)
        # If the question comes first, the prefix extends to the end of the context.
        context_end = int(np.flatnonzero(key_sources).max(initial=-1)) + 1
        prefix_length = self._limit_prefix(max(context_end, self._prefix_length))
        row = self.build_forced_row(
            self.rules.parse_target(target), Operation.GRADIENT, prefix_length
        )
        key_sources = np.pad(key_sources, (0, prefix_length + row.length - len(key_sources)))
        return row.with_sources(
            SourceInputs(row.inputs.ids, row.inputs.mask, torch.from_numpy(key_sources)),
            len(sources),
        )

    def build_reference_row(self) -> Row:
        if self._context.image:
            return Row.for_reference(self._to_inputs(self.prompt_ids))
        is_plain = not self._adapter.text_prompt.has_chat_template
        ids = self._adapter.files.tokenizer(self._tokens.text, add_special_tokens=is_plain)[
            "input_ids"
        ]
        return Row.for_reference(self._to_inputs(np.array(ids)))

    def _limit_prefix(self, length: int) -> int:
        """A row needs one token, and a prefix must be on its row's side of a rescaling."""
        length = min(length, len(self.prompt_ids) - 1)
        return 0 if length <= self._adapter.rescale_threshold < len(self.prompt_ids) else length

    def _to_inputs(self, ids: Array) -> ModelInputs:
        return ModelInputs(torch.from_numpy(ids[None]), *(self._context.image or ())[1:])

    def _build_row(self, operation: Operation, answer_ids: list[int], prefix_length: int) -> Row:
        adapter, prefix_ids = self._adapter, self.prompt_ids[:prefix_length]
        ids = np.r_[self.prompt_ids[prefix_length:], np.array(answer_ids, np.int64)]
        is_question = np.pad(self._is_question[prefix_length:], (0, len(answer_ids)))
        inputs = TokenInputs(
            *to_tensors(ids, np.where(is_question, adapter.baseline_id, ids), np.ones_like(ids))
        )
        key = hashlib.sha256(prefix_ids.tobytes()).hexdigest() + (
            self._context.context.digest if self._context.image else ""
        )
        token_cost = len(ids) * prefix_length // _PREFIX_TOKENS_PER_TOKEN
        shared = (
            SharedContext(key, self._to_inputs(prefix_ids), token_cost) if prefix_length else None
        )
        is_rescaled = len(self.prompt_ids) > adapter.rescale_threshold
        batch_group = is_rescaled if adapter.batches_contexts else len(ids)
        return Row(operation, inputs, is_question, shared, pad_left=True, batch_group=batch_group)

    def _map_image_tokens(self, sources: Sequence[Source]) -> Array:
        """A tile's tokens follow a tag with its row and column. The last is the whole image."""
        processor = self._adapter.processor
        tags = re.findall(
            r"<row_(\d+)_col_(\d+)>", self.rules.decode_text(self.prompt_ids.tolist(), False)
        )
        tiles = [(int(row) - 1, int(column) - 1) for row, column in tags]
        row_count, column_count = np.max([(0, 0), *tiles], 0) + 1
        side = math.isqrt(processor.image_seq_len)
        ys, xs = ((np.indices((side, side)) + 0.5) / side).reshape(2, -1)
        centers = [
            np.c_[(column + xs) / column_count, (row + ys) / row_count] for row, column in tiles
        ]
        key_sources = np.zeros(len(self.prompt_ids), np.int64)
        regions = find_regions(
            np.concatenate([*centers, np.c_[xs, ys]]), self._context.context.decode().size, sources
        )
        key_sources[self.prompt_ids == processor.image_token_id] = regions
        return key_sources
