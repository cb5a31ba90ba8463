"""The network: an LSTM question encoder, attention over the image grid, and a classifier.

The attribute names of submodules are weight keys in stored checkpoints, so they cannot change.
"""

import torch
from msgspec import Struct, field
from torch import Tensor, nn

from askwhy_server.reference_models.vocabulary import PAD_ID

# This input saturates a sigmoid to exactly 0 or 1, so its weight gets no gradient.
_SATURATING_LOGIT = 1e4


class ModelConfig(Struct, frozen=True):
    """Layer sizes and dropout rates. `name=` pins a field's spelling in `network.json`."""

    vocabulary_size: int = field(name="words")
    answer_count: int = field(name="answers")
    channels: int
    """The channel count of the image grid. 0 selects the question-only network."""
    embedding_size: int = field(name="embedding")
    lstm_size: int = field(name="lstm")
    attention_size: int = field(name="attention")
    glimpses: int
    classifier_size: int = field(name="classifier")
    dropout: float
    grid_dropout: float
    """The dropout rate of per-cell features. Sampling its masks takes a third of a CPU step."""


class QuestionEncoder(nn.Module):
    """Returns the LSTM's cell state [row, lstm_size] after each question's last token.

    An extra input feature marks padding. It sets the input gate to 0 and the forget gate to 1, so
    the cell state is unchanged. Unlike packed sequences, this is traceable and uses fused kernels.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.lstm = nn.LSTM(config.embedding_size + 1, config.lstm_size)
        weights = self.lstm.state_dict()
        for name, weight in weights.items():
            for gate in weight.chunk(4):  # Input, forget, cell and output.
                (nn.init.zeros_ if name.startswith("bias") else nn.init.xavier_uniform_)(gate)
        padding_weights = torch.tensor([-_SATURATING_LOGIT, _SATURATING_LOGIT, 0, 0])
        weights["weight_ih_l0"][:, -1] = padding_weights.repeat_interleave(config.lstm_size)

    def forward(self, embeddings: Tensor, mask: Tensor) -> Tensor:
        words = self.dropout(embeddings).tanh()
        padding = (~mask).unsqueeze(-1).to(words.dtype)
        _, (_, cell) = self.lstm(torch.cat([words, padding], -1).transpose(0, 1))
        state: Tensor = cell[0]
        return state


class Attention(nn.Module):
    """Additive attention. `of_image` and `of_question` project the keys and the query."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.dropout = nn.Dropout(config.dropout)
        self.grid_dropout = nn.Dropout(config.grid_dropout)
        self.of_image = nn.Linear(config.channels, config.attention_size, bias=False)
        self.of_question = nn.Linear(config.lstm_size, config.attention_size)
        # A bias would cancel in the softmax.
        self.scores = nn.Linear(config.attention_size, config.glimpses, bias=False)

    def encode_grid(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Map `grid` [image, y, x, channel] to L2-normalized values and keys [image, cell, *]."""
        values = nn.functional.normalize(grid.flatten(1, 2).float(), dim=-1)
        return values, self.of_image(self.grid_dropout(values))

    def forward(self, question: Tensor, values: Tensor, keys: Tensor) -> Tensor:
        """Return [row, glimpse * channel]. There is one image per row, or one for all rows."""
        hidden = (keys + self.of_question(self.dropout(question)).unsqueeze(1)).relu()
        weights = self.scores(self.grid_dropout(hidden)).transpose(1, 2).softmax(-1)
        glimpses: Tensor = weights @ values.squeeze(0)  # squeeze() avoids copying a shared image.
        return glimpses.flatten(1)


class ShowAskAttend(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary_size, config.embedding_size, PAD_ID)
        self.encoder = QuestionEncoder(config)
        self.attention = Attention(config) if config.channels else None
        self.classifier = nn.Sequential(
            nn.Dropout(config.dropout),
            nn.Linear(config.glimpses * config.channels + config.lstm_size, config.classifier_size),
            nn.ReLU(),
            nn.Dropout(config.dropout),
            nn.Linear(config.classifier_size, config.answer_count),
        )
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding):
                nn.init.xavier_uniform_(layer.weight)
            if isinstance(layer, nn.Linear) and layer.bias is not None:
                nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.embedding.weight[PAD_ID])

    def encode_grid(self, grid: Tensor | None) -> tuple[Tensor, ...]:
        """Return the attention values and keys of `grid`, or () for a question-only network."""
        return self.attention.encode_grid(grid) if self.attention and grid is not None else ()

    def compute_logits(self, embeddings: Tensor, mask: Tensor, *grid_encoding: Tensor) -> Tensor:
        """Return logits [row, answer] for `embeddings` [row, token, *]. `mask` is 0 on padding."""
        state = self.encoder(embeddings, mask)
        if self.attention:
            state = torch.cat([self.attention(state, *grid_encoding), state], -1)
        logits: Tensor = self.classifier(state)
        return logits

    def forward(self, ids: Tensor, mask: Tensor, grid: Tensor | None = None) -> Tensor:
        return self.compute_logits(self.embedding(ids), mask, *self.encode_grid(grid))
