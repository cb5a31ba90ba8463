"""The graphs of a decoder-only model. Rows follow a cached prefix, and are padded on the left."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from askwhy.errors import InvalidInput
from askwhy_server.inference.adapters.base import TokenInputs
from askwhy_server.inference.adapters.generative.language_model import (
    LabelTarget,
    LanguageNetwork,
    ModelInputs,
    run_library_generate,
)
from askwhy_server.inference.adapters.generative.prefix_attention import (
    IMPLEMENTATION_NAME,
    PrefixAttention,
    PrefixCache,
    PrefixEncodingComplete,
    flatten_layers,
    run_prefix_attention,
)
from askwhy_server.inference.adapters.generative.query import SourceInputs, compute_source_bias
from askwhy_server.inference.adapters.pretrained import find_token_embeddings, interpolate_output
from askwhy_server.inference.batch import Batch, list_context_groups

_PADDING_POSITION = 2**40
_RELATIVE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}

type PromptBatch = Batch[TokenInputs | SourceInputs, LabelTarget, Any]
type Layers = list[tuple[Tensor, Tensor]]


class PrefixInputs(NamedTuple):
    inputs: ModelInputs
    reused: PrefixCache | None = None
    """The cache of the first tokens of `inputs`."""


class DecodeInputs(NamedTuple):
    ids: Tensor
    """[row, token]: each row's last token, and its draft."""
    pasts: Sequence[Tensor]
    """For each row, the keys and values [token, width] of its tokens after the prefix."""
    groups: Sequence[tuple[PrefixCache | None, slice]]


