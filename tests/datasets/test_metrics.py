import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from askwhy.errors import InvalidInput
from askwhy_server.datasets import METRICS, Example, compute_exact_match, summarise


@pytest.mark.parametrize(
    ("answer", "gold_answers", "expected_f1", "expected_exact_match"),
    [
        ("mara voss.", ["Mara Voss"], 1, 1),
        ("the Orn", ["Kell", "an Orn river"], 2 / 3, 0),
        ("Orn Orn", ["Orn"], 2 / 3, 0),
        ("well-known", ["wellknown"], 1, 1),
        ("", ["Orn", "."], 0, 0),
        ("", [], 1, 1),
        ("Orn", [], 0, 0),
        ("画家林小雨", ["林小雨"], 0.75, 0),
        ("“林小雨”。", ["林 小雨"], 1, 1),
        ("1974年5月", ["1974 年"], 2 / 3, 0),
        ("维生素A", ["维生素"], 6 / 7, 0),
        ("東京タワー", ["東京"], 4 / 7, 0),
        ("1914–1918", ["19141918"], 0, 0),
    ],
)
def test_squad_f1_and_exact_match(answer, gold_answers, expected_f1, expected_exact_match):
    assert METRICS["f1"].score(answer, gold_answers) == pytest.approx(expected_f1)
    assert compute_exact_match(answer, gold_answers) == expected_exact_match


@pytest.mark.parametrize("match_count", range(11))
def test_vqa_accuracy_is_three_tenths_per_matching_annotator(match_count):
    gold_answers = ["red"] * match_count + ["blue"] * (10 - match_count)
    assert METRICS["vqa"].score("red", gold_answers) == pytest.approx(min(1, 0.3 * match_count))


def test_vqa_normalizes_only_when_annotators_disagree():
    assert METRICS["vqa"].score("Two.", ["2"] * 9 + ["3"]) == 1
    assert METRICS["vqa"].score("Two.", ["2"] * 10) == 0


def test_vqa_uses_exact_match_for_single_gold_answer():
    assert METRICS["vqa"].score("Two.", ["2"]) == 1


@pytest.mark.parametrize(
    ("metric_name", "first_answer", "second_answer", "is_equivalent"),
    [
        ("vqa", "a T-shirt", "t - shirt", True),
        ("vqa", "1,000", "1000", True),
        ("vqa", "dont walk", "don't walk", True),
        ("vqa", "none", "0", True),
        ("vqa", "well", "we'll", False),
        ("vqa", "2.5", "25", False),
        ("accuracy", "garbage_bin, chair", "Chair,the garbage bin.", True),
        ("accuracy", "chair", "chair, table", False),
        ("accuracy", "1,000", "1000", True),
        ("accuracy", "Two", "2", True),
        ("accuracy", "-5", "5", False),
        ("accuracy", "2.5", "25", False),
        ("accuracy", "1,5", "5,1", False),
        ("accuracy", "B-", "B", False),
        ("accuracy", "A", "", False),
        ("accuracy", "कि", "की", False),
    ],
)
def test_answer_equivalence_after_normalization(
    metric_name, first_answer, second_answer, is_equivalent
):
    assert METRICS[metric_name].are_equivalent(first_answer, second_answer) is is_equivalent
    assert METRICS[metric_name].score(first_answer, [second_answer]) == is_equivalent


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(METRICS.values())), st.text(), st.lists(st.text(), max_size=12))
def test_scores_are_in_unit_interval_and_identical_answer_scores_one(metric, answer, gold_answers):
    assert 0 <= metric.score(answer, gold_answers) <= 1
    assert metric.score(answer, [answer]) == 1


def test_summarise_uses_minimum_score_of_variants():
    ids = [("a", None), ("a-1", "a"), ("a-2", "a"), ("b", None), ("c-1", "c")]
    examples = [
        Example(example_id, "Who?", passage="P", variant_of=original_id)
        for example_id, original_id in ids
    ]
    assert summarise(examples, [0, 1, 0.5, 1, 0]) == 50
    with pytest.raises(InvalidInput, match="examples is empty"):
        summarise([], [])
