"""Fault injection with real processes and Redis. Timing is in benchmarks/serving/faults.py."""

import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
import redis

from askwhy import AskwhyError, Client, InvalidInput, Overloaded, TimedOut
from askwhy.requests import build_explain_request
from askwhy.v1.attribution_pb2_grpc import AttributionServiceStub
from askwhy_server import local
from askwhy_server.attribution.explainer import DESCRIPTION_TTL_SECONDS
from tests.processes import Processes, get_health_status, wait_until
from tests.tiny import PASSAGE, QUESTION

REFERENCE_MODEL = "tests.fault_models:FaultFree"


class BackwardBlocker:
    """Blocks a `Held` model's backward passes for the duration of the `with` block."""

    def __init__(self, directory):
        self.block_file, self.blocked_marker = directory / "hold", directory / "hold.reached"
        self.env = os.environ | {"HOLD": str(self.block_file)}

    def wait_until_blocked(self):
        wait_until(self.blocked_marker.exists)

    def __enter__(self):
        self.blocked_marker.unlink(missing_ok=True)
        self.block_file.touch()

    def __exit__(self, *_):
        self.block_file.unlink()


def format_upstream(*servers):
    return "m=ipv4:" + ",".join(server.address for server in servers)


def get_scores(explanation):
    return [word.score for word in explanation.words]


def request_explanation(client, question=QUESTION, **options):
    return client.explain(question, **{"passage": PASSAGE} | options)


