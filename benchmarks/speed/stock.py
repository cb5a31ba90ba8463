"""Captum on unmodified transformers models, with askwhy's target probability and baseline.

Each call includes the prediction that selects the target. The tests use these as an oracle.
For a reference model, `plain_<package name>.py` provides the class instead.
"""

import importlib
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers as hf
from captum.attr import IntegratedGradients, LayerIntegratedGradients
from PIL import Image
from torch import Tensor, nn

from askwhy.v1.types_pb2 import Context
from askwhy_server.inference.adapters.extractive import ExtractiveAdapter
from askwhy_server.inference.adapters.generative.blip import BlipAdapter
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_adapter
from askwhy_server.reference_models import NETWORKS, find_checkpoint


@dataclass(frozen=True)
class IntegrationRule:
    """The integration arguments of Captum's `attribute`, with Captum's default values."""

    method: str = "gausslegendre"
    n_steps: int = 50
    internal_batch_size: int | None = None


@dataclass(frozen=True)
class CaptumResult:
    answer: str
    probability: float
    token_scores: np.ndarray
    """[question token]"""


def _load_frozen_model(
    model_class: Any, source: str, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    return model_class.from_pretrained(source, dtype=dtype).to(device).eval().requires_grad_(False)


class StockExtractive:
    """Explains an extractive model. The passage must fit in one window."""

    def __init__(
        self,
        source: str,
        may_abstain: bool,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model = _load_frozen_model(hf.AutoModelForQuestionAnswering, source, device, dtype)
        self.tokenizer, self.may_abstain = hf.AutoTokenizer.from_pretrained(source), may_abstain
        embedding_layer = self.model.get_input_embeddings()
        self.captum = LayerIntegratedGradients(self._compute_span_probability, embedding_layer)

    def explain(self, question: str, context: Context, rule: IntegrationRule) -> CaptumResult:
        return self.explain_batch([question], [context.passage], rule)[0]

    def explain_batch(
        self, questions: Sequence[str], passages: Sequence[str], rule: IntegrationRule
    ) -> list[CaptumResult]:
        """Return one result for each pair of `questions` and `passages`."""
        device = self.model.device
        batch = self.tokenizer(list(questions), list(passages), padding=True, return_tensors="pt")
        sequence_ids = [
            [-1 if sequence_id is None else sequence_id for sequence_id in encoding.sequence_ids]
            for encoding in batch.encodings
        ]
        sequence_ids = torch.tensor(sequence_ids, device=device)
        is_question, is_passage = sequence_ids == 0, sequence_ids == 1
        ids, mask = batch["input_ids"].to(device), batch["attention_mask"].to(device)
        type_ids = batch.get("token_type_ids", torch.zeros_like(ids)).to(device)
        span_mask = is_passage.clone()
        span_mask[:, 0] = True
        with torch.no_grad():
            start_probs, end_probs = self._score_boundaries(ids, mask, type_ids, span_mask)
        span_probs = (start_probs * is_passage)[:, :, None] * (end_probs * is_passage)[:, None]
        span_probs = span_probs.triu().tril(29)
        span_probs[:, 0, 0] = start_probs[:, 0] * end_probs[:, 0] * self.may_abstain
        probabilities, flat_indices = span_probs.flatten(1).max(1)
        spans = torch.stack([flat_indices // ids.shape[1], flat_indices % ids.shape[1]], 1)
        attributions = self.captum.attribute(
            ids,
            ids.masked_fill(is_question, self.tokenizer.pad_token_id),
            additional_forward_args=(mask, type_ids, span_mask, spans),
            **vars(rule),
        )
        results = []
        for row, (first, last) in enumerate(spans.tolist()):
            offsets = batch.encodings[row].offsets
            answer = passages[row][offsets[first][0] : offsets[last][1]].strip()
            token_scores = attributions[row].float().sum(-1)[is_question[row]].numpy(force=True)
            results.append(CaptumResult(answer, probabilities[row].item(), token_scores))
        return results

    def _score_boundaries(
        self, ids: Tensor, mask: Tensor, type_ids: Tensor, span_mask: Tensor
    ) -> list[Tensor]:
        """Return the start and the end probabilities [row, token], over `span_mask`."""
        type_inputs = {"token_type_ids": type_ids} if self.model.config.model_type == "bert" else {}
        output = self.model(ids, attention_mask=mask, **type_inputs)
        return [
            logits.float().masked_fill(~span_mask, -torch.inf).softmax(-1)
            for logits in (output.start_logits, output.end_logits)
        ]

    def _compute_span_probability(
        self, ids: Tensor, mask: Tensor, type_ids: Tensor, span_mask: Tensor, spans: Tensor
    ) -> Tensor:
        start_probs, end_probs = self._score_boundaries(ids, mask, type_ids, span_mask)
        return (start_probs.gather(1, spans[:, :1]) * end_probs.gather(1, spans[:, 1:]))[:, 0]


class StockGenerative:
    """The base class for BLIP and language models. `LayerIntegratedGradients` fails on BLIP."""

    model: Any
    tokenizer: Any
    baseline_id: int

    def _attribute_answer(
        self,
        embedding_layer: nn.Module,
        ids: Tensor,
        is_question: Tensor,
        answer_ids: Tensor,
        compute_logits: Callable[[Tensor, Tensor], Tensor],
        rule: IntegrationRule,
    ) -> CaptumResult:
        """`compute_logits(embeddings, labels)` must return [row, answer token, vocabulary]."""

        def compute_probability(embeddings: Tensor) -> Tensor:
            labels = answer_ids.expand(len(embeddings), -1)
            log_probs = compute_logits(embeddings, labels).log_softmax(-1)
            return log_probs[:, range(answer_ids.shape[1]), answer_ids[0]].sum(1).exp()

        answer = self.tokenizer.decode(answer_ids[0], skip_special_tokens=True).strip()
        embeddings = embedding_layer(ids)
        baseline = embedding_layer(ids.masked_fill(is_question, self.baseline_id))
        captum = IntegratedGradients(compute_probability)
        token_scores = captum.attribute(embeddings, baseline, **vars(rule)).sum(-1)[is_question]
        probability = compute_probability(embeddings).item()
        return CaptumResult(answer, probability, token_scores.numpy(force=True))


class StockBlip(StockGenerative):
    def __init__(self, source: str, max_tokens: int) -> None:
        self.model = _load_frozen_model(hf.BlipForQuestionAnswering, source)
        self.processor = hf.BlipImageProcessorPil.from_pretrained(source)
        self.tokenizer, self.max_tokens = hf.AutoTokenizer.from_pretrained(source), max_tokens
        self.baseline_id = self.tokenizer.pad_token_id

    def explain(self, question: str, context: Context, rule: IntegrationRule) -> CaptumResult:
        model, image = self.model, Image.open(io.BytesIO(context.image)).convert("RGB")
        pixels = self.processor(image, return_tensors="pt")["pixel_values"]
        ids = self.tokenizer(question, return_tensors="pt")["input_ids"]
        generated_ids = model.generate(ids, pixels, max_new_tokens=self.max_tokens)

        def compute_logits(embeddings: Tensor, labels: Tensor) -> Tensor:
            image_states = model.vision_model(pixels.expand(len(labels), -1, -1, -1))[0]
            # BLIP adds its position embeddings in place, so `embeddings` must be cloned.
            question_states = model.text_encoder(
                inputs_embeds=embeddings.clone(), encoder_hidden_states=image_states
            )[0]
            decoder_ids = generated_ids[:, :-1].expand(len(labels), -1)
            return model.text_decoder(decoder_ids, encoder_hidden_states=question_states).logits

        is_question = torch.ones_like(ids, dtype=torch.bool)
        is_question[:, [0, -1]] = False
        embedding_layer = model.text_encoder.get_input_embeddings()
        return self._attribute_answer(
            embedding_layer, ids, is_question, generated_ids[:, 1:], compute_logits, rule
        )


class StockLanguageModel(StockGenerative):
    """Takes its prompt template, stop tokens and answer length from `adapter`."""

    def __init__(self, source: str, adapter: Any, baseline: str) -> None:
        is_decoder_only = not adapter.files.config.is_encoder_decoder
        model_class = hf.AutoModelForCausalLM if is_decoder_only else hf.AutoModelForSeq2SeqLM
        self.model, self.adapter = _load_frozen_model(model_class, source), adapter
        self.tokenizer = hf.AutoTokenizer.from_pretrained(source)
        self.baseline_id = self.tokenizer.encode(baseline, add_special_tokens=False)[-1]

    def explain(self, question: str, context: Context, rule: IntegrationRule) -> CaptumResult:
        model, decoder = self.model, self.adapter.rules
        is_decoder_only = not self.adapter.files.config.is_encoder_decoder
        template_parts = self.adapter.text_prompt.template.split("{question}")
        prefix, suffix = (part.replace("{context}", context.passage) for part in template_parts)
        encoding = self.tokenizer(
            prefix + question + suffix, add_special_tokens=not self.tokenizer.chat_template
        ).encodings[0]
        question_start, question_end = len(prefix), len(prefix + question)
        is_question = torch.tensor(
            [[start < question_end and end > question_start for start, end in encoding.offsets]]
        )
        ids, embedding_layer = torch.tensor([encoding.ids]), model.get_input_embeddings()
        generated_ids = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=decoder.max_tokens + 1,
            do_sample=False,
            eos_token_id=list(decoder.stop_token_ids),
        )
        answer_ids = generated_ids[:, ids.shape[1] if is_decoder_only else 1 :]
        if answer_ids[0, -1] not in decoder.stop_token_ids:
            answer_ids = answer_ids[:, :-1]

        def compute_logits(embeddings: Tensor, labels: Tensor) -> Tensor:
            if not is_decoder_only:
                return model(inputs_embeds=embeddings, labels=labels.contiguous()).logits
            sequence = torch.cat([embeddings, embedding_layer(labels[:, :-1])], 1)
            output = model(inputs_embeds=sequence, logits_to_keep=labels.shape[1], use_cache=False)
            return output.logits

        return self._attribute_answer(
            embedding_layer, ids, is_question, answer_ids, compute_logits, rule
        )


def load_stock_explainer(
    source: str,
    baseline: str,
    may_abstain: bool,
    max_tokens: int = ModelSettings.max_answer_tokens,
    device: str = "cpu",
) -> Any:
    """Return a Captum explainer of the model `source`, with `explain(question, context, rule)`.

    `baseline` is a language model's baseline token as text, `may_abstain` lets an extractive model
    predict no answer, and `max_tokens` limits a generated answer.
    """
    adapter = load_adapter(source, ModelSettings(max_answer_tokens=max_tokens))
    if checkpoint := find_checkpoint(source):
        module = importlib.import_module(f"benchmarks.speed.plain_{NETWORKS[checkpoint.network]}")
        return module.CaptumReference(adapter, device)
    if isinstance(adapter, ExtractiveAdapter):
        return StockExtractive(source, may_abstain, device)
    if device != "cpu":
        raise NotImplementedError(f"generative models need device='cpu' for Captum, not {device!r}")
    if isinstance(adapter, BlipAdapter):
        return StockBlip(source, max_tokens)
    return StockLanguageModel(source, adapter, baseline)
