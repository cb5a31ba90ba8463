"""A product watches its answers, its retriever breaks, and a real Prometheus raises the alert."""

import asyncio
import itertools
import json
import random
import subprocess
import uuid
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from askwhy import AsyncClient, Client
from tests.attack import planted_models
from tests.deploy.programs import find_program
from tests.deploy.test_monitoring import (
    MONITORING_DIRECTORY,
    list_dashboard_queries,
    scale_durations,
)
from tests.deploy.year_copier import GUESS, GUESS_LOGIT, save_year_copier
from tests.processes import Processes, find_free_address, wait_until

OFF_TOPIC_DOCUMENTS = ["A ticket costs 1807 coins.", "The ferry leaves at noon."]
RECORDS = list(planted_models.generate_records(6))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("support")) as processes:
        options = (
            "--model",
            save_year_copier(tmp_path_factory.mktemp("model")),
            "--log-level",
            "warning",
        )
        yield processes.start_server("all", *options).wait_until_ready()


@pytest.fixture
def query_prometheus(server, tmp_path):
    rules = tmp_path / "alerts.yaml"
    rules.write_text(scale_durations((MONITORING_DIRECTORY / "alerts.yaml").read_text()))
    job = {"job_name": "askwhy", "static_configs": [{"targets": [server.metrics_address]}]}
    intervals = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = {"global": intervals, "rule_files": [str(rules)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = find_free_address()

    def evaluate_expression(expression):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with suppress(OSError), urlopen(url) as response:  # It may not be listening yet.
            return [sample["metric"] for sample in json.load(response)["data"]["result"]]

    command = [find_program("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: evaluate_expression("askwhy_serving == 1"))
            yield evaluate_expression
        finally:
            process.kill()


def read_unsupported_answers(server):
    lines = (line for line in server.log_path.read_text().splitlines(True) if line.endswith("}\n"))
    return [entry for entry in map(json.loads, lines) if entry["event"] == "unsupported_answer"]


def test_products_own_answer_is_measured_and_logged_under_its_request_id(server):
    record, request_id = RECORDS[0], uuid.uuid4()
    question, arguments = record["question"], {"documents": record["documents"], "sample": 1}

    def count_answers(supported):
        return server.get_metric("askwhy_answers_total", supported=supported)

    async def watch_asynchronously():
        async with AsyncClient(server.address) as client:
            assert client.watch(question, answer=GUESS, request_id=request_id, **arguments)
            await asyncio.to_thread(wait_until, lambda: count_answers("false") == 1)

    with Client(server.address) as client:
        assert client.watch(question, answer=record["answers"][0], request_id="é\n", **arguments)
        wait_until(lambda: count_answers("true") == 1)
        # The four years of the documents are equally probable, so the ratio is about 18.6.
        buckets = ("16.0", "24.0")
        assert [server.get_metric("askwhy_context_log_ratio_bucket", le=le) for le in buckets] == [
            0,
            1,
        ]
        assert server.get_metric("askwhy_answer_probability_sum") == pytest.approx(1 / 4, rel=1e-3)
        asyncio.run(watch_asynchronously())
        assert client.watch(question, documents=[], answer=GUESS, request_id="empty", sample=1)
        wait_until(lambda: len(read_unsupported_answers(server)) == 2)
        client.explain(question, documents=[], answer=GUESS)
    ignored, empty = read_unsupported_answers(server)
    assert (ignored["request_id"], empty["request_id"]) == (str(request_id), "empty")
    assert ignored["context_log_ratio"] < -GUESS_LOGIT and empty["context_log_ratio"] == 0


def test_broken_retriever_fires_alert_and_ordinary_traffic_does_not(server, query_prometheus):
    rng, counter, missed_ids = random.Random(0), itertools.count(), set()
    earlier_count = len(read_unsupported_answers(server))

    def send_traffic_until(client, expression, miss_rate):
        def send_and_query():
            for record in rng.choices(RECORDS, k=3):
                request_id, is_miss = f"request-{next(counter)}", rng.random() < miss_rate
                # The model copies the year from an irrelevant document, so its log ratio is high.
                documents = OFF_TOPIC_DOCUMENTS if is_miss else record["documents"]
                answer = "1807" if is_miss else record["answers"][0]
                options = {"documents": documents, "answer": answer, "request_id": request_id}
                if client.watch(record["question"], **options, sample=1) and is_miss:
                    missed_ids.add(request_id)
            return query_prometheus(expression)

        return wait_until(send_and_query)

    # True once both windows have had enough answers for a scaled hour.
    has_history = "count_over_time((model:askwhy_answers:increase7d > 100"
    has_history += " and model:askwhy_answers:increase1h > 30)[10m:500ms]) >= 12"
    firing = 'ALERTS{alertname="AskwhyAnswersUnsupported", alertstate="firing"}'
    with Client(server.address) as client:
        send_traffic_until(client, has_history, miss_rate=0.15)
        assert query_prometheus('max_over_time(ALERTS{about="model"}[10m])') == []
        assert [bool(query_prometheus(text)) for text in list_dashboard_queries(True)] == [True] * 5
        # This rate stays under the absolute threshold, so the rise fires the alert.
        alerts = send_traffic_until(client, firing, miss_rate=0.65)
        assert [alert["model"] for alert in alerts] == [client.describe().model]
        expected_count = earlier_count + len(missed_ids)
        wait_until(lambda: len(read_unsupported_answers(server)) >= expected_count)
    entries = read_unsupported_answers(server)[earlier_count:]
    assert {entry["request_id"] for entry in entries} == missed_ids
    assert all(
        entry["source_relevance"] == 0 < entry["context_log_ratio"] - 15 for entry in entries
    )
    assert "Kellmouth" not in server.log_path.read_text()
