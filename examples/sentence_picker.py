"""A custom network that answers with the passage sentence most similar to the question.

askwhy explain "Who repaired it?" --passage-file examples/bridge.txt \
    --model examples.sentence_picker:build
"""

import re
import zlib

import torch
from torch import Tensor, nn


class SentencePicker(nn.Module):
    kind = "passage"  # or "table" or "image"
    pad_id = 0  # replaces each question token in the baseline input

    def __init__(self, words: int = 8192, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width, padding_idx=self.pad_id)

    def tokenize(self, question: str) -> list[tuple[int, int, int]]:
        """Return (token_id, start_offset, end_offset) for each token of `question`."""
        bucket_count = self.embedding.num_embeddings - 1
        return [
            (1 + zlib.crc32(match[0].lower().encode()) % bucket_count, *match.span())
            for match in re.finditer(r"\w+|\S", question)
        ]

    def answers(self, passage: str) -> list[str]:
        """Return the candidate answers: the sentences of `passage`."""
        return re.split(r"(?<=[.!?])\s+", passage.strip())

    def encode(self, passage: str) -> Tensor:
        """Return sentence vectors of shape (answer_count, width). Called once per passage."""
        device = self.embedding.weight.device
        sentences = [[token[0] for token in self.tokenize(text)] for text in self.answers(passage)]
        vectors = [self.embedding(torch.tensor(ids, device=device)).sum(0) for ids in sentences]
        return nn.functional.normalize(torch.stack(vectors), dim=1)

    def forward(self, embeddings: Tensor, mask: Tensor, encoded: Tensor) -> Tensor:
        """Return logits of shape (batch_size, answer_count).

        `embeddings` is (batch_size, token_count, width) and `mask` is (batch_size, token_count).
        """
        question = (embeddings * mask[..., None]).sum(1)
        return question @ encoded.T


def build() -> SentencePicker:
    torch.manual_seed(0)  # A real factory loads its trained weights here.
    return SentencePicker()
