from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy.v1.attribution_pb2 import Explanation, Word
from askwhy.v1.model_pb2 import FEATURE_KIND_MARKER, FEATURE_KIND_QUESTION_TOKEN, Feature
from askwhy_server.attribution.feature_groups import delete_words, group_features
from askwhy_server.attribution.trust import compute_trust_signals
from askwhy_server.text.segmentation import find_word_spans


def build_tokens(*spans):
    return [Feature(kind=FEATURE_KIND_QUESTION_TOKEN, start=start, end=end) for start, end in spans]


def split_words(question):
    return [
        Word(text=question[start:end], start=start, end=end)
        for start, end in find_word_spans(question)
    ]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (
            "Didn't Zoë's 🌉 outlast Kellbrückenstraße?",
            "Didn't|Zoë's|🌉|outlast|Kellbrückenstraße|?",
        ),
        ("Was $1,500.25 a well-known U.S. fee?", "Was|$|1,500.25|a|well-known|U.S|.|fee|?"),
        ("Zoe\u0308 👩‍👩‍👧, पुल", "Zoe\u0308|👩‍👩‍👧|,|पुल"),
        ("谁建了Kell桥?", "谁|建|了|Kell|桥|?"),
    ],
)
def test_word_segmentation_handles_unicode_and_punctuation(question, expected):
    assert [word.text for word in split_words(question)] == expected.split("|")


def test_words_sharing_a_token_merge_and_whitespace_joins_next_word():
    groups = group_features(
        'a  "b?" ', build_tokens((0, 1), (1, 2), (2, 4), (4, 5), (5, 7), (7, 8))
    )
    words = groups.build_words([1, 2, 4, 8, 16, 32] @ groups.matrix)
    assert [(word.text, word.score) for word in words] == [("a", 1), ('"', 6), ("b", 8), ('?"', 48)]


def test_marker_scores_are_separate_from_word_scores():
    groups = group_features(
        "a", [Feature(kind=FEATURE_KIND_MARKER, label="tm"), *build_tokens((0, 1))]
    )
    scores = [2, 3] @ groups.matrix
    assert [(word.text, word.score) for word in groups.build_words(scores)] == [("a", 3)]
    assert [(marker.label, marker.score) for marker in groups.build_markers(scores)] == [("tm", 2)]


@given(st.text(min_size=1).filter(str.strip), st.sets(st.integers(1, 30)))
def test_every_token_belongs_to_exactly_one_word(question, offsets):
    boundaries = [0, *sorted(offset for offset in offsets if offset < len(question)), len(question)]
    groups = group_features(question, build_tokens(*pairwise(boundaries)))
    assert groups.matrix.sum(1).tolist() == [1] * (len(boundaries) - 1)
    assert all(left[1] <= right[0] for left, right in pairwise(groups.word_spans))
    assert "".join(
        "".join(question[start:end] for start, end in groups.word_spans).split()
    ) == "".join(question.split())


@pytest.mark.parametrize(
    ("question", "indices", "expected"),
    [
        ("Who built it?", [0], "built it?"),
        ("Who built it?", [1], "Who it?"),
        ("Who built it?", [2], "Who built?"),
        ("Who built it?", [0, 1, 2, 3], ""),
        ("red/blue", [1], "red blue"),
        ('Who built "Kell"?', [1], 'Who "Kell"?'),
    ],
)
def test_delete_words_normalizes_whitespace(question, indices, expected):
    assert delete_words(question, [split_words(question)[index] for index in indices]) == expected


def test_question_reliance_is_probability_fraction_above_baseline():
    explanation = Explanation(
        answer="Kell", baseline_answer="kell", probability=0.8, baseline_probability=0.2
    )
    assert compute_trust_signals(explanation).same_as_baseline
    assert compute_trust_signals(explanation).question_reliance == pytest.approx(0.75)
    explanation.baseline_probability = 0.9
    assert compute_trust_signals(explanation).question_reliance == 0
