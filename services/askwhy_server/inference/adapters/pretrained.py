"""What the adapters of Hugging Face models share: tokenization and interpolation."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import xxhash
from tokenizers import Encoding, Tokenizer
from torch import Tensor, nn
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

from askwhy.errors import InvalidInput
from askwhy_server.inference.adapters.model_location import ModelLocation, load_weights
from askwhy_server.inference.network import interpolate_embeddings

_UNLIMITED = 10**9


class PretrainedFiles:
    """A model's configuration and tokenizer, from a hub name or a directory."""

    def __init__(self, location: ModelLocation) -> None:
        self.location, self.source, self.config = location, location.source, location.config
        self.stored_dtype, adapter = self.config.dtype, location.adapter
        has_own_tokenizer = adapter and adapter.find_file("tokenizer_config.json")
        name, revision = adapter if adapter and has_own_tokenizer else location.base
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            name, revision=revision, config=self.config, trust_remote_code=False
        )
        if not self.tokenizer.is_fast:
            raise InvalidInput(f"{self.source} needs a tokenizer.json, which gives word offsets")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise InvalidInput(f"{self.source} has no tokenizer; save one beside the weights")
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        definition = self.tokenizer.backend_tokenizer.to_str()
        self._tokenizer_digest = xxhash.xxh3_128_hexdigest(definition.encode())
        # Trimming assumes that a token's leading space is in the text, which a prefix space is not.
        definition = definition.replace('"trim_offsets":true', '"trim_offsets":false')
        # Copies, which any thread may use.
        self.markup_tokenizer: Tokenizer = Tokenizer.from_str(definition)
        self._text_tokenizer: Tokenizer = Tokenizer.from_str(self._hide_control_tokens(definition))
        self._text_tokenizer.encode_special_tokens = True

    @cached_property
    def control_token_ids(self) -> set[int]:
        """Special tokens, and added tags that the chat template writes, such as "<tool_call>"."""
        template = str(self.tokenizer.chat_template)
        return {
            token_id
            for token_id, token in self.markup_tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content[:1] in "<[" and token.content in template)
        } - {self.tokenizer.unk_token_id}  # Ordinary text produces that one.

    def _hide_control_tokens(self, definition: str) -> str:
        """The tokenizer's JSON `definition`, changed so that no text matches a control token."""
        added_tokens = self.markup_tokenizer.get_added_tokens_decoder()
        is_unigram = type(self.markup_tokenizer.model).__name__ == "Unigram"
        if not is_unigram and all(added_tokens[i].special for i in self.control_token_ids):
            return definition
        parts = json.loads(definition)
        # A unigram vocabulary holds "</s>" as an ordinary piece too.
        pieces = parts["model"]["vocab"] if is_unigram else []
        hidden = {i for i in self.control_token_ids if i < len(pieces)} - {
            parts["model"].get("unk_id")
        }
        for token_id in hidden:
            pieces[token_id][0] = f"\ufdd0 {token_id}"  # Text is split at spaces before matching.
        parts["added_tokens"] = [
            token | {"special": token["special"] or token["id"] in self.control_token_ids}
            for token in parts["added_tokens"]
            if token["id"] not in hidden
        ]
        return json.dumps(parts)

    def tokenize(self, text: str) -> Encoding:
        """Tokenize a user's `text`, in which special tokens such as "[SEP]" are plain text."""
        return self._text_tokenizer.encode(text, add_special_tokens=False)

    @property
    def max_tokens(self) -> int:
        """The longest sequence that the model has positions for."""
        text = self.config.get_text_config()
        positions = getattr(text, "max_position_embeddings", 0) or getattr(text, "n_positions", 0)
        return int(positions if positions > 0 else min(self.tokenizer.model_max_length, _UNLIMITED))

    def get_identity(self) -> object:
        config = json.loads(self.config.to_json_string(use_diff=False))
        return [self._tokenizer_digest, _remove_provenance(config)]

    def load_model(self, loader: Any) -> Any:
        return load_weights(loader, self.location)

    def load_processor(self, loader: Any = AutoProcessor, **options: str) -> Any:
        name, revision = self.location.base
        return loader.from_pretrained(name, revision=revision, **options)

    def load_generation_config(self) -> Any:
        """As `from_pretrained` finds it: in its own file, or else in config.json."""
        base, loader = self.location.base, cast(Any, GenerationConfig)
        name, revision = base
        if base.find_file("generation_config.json"):
            return loader.from_pretrained(name, revision=revision)
        options = {"revision": revision, "_from_model_config": True}
        return loader.from_pretrained(name, "config.json", **options)

    def save(self, directory: Path) -> None:
        self.config.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)


def _remove_provenance(config: dict[str, Any]) -> dict[str, Any]:
    """Drop paths and versions, so that a moved model keeps its fingerprint."""
    return {
        key: _remove_provenance(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and key != "transformers_version"
    }


@contextmanager
def interpolate_output(
    embedding: nn.Module, baseline_ids: Tensor, alphas: Tensor, is_time_major: bool = False
) -> Iterator[None]:
    """Within the block, `embedding` returns its output at `alphas` on the path from `baseline_ids`.

    The model still gets the real token ids, so its positions and masks are the plain prediction's.
    """

    def interpolate_hook(module: nn.Module, _: object, real: Tensor) -> Tensor:
        if is_time_major:
            return interpolate_embeddings(module.forward(baseline_ids.T), real, alphas.T).to(
                real.dtype
            )
        pad_length = real.shape[1] - alphas.shape[1]  # Longformer and BigBird pad their own input.
        ids, padded_alphas = baseline_ids, alphas
        if pad_length:
            ids = nn.functional.pad(ids, (0, pad_length))
            padded_alphas = nn.functional.pad(alphas, (0, pad_length), value=1.0)
        return interpolate_embeddings(module.forward(ids), real, padded_alphas).to(real.dtype)

    with embedding.register_forward_hook(interpolate_hook):
        yield


def find_token_embeddings(model: Any, ids: Tensor) -> tuple[Tensor, list[nn.Module]]:
    """The logits for `ids`, and every embedding that looks those ids up, as Gemma's layers do."""
    embeddings = {model.get_input_embeddings(): None}

    def record_lookup(module: nn.Module, arguments: Any, options: Any, output: Tensor) -> None:
        if not (arguments and isinstance(arguments[0], Tensor) and arguments[0].equal(ids)):
            return
        # BART's position embedding takes the ids too, but reads only their shape.
        if not module.forward(ids.flip(1), *arguments[1:], **options).equal(output):
            embeddings[module] = None

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(record_lookup, with_kwargs=True))
        return model(input_ids=ids, use_cache=False).logits, list(embeddings)
