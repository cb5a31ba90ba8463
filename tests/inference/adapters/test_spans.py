import numpy as np
import pytest

from askwhy_server.inference.adapters.spans import (
    NO_SPAN,
    TokenizedPassage,
    WindowScores,
    get_window_offsets,
    select_span,
)

NO_WHITESPACE_RUNS = np.zeros(200)


@pytest.mark.parametrize("max_context_tokens", [20, 126, 370])
@pytest.mark.parametrize("token_count", [1, 19, 20, 21, 370, 371, 1000])
def test_windows_cover_the_passage_and_overlap(token_count, max_context_tokens):
    offsets = get_window_offsets(token_count, max_context_tokens)
    assert offsets[-1] < token_count <= offsets[-1] + max_context_tokens
    assert len(offsets) == 1 or offsets[-2] + max_context_tokens < token_count
    assert max_context_tokens - offsets.step == min(128, max_context_tokens // 2)


def test_span_has_at_most_30_tokens_and_does_not_end_before_its_start():
    start_log_probs, end_log_probs = np.full((2, 60), -9.0)
    start_log_probs[10], end_log_probs[[5, 40, 39]] = 0, [0, 0, -1]
    window = WindowScores(100, start_log_probs, end_log_probs, null_score=-20)
    span = select_span([window], True, NO_WHITESPACE_RUNS)
    assert (span.first, span.last, span.log_prob) == (110, 139, -1)


def test_no_answer_is_selected_only_if_it_scores_highest_in_every_window():
    null_window = WindowScores(0, np.array([-5.0]), np.array([-5.0]), null_score=-0.01)
    answer_window = WindowScores(1, np.array([-0.2]), np.array([-0.2]), null_score=-4)
    assert select_span([null_window, answer_window], True, NO_WHITESPACE_RUNS).first == 1
    assert select_span([null_window], True, NO_WHITESPACE_RUNS).first == NO_SPAN
    assert select_span([null_window], False, NO_WHITESPACE_RUNS).first == 0


def test_whitespace_only_span_is_never_selected():
    passage = TokenizedPassage("a\n\nb", np.arange(4), np.array([[0, 1], [1, 2], [2, 3], [3, 4]]))
    log_probs = np.array([-5.0, 0, -1, -3])
    window = WindowScores(0, log_probs, log_probs, null_score=-20)
    span = select_span([window], False, passage.whitespace_runs)
    assert (span.first, span.last) == (1, 3)


def test_answer_matches_when_its_last_token_includes_punctuation():
    passage = TokenizedPassage("by 50%.", np.arange(3), np.array([[0, 2], [2, 5], [5, 7]]))
    assert passage.find_occurrences("50%") == [(1, 2)]
