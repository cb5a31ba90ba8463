"""The label-free signals of an answer's support."""

import pytest

from askwhy.v1.attribution_pb2 import DocumentScore, Explanation
from askwhy.v1.types_pb2 import Source
from askwhy_server.attribution.support import compute_support

QUESTION = "Who built the Kell bridge in 1911?"  # Its terms are build, Kell, bridge and 1911.
RELEVANT, IRRELEVANT = "Voss builds bridges.", "The ferry leaves at noon."


def judge_answer(scores, question=QUESTION, **fields):
    sources = [Source(text=text, score=score) for text, score in scores.items()]
    support = compute_support(Explanation(question=question, sources=sources, **fields))
    return support.source_relevance, support.is_supported


@pytest.mark.parametrize(
    ("scores", "fields", "expected"),
    [
        ({RELEVANT: 9, IRRELEVANT: 1}, {"context_log_ratio": 10}, (0.45, True)),
        ({RELEVANT: 1, IRRELEVANT: 9}, {"context_log_ratio": 10}, (0.05, False)),
        ({RELEVANT: 1, IRRELEVANT: -9}, {"context_log_ratio": 1}, (0.5, False)),
        ({RELEVANT: 1}, {}, (0.5, True)),
        ({RELEVANT: 1}, {"documents": [DocumentScore(title="Kell")]}, (0.75, True)),
        ({RELEVANT: 1}, {"no_answer": True}, (0, False)),
        ({RELEVANT: -1}, {}, (0, False)),
        ({}, {}, (0, False)),
        ({RELEVANT: 1}, {"question": "Why?"}, (None, None)),
        ({RELEVANT: 1}, {"question": "Why?", "context_log_ratio": 10}, (None, True)),
    ],
)
def test_relevance_weighs_term_overlap_by_positive_score(scores, fields, expected):
    assert judge_answer(scores, **fields) == expected


def test_table_rows_have_no_relevance():
    explanation = Explanation(question=QUESTION, sources=[Source(row_index=0, score=1)])
    assert compute_support(explanation).is_supported is None
