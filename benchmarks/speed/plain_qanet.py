"""Captum on QANet's unoptimized forward pass, which encodes the passage at every step."""

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import Tensor

from askwhy.v1.types_pb2 import Context
from askwhy_server.inference.adapters.spans import MAX_SPAN_TOKENS
from askwhy_server.reference_models.qanet.adapter import QANetAdapter
from askwhy_server.reference_models.qanet.words import NULL_TOKEN, find_token_offsets
from benchmarks.speed.stock import CaptumResult, IntegrationRule


class CaptumReference:
    """The Captum reference for QANet. The passage must fit in one window."""

    def __init__(self, adapter: QANetAdapter, device: str) -> None:
        self.adapter, self.device = adapter, device
        self.network = adapter.load_network().to(device).eval().requires_grad_(False)
        self.captum = IntegratedGradients(self._compute_probability)

    def explain(self, question: str, context: Context, rule: IntegrationRule) -> CaptumResult:
        text, offsets = context.passage, find_token_offsets(context.passage)
        passage = self._encode_words([NULL_TOKEN, *(text[start:end] for start, end in offsets)])
        question_inputs = self._encode_words(
            [question[start:end] for start, end in find_token_offsets(question)]
        )
        embeddings = self.network.embedding(*question_inputs)
        start, end = (batch[0] for batch in self._predict_span(embeddings, *passage))
        joint = (start[:, None] * end).triu().tril(MAX_SPAN_TOKENS - 1)
        joint[0, 0] *= self.adapter.config.may_abstain
        joint[0, 1:] = 0
        first, last = divmod(int(joint.argmax()), len(end))
        baseline = self.network.embedding(*map(torch.zeros_like, question_inputs))
        options = {"additional_forward_args": (first, last, *passage), **vars(rule)}
        scores = self.captum.attribute(embeddings, baseline, **options)
        answer = text[offsets[first - 1][0] : offsets[last - 1][1]] if first else ""
        return CaptumResult(answer, joint[first, last].item(), np.array(scores[0].sum(-1).tolist()))

    def _encode_words(self, words: list[str]) -> list[Tensor]:
        fields = self.adapter.vocabulary.encode(words)
        return [torch.from_numpy(field)[None].to(self.device) for field in fields]

    def _predict_span(self, question: Tensor, *passage: Tensor) -> list[Tensor]:
        network = self.network
        texts = (network.encode(text, None) for text in (network.embedding(*passage), question))
        return [log_probs.exp() for log_probs in network.predict_span(*texts)]

    def _compute_probability(
        self, question: Tensor, first: int, last: int, *passage: Tensor
    ) -> Tensor:
        start, end = self._predict_span(question, *passage)
        return start[:, first] * end[:, last]