class DecoderNetwork(LanguageNetwork):
    """Uses `PrefixAttention` if that reproduces the model, and otherwise the library's KV cache.

    With the library's cache, the rows of a batch must have one context and one length.
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self._tokenizer = model.eval(), tokenizer
        self._library_attention = model.config.get_text_config()._attn_implementation
        self.uses_prefix_attention, self._layer_count = False, 0
        # Decoding is bound by reading the weights, which a CPU does fastest in column-major order.
        embedding = model.get_input_embeddings().weight
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight is not embedding and layer.weight.is_cpu:
                layer.weight.data = layer.weight.data.t().contiguous().t()

    @torch.no_grad()
    def select_attention(self, source: str) -> None:
        """Compare each implementation with one uncached pass, since no configuration tells."""
        config = self.model.config.get_text_config()
        ids = torch.arange(40, 48, device=self.model.device)[None] % config.vocab_size
        expected, self._embeddings = find_token_embeddings(self.model, ids)
        layer_types = set(getattr(config, "layer_types", None) or ())
        if layer_types <= {"full_attention", "sliding_attention"}:
            AttentionInterface.register(IMPLEMENTATION_NAME, run_prefix_attention)
            self._set_attention(IMPLEMENTATION_NAME)
        if self.uses_prefix_attention and not self._reproduces_logits(ids, expected):
            self._set_attention(self._library_attention)
        if not (self.uses_prefix_attention or self._reproduces_logits(ids, expected)):
            raise InvalidInput(
                f"{source} is a {type(self.model).__name__}, which cannot continue from a cached "
                "context; give it as --model package.module:factory (docs/models.md)"
            )
        ids = torch.cat([ids, ids.flip(1)])
        inputs = TokenInputs(
            ids, torch.full_like(ids, 50 % config.vocab_size), torch.ones_like(ids)
        )
        logits, _ = self.run_prefill(Batch(torch.zeros_like(ids).float(), inputs, None, None))
        if not self._is_close(logits[0], logits[1]):
            raise InvalidInput(
                f"{source} reads token ids other than through its embeddings, so no baseline can "
                "hide the question from it"
            )

    def encode_prefix(self, request: PrefixInputs) -> PrefixCache:
        (inputs, reused), all_ids = request, request.inputs.ids
        start = len(reused.ids) if reused else 0
        arguments = inputs._replace(ids=all_ids[:, start:]).to_arguments()
        positions = torch.arange(start, all_ids.shape[1], device=all_ids.device)[None]
        if self.uses_prefix_attention:
            attention = PrefixAttention(
                [(reused, slice(None))],
                positions,
                positions,
                stop_after_layers=self._layer_count or 10**9,
            )
            with attention.activate(), suppress(PrefixEncodingComplete):
                self.model(**arguments, position_ids=positions, use_cache=False, logits_to_keep=1)
            layers, self._layer_count = attention.new_layers, len(attention.new_layers)
        else:
            cache: Any = DynamicCache()
            self.model(**arguments, cache=cache, use_cache=True, logits_to_keep=1)
            layers = [(layer.keys, layer.values) for layer in cache.layers]
        for index, (keys, values) in enumerate(layers):
            if reused:
                keys, values = (
                    torch.cat(pair, 2)
                    for pair in zip(reused.layers[index], (keys, values), strict=True)
                )
            layers[index] = keys.contiguous(), values.contiguous()
        return PrefixCache(layers, all_ids[0].numpy(force=True), inputs.pixel_values is not None)

    def run_prefill(self, batch: Batch[TokenInputs, Any, Any]) -> tuple[Tensor, Tensor]:
        """The next token's logits [row, 1, vocabulary], and keys and values [row, token, width]."""
        logits, layers = self._run_batch(batch, 1)
        return logits, flatten_layers(layers)

    def run_decode_step(self, inputs: DecodeInputs) -> tuple[Tensor, Tensor]:
        """The logits after each of `inputs.ids`, and their keys and values."""
        ids, pasts, groups = inputs
        past = nn.utils.rnn.pad_sequence(list(pasts), batch_first=True)
        past_lengths = torch.tensor([len(row) for row in pasts], device=ids.device)
        past_mask = torch.arange(past.shape[1], device=ids.device) < past_lengths[:, None]
        mask = torch.cat([past_mask.long(), torch.ones_like(ids)], 1)
        logits, layers = self._run_model(ids, mask, groups, ids.shape[1], past)
        return logits, flatten_layers(layers)

    def compute_label_logits(self, batch: PromptBatch) -> Tensor:
        return self._run_batch(batch, batch.target.labels.shape[1])[0]

    def generate_with_library(self, inputs: tuple[ModelInputs, Any]) -> tuple[Tensor, Tensor]:
        with self._use_library_attention():
            return run_library_generate(self.model, *inputs, self._tokenizer)

    def _run_batch(self, batch: Batch[Any, Any, Any], logit_count: int) -> tuple[Tensor, Layers]:
        inputs, groups = batch.inputs, list_context_groups(batch.shared)
        if isinstance(inputs, SourceInputs):
            key_bias = compute_source_bias(batch.alphas, inputs.key_sources)
            return self._run_model(inputs.ids, inputs.mask, groups, logit_count, key_bias=key_bias)
        with ExitStack() as stack:
            for embedding in self._embeddings:
                stack.enter_context(
                    interpolate_output(embedding, inputs.baseline_ids, batch.alphas)
                )
            return self._run_model(inputs.ids, inputs.mask, groups, logit_count)

    def _run_model(
        self,
        ids: Tensor,
        mask: Tensor,
        groups: Sequence[tuple[PrefixCache | None, slice]],
        logit_count: int,
        past: Tensor | None = None,
        key_bias: Tensor | None = None,
    ) -> tuple[Tensor, Layers]:
        """`mask` covers the tokens of `past` and `ids`. Returns logits and the new layers."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        for prefix, rows in groups:
            positions[rows] += len(prefix.ids) if prefix else 0
        query_positions = positions[:, -ids.shape[1] :]
        arguments = {
            "input_ids": ids,
            "position_ids": query_positions,
            "logits_to_keep": logit_count,
        }
        if self.uses_prefix_attention:
            key_positions = positions.masked_fill(mask == 0, _PADDING_POSITION)
            attention = PrefixAttention(groups, query_positions, key_positions, past, key_bias)
            with attention.activate():
                logits = self.model(**arguments, use_cache=False).logits
            self._window_sizes = attention.window_sizes
            return logits[:, -logit_count:], attention.new_layers
        cache = self._fill_library_cache(groups[0][0], past, len(ids))
        full_mask = nn.functional.pad(ids.new_ones(ids.shape), (cache.get_seq_length(), 0), value=1)
        logits = self.model(
            **arguments, attention_mask=full_mask, cache=cache, use_cache=True
        ).logits
        new = slice(-ids.shape[1], None)
        return logits[:, -logit_count:], [
            (layer.keys[:, :, new], layer.values[:, :, new]) for layer in cache.layers
        ]

    def _fill_library_cache(
        self, prefix: PrefixCache | None, past: Tensor | None, row_count: int
    ) -> Any:
        cache: Any = DynamicCache()
        for index, layer in enumerate(prefix.layers if prefix else []):
            cache.update(*(tensor.expand(row_count, -1, -1, -1) for tensor in layer), index)
        if past is not None:
            parts = past.split([heads * size for heads, size in self._cache_shapes], 2)
            tensors = [
                p.unflatten(2, shape).transpose(1, 2)
                for p, shape in zip(parts, self._cache_shapes, strict=True)
            ]
            for index in range(len(tensors) // 2):
                cache.update(tensors[2 * index], tensors[2 * index + 1], index)
        return cache

    def _reproduces_logits(self, ids: Tensor, expected: Tensor) -> bool:
        """Whether a prefix, a prefill and a decode step give the last logits of `expected`."""
        prefix_ids, prompt_ids, last_ids = ids.split([4, 3, 1], 1)
        try:
            prefix = self.encode_prefix(PrefixInputs(ModelInputs(prefix_ids)))
            self._cache_shapes = [
                (t.shape[1], t.shape[3]) for layer in prefix.layers for t in layer
            ]
            mask = nn.functional.pad(
                torch.ones_like(prompt_ids), (int(self.uses_prefix_attention), 0)
            )
            padded_ids = nn.functional.pad(prompt_ids, (mask.shape[1] - 3, 0))
            _, past = self.run_prefill(
                Batch(mask.float(), TokenInputs(padded_ids, padded_ids, mask), None, prefix)
            )
            actual, _ = self.run_decode_step(
                DecodeInputs(last_ids, [past[0, -3:]], list_context_groups(prefix))
            )
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            return False
        # A model that applies its window only through the mask would go wrong on long inputs alone.
        is_sliding = any(DynamicCache(config=self.model.config).is_sliding)
        misses_window = self.uses_prefix_attention and is_sliding and not self._window_sizes
        return not misses_window and self._is_close(actual[0, -1], expected[0, -1])

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        error = (actual.float() - expected.float()).norm() / expected.float().norm()
        return bool(error <= _RELATIVE_TOLERANCE[self.model.dtype])

    def _set_attention(self, name: str) -> None:
        self.model.config.get_text_config()._attn_implementation_internal = name
        self.uses_prefix_attention = name == IMPLEMENTATION_NAME

    @contextmanager
    def _use_library_attention(self) -> Iterator[None]:
        name = IMPLEMENTATION_NAME if self.uses_prefix_attention else self._library_attention
        self._set_attention(self._library_attention)
        try:
            yield
        finally:
            self._set_attention(name)
