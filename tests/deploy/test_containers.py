"""Runs each container's exact command and environment as a local process."""

import json

import pytest
import redis

from askwhy import Client
from askwhy.errors import Unauthenticated, Unavailable
from tests.server.http_client import BODY, send_request
from tests.tiny import PASSAGE, QUESTION, draw_image

INPUTS_BY_MODEL = {
    "distilbert": (QUESTION, {"passage": PASSAGE}),
    "blip": ("What color is the ball?", {"image": draw_image()}),
}


@pytest.mark.parametrize("model", INPUTS_BY_MODEL)
def test_explain_and_attack_succeed_for_each_model(client, model):
    question, context = INPUTS_BY_MODEL[model]
    explanation = client.explain(question, **context)  # The context's kind selects the model.
    assert explanation.model == model
    assert [word.text for word in explanation.words] == question.replace("?", " ?").split()
    probability_delta = explanation.probability - explanation.baseline_probability
    assert sum(word.score for word in explanation.words) == pytest.approx(
        probability_delta, abs=0.02
    )

    report = client.attack(question, model=model, attacks=["prefix"], **context)
    assert (report.explanation.answer, report.explanation.cached) == (explanation.answer, True)
    (result,) = report.results
    assert len(result.trials) == len(result.controls) > 0


def test_http_service_has_every_operation_and_requires_token(cluster, client):
    url = f"http://{cluster.resolve_service('askwhy-http', 8080)}"
    assert send_request(url, "/v1/explain", BODY).status == 401
    headers = {"Authorization": f"Bearer {cluster.secret['token']}"}
    expected_answer = client.predict(QUESTION, passage=PASSAGE).answer
    for path, body in (("/v1/explain", BODY), ("/v1/attack", BODY | {"attacks": ["prefix"]})):
        assert (
            send_request(url, path, body, headers).json["explanation"]["answer"] == expected_answer
        )
    models = send_request(url, "/v1/models", headers=headers).json["models"]
    assert [model["model"] for model in models] == ["distilbert", "blip", "picker"]


def test_every_probe_passes(cluster):
    for pod in cluster.pods.values():
        if pod.process and pod.process.poll() is None:
            assert pod.passes_probe("startupProbe")
            assert pod.passes_probe("livenessProbe")


@pytest.mark.parametrize("name", ["attribution", "attack", "model-distilbert", "model-blip"])
def test_every_server_requires_token(cluster, name):
    with Client(cluster.resolve_service(f"askwhy-{name}", 50051)) as anonymous_client:
        rpc_method = anonymous_client.attack if name == "attack" else anonymous_client.predict
        with pytest.raises(Unauthenticated):
            rpc_method(QUESTION, passage=PASSAGE)


def test_redis_cache_requires_password_and_has_memory_limit(cluster, client):
    client.explain(QUESTION, passage=PASSAGE)
    url = f"redis://{cluster.resolve_service('askwhy-redis', 6379)}"
    with redis.from_url(url) as anonymous_client, pytest.raises(redis.AuthenticationError):
        anonymous_client.ping()
    with redis.from_url(url, password=cluster.secret["redis-password"]) as cache:
        assert cache.keys("askwhy:*")
        memory = cache.info("memory")
    assert (memory["maxmemory"], memory["maxmemory_policy"]) == (256 * 2**20, "allkeys-lru")


def test_model_load_failure_does_not_affect_other_pods(cluster, client):
    pod = cluster.pods["askwhy-model-picker"]
    with pod.restart_temporarily(ASKWHY_MODEL="examples.sentence_picker:absent"):
        assert pod.process.wait() == 2
        assert not pod.passes_probe("readinessProbe")
        with pytest.raises(Unavailable):
            client.explain(QUESTION, passage=PASSAGE, model="picker")
        assert client.explain("What spans the river?", passage=PASSAGE).model == "distilbert"
        for name in ("askwhy-attribution", "askwhy-attack"):
            assert cluster.pods[name].passes_probe("readinessProbe")


def test_audit_job_shards_produce_one_summary(cluster):
    job = cluster.objects["Job", "askwhy-audit"]
    pods = [
        cluster.create_pod(
            f"audit-{index}", job, {"batch.kubernetes.io/job-completion-index": str(index)}
        )
        for index in range(job["spec"]["completions"])
    ]
    volume = pods[0].mounts["/audit"]
    rows = [
        {
            "question": f"Who built bridge {index}?",
            "passage": f"Mara built bridge {index}. Ivo did not.",
        }
        for index in range(12)
    ]
    (volume / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for pod in [pod.start(ASKWHY_MODEL="picker") for pod in pods]:
        assert pod.process.wait() == 0, pod.log.read_text()
    summary = json.loads((volume / "run/summary.json").read_text())
    assert summary["count"] == len(rows)
    assert "prefix" in summary["attacks"]
