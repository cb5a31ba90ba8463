"""The prompts, baselines and generation settings of decoder-only and encoder-decoder models."""

import copy
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, CONTEXT_KIND_PASSAGE, CONTEXT_KIND_TABLE
from askwhy_server.context import probes
from askwhy_server.context.base import BaseContext, TextContext
from askwhy_server.inference.adapters.base import Adapter, Predictor
from askwhy_server.inference.adapters.generative import prompts
from askwhy_server.inference.adapters.generative.decoding import (
    MAX_REASONING_TOKENS,
    DecodingRules,
    Generation,
    sum_label_log_probs,
)
from askwhy_server.inference.adapters.model_location import load_weights
from askwhy_server.inference.adapters.pretrained import PretrainedFiles
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.mixed_precision import HALF_DTYPES
from askwhy_server.inference.batch import AnyBatch, Array, split_rows
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.context_cache import count_tensor_bytes
from askwhy_server.inference.messages import (
    REASONING_TAGS,
    TEXT_PROMPT,
    Conversation,
    ReasoningTags,
    has_context_placeholder,
)
from askwhy_server.inference.network import Network

BASELINE_CANDIDATES = (" ", " _", " ...", " -", " the", "\n")
# Settings that only `generate` itself implements.
_SEARCH_SETTINGS = (
    "num_beams",
    "guidance_scale",
    "stop_strings",
    "watermarking_config",
    "force_words_ids",
    "penalty_alpha",
    "dola_layers",
)
_PROCESSOR_SETTINGS = (
    "sequence_bias",
    "encoder_repetition_penalty",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "bad_words_ids",
    "min_length",
    "min_new_tokens",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "exponential_decay_length_penalty",
    "suppress_tokens",
    "begin_suppress_tokens",
)


class ModelInputs(NamedTuple):
    """One row's tokens [1, token], and the image that some of them stand for."""

    ids: Tensor
    pixel_values: Tensor | None = None
    pixel_attention_mask: Tensor | None = None

    def to_arguments(self) -> dict[str, Tensor]:
        image = {
            name: value
            for name, value in self._asdict().items()
            if name != "ids" and value is not None
        }
        return {"input_ids": self.ids, **image}


class LabelTarget(NamedTuple):
    """Each [row, token]."""

    labels: Tensor
    target_mask: Tensor


@dataclass(frozen=True)
class PromptContext:
    context: BaseContext[Any]
    text: str = ""
    image: ModelInputs | None = None
    """The image's pixels, and the tokens that stand for it."""

    @property
    def conversation(self) -> Conversation:
        return Conversation.from_context(self.context.message)

    @property
    def nbytes(self) -> int:
        return (
            16 * len(self.text) + self.context.message.ByteSize() + count_tensor_bytes(self.image)
        )


class LanguageNetwork(Network):
    relative_noise = 1.0
    model: Any

    @abstractmethod
    def compute_label_logits(self, batch: AnyBatch) -> Tensor:
        """[row, label, vocabulary], with the labels of `batch.target` fed to the model."""

    def compute_log_probs(self, batch: AnyBatch) -> Tensor:
        return sum_label_log_probs(self.compute_label_logits(batch), *batch.target)

    def score_labels(self, batch: AnyBatch) -> tuple[Tensor, Tensor]:
        """Each [row, 1]: the log probability, and `Prediction.greedy_gap`."""
        logits, (labels, target_mask) = self.compute_label_logits(batch).float(), batch.target
        gaps = logits.amax(2) - logits.gather(2, labels[..., None])[..., 0]
        log_probs = sum_label_log_probs(logits, labels, target_mask)
        return log_probs, gaps.masked_fill(~target_mask, 0).amax(1, keepdim=True)

    @abstractmethod
    def generate_with_library(self, inputs: tuple[ModelInputs, Any]) -> tuple[Tensor, Tensor]:
        """The tokens that `generate` gives under a configuration, and their log probabilities."""


