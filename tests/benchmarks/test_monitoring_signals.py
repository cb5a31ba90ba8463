"""The simulated retriever and the statistics of the monitoring benchmark."""

import json
from collections import Counter, defaultdict

import numpy as np
import pytest
from scipy.stats import norm

from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Source
from benchmarks.discrimination import compute_auc, compute_auc_gain
from benchmarks.monitoring.__main__ import compute_source_concentration
from benchmarks.monitoring.traffic import OFF_TOPIC, SUPPORTED, generate_queries


def build_paragraph(article_index, index):
    year = str(1000 + 10 * article_index + index)
    text = f"Tower {index} of town T{article_index}X opened in {year}."
    answers = [{"text": year, "answer_start": text.index(year)}]
    return {
        "context": text,
        "qas": [{"id": year, "question": f"When did tower {index} open?", "answers": answers}],
    }


def test_half_of_each_split_lacks_evidence_and_splits_share_no_article(tmp_path):
    articles = [{"paragraphs": [build_paragraph(a, i) for i in range(4)]} for a in range(6)]
    (path := tmp_path / "squad.json").write_text(json.dumps({"data": articles}))
    counts, towns = Counter(), defaultdict(set)
    for query in generate_queries(path, seed=0):
        text = " ".join(query.documents)
        assert len(query.documents) == 3
        assert (query.answers[0] in text) == (query.condition == SUPPORTED)
        assert (f"T{query.article_index}X" not in text) == (query.condition == OFF_TOPIC)
        counts[query.is_selection, query.condition == SUPPORTED] += 1
        towns[query.is_selection].update(word for word in text.split() if word.endswith("X"))
    assert counts == {(True, True): 4, (True, False): 4, (False, True): 8, (False, False): 8}
    assert towns[True].isdisjoint(towns[False])


def test_auc_and_its_gain_match_binormal_closed_form():
    labels = np.arange(600) % 2.0
    signal, noise = np.random.default_rng(0).normal(size=(2, 600)) + np.outer([2, 0], labels)
    expected = norm.cdf(2 / 2**0.5)
    assert compute_auc(signal, labels) == pytest.approx(expected, abs=0.03)
    gain, low, high = compute_auc_gain(signal, noise, labels)
    assert 0 < low < gain < high and gain == pytest.approx(expected - 0.5, abs=0.08)
    assert compute_auc_gain(noise, signal, labels)[1] <= 0


@pytest.mark.parametrize(("scores", "expected"), [([3, 1, -9], 0.75), ([-1, 0], 0), ([], 0)])
def test_concentration_is_top_share_of_positive_scores(scores, expected):
    explanation = Explanation(sources=[Source(score=score) for score in scores])
    assert compute_source_concentration(explanation) == expected
