"""Training batches, in which each distinct word is embedded once and each passage encoded once."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from askwhy_server.inference.adapters.base import to_tensors
from askwhy_server.inference.batch import Array
from askwhy_server.reference_models.qanet.corpus import SPECIAL_TOKENS, Corpus
from askwhy_server.reference_models.qanet.words import NULL_TOKEN, Vocabulary

_MAX_NEGATIVE_DISTANCE = 20


class TrainingBatch(NamedTuple):
    words: tuple[Tensor, ...]
    """The fields of `EncodedWords` for the distinct words. Row 0 is the padding token."""
    passages: Tensor
    """[passage, token]: indices into `words`."""
    questions: Tensor
    """[question, token]: indices into `words`."""
    passage_indices: Tensor
    """[question]: the index of its row in `passages`."""
    spans: Tensor
    """[question, (first, last)]: the answer's tokens. (0, 0), the null token, means no answer."""


class BatchBuilder:
    """Samples and collates batches of `batch_size` questions from `corpus`.

    Each epoch adds `negative_fraction` times as many negative examples as there are questions.
    """

    def __init__(
        self, corpus: Corpus, vocabulary: Vocabulary, batch_size: int, negative_fraction: float
    ) -> None:
        self._corpus, self._words = corpus, vocabulary.encode(corpus.words)
        self._negative_count = round(negative_fraction * len(corpus.questions))
        self._batch_size = batch_size
        self.batch_count = -(-(len(corpus.questions) + self._negative_count) // batch_size)

    def sample_batches(self, max_tokens: int, rng: np.random.Generator) -> list[Array]:
        """Return an epoch's length-bucketed batches [question, (index, chunk start, chunk end)].

        Each question is paired with the chunk of at most `max_tokens` that contains its answer.
        """
        questions, chunks = self._corpus.questions, self._corpus.split_passages(max_tokens)
        chunk_indices = np.searchsorted(chunks[:, 0], questions[:, 2:4].max(1), "right") - 1
        # A negative example pairs a chunk with a nearby question. It teaches a window without the
        # answer to score low, which makes the windows of a long passage comparable.
        anchors = rng.integers(len(questions), size=self._negative_count)
        shifts = rng.integers(-_MAX_NEGATIVE_DISTANCE, _MAX_NEGATIVE_DISTANCE + 1, len(anchors))
        question_indices = np.r_[np.arange(len(questions)), (anchors + shifts) % len(questions)]
        chunk_indices = np.r_[chunk_indices, chunk_indices[anchors]]
        noisy_lengths = chunks[:, 1] - chunks[:, 0] + 4 * rng.random(len(chunks))
        order = np.argsort(noisy_lengths[chunk_indices], kind="stable")
        keys, size = np.c_[question_indices, chunks[chunk_indices]][order], self._batch_size
        return [keys[start : start + size] for start in size * rng.permutation(self.batch_count)]

    def collate_batch(self, keys: Array) -> TrainingBatch:
        """Build the tensors for `keys`, which are rows of a batch from `sample_batches`."""
        questions = self._corpus.questions[keys[:, 0]]
        chunks, passage_indices = np.unique(keys[:, 1:], axis=0, return_inverse=True)
        # Sizes are rounded up because CPU kernels are compiled for each distinct shape.
        chunks = chunks[np.arange(_round_up(len(chunks), 2)) % len(chunks)]
        passages = self._gather_tokens(chunks, prefix_length=1, multiple=8)
        passages[:, 0] = SPECIAL_TOKENS.index(NULL_TOKEN)
        texts = passages, self._gather_tokens(questions[:, :2], prefix_length=0, multiple=4)
        distinct = np.unique(np.concatenate([[0], *(text.ravel() for text in texts)]))
        words = self._words.select_rows(np.pad(distinct, (0, -len(distinct) % 128)))
        has_answer = (keys[:, 1] <= questions[:, 3]) & (questions[:, 3] < keys[:, 2])
        spans = (questions[:, 3:] - keys[:, 1:2] + 1) * has_answer[:, None]
        word_indices = (np.searchsorted(distinct, text) for text in texts)
        return TrainingBatch(to_tensors(*words), *to_tensors(*word_indices, passage_indices, spans))

    def _gather_tokens(self, bounds: Array, prefix_length: int, multiple: int) -> Array:
        """Return tokens [row, token] for `bounds` [row, (start, end)], padded to a `multiple`."""
        length = _round_up(int((bounds[:, 1] - bounds[:, 0]).max()) + prefix_length, multiple)
        indices = bounds[:, :1] + np.arange(length) - prefix_length
        tokens: Array = self._corpus.tokens.take(indices, mode="clip") * (indices < bounds[:, 1:])
        return tokens


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