class LanguageModelAdapter(Adapter[PromptContext]):
    accepts_prompt = is_generative = has_reference = True
    network: LanguageNetwork

    def __init__(
        self, files: PretrainedFiles, settings: ModelSettings, processor: Any = None
    ) -> None:
        self.files, self.processor, self._renderer = files, processor, processor or files.tokenizer
        self.kinds = (CONTEXT_KIND_PASSAGE, CONTEXT_KIND_TABLE, CONTEXT_KIND_DOCUMENTS)
        prompt = TEXT_PROMPT if settings.prompt is None else settings.prompt
        if not (processor or has_context_placeholder(prompt)):
            raise InvalidInput("prompt must hold {context} exactly once")
        self.text_prompt = prompts.Prompt(files, self._renderer, prompt)
        self._config = config = files.load_generation_config()
        defaults = config._get_default_generation_params()
        self._custom_settings = {
            name: value
            for name in (*_SEARCH_SETTINGS, *_PROCESSOR_SETTINGS)
            if (value := getattr(config, name, None)) not in (None, defaults.get(name))
        }
        self.needs_library_search = any(name in self._custom_settings for name in _SEARCH_SETTINGS)
        self.rules = DecodingRules(
            files,
            self._find_stop_token_ids(),
            settings.max_answer_tokens,
            files.location.resized_vocab_size
            or files.config.get_text_config(decoder=True).vocab_size,
            self._find_reasoning_tags(),
            config.forced_bos_token_id if files.config.is_encoder_decoder else None,
            config.forced_eos_token_id is not None,
            self.text_prompt.find_reply_format(),
        )

    def load_network(self) -> LanguageNetwork:
        return self.build_network(self.files.load_model(self.get_model_class()))

    def load_gpu_network(self, device: torch.device, precision: str) -> LanguageNetwork:
        dtype = self.files.stored_dtype if self.files.stored_dtype in HALF_DTYPES else torch.float32
        dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(precision, dtype)
        model = load_weights(self.get_model_class(), self.files.location, dtype, device)
        return self.build_network(model)

    @abstractmethod
    def get_model_class(self) -> Any:
        """The class of transformers that loads this model."""

    @abstractmethod
    def build_network(self, model: Any) -> LanguageNetwork:
        """Set and return `network`."""

    def get_identity(self) -> object:
        text: list[object] = [
            self.text_prompt.template,
            self.rules.stop_token_ids,
            self.rules.max_tokens,
        ]
        if self._custom_settings or self.rules.reasoning_tags:
            text += [repr(self._custom_settings), self.rules.reasoning_tags]
        return ["generative", 2, self.files.get_identity(), text, self._get_vision_identity()]

    def calibrate_model(self, predictor: Predictor) -> None:
        """Choose the baseline: a dedicated padding token, or else the token most like deletion."""
        tokenizer = self.files.tokenizer
        # A model without a padding token reuses a meaningful one, such as the end of a turn.
        if "pad" in (tokenizer.pad_token or "").lower():
            self._set_baseline(tokenizer.pad_token_id)
            return
        context, questions = probes.create_example(self.kinds[0])

        def score_probes(at_baseline: bool) -> Array:
            queries = [
                Query(question=question if at_baseline else "", answer=answer, baseline=at_baseline)
                for question, answer in zip(
                    questions, probes.ANSWERS_BY_QUESTION.values(), strict=True
                )
            ]
            return np.array([p.log_probability for p in predictor.predict_sync(context, queries)])

        self._set_baseline(0)
        distances, without_question = {}, score_probes(at_baseline=False)
        for text in BASELINE_CANDIDATES:
            for token_id in self.files.tokenize(text).ids[-1:]:
                self._set_baseline(token_id)
                distances[token_id] = np.abs(
                    score_probes(at_baseline=True) - without_question
                ).sum()
        self._set_baseline(min(distances, key=distances.__getitem__))

    def preprocess_context(self, context: BaseContext[Any]) -> PromptContext:
        assert isinstance(context, TextContext)
        return PromptContext(context, context.format_text())

    def score_targets(self, backend: Backend, batch: AnyBatch) -> list[tuple[Array, ...]]:
        outputs = backend.run(LanguageNetwork.score_labels, batch)
        # Logits processors and searches can choose a token that is not the most probable.
        return split_rows(outputs[:1] if self._custom_settings else outputs)

    def predict_reference(self, backend: Backend, source: ModelInputs) -> Generation:
        rules, prompt_ids = self.rules, source.ids[0].numpy()
        generation, config = (
            Generation(rules, prompt_ids, self.count_free_positions(len(prompt_ids))),
            self._copy_config(),
        )
        # Greedy decoding may look one token further for the end. A search depends on its limit.
        answer_limit = rules.max_tokens + (
            not (rules.forces_last_token or self.needs_library_search)
        )

        def generate_tokens(token_limit: int) -> Generation:
            config.max_length = None  # `generate` warns on every call if both limits are set.
            config.max_new_tokens = int(min(token_limit, generation.max_total_tokens + 1))
            graph = type(self.network).generate_with_library
            return generation.append_tokens(*backend.run(graph, (source, config)))

        if not rules.reasoning_tags:
            result = generate_tokens(answer_limit)
            if not (result.is_reasoning or result.answer_start):
                return result
        return generate_tokens(answer_limit + MAX_REASONING_TOKENS)

    def start_generation(self, prompt_ids: Array, encoder_ids: Array | None = None) -> Generation:
        """`prompt_ids` are the decoder's tokens so far."""
        processors = None
        if self._custom_settings:
            model, config, length = self.network.model, self._copy_config(), len(prompt_ids)
            config.max_length = length + self.rules.max_tokens
            model._prepare_special_tokens(config, True, model.device)
            input_ids = torch.tensor(
                prompt_ids if encoder_ids is None else encoder_ids, device=model.device
            )
            processors = model._get_logits_processor(
                config, length, input_ids[None], device=model.device
            )
        return Generation(
            self.rules, prompt_ids, self.count_free_positions(len(prompt_ids)), processors
        )

    def count_free_positions(self, prompt_length: int) -> float:
        """How many tokens the decoder can read after a prompt."""
        return np.inf

    def check_length(self, token_count: int) -> None:
        if token_count > (limit := self.files.max_tokens):
            raise InvalidInput(
                f"the context, question and answer need {token_count:,} tokens, and "
                f"{self.files.source} reads at most {limit:,}; shorten the context"
            )

    def _get_vision_identity(self) -> object:
        return None

    def _copy_config(self) -> Any:
        """The model's generation configuration, without sampling."""
        config = copy.deepcopy(self._config)
        config.update(**config._get_default_generation_params(), defaults_only=True)
        config.do_sample, config.num_return_sequences = False, 1
        config.return_dict_in_generate = False
        config.eos_token_id = list(self.rules.stop_token_ids)
        return config

    def _set_baseline(self, token_id: int) -> None:
        self.baseline_id, self.baseline = token_id, self.files.tokenizer.decode([token_id])

    def _find_stop_token_ids(self) -> tuple[int, ...]:
        """The configured tokens, which `generate` stops at, and the tokenizer's own."""
        files, configured = self.files, self._config.eos_token_id
        ids = [
            *np.ravel(configured if configured is not None else []),
            files.tokenizer.eos_token_id,
        ]
        if not (files.config.is_encoder_decoder or self._renderer.chat_template):
            # A model without a chat template ends its answer with the line.
            for line_break in ("\n", "\n\n"):  # WordPiece has no token for either.
                ids += files.tokenize(line_break).ids[-1:]
        return tuple(dict.fromkeys(int(token_id) for token_id in ids if token_id is not None))

    def _find_reasoning_tags(self) -> ReasoningTags | None:
        """None if the model has no such tags, or if its prompt has already closed them."""
        markup = (
            f"{self._renderer.chat_template} {' '.join(self.files.tokenizer.get_added_vocab())}"
        )
        tags = next(
            (tags for tags in REASONING_TAGS if tags.opening in markup or tags.closing in markup),
            None,
        )
        return (
            None
            if tags is None or self.text_prompt.template.rstrip().endswith(tags.closing)
            else tags
        )


def run_library_generate(
    model: Any, inputs: ModelInputs, config: Any, tokenizer: Any
) -> tuple[Tensor, Tensor]:
    """Stock `generate`, and the log probabilities of its tokens from one uncached pass."""
    arguments: dict[str, Any] = {
        name: tensor.to(model.device) for name, tensor in inputs.to_arguments().items()
    }
    prompt_ids = arguments["input_ids"]
    options = {"tokenizer": tokenizer} if config.stop_strings else {}
    mask = torch.ones_like(prompt_ids)
    sequence = model.generate(**arguments, attention_mask=mask, generation_config=config, **options)
    if model.config.is_encoder_decoder:
        ids, arguments["decoder_input_ids"] = sequence[0, 1:], sequence[:, :-1]
    else:
        ids, arguments["input_ids"] = sequence[0, prompt_ids.shape[1] :], sequence[:, :-1]
        arguments["logits_to_keep"] = len(ids)
    logits = model(**arguments, use_cache=False).logits[0, -len(ids) :]
    return ids, logits.float().log_softmax(-1).gather(1, ids[:, None])[:, 0]
