from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from askwhy.requests import make_context
from askwhy.v1.model_pb2 import Query
from askwhy_server.inference.adapters.generative import speculative_decoding
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from tests.tiny import PASSAGE, QUESTION

QUERIES = [Query(question=QUESTION), Query(question="Who?"), Query(question="A", baseline=True)]
FILLER_TOKEN_ID = 3


@pytest.mark.parametrize(
    ("token_ids", "expected_draft"),
    [
        ([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4, 9]),  # A longer match has priority over a later one.
        ([5, 6, 5, 7, 5], [7, 5, 0]),
        ([1, 2, 3], [0, 0, 0]),
        ([1], [0, 0, 0]),
    ],
)
def test_draft_continues_the_longest_ngram_match(token_ids, expected_draft):
    assert speculative_decoding.propose_draft(np.array(token_ids), 3).tolist() == expected_draft


def generate_predictions(runner, use_drafts):
    with mock.patch.object(speculative_decoding, "MAX_TOKENS_PER_PASS", 16 * use_drafts):
        return runner.predict_sync(make_context(passage=PASSAGE), QUERIES)


@pytest.fixture(scope="module")
def runner(tiny_model):
    return load_model(tiny_model("llama"), ModelSettings(device="cpu", max_answer_tokens=12))


@pytest.fixture(scope="module")
def greedy_predictions(runner):
    return generate_predictions(runner, use_drafts=False)


@given(seed=st.integers(0, 7))
def test_partially_correct_drafts_match_greedy_decoding(runner, greedy_predictions, seed):
    rng = np.random.default_rng(seed)

    def propose_partially_correct_draft(token_ids, length):
        for answer_ids in (list(prediction.target.ids) for prediction in greedy_predictions):
            for generated_count in range(len(answer_ids), 0, -1):
                if token_ids[-generated_count:].tolist() == answer_ids[:generated_count]:
                    correct_ids = answer_ids[generated_count:][: rng.integers(length + 1)]
                    filler_ids = [FILLER_TOKEN_ID] * (length - len(correct_ids))
                    return np.array(correct_ids + filler_ids, np.int64)
        return np.full(length, FILLER_TOKEN_ID)

    with mock.patch.object(speculative_decoding, "propose_draft", propose_partially_correct_draft):
        predictions = generate_predictions(runner, use_drafts=True)
    for actual, expected in zip(predictions, greedy_predictions, strict=True):
        assert actual.target == expected.target
        assert np.log(actual.probability) == pytest.approx(np.log(expected.probability), abs=1e-3)
