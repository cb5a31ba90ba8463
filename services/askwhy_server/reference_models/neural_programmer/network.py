"""The controller, which selects an operator and a column at each of four steps.

Its inputs are the question and one vector per column, never the selected rows. Gradients therefore
need no program execution, and their cost does not depend on the number of rows.
"""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from askwhy_server.inference.batch import Array, Batch
from askwhy_server.inference.network import Network, set_graph_name
from askwhy_server.reference_models.neural_programmer import encoding, matching
from askwhy_server.reference_models.neural_programmer.operators import NUM_STEPS, Operator
from askwhy_server.reference_models.neural_programmer.table import NUM_COLUMN_FEATURES
from askwhy_server.reference_models.ranges import LayerSize
from askwhy_server.reference_models.vocabulary import PAD_ID

_MASKED_LOGIT = -1e4  # Finite, so that a fully masked softmax has no NaN.
_EMBEDDING_SCALE = 4.0  # Without it, the LSTM is slow to learn to distinguish words.


class ModelConfig(msgspec.Struct, frozen=True, rename={"hidden_size": "width"}):
    """The checkpoint's configuration. `words` is the vocabulary without the special tokens."""

    hidden_size: LayerSize
    words: list[str]


class Selections(NamedTuple):
    """The controller's log probabilities."""

    operators: Tensor
    """[batch, step, operator]"""
    columns: Tensor
    """[batch, step, column]"""
    pivots: Tensor
    """[batch, comparison, pivot]"""


class ProgrammerInputs(NamedTuple):
    """The arrays of `encoding.Encoder`. The field names determine the ONNX input names."""

    words: Tensor
    roles: Tensor
    pivots: Tensor
    names: Tensor
    traits: Tensor
    cell_signs: Tensor
    cell_positions: Tensor
    name_signs: Tensor
    name_positions: Tensor
    name_alpha_indices: Tensor


class ProgramTarget(NamedTuple):
    program: Tensor
    """[batch, step x 3]: each step's operator, column and pivot."""
    target_mask: Tensor
    """[batch, step x 3]: 1 for the selections that affect the answer."""


type ProgrammerBatch = Batch[ProgrammerInputs, ProgramTarget, None]


