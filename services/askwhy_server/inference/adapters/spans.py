"""Sliding windows over a passage, and the selection of an answer span among them."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidContext, InvalidInput
from askwhy.v1.model_pb2 import Prediction, Target
from askwhy.v1.types_pb2 import Span
from askwhy_server.context.base import BaseContext
from askwhy_server.context.documents import DocumentsContext
from askwhy_server.inference.adapters.base import INVALID_TARGET, TokenizedQuery
from askwhy_server.inference.batch import AnyBatch, Array, Operation, Row, split_rows
from askwhy_server.inference.network import PathInputs, compute_alpha_derivatives

WINDOW_TOKENS = 384
OVERLAP_TOKENS = 128
MAX_SPAN_TOKENS = 30
NO_SPAN = -1
_EXTENTS = np.arange(MAX_SPAN_TOKENS)


class SpanTarget(NamedTuple):
    span: Tensor
    """[row, 2]: the indices of the first and last token."""


@dataclass(frozen=True)
class TokenizedPassage:
    text: str
    ids: Array
    offsets: Array
    """[token, 2]: each token's start and end in `text`."""
    documents: DocumentsContext | None = field(default=None, kw_only=True)
    """Set if `text` is these documents' text."""

    @cached_property
    def segment_ids(self) -> Array:
        """[token]: the index of its document, or -1 in a title. An answer stays within one."""
        if not (self.documents and len(self.ids)):
            return np.zeros(len(self.ids), np.int64)
        (starts, ends), token_ends = np.array(self.documents.text_spans).T, self.offsets[:, 1]
        indices = np.searchsorted(starts, token_ends - 1, "right") - 1
        return np.where((indices >= 0) & (token_ends <= ends[indices]), indices, -1)

    @property
    def nbytes(self) -> int:
        return 4 * len(self.text) + self.ids.nbytes + self.offsets.nbytes

    @cached_property
    def whitespace_runs(self) -> Array:
        """[token]: the number of consecutive whitespace tokens that start there."""
        indices = np.arange(len(self.ids))
        has_text = [bool(self.text[start:end].strip()) for start, end in self.offsets.tolist()]
        text_indices = np.where(has_text, indices, len(indices) + MAX_SPAN_TOKENS)
        run_lengths: Array = np.minimum.accumulate(text_indices[::-1])[::-1] - indices
        return run_lengths

    def get_character_span(self, first: int, last: int) -> tuple[int, int]:
        """The start and end in `text` of tokens `first` to `last`, without outer whitespace."""
        start, end = int(self.offsets[first, 0]), int(self.offsets[last, 1])
        text = self.text[start:end]
        start += len(text) - len(text.lstrip())
        return start, start + len(text.strip())

    def find_occurrences(self, answer: str) -> list[tuple[int, int]]:
        """The first and last token of each occurrence of `answer` on token boundaries.

        If there is none, the tokens may include punctuation, since "%." can be one token.
        """
        pattern = r"\s+".join(map(re.escape, answer.split()))
        starts, ends = np.ascontiguousarray(self.offsets.T)
        segment_ids = self.segment_ids
        for flags in (re.NOFLAG, re.IGNORECASE):
            exact: list[tuple[int, int]] = []
            inexact: list[tuple[int, int]] = []
            for match in re.finditer(pattern, self.text, flags):
                first = int(np.searchsorted(ends, match.start(), "right"))
                last = int(np.searchsorted(starts, match.end())) - 1
                if first <= last and segment_ids[first] == segment_ids[last] >= 0:
                    start, end = self.get_character_span(first, last)
                    extra = self.text[start : match.start()] + self.text[match.end() : end]
                    if not any(map(str.isalnum, extra)):
                        (inexact if extra else exact).append((first, last))
            if exact or inexact:
                return exact or inexact
        raise InvalidInput("answer does not occur in the context, so this model cannot give it")


