"""ContextCite, leave-one-out and real deletion on a stock transformers model."""

from collections.abc import Collection, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers as hf

from askwhy.v1.types_pb2 import Context
from askwhy_server.context.documents import DocumentsContext
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.messages import TEXT_PROMPT


class StockTask:
    """One question and answer. It is also ContextCite's partitioner, with askwhy's sentences."""

    def __init__(self, model: Any, tokenizer: Any, question: str, context: Context) -> None:
        self.model, self.tokenizer, self.question = model, tokenizer, question
        self._documents = DocumentsContext(context)
        self._sentences = self._documents.list_sources()
        self.context, self.num_sources = self._documents.format_text(), len(self._sentences)
        self.answer_ids: list[int] = []

    def get_context(self, mask: Sequence[bool] | None = None) -> str:
        """The text of the sentences that `mask` keeps."""
        if mask is None:
            return self.context
        deleted = set(np.flatnonzero(np.logical_not(mask)).tolist())
        message, _ = self._documents.delete_sources(self._sentences, deleted)
        return DocumentsContext(message).format_text()

    def set_answer(self, answer: str, truncated: bool) -> None:
        text = answer + ("" if truncated else self.tokenizer.eos_token)
        self.answer_ids = self.tokenizer.encode(text, add_special_tokens=False)

    def generate_answer(self) -> None:
        ids = self._encode_prompt(())
        token_limit = ModelSettings.max_answer_tokens
        self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=token_limit, do_sample=False
        )

    def score_answer(self, deleted: Collection[int]) -> float:
        """The answer's log probability without the `deleted` sentences, from one uncached pass."""
        return self._run_model(self._encode_prompt(deleted))

    def run_leave_one_out(self) -> np.ndarray:
        """Each deletion reuses the KV cache of the tokens before the sentence."""
        full_ids, cache = self._encode_prompt(()), hf.DynamicCache()
        full_log_prob, scores = self._run_model(full_ids, cache), np.zeros(self.num_sources)
        length = full_ids.shape[1]
        for index in reversed(range(self.num_sources)):
            ids = self._encode_prompt([index])
            length = min(length, ids.shape[1] - 1)
            length = int((ids[0, :length] == full_ids[0, :length]).cumprod(0).sum())
            cache.crop(length - cache.get_seq_length())
            scores[index] = full_log_prob - self._run_model(ids[:, length:], cache)
        return scores

    def run_context_cite(self) -> np.ndarray:
        """The package at its defaults, given the prompt, the sentences and the answer."""
        with mock.patch("nltk.download"):  # The import downloads a splitter that is not used here.
            from context_cite import ContextCiter
        template = TEXT_PROMPT.replace("{question}", "{query}")
        citer = ContextCiter(
            self.model,
            self.tokenizer,
            self.context,
            self.question,
            prompt_template=template,
            partitioner=self,
        )
        _, prompt = citer._get_prompt_ids(return_prompt=True)
        citer._cache["output"] = prompt + self.tokenizer.decode(self.answer_ids)
        return np.asarray(citer.get_attributions(verbose=False))

    def _encode_prompt(self, deleted: Collection[int]) -> torch.Tensor:
        context = self.get_context([index not in deleted for index in range(self.num_sources)])
        content = TEXT_PROMPT.format(context=context, question=self.question)
        encoding = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, return_tensors="pt"
        )
        return encoding["input_ids"].to(self.model.device)

    @torch.inference_mode()
    def _run_model(self, prompt_ids: torch.Tensor, cache: Any = None) -> float:
        labels = prompt_ids.new_tensor([self.answer_ids])
        logits = self.model(
            torch.cat([prompt_ids, labels[:, :-1]], 1),
            cache=cache,
            use_cache=cache is not None,
            logits_to_keep=labels.shape[1],
        ).logits
        return float(logits.log_softmax(-1).gather(2, labels[..., None]).sum())
