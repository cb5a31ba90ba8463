"""Encodes a question and its table as the network's input arrays.

The interpolated features are, in order: tm, cm, each token, and, only for an empty question, each
column name. The array names are the fields of `network.ProgrammerInputs`.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, compress

import numpy as np

from askwhy_server.inference.batch import Array
from askwhy_server.reference_models.neural_programmer.matching import (
    MAX_PIVOTS,
    Mentions,
    TermIndices,
)
from askwhy_server.reference_models.neural_programmer.table import IndexedTable
from askwhy_server.reference_models.neural_programmer.terms import Term, TermKind, is_year
from askwhy_server.reference_models.vocabulary import PAD_ID

TM_TOKEN, CM_TOKEN = "tm_token", "cm_token"
_SPECIAL_TOKENS = ("<unknown>", TM_TOKEN, CM_TOKEN)
UNKNOWN_ID = PAD_ID + 1
FIRST_WORD_ID = UNKNOWN_ID + len(_SPECIAL_TOKENS)
NUM_PRIORS = 2
NUM_ROLES = 6
_MAX_NAME_TOKENS = 4  # Limits the embedding of a column name. Matching uses the whole name.


def to_token(term: Term) -> str:
    """Return the vocabulary token of `term`. Numbers other than 0 to 3 map to their kind."""
    if term.word:
        return term.word
    if term.value in (0, 1, 2, 3) and term.kind is not TermKind.DATE:
        return f"<{term.kind.value} {term.keys[0]}>"
    return "<year>" if is_year(term) else f"<{term.kind.value}>"


def get_marker_tokens(mentions: Mentions) -> list[str]:
    """Return the tokens appended to a question that mentions a cell or a column name."""
    return list(compress((TM_TOKEN, CM_TOKEN), (any(mentions.rows), any(mentions.name_terms))))


class Encoder:
    """Encodes inputs with the vocabulary `words`, which excludes the special tokens."""

    def __init__(self, words: Sequence[str]) -> None:
        tokens = enumerate((*_SPECIAL_TOKENS, *words), UNKNOWN_ID)
        self._token_ids = {token: token_id for token_id, token in tokens}

    def encode_table(self, table: IndexedTable) -> dict[str, Array]:
        """Return each column's name token ids and features."""
        name_ids = np.full((len(table.columns), _MAX_NAME_TOKENS), PAD_ID)
        for index, column in enumerate(table.columns):
            token_ids = self._get_token_ids(map(to_token, column.name_terms[:_MAX_NAME_TOKENS]))
            name_ids[index, : len(token_ids) or 1] = token_ids or UNKNOWN_ID
        return {"names": name_ids, "traits": table.compute_column_features()}

    def encode_question(
        self, mentions: Mentions, *, interpolate_names: bool = False
    ) -> dict[str, Array]:
        """Return the question's arrays. Token positions are 1-based, with 0 for none.

        With `interpolate_names`, the column names are attributed features too.
        """
        terms, is_exact_name = mentions.terms, mentions.name_features[:, 0] > 0
        token_ids = self._get_token_ids([*map(to_token, terms), *get_marker_tokens(mentions)]) or [
            PAD_ID
        ]
        roles = np.zeros((len(token_ids), NUM_ROLES), np.float32)
        for role, kind in enumerate((TermKind.NUMBER, TermKind.ORDINAL)):
            roles[: len(terms), role] = [term.kind is kind for term in terms]
        match_roles = (
            compress(mentions.cell_terms, mentions.cell_features[:, 0]),
            compress(mentions.cell_terms, mentions.cell_features[:, 1]),
            compress(mentions.name_terms, is_exact_name),
            compress(mentions.name_terms, ~is_exact_name),
        )
        for role, term_indices in enumerate(match_roles, 2):
            roles[list(chain.from_iterable(term_indices)), role] = 1
        pivots = np.zeros(MAX_PIVOTS, np.int64)
        pivots[: len(mentions.pivots)] = np.add(mentions.pivots, 1)
        name_alpha_indices = np.arange(len(mentions.rows)) + NUM_PRIORS + len(token_ids) + 1
        return {
            "words": np.array(token_ids),
            "roles": roles,
            "pivots": pivots,
            "cell_signs": mentions.cell_features,
            "cell_positions": _get_last_positions(mentions.cell_terms),
            "name_signs": mentions.name_features,
            "name_positions": _get_last_positions(mentions.name_terms),
            "name_alpha_indices": name_alpha_indices * interpolate_names,
        }

    def _get_token_ids(self, tokens: Iterable[str]) -> list[int]:
        return [self._token_ids.get(token, UNKNOWN_ID) for token in tokens]


def _get_last_positions(term_indices: Sequence[TermIndices]) -> Array:
    return np.array([max(indices, default=-1) + 1 for indices in term_indices])
