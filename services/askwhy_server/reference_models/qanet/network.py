"""The network: word embedding, text encoding, context-query attention and span prediction.

The attribute names of submodules and parameters are weight keys in stored checkpoints, so they
cannot change.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from askwhy_server.reference_models.qanet.blocks import MASK_SCORE, Encoder, build_encoder_inputs
from askwhy_server.reference_models.qanet.config import CheckpointConfig, ModelConfig
from askwhy_server.reference_models.qanet.words import TRIGRAM_BUCKETS, UNKNOWN_ID

_CHARACTER_KERNEL = (1, 5)
_TRAINABLE_VECTOR_SIZE = 32
_HIGHWAY_LAYERS = 2
_MATCH_FEATURES = 3


class EncodedText(NamedTuple):
    """Encoded passages or questions. A passage with one row is broadcast to every question."""

    states: Tensor
    """[row, token, hidden]"""
    keys: Tensor
    """[row, token, key]: the trigrams and word vectors, for the match features."""
    mask: Tensor | None
    """[row, token], or None if no row is padded."""

    def select_rows(self, indices: Tensor) -> "EncodedText":
        states, keys = self.states.index_select(0, indices), self.keys.index_select(0, indices)
        return EncodedText(states, keys, None if self.mask is None else self.mask[indices])


class Embedding(nn.Module):
    """Embeds the padding token as zero, and is positively homogeneous in its embedding tables.

    Scaling the output by alpha thus equals scaling the word and character vectors by alpha.
    """

    vectors: Tensor

    def __init__(self, config: ModelConfig, word_count: int, vector_size: int) -> None:
        super().__init__()
        character_size, filter_count = config.character_size, config.character_filters
        self.register_buffer("vectors", torch.zeros(word_count + 1, vector_size).half())
        self.characters = nn.Embedding(256, character_size, padding_idx=0)
        self.dropout = nn.Dropout(config.character_dropout)
        self.filters = nn.Conv2d(character_size, filter_count, _CHARACTER_KERNEL, bias=False)
        self.learned = None
        self.trigram_size = TRIGRAM_BUCKETS if config.use_match_features else 0
        self.key_size = self.trigram_size + vector_size
        self.output_size = self.key_size + filter_count
        if trainable_count := config.trainable_words:
            self.learned = nn.Embedding(trainable_count + 1, _TRAINABLE_VECTOR_SIZE, UNKNOWN_ID)
            self.learned.weight.data *= 0.3
            self.output_size += _TRAINABLE_VECTOR_SIZE

    def forward(self, ids: Tensor, characters: Tensor, trigrams: Tensor) -> Tensor:
        """Map batched `EncodedWords` to [row, word, trigrams + vector + filters + trainable]."""
        characters = self.dropout(self.characters(characters.long()))  # [row, word, byte, size]
        convolved = self.filters(characters.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        parts = [functional.embedding(ids, self.vectors).float(), convolved.amax(2).relu().float()]
        if self.trigram_size:
            parts.insert(0, functional.normalize(trigrams.float(), dim=-1))
        if self.learned is not None:
            parts.append(self.learned(ids * (ids < self.learned.num_embeddings)))
        return torch.cat(parts, -1)


class ContextQueryAttention(nn.Module):
    """Trilinear attention. Each `of_*` attribute holds the weights of one similarity term."""

    def __init__(self, config: ModelConfig, vector_size: int) -> None:
        super().__init__()
        size, self.vector_size = config.hidden_size, vector_size
        self.of_passage, self.of_question = (nn.Linear(size, 1, bias=False) for _ in range(2))
        # Initialized as a scaled dot product, so similar words match from the first step.
        self.of_product = nn.Parameter(torch.full((size,), 0.5 * size**-0.5))
        self.norm = nn.LayerNorm(size)
        self.project = nn.Linear(4 * size, size)
        self.matched = None
        if config.use_match_features:
            self.matched = nn.Linear(size, _MATCH_FEATURES * size)
            self.of_likeness = nn.Parameter(torch.ones(_MATCH_FEATURES))

    def forward(self, passage: EncodedText, question: EncodedText) -> Tensor:
        # c, q, a and b are the paper's symbols. q is [row, question token, hidden], and the
        # others are [row, passage token, hidden].
        c, q = self.norm(passage.states), self.norm(question.states)
        similarity = c @ (q * self.of_product.to(q.dtype)).mT
        similarity = similarity + self.of_passage(c) + self.of_question(q).mT
        match_states = None
        if self.matched is not None:
            features = self._compute_match_features(passage.keys, question.keys)
            for feature, weight in zip(features, self.of_likeness.unbind(), strict=True):
                similarity = similarity + weight * feature
            values = torch.cat(self.matched(q).chunk(_MATCH_FEATURES, -1), 1)
            match_states = torch.cat(features, -1) @ values
        question_attention = _mask_padding(similarity, question.mask).softmax(-1)
        passage_attention = _mask_padding(similarity.mT, passage.mask).softmax(-1)
        a, b = question_attention @ q, question_attention @ (passage_attention @ c)
        output: Tensor = self.project(torch.cat([c.expand_as(a), a, c * a, c * b], -1))
        return output if match_states is None else output + match_states

    def _compute_match_features(self, passage: Tensor, question: Tensor) -> list[Tensor]:
        """Return similarities [row, passage token, question token] of keys: 1 for equal words."""
        # Hash collisions can give negative products, which could zero the denominator below.
        trigram = (passage[..., :TRIGRAM_BUCKETS] @ question[..., :TRIGRAM_BUCKETS].mT).relu() ** 3
        cosine = passage[..., TRIGRAM_BUCKETS:] @ question[..., TRIGRAM_BUCKETS:].mT
        cosine = cosine / self.vector_size
        frequency_weighted = 2 * trigram / (1 + trigram.sum(1, keepdim=True))
        return [trigram, frequency_weighted, cosine**3 * cosine**2]


class QANet(nn.Module):
    def __init__(self, checkpoint_config: CheckpointConfig) -> None:
        super().__init__()
        self.model_config = config = checkpoint_config.model
        size, vector_size = config.hidden_size, checkpoint_config.vector_size
        self.embedding = Embedding(config, len(checkpoint_config.words), vector_size)
        self.embedding_dropout = nn.Dropout(config.embedding_dropout)
        self.project = nn.Linear(self.embedding.output_size - self.embedding.trigram_size, size)
        self.highway = nn.ModuleList(nn.Linear(size, 2 * size) for _ in range(_HIGHWAY_LAYERS))
        self.activation = nn.GELU() if config.use_gelu else nn.ReLU()
        self.embedding_encoder = Encoder(
            config, 1, config.embedding_convolutions, config.embedding_kernel_size
        )
        self.attention = ContextQueryAttention(config, vector_size)
        self.dropout = nn.Dropout(config.dropout)
        self.model_encoder = Encoder(
            config, config.block_count, config.convolutions, config.kernel_size
        )
        # start = w1 [M0; M1] and end = w2 [M0; M2], computed without the concatenations.
        self.heads = nn.ModuleList(nn.Linear(size, outputs, bias=False) for outputs in (2, 1, 1))
        for head in self.heads:
            nn.init.normal_(head.get_parameter("weight"), std=0.01)

    def encode(self, embeddings: Tensor, mask: Tensor | None) -> EncodedText:
        """Encode `embeddings` [row, token, embedding] with an optional `mask` [row, token]."""
        return self._run_encoder(*self._project_words(embeddings), mask)

    def encode_indexed(self, embeddings: Tensor, *texts: Tensor) -> list[EncodedText]:
        """Encode `texts` [row, token] of indices into `embeddings` [word, *]. 0 is padding."""
        states, keys = self._project_words(embeddings)
        keys, embed = keys.detach().to(states.dtype), functional.embedding
        return [self._run_encoder(embed(ids, states), embed(ids, keys), ids > 0) for ids in texts]

    def predict_span(self, passage: EncodedText, question: EncodedText) -> tuple[Tensor, Tensor]:
        """Return the log probabilities [row, passage token] of the answer's start and its end."""
        states = self.dropout(self.attention(passage, question))
        inputs, scores = build_encoder_inputs(states, passage.mask, self.model_config), []
        for head in self.heads:
            states = self.model_encoder(states, inputs)
            scores.append(head(states).float())
        logits = _mask_padding((scores[0] + torch.cat(scores[1:], -1)).mT, passage.mask)
        start, end = logits.log_softmax(-1).unbind(1)
        return start, end

    def _project_words(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return each word's context-free state, from the highway layers, and its match key."""
        semantic_features = embeddings[..., self.embedding.trigram_size :]
        states = self.project(self.embedding_dropout(semantic_features))
        for layer in self.highway:
            gate, candidate = layer(states).chunk(2, -1)
            states = states + gate.sigmoid() * (self.activation(candidate) - states)
        return states, embeddings[..., : self.embedding.key_size]

    def _run_encoder(self, states: Tensor, keys: Tensor, mask: Tensor | None) -> EncodedText:
        inputs = build_encoder_inputs(states, mask, self.model_config)
        return EncodedText(self.embedding_encoder(states, inputs), keys, mask)


def _mask_padding(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Exclude padding from a softmax over the last axis of `scores` [row, *, token]."""
    return scores if mask is None else scores.masked_fill(~mask[:, None], MASK_SCORE)