def get_documents(context: BaseContext[Any], token_count: int) -> DocumentsContext | None:
    """`context`, if it is documents. Raises `InvalidContext` if its text has no tokens."""
    if not token_count and context.decode():
        raise InvalidContext(f"{context.name} is empty: it has no character that the model reads")
    return context if isinstance(context, DocumentsContext) else None


@dataclass(frozen=True)
class WindowScores:
    """The log probabilities of starting and of ending at each passage token of one window."""

    offset: int
    """The index of the window's first passage token."""
    starts: Array
    ends: Array
    null_score: float
    """The log probability of "no answer"."""


class Candidate(NamedTuple):
    log_prob: float
    window_offset: int
    first: int = NO_SPAN
    last: int = NO_SPAN


class WindowedQuery(TokenizedQuery):
    """A query for a network that predicts start and end log probabilities for each token.

    A row holds at most `max_context_tokens` passage tokens, from index `context_offset` on.
    """

    def __init__(
        self,
        passage: TokenizedPassage,
        max_context_tokens: int,
        context_offset: int,
        may_abstain: bool,
    ) -> None:
        self._passage, self._may_abstain = passage, may_abstain
        self._max_context_tokens, self._context_offset = max_context_tokens, context_offset
        self._window_offsets = get_window_offsets(len(passage.ids), max_context_tokens)

    @abstractmethod
    def _build_window_row(self, offset: int) -> Row:
        """The `PREDICT` row of the window that starts at passage token `offset`."""

    def _get_null_index(self, offset: int) -> int:
        """The index, in that window's row, of the token that means "no answer"."""
        return 0

    def build_prediction_rows(self, answer: str | None) -> list[Row]:
        if answer is not None and answer.strip():
            self._passage.find_occurrences(answer)  # Refuses an impossible answer before queueing.
        elif answer is not None and len(self._passage.ids) and not self._may_abstain:
            raise InvalidInput("answer is empty, and this model always gives a span")
        return [self._build_window_row(offset) for offset in self._window_offsets]

    def decode_prediction(
        self, answer: str | None, outputs: Sequence[tuple[Array, Array]]
    ) -> Prediction:
        windows, start = [], self._context_offset
        for offset, (starts, ends) in zip(self._window_offsets, outputs, strict=True):
            end, null_index = start + self._count_tokens(offset), self._get_null_index(offset)
            null_score = float(starts[null_index] + ends[null_index])
            windows.append(WindowScores(offset, starts[start:end], ends[start:end], null_score))
        passage = self._passage
        if not len(passage.ids):
            best = select_no_answer(windows)
        elif answer is None:
            segment_ids = passage.segment_ids if passage.documents else None
            best = select_span(windows, self._may_abstain, passage.whitespace_runs, segment_ids)
        elif answer.strip():
            best = select_occurrence(windows, self._passage.find_occurrences(answer))
        else:
            best = select_no_answer(windows)
        prediction = Prediction(
            probability=math.exp(best.log_prob),
            no_answer=best.first == NO_SPAN,
            target=Target(ids=best[1:]),
        )
        if not prediction.no_answer:
            start, end = self._passage.get_character_span(best.first, best.last)
            prediction.answer = self._passage.text[start:end]
            text_start = 0
            if passage.documents:
                prediction.document_index = passage.segment_ids[best.first]
                text_start = passage.documents.text_spans[prediction.document_index][0]
            prediction.span.CopyFrom(Span(start=start - text_start, end=end - text_start))
            if len(windows) > 1:
                last = best.window_offset + self._count_tokens(best.window_offset) - 1
                start, end = passage.get_character_span(best.window_offset, last)
                prediction.window.CopyFrom(Span(start=start, end=end))
        return prediction

    def build_gradient_row(self, target: Sequence[int]) -> Row:
        if len(target) != 3 or target[0] not in self._window_offsets:
            raise InvalidInput(INVALID_TARGET)
        offset, first, last = target
        if first == last == NO_SPAN:
            span = [self._get_null_index(offset)] * 2
        elif offset <= first <= last < offset + self._count_tokens(offset):
            span = [index - offset + self._context_offset for index in (first, last)]
        else:
            raise InvalidInput(INVALID_TARGET)
        row = self._build_window_row(offset)
        return replace(row, operation=Operation.GRADIENT, target=SpanTarget(torch.tensor(span)))

    def _count_tokens(self, offset: int) -> int:
        return min(self._max_context_tokens, len(self._passage.ids) - offset)


