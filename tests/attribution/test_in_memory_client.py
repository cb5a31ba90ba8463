"""The explainer, the model checks and the attack runner over a `ModelClient`, without a server."""

import asyncio
from unittest import mock

import pytest
from cachetools import TTLCache

from askwhy.errors import InvalidInput
from askwhy.v1.attack_pb2 import AttackPlan, AttackReport, AttackRequest, Gold, Phrase
from askwhy.v1.attribution_pb2 import ExplainRequest
from askwhy.v1.model_pb2 import Capabilities
from askwhy.v1.types_pb2 import TRAFFIC_INTERACTIVE, Context
from askwhy_server.attack.runner import AttackRunner
from askwhy_server.attribution.cache import MemoryCache
from askwhy_server.attribution.explainer import Explainer
from askwhy_server.attribution.model_checker import ModelChecker
from askwhy_server.model_client.admission import AdmissionController
from askwhy_server.model_client.router import ModelRouter
from askwhy_server.model_client.session import ModelSession
from tests.attribution.linear_model_client import ANSWER, PASSAGE, QUESTION, LinearModelClient

CONTEXT = Context(passage=PASSAGE)
EXPECTED_SCORES = pytest.approx([0.5, 0, 0, 0.2, -0.05], abs=1e-4)


def create_explainer(client):
    return Explainer(client, MemoryCache(ttl_seconds=600), AdmissionController(max_calls=1))


def build_request(**options):
    return ExplainRequest(question=QUESTION, context=CONTEXT, tolerance=1e-4, **options)


def run_explainer(client, **options):
    return asyncio.run(create_explainer(client).explain(build_request(**options)))


def run_model_checker(client):
    async def run():
        session = await ModelSession.open(client, "", CONTEXT, TRAFFIC_INTERACTIVE)
        return await ModelChecker(session, [QUESTION, "When"]).run_checks()

    return asyncio.run(run())


def get_scores(explanation):
    return [word.score for word in explanation.words]


@pytest.mark.parametrize("options", [{}, {"steps": 7}])
def test_scores_of_linear_model_equal_its_weights(options):
    explanation = run_explainer(LinearModelClient(), **options)
    assert (explanation.answer, explanation.baseline_answer) == (ANSWER, "unknown")
    assert explanation.probability == pytest.approx(0.75)
    assert explanation.baseline_probability == pytest.approx(0.1)
    assert get_scores(explanation) == EXPECTED_SCORES


def test_deleting_a_word_lowers_probability_by_its_score():
    deletions = run_explainer(LinearModelClient(), verify=True).deletions
    assert [deletion.word.text for deletion in deletions if deletion.top] == ["When", "bridge"]
    for deletion in deletions:
        assert deletion.probability == pytest.approx(0.75 - deletion.word.score, abs=1e-4)


def test_identical_requests_are_coalesced_and_then_cached():
    client = LinearModelClient()
    explainer = create_explainer(client)

    async def run():
        results = await asyncio.gather(*(explainer.explain(build_request()) for _ in range(3)))
        return [*results, await explainer.explain(build_request())]

    assert [explanation.cached for explanation in asyncio.run(run())] == [False, False, False, True]
    assert len(client.predict_requests) == 1


def test_cache_hit_calls_describe_only_after_the_description_expires():
    client = LinearModelClient()
    client.describe = mock.AsyncMock(wraps=client.describe)
    explainer = create_explainer(client)

    async def run():
        explainer._descriptions = TTLCache(1, ttl=1, timer=(clock := mock.Mock(return_value=0)))
        results = [await explainer.explain(build_request()) for _ in range(2)]
        assert client.describe.await_count == 1
        client.fingerprint, clock.return_value = "version-2", 1
        return [*results, await explainer.explain(build_request())]

    assert [(result.fingerprint, result.cached) for result in asyncio.run(run())] == [
        ("version-1", False),
        ("version-1", True),
        ("version-2", False),
    ]


def test_explainer_restarts_when_model_is_replaced():
    class ReplacedModelClient(LinearModelClient):
        async def compute_gradients(self, request):
            self.fingerprint = "version-2"
            return await super().compute_gradients(request)

    explanation = run_explainer(ReplacedModelClient())
    assert (explanation.fingerprint, get_scores(explanation)) == ("version-2", EXPECTED_SCORES)


@pytest.mark.parametrize(
    ("capabilities", "options", "missing_flag"),
    [
        (Capabilities(), {}, "gradients"),
        (Capabilities(answer_scoring=True), {}, "gradients"),
        (Capabilities(gradients=True), {"answer": ""}, "answer_scoring"),
        (Capabilities(gradients=True), {"verify": True}, "answer_scoring"),
    ],
)
def test_missing_capability_is_rejected_before_any_prediction(capabilities, options, missing_flag):
    client = LinearModelClient(capabilities)
    with pytest.raises(InvalidInput, match=f"model routed does not support {missing_flag}"):
        run_explainer(ModelRouter({"routed": client}), **options)
    assert client.predict_requests == []


def test_default_explanation_requires_only_gradients():
    client = LinearModelClient(Capabilities(gradients=True))
    assert get_scores(run_explainer(client)) == EXPECTED_SCORES


def test_model_checks_pass_for_linear_model_and_require_gradients():
    assert [check.passed for check in run_model_checker(LinearModelClient())] == [True] * 5
    with pytest.raises(InvalidInput, match="model linear does not support gradients"):
        run_model_checker(LinearModelClient(Capabilities(answer_scoring=True)))


def test_attack_succeeds_only_with_negative_weight_phrase():
    client = LinearModelClient()
    runner = AttackRunner(client, create_explainer(client), AdmissionController(max_calls=1))
    phrases = [Phrase(text="please"), Phrase(text="so")]
    request = AttackRequest(
        question=QUESTION,
        context=CONTEXT,
        gold=Gold(answers=[ANSWER]),
        attacks=["phrase-search"],
        plan=AttackPlan(phrases=phrases, ranking=["bridge", "when"], vocabulary_sizes=[1, 2]),
        skip_controls=True,
    )
    report = AttackReport()

    async def run():
        async for partial_report in runner.run_attacks(request):
            report.MergeFrom(partial_report)

    asyncio.run(run())
    assert (report.original, report.explanation.answer) == (1, ANSWER)
    trials = report.results[0].trials
    assert [(trial.answer, trial.broke) for trial in trials] == [("unknown", True), (ANSWER, False)]
    assert [trial.probability for trial in trials] == pytest.approx([1 - 0.35, 0.75])
    curve = [(trial.question, trial.score) for trial in report.curve]
    assert curve == [("bridge", 0), ("When bridge", 1)]
