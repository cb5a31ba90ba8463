"""Finds the cells (tm), column names (cm) and comparison pivots that a question mentions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from askwhy_server.reference_models.neural_programmer.table import (
    Column,
    IndexedTable,
    RowIndices,
    to_row_indices,
)
from askwhy_server.reference_models.neural_programmer.terms import Term, TermKind, parse_terms

MAX_PIVOTS = 3
NUM_CELL_FEATURES, NUM_NAME_FEATURES = 9, 3
_MAX_EXACT_MATCH_KEYS = 24  # A longer cell can still match partially.
_STEM_LENGTH = 4
# These match only as a whole cell or a whole column name.
_STOP_WORD_TEXT = """a an the of in on at to for from by with as and or not no is are was were be
    been did do does has have had what which who when where how many much this that these there it
    its his her their he she they than after before most least last next only other same more s"""
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())

TermIndices = frozenset[int]
"""Indices into `Mentions.terms`."""


@dataclass(frozen=True)
class Mentions:
    """The matches between a question and a table. From `rows` on, fields are indexed by column."""

    terms: list[Term]
    version_terms: list[Term]
    """`terms` as they are parsed for a column of versions."""
    pivots: list[int]
    """The indices of the terms that a comparison can use."""
    rows: list[RowIndices]
    """tm: the rows whose cell in the column is mentioned."""
    cell_terms: list[TermIndices]
    cell_features: NDArray[np.float32]
    """[column, NUM_CELL_FEATURES]: the quality and number of the cell matches."""
    name_terms: list[TermIndices]
    name_features: NDArray[np.float32]
    """cm, as [column, NUM_NAME_FEATURES]: the quality of the name match."""


class _CellMatch(NamedTuple):
    terms: TermIndices
    content_terms: TermIndices
    """The subset of `terms` that are not stop words or number words."""
    is_exact: bool


def find_mentions(question: str, table: IndexedTable) -> Mentions:
    """Match `question` against the column names and cells of `table`."""
    terms = version_terms = parse_terms(question, table.question_format)
    matcher = version_matcher = _QuestionMatcher(terms)
    if any(column.holds_versions for column in table.columns):
        version_terms = parse_terms(question, replace(table.question_format, versions=True))
        version_matcher = _QuestionMatcher(version_terms)
    name_terms, name_features = zip(*map(matcher.match_name, table.columns), strict=True)
    all_name_terms = frozenset().union(*name_terms)
    column_matches = [
        (version_matcher if column.holds_versions else matcher).match_cells(column, all_name_terms)
        for column in table.columns
    ]
    lengths = [
        max((len(match.content_terms) for match in matches), default=0)
        for matches in column_matches
    ]
    rows, cell_terms, max_length = [], [], max(lengths)
    cell_features = np.zeros((len(lengths), NUM_CELL_FEATURES), np.float32)
    for index, (matches, length) in enumerate(zip(column_matches, lengths, strict=True)):
        entries = [entry for match_entries in matches.values() for entry in match_entries]
        is_matched = np.isin(table.columns[index].row_entries, entries)
        # Prefer a group's rows to its subtotal.
        rows.append(to_row_indices(is_matched & table.is_data) or to_row_indices(is_matched))
        matched_terms = (match.content_terms or match.terms for match in matches)
        cell_terms.append(frozenset().union(*matched_terms))
        if matches:
            cell_features[index] = (
                any(match.is_exact and match.content_terms for match in matches),
                not any(match.is_exact for match in matches),
                *(length == 0, length == max_length, length > 1, len(matches) > 1),
                *(len(rows[-1]) == 1, len(rows[-1]) == 2, len(rows[-1]) > 2),
            )
    pivots = [
        index for index, term in enumerate(terms) if term.kind in (TermKind.NUMBER, TermKind.DATE)
    ]
    pivots.sort(key=lambda index: bool(terms[index].word))  # Prefer digits to number words.
    return Mentions(
        terms,
        version_terms,
        sorted(pivots[:MAX_PIVOTS]),
        rows,
        cell_terms,
        cell_features,
        list(name_terms),
        np.array(name_features, np.float32),
    )


class _QuestionMatcher:
    """Indexes a question's keys. A position is an index into the concatenated keys of its terms."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._keys = keys = tuple(key for term in terms for key in term.keys)
        self._term_indices = [index for index, term in enumerate(terms) for _ in term.keys]
        # Number words are not content either: "first" seldom refers to a cell that holds 1.
        self._content_positions = {
            position
            for position, term in enumerate(terms[index] for index in self._term_indices)
            if not term.word or (term.kind is TermKind.WORD and term.word not in _STOP_WORDS)
        }
        self._position_by_key = {
            keys[position]: position for position in sorted(self._content_positions)
        }
        self._position_by_stem = {
            key[:_STEM_LENGTH]: position
            for key, position in self._position_by_key.items()
            if len(key) >= _STEM_LENGTH and key.isalpha()
        }
        self._ngram_positions = {
            keys[start:end]: range(start, end)
            for start in reversed(range(len(keys)))
            for end in range(start + 1, min(start + _MAX_EXACT_MATCH_KEYS, len(keys)) + 1)
        }

    def _get_terms(self, positions: Iterable[int]) -> TermIndices:
        return frozenset(self._term_indices[position] for position in positions)

    def _get_content_keys(self, positions: Iterable[int]) -> set[str]:
        return {
            self._keys[position] for position in self._content_positions.intersection(positions)
        }

    def match_name(self, column: Column) -> tuple[TermIndices, tuple[float, float, float]]:
        """Return the matching terms and (is exact, fraction of keys, fraction of keys or stems)."""
        keys = tuple(key for term in column.name_terms for key in term.keys)
        if positions := self._ngram_positions.get(keys):
            return self._get_terms(positions), (1, 1, 1)
        key_matches = [self._position_by_key[key] for key in keys if key in self._position_by_key]
        stems = (key[:_STEM_LENGTH] for key in keys if key not in self._position_by_key)
        stem_matches = [
            self._position_by_stem[stem] for stem in stems if stem in self._position_by_stem
        ]
        key_count = max(1, len(keys))
        fractions = len(key_matches) / key_count, len(key_matches + stem_matches) / key_count
        return self._get_terms(key_matches or stem_matches), (0, *fractions)

    def match_cells(self, column: Column, name_terms: TermIndices) -> dict[_CellMatch, list[int]]:
        """Return the entries of `column` that are the best match for some part of the question.

        Stop words and `name_terms`, which match column names, count only without a better match.
        """
        shared_positions: dict[int, list[int]] = defaultdict(list)
        for key, position in self._position_by_key.items():
            for entry in column.entries_by_key.get(key, ()):
                shared_positions[entry].append(position)
        exact_positions = {
            entry: self._ngram_positions[keys]
            for keys in self._ngram_positions.keys() & column.entries_by_keys.keys()
            for entry in column.entries_by_keys[keys]
        }
        candidates: dict[tuple[tuple[int, ...], bool], list[int]] = defaultdict(list)
        for entry in shared_positions.keys() | exact_positions.keys():
            positions = tuple(exact_positions.get(entry) or shared_positions[entry])
            candidates[positions, entry in exact_positions].append(entry)

        def score_candidate(candidate: tuple[tuple[int, ...], bool]) -> tuple[int, int, bool]:
            positions, is_exact = candidate
            key_count = len(self._get_content_keys(positions))
            priority = 0 if not key_count else 1 if self._get_terms(positions) <= name_terms else 2
            return priority, key_count, is_exact

        matches: dict[_CellMatch, list[int]] = defaultdict(list)
        ranking, covered_keys = sorted(candidates, key=score_candidate, reverse=True), set[str]()
        for (priority, _, _), tied_candidates in groupby(ranking, score_candidate):
            if priority < score_candidate(ranking[0])[0]:
                break
            previous_keys = set(covered_keys)
            for positions, is_exact in tied_candidates:
                if not priority or not self._get_content_keys(positions) <= previous_keys:
                    content_terms = self._get_terms(self._content_positions.intersection(positions))
                    match = _CellMatch(self._get_terms(positions), content_terms, is_exact)
                    matches[match] += candidates[positions, is_exact]
                    covered_keys |= self._get_content_keys(positions)
        return matches