def gather_span_log_probs(span: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """[row, 1]: the log probability of `span` [row, 2], from `starts` and `ends` [row, token]."""
    return starts.gather(1, span[:, :1]) + ends.gather(1, span[:, 1:])


def predict_with_gradients(network: Any, inputs: PathInputs) -> tuple[Tensor, ...]:
    """`network.score_boundaries`, then `compute_gradients` for the span of the last row."""
    boundaries: list[Tensor] = []

    def compute_span_log_probs(batch: AnyBatch) -> Tensor:
        boundaries.extend(network.score_boundaries(batch))
        span = inputs.select_target(split_rows(boundaries)[-1]).span.to(batch.alphas.device)
        return gather_span_log_probs(span.expand(len(batch.alphas), -1), *boundaries)

    gradient_outputs = compute_alpha_derivatives(compute_span_log_probs, inputs.batch)
    return *boundaries, *gradient_outputs


def get_window_offsets(token_count: int, max_context_tokens: int) -> range:
    """The index of each window's first token, in a passage of `token_count` tokens."""
    overlap = min(OVERLAP_TOKENS, max_context_tokens // 2)
    return range(0, max(1, token_count - overlap), max_context_tokens - overlap)


def select_span(
    windows: Sequence[WindowScores],
    may_abstain: bool,
    whitespace_runs: Array,
    segment_ids: Array | None = None,
) -> Candidate:
    """The most probable span. "No answer" must beat it in every window, since most hold none."""
    span = _select_best(
        _select_span_in_window(window, whitespace_runs, segment_ids) for window in windows
    )
    return _select_best([span, select_no_answer(windows)]) if may_abstain else span


def select_no_answer(windows: Sequence[WindowScores]) -> Candidate:
    window = min(windows, key=lambda window: window.null_score)
    return Candidate(window.null_score, window.offset)


def select_occurrence(
    windows: Sequence[WindowScores], spans: Sequence[tuple[int, int]]
) -> Candidate:
    """The most probable of `spans`, over the windows that contain it completely."""
    firsts, lasts = np.array(spans).T
    candidates = []
    for window in windows:
        first, last = firsts - window.offset, lasts - window.offset
        contained = np.flatnonzero((first >= 0) & (last < len(window.ends)))
        if contained.size:
            scores = window.starts[first[contained]] + window.ends[last[contained]]
            span = spans[contained[scores.argmax()]]
            candidates.append(Candidate(float(scores.max()), window.offset, *span))
    if not candidates:
        raise InvalidInput("answer is too long to fit in one of the model's windows")
    return _select_best(candidates)


def _select_span_in_window(
    window: WindowScores, whitespace_runs: Array, segment_ids: Array | None
) -> Candidate:
    token_count = len(window.ends)
    end_indices = np.arange(token_count)[:, None] + _EXTENTS  # [start, extent]
    scores = window.starts[:, None] + window.ends.take(end_indices, mode="clip")
    run_lengths = whitespace_runs[window.offset :][:token_count, None]
    is_invalid = (end_indices >= token_count) | (run_lengths > _EXTENTS)
    if segment_ids is not None:
        segments = segment_ids[window.offset :].take(end_indices, mode="clip")
        is_invalid |= (segments != segments[:, :1]) | (segments < 0)
    scores[is_invalid] = -np.inf
    start, extent = divmod(int(scores.argmax()), MAX_SPAN_TOKENS)
    first = window.offset + start
    return Candidate(float(scores[start, extent]), window.offset, first, first + extent)


def _select_best(candidates: Iterable[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.log_prob)
