"""Row shuffling, which must not change the answer to a table question (paper A, section 5.5).

The control shuffles the columns, which also changes the whole table but preserves the row order.
"""

import random
import re
from dataclasses import replace
from itertools import groupby

from askwhy.limits import MAX_TABLE_BYTES
from askwhy.v1.types_pb2 import CONTEXT_KIND_TABLE, Context
from askwhy_server.attack.perturbations.base import Attack, AttackInput, Pair, Perturbation
from askwhy_server.attack.vocabulary import fold_case, split_words
from askwhy_server.context.kinds import compute_digest
from askwhy_server.context.tables import ParsedTable, read_table
from askwhy_server.text.english.lexicon import parse_word_set

_SHUFFLE_COUNT = 3
# Deliberately broad: a false match only skips a question, but a miss penalizes a correct answer.
_ORDER_WORDS = parse_word_set(
    """first second third fourth fifth sixth seventh eighth ninth tenth last penultimate
    1st 2nd 3rd next previous previously prior before after above below beneath top bottom
    precede precedes preceded preceding follow follows followed following succeeded successor
    predecessor consecutive consecutively successive streak row order leftmost rightmost"""
)
# For the same reason, a trailing row that might be a total is never moved.
_FOOTER = re.compile(r"\b(?:sub)?totals?\b|^\W*(?:sum|overall|average|career)\W*$", re.IGNORECASE)


def _find_sections(table: ParsedTable) -> list[list[int]]:
    """Return the indices of each run of two or more rows between aggregate and footer rows."""
    aggregate_rows, end = {row.row_index for row in table.excluded_rows}, len(table.rows)
    while end and (end - 1 in aggregate_rows or any(map(_FOOTER.search, table.rows[end - 1]))):
        end -= 1
    groups = groupby(range(end), aggregate_rows.__contains__)
    sections = (list(indices) for is_aggregate, indices in groups if not is_aggregate)
    return [section for section in sections if len(section) > 1]


def _sample_permutation(indices: list[int], rng: random.Random) -> list[int]:
    """Return a random permutation of `indices` other than the identity, if one exists."""
    permutation = list(indices)
    while len(indices) > 1 and permutation == indices:
        rng.shuffle(permutation)
    return permutation


def _shuffle_table(example: AttackInput) -> list[Pair]:
    words = (fold_case(word.text) for word in split_words(example.question))
    if any(part in _ORDER_WORDS for word in words for part in word.split("-")):
        return []
    table = read_table(example.context.table)
    # A workbook within the size limit can exceed it when serialized as CSV.
    if not (sections := _find_sections(table)) or table.to_message().ByteSize() > MAX_TABLE_BYTES:
        return []
    # Seed by table, not by question, so that the model's context cache reuses each shuffled table.
    rng = random.Random(f"{example.seed} {compute_digest(Context(table=example.context.table))}")

    def build_perturbation(label: str, columns: list[str], rows: list[list[str]]) -> Perturbation:
        message = replace(table, columns=columns, rows=rows).to_message()
        return Perturbation(
            label, example.question, example.replace_content(Context(table=message))
        )

    pairs = []
    for _ in range(_SHUFFLE_COUNT):
        rows = list(table.rows)
        for section in sections:
            permutation = _sample_permutation(section, rng)
            rows[section[0] : section[-1] + 1] = [table.rows[index] for index in permutation]
        order = _sample_permutation(list(range(len(table.columns))), rng)
        header, *cells = ([row[index] for index in order] for row in (table.columns, *table.rows))
        control = build_perturbation("columns shuffled", header, cells)
        pairs.append((build_perturbation("rows shuffled", table.columns, rows), control))
    return pairs


ROW_ORDER = Attack(
    "row-order",
    "Shuffling the table's rows",
    "shuffling its columns",
    _shuffle_table,
    kinds=(CONTEXT_KIND_TABLE,),
)
