"""Test networks, each with one injected fault or property, for `--model tests.fault_models:NAME`.

Errors and hangs are triggered by specific words in the question.
"""

import os
import threading
import time
from pathlib import Path

import torch

from examples.sentence_picker import SentencePicker


class FaultFree(SentencePicker):
    """The fault-free base class. Its padding embedding is nonzero, as in most models."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__(words=4096, width=16)
        torch.nn.init.normal_(self.embedding.weight)

    def forward(self, embeddings, mask, encoded):
        return super().forward(embeddings.tanh(), mask, encoded)

    def contains_word(self, word, embeddings):
        """Return a (batch_size,) mask of the rows that contain `word`'s embedding at alpha = 1."""
        word_embedding = self.embedding.weight[self.tokenize(word)[0][0]]
        return torch.isclose(embeddings, word_embedding, atol=1e-5).all(-1).any(-1)


def build_with_other_weights():
    return FaultFree(seed=1)


class Dropout(FaultFree):
    def forward(self, embeddings, mask, encoded):
        return super().forward(torch.nn.functional.dropout(embeddings, 0.1), mask, encoded)


class Detached(FaultFree):
    def forward(self, embeddings, mask, encoded):
        return super().forward(embeddings.detach(), mask, encoded)


class HalfDetached(FaultFree):
    def forward(self, embeddings, mask, encoded):
        return super().forward((embeddings + embeddings.detach()) / 2, mask, encoded)


class IgnoredMask(FaultFree):
    def forward(self, embeddings, mask, encoded):
        return super().forward(embeddings, torch.ones_like(mask), encoded)


class FailsOnTriggerWord(FaultFree):
    """Raises OutOfMemoryError on "memory", hangs on "hang" and returns NaN logits on "nan"."""

    def forward(self, embeddings, mask, encoded):
        if self.contains_word("memory", embeddings).any():
            raise torch.OutOfMemoryError("planted, with the user's secret in it")
        if self.contains_word("hang", embeddings).any():
            threading.Event().wait()
        logits = super().forward(embeddings, mask, encoded)
        return logits.masked_fill(self.contains_word("nan", embeddings)[:, None], torch.nan)


class BlocksOnFile(FailsOnTriggerWord):
    """Blocks gradient computations while the file at the path $HOLD exists."""

    def forward(self, embeddings, mask, encoded):
        while embeddings.requires_grad and Path(os.environ["HOLD"]).exists():
            Path(os.environ["HOLD"] + ".reached").touch()
            time.sleep(0.01)
        return super().forward(embeddings, mask, encoded)


class Slow(FaultFree):
    """Simulates an accelerator: sleeps 5 ms per row without using the CPU."""

    def forward(self, embeddings, mask, encoded):
        time.sleep(0.005 * len(embeddings))
        return super().forward(embeddings, mask, encoded)


class Linear(FaultFree):
    """The first answer's probability is linear in the embeddings, giving closed-form scores."""

    def forward(self, embeddings, mask, encoded):
        first_probability = 0.7 + 0.01 * (embeddings[..., 0] * mask).sum(1)
        return torch.stack([first_probability, 1 - first_probability], 1).log()


class Tabular(FaultFree):
    kind = "table"

    def answers(self, table):
        return [" ".join(row) for row in table[1:]]


class Visual(FaultFree):
    kind = "image"

    def answers(self, image):
        return ["red", "green", "blue"]

    def encode(self, image):
        return torch.tensor(image.resize((1, 1)).getpixel((0, 0))) / 16

    def forward(self, embeddings, mask, encoded):
        return encoded + 0.01 * (embeddings[..., :3] * mask[..., None]).sum(1)


class RequiresPriceColumn(Tabular):
    """Fails on tables without a "Price" column, including the built-in probe table."""

    def answers(self, table):
        return [row[table[0].index("Price")] for row in table[1:]]


def block_forever():
    threading.Event().wait()


def build_non_module():
    return "text"


def build_incomplete_module():
    return torch.nn.Linear(1, 1)