class NeuralProgrammer(Network):
    """The controller network. Its attribute names are the checkpoint's weight keys."""

    vectorize_outputs = True

    def __init__(self, config: ModelConfig, dropout: float = 0.0) -> None:
        super().__init__()
        size, name_feature_count = config.hidden_size, matching.NUM_NAME_FEATURES
        self.words = nn.Embedding(encoding.FIRST_WORD_ID + len(config.words), size, PAD_ID)
        self.roles = nn.Linear(encoding.NUM_ROLES, size, bias=False)
        self.reader = nn.LSTM(size, size, batch_first=True)
        self.traits = nn.Linear(NUM_COLUMN_FEATURES, size, bias=False)
        self.signs = nn.Linear(matching.NUM_CELL_FEATURES + name_feature_count, size, bias=False)
        self.mention_weights = nn.Parameter(torch.ones(2, size))
        self.name_prior = nn.Parameter(torch.ones(name_feature_count) / name_feature_count)
        self.operators = nn.Parameter(torch.empty(len(Operator), size))
        self.controller = nn.Linear(3 * size, 2 * size)  # The paper's W1 and W2.
        self.column_query = nn.Linear(2 * size, size)
        self.history = nn.Linear(3 * size, size, bias=False)
        self.history_bias = nn.Parameter(torch.zeros(size))
        self._dropout = dropout
        for layer in (self.words, self.roles, self.traits, self.signs):
            nn.init.uniform_(layer.weight, -0.1, 0.1)
        nn.init.uniform_(self.operators, -0.1, 0.1)
        nn.init.zeros_(self.words.weight[PAD_ID])
        nn.init.ones_(self.reader.get_parameter("bias_hh_l0")[size : 2 * size])  # Forget gates.
        # The last step selects count or print, and no other step does.
        is_answer = torch.arange(len(Operator)) >= Operator.COUNT
        is_last_step = torch.arange(NUM_STEPS)[:, None] == NUM_STEPS - 1
        self.operator_bias = nn.Buffer(_to_logit_bias(is_answer == is_last_step), persistent=False)

    @set_graph_name("select")
    def compute_selections(self, batch: ProgrammerBatch) -> Selections:
        """Compute the selections, with each feature scaled by its alpha."""
        alphas, inputs = batch.alphas, batch.inputs
        token_mask = inputs.words != PAD_ID
        embeddings = self.words(inputs.words) + self.roles(inputs.roles)
        token_alphas = alphas[:, encoding.NUM_PRIORS :][:, : inputs.words.shape[1], None]
        embeddings = self._apply_dropout(embeddings * (_EMBEDDING_SCALE * token_alphas))
        states = self.reader(embeddings)[0] * token_mask[..., None]
        padded_states = functional.pad(states, (0, 0, 1, 0))  # [batch, 1 + token, hidden]
        question = _gather_vectors(padded_states, token_mask.sum(1, keepdim=True))[:, 0]

        name_lengths = (inputs.names != PAD_ID).sum(2)
        name_alphas = functional.pad(alphas, (1, 0), value=1.0).gather(1, inputs.name_alpha_indices)
        tm, cm = alphas[:, 0, None, None], alphas[:, 1, None, None]
        cell_features, name_features = tm * inputs.cell_signs, cm * inputs.name_signs
        # The LSTM state at a column's mention distinguishes "which nation" from "most gold".
        columns = self._apply_dropout(
            self.words(inputs.names).sum(2) * (name_alphas / name_lengths.clamp(min=1))[..., None]
            + self.traits(inputs.traits)
            + self.signs(torch.cat([cell_features, name_features], 2))
            + _gather_vectors(padded_states, inputs.cell_positions) * (tm * self.mention_weights[0])
            + _gather_vectors(padded_states, inputs.name_positions) * (cm * self.mention_weights[1])
        )
        column_bias = (name_features * self.name_prior).sum(2) + _to_logit_bias(name_lengths > 0)

        operators = self._apply_dropout(self.operators)
        comparisons = operators[Operator.GREATER : Operator.LEQ + 1]
        pivot_logits = (_gather_vectors(padded_states, inputs.pivots) @ comparisons.T).mT
        pivot_logits = pivot_logits + _to_logit_bias(inputs.pivots > 0)[:, None]

        # GELU replaces the paper's ReLU, whose discontinuous gradient needs more integration steps.
        history, token_bias = torch.zeros_like(question), _to_logit_bias(token_mask)
        operator_log_probs, column_log_probs = [], []
        for step in range(NUM_STEPS):
            attention = (_compute_scores(states, history) + token_bias).softmax(1)
            hidden = torch.cat([question, _sum_weighted(attention, states), history], 1)
            hidden = self._apply_dropout(functional.gelu(self.controller(hidden)))
            operator_query, column_state = hidden.chunk(2, 1)
            operator_logits = operator_query @ operators.T + self.operator_bias[step]
            operator_log_probs.append(operator_logits.log_softmax(1))
            operator = operator_log_probs[-1].exp() @ operators
            query = functional.gelu(self.column_query(torch.cat([column_state, operator], 1)))
            column_log_probs.append((_compute_scores(columns, query) + column_bias).log_softmax(1))
            if step < NUM_STEPS - 1:
                column = _sum_weighted(column_log_probs[-1].exp(), columns)
                history_input = self._apply_dropout(torch.cat([history, operator, column], 1))
                history = self.history(history_input).tanh() + self.history_bias
        step_log_probs = torch.stack(operator_log_probs, 1), torch.stack(column_log_probs, 1)
        return Selections(*step_log_probs, pivot_logits.log_softmax(2))

    def _apply_dropout(self, vectors: Tensor) -> Tensor:
        """Apply dropout with one mask for all of a batch row's tokens or columns."""
        if not (self.training and self._dropout):
            return vectors
        shape = (len(vectors), *[1] * (vectors.ndim - 2), vectors.shape[-1])
        keep_mask = torch.rand(shape, device=vectors.device) >= self._dropout
        return vectors * (keep_mask / (1 - self._dropout))

    def compute_log_probs(self, batch: ProgrammerBatch) -> Tensor:
        """Return [batch, 9]: the log probability of the answer and each operator and column."""
        selections = self.compute_selections(batch)
        operator, column, pivot = batch.target.program.unflatten(1, (NUM_STEPS, 3)).unbind(2)
        comparison = (operator - Operator.GREATER).clamp(0, Operator.LEQ - Operator.GREATER)
        pivots = _gather_vectors(selections.pivots, comparison)
        pairs = (selections.operators, operator), (selections.columns, column), (pivots, pivot)
        log_probs = torch.cat([values.gather(2, index[..., None]) for values, index in pairs], 2)
        answer_log_prob = (log_probs.flatten(1) * batch.target.target_mask).sum(1, keepdim=True)
        return torch.cat([answer_log_prob, log_probs[..., :2].flatten(1)], 1)


def build_inputs(arrays: Mapping[str, Array]) -> ProgrammerInputs:
    """Convert the arrays of `encoding.Encoder` to one row's inputs."""
    return ProgrammerInputs(**{name: torch.from_numpy(array) for name, array in arrays.items()})


def _to_logit_bias(mask: Tensor) -> Tensor:
    return torch.where(mask, 0.0, _MASKED_LOGIT)


def _gather_vectors(vectors: Tensor, indices: Tensor) -> Tensor:
    """Index `vectors` [batch, n, hidden] with `indices` [batch, k], giving [batch, k, hidden]."""
    return vectors.gather(1, indices[..., None].expand(-1, -1, vectors.shape[2]))


def _compute_scores(vectors: Tensor, query: Tensor) -> Tensor:
    """Return the [batch, n] dot products of `vectors` [batch, n, hidden] with `query`."""
    return (vectors * query[:, None]).sum(2)


def _sum_weighted(weights: Tensor, vectors: Tensor) -> Tensor:
    """Return the [batch, hidden] sum of `vectors` [batch, n, hidden] with `weights` [batch, n]."""
    return (weights[..., None] * vectors).sum(1)
