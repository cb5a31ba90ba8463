import numpy as np
import pytest

from askwhy.errors import InvalidInput
from askwhy.requests import make_context
from askwhy_server.datasets.metrics import judge


def test_function_receives_question_and_context():
    calls = []
    metric = judge.build_judge_metric("a:b", lambda **arguments: calls.append(arguments) or 0.25)
    context = make_context(documents=[{"title": "Kell", "text": "Voss built it."}])
    assert metric.bind_question("Who?", context).score("Lee", ("Voss",)) == 0.25
    assert calls == [
        {
            "question": "Who?",
            "answer": "Lee",
            "gold_answers": ["Voss"],
            "context": "Kell\nVoss built it.",
        }
    ]


@pytest.mark.parametrize(
    ("result", "expected"), [(True, 1), (np.False_, 0), (np.float32(0.5), 0.5)]
)
def test_bool_and_fraction_are_scores(result, expected):
    assert judge.build_judge_metric("a:b", lambda **_: result).score("Lee", ["Voss"]) == expected


@pytest.mark.parametrize("result", [None, "yes", 5, -1, float("nan")])
def test_other_result_is_an_error(result):
    with pytest.raises(judge.JudgeError, match="the judge a:b returned"):
        judge.build_judge_metric("a:b", lambda **_: result).score("Lee", ["Voss"])


def test_unusable_function_is_rejected_before_scoring():
    with pytest.raises(InvalidInput, match="cannot import the judge absent_module:grade"):
        judge.import_judge_function("absent_module:grade")
    with pytest.raises(InvalidInput, match="must take question, answer, gold_answers, context"):
        judge.build_judge_metric("a:b", lambda answer: True)


@pytest.mark.parametrize(("reply", "expected"), [("Yes.", 1), ("**no**, it differs", 0)])
def test_model_reply_is_the_verdict(reply, expected):
    prompts = []
    function = judge.build_model_judge(lambda prompt: prompts.append(prompt) or reply)
    assert judge.build_judge_metric("model", function).score("Lee\nYes", ["Voss"]) == expected
    assert 'Reference answer: "Voss"\nCandidate answer: "Lee\\nYes"\n' in prompts[0]


def test_reply_without_verdict_is_an_error():
    metric = judge.build_judge_metric("model", judge.build_model_judge(lambda _: "Nobody knows."))
    with pytest.raises(judge.JudgeError, match="neither yes nor no"):
        metric.score("Lee", ["Voss"])
