"""The layout policy: a sequence-to-sequence model from a question to modules and their texts.

The attribute names of submodules are released weight keys, and cannot be renamed.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from askwhy_server.inference.network import interpolate_embeddings
from askwhy_server.reference_models.dmn.config import ModelConfig
from askwhy_server.reference_models.dmn.layouts import NULL_MODULE, SIGNATURES, build_validity_mask
from askwhy_server.reference_models.vocabulary import PAD_ID

_MASKED_LOGIT = -1e4
# Word attention has a high temperature and soft-capped logits. Otherwise it saturates on the words
# that correlate with the answer, before the modules have learned the other words.
_ATTENTION_TEMPERATURE, _ATTENTION_LOGIT_CAP = 12, 6


class EncoderOutput(NamedTuple):
    embeddings: Tensor
    """[row, token, word_width]: the word embeddings for the modules."""
    states: Tensor
    """[row, token, lstm_width]"""
    mask: Tensor
    """[row, token]: false at padding."""
    final_state: Tensor
    """[row, lstm_width]: the last hidden state of each direction."""

    def compute_scores(self, projection: nn.Linear | None, queries: Tensor) -> Tensor:
        """Return attention logits [row, step, token]. They are zero if `projection` is None."""
        if projection is None:
            return queries.new_zeros(*queries.shape[:2], self.mask.shape[1])
        return torch.matmul(projection(queries), self.states.mT)


class DecoderOutput(NamedTuple):
    logits: Tensor
    """[row, step, module id], before invalid modules are masked."""
    attention: Tensor
    """[row, step, token], normalized over steps so that a token's weights sum to less than 1.

    It is not normalized over tokens: "small red cube" needs all three words at full weight.
    """
    texts: Tensor
    """[row, step, word_width]: the sum of the word embeddings, weighted by `attention`."""


class Encoder(nn.Module):
    """One LSTM for each direction, followed by a residual self-attention layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden_size = config.lstm_width
        self.embedding = nn.Embedding(
            len(config.words) + 1, 2 * config.word_width, padding_idx=PAD_ID
        )
        with torch.no_grad():  # The first half is for the LSTMs, and the second for the modules.
            self.embedding.weight[:, : config.word_width] *= 0.5
            self.embedding.weight[:, config.word_width :] *= 0.01
        # A bidirectional nn.LSTM would either read the padding or need slow packed sequences.
        self.onward, self.backward = (_create_lstm(config, hidden_size // 2) for _ in range(2))
        self.mixing = nn.Linear(hidden_size, 3 * hidden_size) if config.attention else None

    def forward(self, ids: Tensor, mask: Tensor, alphas: Tensor | None = None) -> EncoderOutput:
        """Encode token `ids`. `ids`, `mask` and `alphas` have the shape [row, token].

        `alphas` interpolate from the padding embedding (0) to the token's embedding (1, default).
        """
        embeddings = self.embedding(ids)
        if alphas is not None:
            embeddings = interpolate_embeddings(self.embedding.weight[PAD_ID], embeddings, alphas)
        lstm_inputs, module_embeddings = embeddings.chunk(2, -1)
        rows, columns = (torch.arange(size, device=ids.device) for size in ids.shape)
        last_indices = mask.sum(1) - 1
        reversal = ((last_indices[:, None] - columns) % len(columns))[..., None]
        forward = self.onward(lstm_inputs)[0]
        backward = self.backward(lstm_inputs.take_along_dim(reversal, 1))[0]
        final_state = torch.cat([forward[rows, last_indices], backward[rows, last_indices]], -1)
        states = torch.cat([forward, backward.take_along_dim(reversal, 1)], -1)
        if self.mixing is not None:
            queries, keys, values = self.mixing(states).chunk(3, -1)
            scores = queries @ keys.mT * keys.shape[-1] ** -0.5
            states = states + _apply_attention(scores, mask, values)
        return EncoderOutput(module_embeddings, states, mask, final_state)


class Decoder(nn.Module):
    """An LSTM with attention that emits module ids in reverse Polish order."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden_size, has_attention = config.lstm_width, config.attention
        self.embedding = nn.Embedding(len(SIGNATURES) + 1, config.word_width)
        self.start = nn.Linear(hidden_size, 2 * config.lstm_layers * hidden_size)
        self.lstm = _create_lstm(config, hidden_size)
        # `seek` attends to select a module. `read` attends to select its words, given the module.
        self.seek = nn.Linear(hidden_size, hidden_size) if has_attention else None
        self.read = nn.Linear(3 * hidden_size, hidden_size, bias=False) if has_attention else None
        if self.read:
            nn.init.zeros_(self.read.weight)
        self.choice = nn.Linear(2 * hidden_size, len(SIGNATURES) + 1)
        # Lookup tables by module id. A terminal module pushes no map, so it empties the stack.
        uses_text = [False, *(signature.uses_text for signature in SIGNATURES.values())]
        deltas = [0, *((not is_terminal) - arity for arity, is_terminal, _ in SIGNATURES.values())]
        self.uses_text = nn.Buffer(torch.tensor(uses_text), persistent=False)
        self.stack_deltas = nn.Buffer(torch.tensor(deltas), persistent=False)
        self.validity_mask = nn.Buffer(build_validity_mask(config.max_modules), persistent=False)

    def forward(self, question: EncoderOutput, layouts: Tensor) -> DecoderOutput:
        """Decode with teacher forcing on the module ids in `layouts` [row, step]."""
        inputs = self.embedding(nn.functional.pad(layouts, (1, 0), value=NULL_MODULE))
        states = self.lstm(inputs, self._compute_initial_state(question))[0]
        outputs = self._append_context(states, question)
        # A module's words lie between the attention contexts before and after it is emitted.
        queries = torch.cat([outputs[:, 1:], outputs[:, :-1, states.shape[2] :]], -1)
        scores = question.compute_scores(self.read, queries).float() / _ATTENTION_TEMPERATURE
        scores = _ATTENTION_LOGIT_CAP * (scores / _ATTENTION_LOGIT_CAP).tanh()
        weights = scores.exp() * self.uses_text[layouts][..., None]
        attention = weights / (1 + weights.sum(1, keepdim=True)) * question.mask[:, None]
        logits = self.choice(outputs[:, :-1])
        return DecoderOutput(logits, attention, attention @ question.embeddings)

    @torch.no_grad()
    def generate_layouts(self, question: EncoderOutput, *, sample: bool = False) -> Tensor:
        """Return valid layouts [row, step]: by greedy decoding (default), or sampled."""
        state = self._compute_initial_state(question)
        ids = [torch.full_like(question.mask[:, 0], NULL_MODULE, dtype=torch.long)]
        stack_sizes = torch.zeros_like(ids[0])
        for is_valid in self.validity_mask:
            output, state = self.lstm(self.embedding(ids[-1])[:, None], state)
            logits = self.choice(self._append_context(output, question))[:, 0].float()
            logits = logits.masked_fill(~is_valid[stack_sizes], -torch.inf)
            ids.append(logits.softmax(1).multinomial(1)[:, 0] if sample else logits.argmax(1))
            stack_sizes = stack_sizes + self.stack_deltas[ids[-1]]
            if not stack_sizes.any():
                break
        return torch.stack(ids[1:], 1)

    def compute_log_policy(self, logits: Tensor, layouts: Tensor) -> Tensor:
        """Return log probabilities [row, step, module id] for each prefix of `layouts` [row, step].

        These are the distributions that `generate_layouts` samples from.
        """
        deltas = self.stack_deltas[layouts]
        steps = torch.arange(layouts.shape[1], device=layouts.device)
        is_valid = self.validity_mask[steps, deltas.cumsum(1) - deltas]
        return logits.float().masked_fill(~is_valid, _MASKED_LOGIT).log_softmax(-1)

    def _compute_initial_state(self, question: EncoderOutput) -> tuple[Tensor, Tensor]:
        states = self.start(question.final_state).unflatten(1, (2, self.lstm.num_layers, -1))
        states = states.permute(1, 2, 0, 3)
        return states[0].tanh().contiguous(), states[1].contiguous()

    def _append_context(self, states: Tensor, question: EncoderOutput) -> Tensor:
        """Concatenate each of the decoder's `states` with its attention context over `question`."""
        scores = question.compute_scores(self.seek, states)
        return torch.cat([states, _apply_attention(scores, question.mask, question.states)], -1)


def _create_lstm(config: ModelConfig, hidden_size: int) -> nn.LSTM:
    layer_count, dropout = config.lstm_layers, config.dropout if config.lstm_layers > 1 else 0
    lstm = nn.LSTM(config.word_width, hidden_size, layer_count, batch_first=True, dropout=dropout)
    for name, bias in lstm.named_parameters():
        if name.startswith("bias_hh"):
            nn.init.ones_(bias[hidden_size : 2 * hidden_size])  # The forget gate's bias.
    return lstm


def _apply_attention(scores: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    return scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1) @ values