@pytest.fixture(scope="module")
def expected_scores():
    """Return a function that gives the expected scores, from an in-process server."""
    with local(REFERENCE_MODEL) as client:
        yield lambda *args, **kwargs: pytest.approx(
            get_scores(request_explanation(client, *args, **kwargs)), abs=1e-5
        )


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A model server, the attribution service and Redis, for tests that leave them running."""
    with Processes(tmp_path_factory.mktemp("deployment")) as services:
        services.blocker, services.cache = (
            BackwardBlocker(services.directory),
            services.start_redis(),
        )
        services.model = services.start_server(
            "model", "--model", "tests.fault_models:BlocksOnFile", env=services.blocker.env
        )
        options = [
            "--upstream",
            format_upstream(services.model),
            "--redis",
            services.cache.url,
            "--max-calls",
            4,
        ]
        services.attribution = services.start_server("attribution", *options).wait_until_ready()
        services.model.wait_until_ready()
        with Client(services.attribution.address) as services.client:
            yield services


def test_distributed_scores_match_local_and_are_cached(processes, tiny_model, tiny_client):
    cache, model = (
        processes.start_redis(),
        processes.start_server("model", "--model", tiny_model("bert")),
    )
    attribution = processes.start_server(
        "attribution", "--upstream", f"m={model.address}", "--redis", cache.url
    )
    expected = request_explanation(tiny_client("bert"))
    model.wait_until_ready()
    with Client(attribution.wait_until_ready().address) as client:
        first, second = request_explanation(client), request_explanation(client, model="m")
    assert (first.answer, get_scores(first)) == (
        expected.answer,
        pytest.approx(get_scores(expected), abs=1e-6),
    )
    assert (first.cached, second.cached, second.words) == (False, True, first.words)
    assert redis.from_url(cache.url).dbsize() == 1
    assert attribution.get_metric("askwhy_cache_lookups_total", result="hit") == 1
    assert attribution.get_metric("askwhy_trust_count", model="m", signal="question_reliance") == 2
    assert model.get_metric("askwhy_rows_total") == first.evaluations + 2


def test_unresponsive_redis_is_a_cache_miss_and_recovers(deployment, expected_scores):
    question = "Who froze the Kell bridge?"
    request_explanation(deployment.client, question)
    deployment.cache.process.send_signal(signal.SIGSTOP)
    try:
        explanation = request_explanation(deployment.client, question)
    finally:
        deployment.cache.process.send_signal(signal.SIGCONT)
    assert (explanation.cached, get_scores(explanation)) == (False, expected_scores(question))
    wait_until(lambda: request_explanation(deployment.client, question).cached)


def test_flushed_or_corrupt_redis_entry_is_recomputed(deployment, expected_scores):
    redis_client, client = redis.from_url(deployment.cache.url), deployment.client
    wait_until(lambda: request_explanation(client, "Who else?").cached)
    other_key_value = redis_client.get(redis_client.keys()[0])
    redis_client.flushall()
    wait_until(lambda: request_explanation(client).cached)
    (key,) = redis_client.keys()
    for corrupt_entry in (
        lambda: redis_client.set(key, b"\x80\x04garbage"),
        lambda: redis_client.set(key, b""),
        lambda: redis_client.set(key, redis_client.get(key)[:-3]),
        lambda: redis_client.set(key, other_key_value),
        lambda: redis_client.delete(key) and redis_client.lpush(key, "a list"),
    ):
        corrupt_entry()
        explanation = request_explanation(client)
        assert (explanation.cached, get_scores(explanation)) == (False, expected_scores())
        wait_until(lambda: request_explanation(client).cached)


def start_identical_calls(deployment, channel, question, count, timeout=None):
    request = build_explain_request(question, {"passage": PASSAGE}, "")
    explain, attribution = AttributionServiceStub(channel).Explain, deployment.attribution
    shared_count = attribution.get_metric("askwhy_cache_lookups_total", result="shared")
    calls = [explain.future(request, timeout)]
    deployment.blocker.wait_until_blocked()
    calls += [explain.future(request) for _ in range(count - 1)]
    wait_until(
        lambda: (
            attribution.get_metric("askwhy_cache_lookups_total", result="shared")
            == shared_count + count - 1
        )
    )
    return calls


@pytest.mark.parametrize("exit_reason", ["cancellation", "deadline"])
def test_coalesced_computation_outlives_first_caller(exit_reason, deployment, expected_scores):
    question, initial_count = (
        f"Who left by {exit_reason}?",
        deployment.attribution.get_metric("askwhy_integrals_total"),
    )
    with grpc.insecure_channel(deployment.attribution.address) as channel:
        with deployment.blocker:
            timeout = 3 if exit_reason == "deadline" else None
            first, *other_calls = start_identical_calls(deployment, channel, question, 50, timeout)
            first.exception() if timeout else first.cancel()
            wait_until(lambda: deployment.attribution.get_metric("askwhy_active_requests") == 49)
        assert [get_scores(call.result().explanation) for call in other_calls] == [
            expected_scores(question)
        ] * 49
    assert deployment.attribution.get_metric("askwhy_integrals_total") == initial_count + 1


def test_computation_is_cancelled_when_all_callers_cancel(deployment):
    model = deployment.model
    initial_count = model.get_metric("askwhy_requests_total", method="Gradients", code="OK")
    with grpc.insecure_channel(deployment.attribution.address) as channel, deployment.blocker:
        for call in start_identical_calls(deployment, channel, "Who all left?", 5):
            call.cancel()
        wait_until(lambda: model.get_metric("askwhy_active_requests") == 0)
    assert model.get_metric("askwhy_requests_total", method="Gradients", code="OK") == initial_count


def test_deadline_propagates_to_model_server(deployment):
    with Client(deployment.attribution.address, timeout=1) as client, deployment.blocker:
        with pytest.raises(TimedOut):
            request_explanation(client, "Who was late?")
        wait_until(lambda: deployment.model.get_metric("askwhy_active_requests") == 0)


def test_overloaded_server_rejects_new_requests_and_completes_admitted_ones(
    deployment, expected_scores
):
    questions = [f"Who is number {index}?" for index in range(4)]
    with ThreadPoolExecutor() as pool:
        with deployment.blocker:
            futures = [
                pool.submit(request_explanation, deployment.client, question, traffic="audit")
                for question in questions
            ]
            wait_until(lambda: deployment.model.get_metric("askwhy_active_requests") == 4)
            time.sleep(0.1)
            with pytest.raises(Overloaded, match="full"):
                request_explanation(deployment.client, "Who is one too many?", traffic="audit")
            questions.append("Who is waiting in person?")
            futures.append(pool.submit(request_explanation, deployment.client, questions[-1]))
        assert [get_scores(call.result()) for call in futures] == list(
            map(expected_scores, questions)
        )


def test_row_failure_is_isolated_and_leaks_no_user_text(deployment, expected_scores):
    def get_scores_or_error(question):
        try:
            return get_scores(request_explanation(deployment.client, question))
        except AskwhyError as error:
            return str(error)

    questions = ["Who has memory?", "Who is fine?", "Who is nan?"]
    with ThreadPoolExecutor() as pool:
        with (
            deployment.blocker
        ):  # The three questions queue behind a blocked one, so they share a batch.
            pool.submit(get_scores_or_error, "Who blocks the device?")
            deployment.blocker.wait_until_blocked()
            results = pool.map(get_scores_or_error, questions)
            wait_until(lambda: deployment.model.get_metric("askwhy_queued_rows") == 6)
        oom_result, valid_result, nan_result = results
    assert valid_result == expected_scores("Who is fine?")
    assert "NaN" in nan_result
    assert oom_result.startswith("internal error")
    logs = deployment.model.log_path.read_text() + deployment.attribution.log_path.read_text()
    assert "OutOfMemoryError" in logs
    assert not any(user_text in logs + oom_result for user_text in ("secret", "Who", "Mara"))


def test_request_id_propagates_across_services(deployment):
    request = build_explain_request("Who is traced?", {"passage": PASSAGE}, "")
    time.sleep(DESCRIPTION_TTL_SECONDS)  # An earlier test's description must expire.
    with grpc.insecure_channel(deployment.attribution.address) as channel:
        AttributionServiceStub(channel).Explain(request, metadata=[("x-request-id", "trace-7")])

    def get_logged_methods(server):
        lines = map(json.loads, server.log_path.read_text().splitlines())
        return {line["method"] for line in lines if line.get("request_id") == "trace-7"}

    assert wait_until(lambda: get_logged_methods(deployment.attribution)) == {"Explain"}
    assert get_logged_methods(deployment.model) == {"Describe", "Predict", "Gradients"}


def test_watch_is_bounded_never_raises_and_updates_metrics(deployment):
    client, attribution = deployment.client, deployment.attribution
    assert not client.watch(QUESTION, passage=PASSAGE, sample=0)
    assert not client.watch(QUESTION, passage="", sample=1)
    assert not client.watch(None, nonsense=1, sample=1)
    with deployment.blocker:
        accepted = [client.watch("Who is watched?", passage=PASSAGE, sample=1) for _ in range(40)]
    assert accepted == [True] * 16 + [False] * 24
    labels = {"traffic": "monitor", "signal": "question_reliance"}
    wait_until(lambda: attribution.get_metric("askwhy_trust_count", **labels) == 16)
    wait_until(lambda: client.watch(QUESTION, passage=PASSAGE, sample=1))


def test_scores_are_unaffected_by_large_contexts_and_replica_failure(processes, expected_scores):
    blocker = BackwardBlocker(processes.directory)
    killed_replica = processes.start_server(
        "model", "--model", "tests.fault_models:BlocksOnFile", env=blocker.env
    )
    other_replicas = [
        processes.start_server(
            "model", "--model", "tests.fault_models:BlocksOnFile", env=os.environ | {"HOLD": "none"}
        )
        for _ in range(2)
    ]
    attribution = processes.start_server(
        "attribution", "--upstream", format_upstream(killed_replica, *other_replicas)
    )
    for server in (killed_replica, *other_replicas, attribution):
        server.wait_until_ready()
    with Client(attribution.address) as client, ThreadPoolExecutor(8) as pool:
        for seed in range(4):
            words = (
                "".join(random.Random(seed * index).choices("бвгджз", k=999))
                for index in range(999)
            )
            options = {"passage": f"{PASSAGE} {' '.join(words)}", "tolerance": 1e-4}
            assert len(options["passage"].encode()) > 1.9e6
            assert get_scores(request_explanation(client, **options)) == expected_scores(**options)
        assert all(
            server.get_metric("askwhy_rows_total") for server in (killed_replica, *other_replicas)
        )

        questions = [f"Who built bridge {index}?" for index in range(8)]
        with blocker:
            results = pool.map(
                lambda question: request_explanation(client, question, tolerance=1e-4), questions
            )
            blocker.wait_until_blocked()
            killed_replica.process.kill()
        assert list(map(get_scores, results)) == [
            expected_scores(question, tolerance=1e-4) for question in questions
        ]


def test_rolling_update_never_mixes_model_versions(processes, expected_scores):
    old_replica = processes.start_server("model", "--model", REFERENCE_MODEL)
    new_replica = processes.start_server(
        "model", "--model", "tests.fault_models:build_with_other_weights"
    )
    attribution = processes.start_server(
        "attribution",
        "--upstream",
        format_upstream(old_replica, new_replica),
        "--redis",
        processes.start_redis().url,
    )
    questions = [f"Who built bridge {index}?" for index in range(24)]
    with local("tests.fault_models:build_with_other_weights") as new_client:
        new_fingerprint = new_client.describe().fingerprint
        expected = {
            (question, is_new): pytest.approx(
                get_scores(request_explanation(new_client, question)), abs=1e-5
            )
            if is_new
            else expected_scores(question)
            for question in questions
            for is_new in (False, True)
        }
    old_replica.wait_until_ready(), new_replica.wait_until_ready()
    with Client(attribution.wait_until_ready().address) as client, ThreadPoolExecutor(6) as pool:
        during_update = []

        def explain_and_check_both_versions():
            """A description is reused until it expires, so one round may see only one version."""
            during_update.extend(pool.map(partial(request_explanation, client), questions))
            return len({explanation.fingerprint for explanation in during_update}) == 2

        wait_until(explain_and_check_both_versions)
        during_shutdown = pool.map(
            lambda question: request_explanation(client, question), questions
        )
        old_replica.process.terminate()
        during_update += during_shutdown
        assert old_replica.process.wait() == 0
        time.sleep(DESCRIPTION_TTL_SECONDS)  # The old replica's description must expire.
        after_update = [request_explanation(client, question) for question in questions]
    assert {explanation.fingerprint == new_fingerprint for explanation in during_update} == {
        False,
        True,
    }
    assert {explanation.fingerprint for explanation in after_update} == {new_fingerprint}
    for explanation in during_update + after_update:
        assert (
            get_scores(explanation)
            == expected[explanation.question, explanation.fingerprint == new_fingerprint]
        )


def test_sigterm_drains_active_calls_and_exits_zero(processes, expected_scores):
    blocker = BackwardBlocker(processes.directory)
    # Redis is unreachable, which must cause only cache misses.
    options = [
        "--model",
        "tests.fault_models:BlocksOnFile",
        "--redis",
        "unix:///nonexistent/redis.sock",
    ]
    server = processes.start_server("all", *options, env=blocker.env).wait_until_ready()
    questions = [f"Who built bridge {index}?" for index in range(20)]
    with Client(server.address) as client, ThreadPoolExecutor(20) as pool:
        with blocker:
            results = pool.map(
                lambda question: request_explanation(client, question, tolerance=1e-4), questions
            )
            wait_until(lambda: server.get_metric("askwhy_cache_lookups_total") == 20)
            server.process.terminate()
            wait_until(lambda: get_health_status(server.address) == "NOT_SERVING")
            assert get_health_status(server.health_address, "liveness") == "SERVING"
        assert list(map(get_scores, results)) == [
            expected_scores(question, tolerance=1e-4) for question in questions
        ]
        assert server.process.wait() == 0


def test_health_is_not_serving_during_warmup_and_after_stall(processes):
    blocker = BackwardBlocker(processes.directory)
    with blocker:
        options = ["--model", "tests.fault_models:BlocksOnFile", "--stall-seconds", 1]
        server = processes.start_server("model", *options, env=blocker.env)
        blocker.wait_until_blocked()
        assert (
            get_health_status(server.health_address),
            get_health_status(server.health_address, "liveness"),
        ) == (
            "NOT_SERVING",
            "SERVING",
        )
    with Client(server.wait_until_ready().address, timeout=0.5) as client, pytest.raises(TimedOut):
        client.predict("Why hang?", passage=PASSAGE)
    wait_until(lambda: get_health_status(server.health_address, "liveness") == "NOT_SERVING")
    assert get_health_status(server.address) == "NOT_SERVING"
    server.process.terminate()
    assert server.process.wait() == 0


def test_server_recovers_after_rejecting_oversized_input():
    with local("tests.fault_models:Tabular") as client:
        with pytest.raises(InvalidInput, match="limit"):
            client.explain(QUESTION, table=b"a,b\n" + b"1,2\n" * 1_000_000)
        assert client.explain(QUESTION, table=b"a,b\n1,2\n").answer == "1 2"


def test_sigterm_interrupts_model_loading(processes):
    server = processes.start_server("model", "--model", "tests.fault_models:block_forever")
    wait_until(lambda: get_health_status(server.health_address) == "NOT_SERVING")
    time.sleep(0.5)
    server.process.terminate()
    assert server.process.wait() == 0
