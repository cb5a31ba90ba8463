"""Runs the Prometheus manifest: pod discovery through the API server, scraping and alerting."""

import json
import random
import re
from urllib.parse import urlencode

import pytest
import yaml
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from askwhy_server.server.metrics import Metrics
from tests.deploy.cluster import K8S_DIRECTORY
from tests.deploy.programs import run_program
from tests.processes import wait_until

MONITORING_DIRECTORY = K8S_DIRECTORY / "components/monitoring"
SERVICES = {"attribution", "attack", "model-distilbert", "model-blip", "model-picker"}
HOUR_MS = 6_000
PASSAGE = (
    "Mara Voss built the Kell bridge. A ticket costs four coins. Ivo Brandt repaired the tower. "
    "The ferry leaves at noon. Salmon swim in the Orn river."
)
QUESTIONS = [
    f"{prefix}{question}"
    for prefix in ("", "Tell me: ", "And ", "So ")
    for question in (
        "who built the Kell bridge?",
        "what does a ticket cost?",
        "who repaired the tower?",
        "when does the ferry leave?",
        "what swims in the river?",
        "why?",
    )
]


def scale_durations(rules):
    """Scale every duration in `rules` so that one hour lasts `HOUR_MS` milliseconds."""
    unit_ms = {"m": HOUR_MS // 60, "h": HOUR_MS, "d": HOUR_MS * 24}
    return re.sub(
        r"\b(\d+)([mhd])\b", lambda match: f"{int(match[1]) * unit_ms[match[2]]}ms", rules
    )


@pytest.fixture(scope="module")
def query_prometheus(cluster, api_server):
    rbac_kinds = {"ServiceAccount", "Role", "RoleBinding"}
    rbac_objects = [item for (kind, _), item in cluster.objects.items() if kind in rbac_kinds]
    api_server.run_kubectl("apply", "-f", "-", input=yaml.safe_dump_all(rbac_objects))
    for name, pod in cluster.pods.items():
        if pod.process or name in {"askwhy-grafana", "askwhy-pod-state"}:
            api_server.register_pod(pod)

    prometheus = cluster.pods["askwhy-prometheus"]
    config_directory = prometheus.mounts["/etc/prometheus"]
    config = yaml.safe_load((config_directory / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    # The credentials that Kubernetes would mount under /var/run/secrets.
    account = prometheus.workload["spec"]["template"]["spec"]["serviceAccountName"]
    token = api_server.run_kubectl("-n", "askwhy", "create", "token", account)
    for job in config["scrape_configs"]:
        (discovery,) = job["kubernetes_sd_configs"]
        assert discovery["namespaces"] == {"own_namespace": True}
        discovery |= {
            "api_server": api_server.url,
            "tls_config": {"ca_file": str(api_server.ca_path)},
            "authorization": {"credentials": token.strip()},
            "namespaces": {"own_namespace": False, "names": ["askwhy"]},
        }
    (config_directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    (config_directory / "alerts.yaml").write_text(
        scale_durations((config_directory / "alerts.yaml").read_text())
    )
    prometheus.start().wait_until_ready()

    def evaluate_expression(expression):
        response = prometheus.fetch_path(
            "http", f"/api/v1/query?{urlencode({'query': expression})}"
        )
        return [sample["metric"] for sample in response["data"]["result"]]

    wait_until(lambda: len(evaluate_expression("askwhy_serving == 1")) == len(SERVICES))
    yield evaluate_expression
    prometheus.kill_process()


def send_traffic_until(client, condition, rng):
    def send_and_check():
        for question in rng.choices(QUESTIONS, k=3):
            client.watch(question, passage=PASSAGE, model="picker", sample=1)
        return condition()

    return wait_until(send_and_check)


def test_alert_rules_pass_promtool_tests():
    assert "SUCCESS" in run_program(
        "promtool", "test", "rules", MONITORING_DIRECTORY / "alerts.test.yaml"
    )


def test_compose_scrape_config_passes_promtool_check():
    config = MONITORING_DIRECTORY / "scrape-compose.yaml"
    assert "rules found" in run_program("promtool", "check", "config", config)


def test_alerts_have_tests_existing_metrics_and_non_paging_severity():
    text = (MONITORING_DIRECTORY / "alerts.yaml").read_text()
    rules = [rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"]]
    for alert in (rule for rule in rules if "alert" in rule):
        assert f'"{alert["alert"]}"' in (MONITORING_DIRECTORY / "alerts.test.yaml").read_text()
        assert alert["labels"]["severity"] in {"info", "warning"}
    referenced_metrics = re.findall(r"(?<![:\w])(askwhy_\w+?)(?:_total|_sum|_count)?\b", text)
    assert set(referenced_metrics) <= {family.name for family in Metrics().registry.collect()}


def test_scrape_targets_are_exactly_the_servers(query_prometheus):
    targets = query_prometheus('up{job="askwhy"}')
    assert sorted(target["service"] for target in targets) == sorted(SERVICES)


def test_unschedulable_pod_fires_alert(query_prometheus, cluster, api_server):
    """A mock of kube-state-metrics listens at its pod's address."""
    account = "--as=system:serviceaccount:askwhy:askwhy-pod-state"
    assert "yes" in api_server.run_kubectl(
        "-n", "askwhy", "auth", "can-i", "watch", "pods", account
    )
    registry = CollectorRegistry()
    gauge = Gauge("kube_pod_status_unschedulable", "", ["namespace", "pod"], registry=registry)
    gauge.labels("askwhy", "askwhy-model-blip-x").set(1)
    host, port = cluster.pods["askwhy-pod-state"].get_address("metrics").split(":")
    exporter, _ = start_http_server(int(port), host, registry)
    with exporter:
        try:
            firing = 'ALERTS{alertname="AskwhyPodUnschedulable", alertstate="firing"}'
            (alert,) = wait_until(lambda: query_prometheus(firing))
        finally:
            exporter.shutdown()
    assert alert["pod"] == "askwhy-model-blip-x"


def list_dashboard_queries(needs_documents):
    """Return the queries that need watched documents and a generative model, or the others."""
    panels = json.loads((MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
    return [
        target["expr"].replace("$__rate_interval", "10m")
        for panel in panels
        for target in panel["targets"]
        if (panel["gridPos"]["y"] == 0) == needs_documents
    ]


def test_every_dashboard_query_has_data(query_prometheus, client):
    """test_support_alert.py checks the first row of panels."""
    send_traffic_until(
        client, lambda: query_prometheus("model:askwhy_reliance:mean7d"), random.Random(0)
    )
    assert not [text for text in list_dashboard_queries(False) if not query_prometheus(text)]


def test_reliance_alerts_fire_only_for_model_that_ignores_question(
    query_prometheus, client, cluster
):
    rng = random.Random(1)
    # True once the rule's minimum weekly and hourly sample counts have held for a scaled hour.
    has_enough_samples = "count_over_time((model:askwhy_watched:increase7d > 100"
    has_enough_samples += " and model:askwhy_watched:increase1h > 30)[10m:500ms]) >= 12"
    send_traffic_until(client, lambda: query_prometheus(has_enough_samples), rng)
    assert not query_prometheus('max_over_time(ALERTS{about="model"}[10m])')

    pod = cluster.pods["askwhy-model-picker"]
    with pod.restart_temporarily(
        ASKWHY_MODEL="tests.deploy.question_ignoring_picker:QuestionIgnoringPicker"
    ):
        pod.wait_until_ready()
        firing = 'ALERTS{about="model", alertstate="firing"}'
        send_traffic_until(client, lambda: len(query_prometheus(firing)) == 2, rng)
        assert {(alert["alertname"], alert["model"]) for alert in query_prometheus(firing)} == {
            ("AskwhyQuestionRelianceDropped", "picker"),
            ("AskwhyModelIgnoresQuestion", "picker"),
        }
