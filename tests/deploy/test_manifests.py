"""Validates the manifests against a real API server, and checks their cross-references."""

import re

import pytest
import yaml

from askwhy_server.server.config import ServerSettings
from tests.deploy.cluster import K8S_DIRECTORY, filter_by_kind, get_pod_labels, render_manifests

KUSTOMIZATION_DIRECTORIES = [
    K8S_DIRECTORY / "base",
    K8S_DIRECTORY / "audit",
    *sorted((K8S_DIRECTORY / "overlays").iterdir()),
]
DRY_RUN = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors")


@pytest.fixture
def all_objects():
    return render_manifests(K8S_DIRECTORY / "overlays/monitoring") | render_manifests(
        K8S_DIRECTORY / "audit"
    )


@pytest.mark.parametrize(
    "directory", KUSTOMIZATION_DIRECTORIES, ids=lambda directory: directory.name
)
def test_kustomization_passes_restricted_pod_security_standard(api_server, directory):
    dry_run_output = api_server.run_kubectl(*DRY_RUN, "-k", directory)
    assert len(dry_run_output.splitlines()) == len(render_manifests(directory))


def test_audit_volume_claim_passes_dry_run(api_server):
    assert "created" in api_server.run_kubectl(*DRY_RUN, "-f", K8S_DIRECTORY / "audit/claim.yaml")


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_error"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "PodSecurity"),
        ("readinessProbe", "readyProbe", "unknown field"),
    ],
)
def test_dry_run_rejects_invalid_manifest(api_server, valid_text, invalid_text, expected_error):
    text = (K8S_DIRECTORY / "base/redis.yaml").read_text().replace(valid_text, invalid_text)
    with pytest.raises(AssertionError, match=expected_error):
        api_server.run_kubectl(*DRY_RUN, "-n", "askwhy", "-f", "-", input=text)


def test_pods_are_read_only_and_memory_limited_and_no_secret_is_committed(all_objects):
    assert not filter_by_kind(all_objects, "Secret")
    for workload in filter_by_kind(all_objects, "Deployment", "Job").values():
        spec = workload["spec"]["template"]["spec"]
        assert spec["enableServiceLinks"] is False
        for container in spec["containers"]:
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["resources"]["limits"]["memory"]


def test_servers_have_load_balancing_autoscaling_and_grace_period(all_objects):
    (options,) = (
        item for name, item in filter_by_kind(all_objects, "ConfigMap").items() if "options" in name
    )
    grace_seconds = float(options["data"].get("ASKWHY_GRACE_SECONDS", ServerSettings.grace_seconds))
    for name in ("attribution", "attack", "model-distilbert", "model-blip"):
        deployment, service, autoscaler, budget = (
            all_objects[kind, f"askwhy-{name}"]["spec"]
            for kind in ("Deployment", "Service", "HorizontalPodAutoscaler", "PodDisruptionBudget")
        )
        labels = deployment["template"]["metadata"]["labels"]
        assert (service["clusterIP"], service["selector"]) == ("None", labels)
        assert budget["selector"]["matchLabels"] == labels
        assert autoscaler["scaleTargetRef"]["name"] == f"askwhy-{name}"
        assert "replicas" not in deployment  # Each apply would reset the autoscaler's count.
        assert deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
        assert deployment["template"]["spec"]["terminationGracePeriodSeconds"] > grace_seconds + 30


def test_every_hub_model_is_pinned_to_a_commit(all_objects):
    config_maps = [
        item["data"]
        for name, item in filter_by_kind(all_objects, "ConfigMap").items()
        if "model" in name
    ]
    assert len(config_maps) == 2
    assert all(re.fullmatch("[0-9a-f]{40}", data["ASKWHY_REVISION"]) for data in config_maps)


def test_audit_job_retries_only_failures_that_a_retry_can_fix(all_objects):
    rules = all_objects["Job", "askwhy-audit"]["spec"]["podFailurePolicy"]["rules"]
    assert rules[0]["action"] == "Ignore"  # An evicted pod's exit status does not count.
    assert [rule["onExitCodes"] for rule in rules if rule["action"] == "FailJob"] == [
        {"containerName": "audit", "operator": "In", "values": [1, 2]}
    ]


def test_audit_shards_share_the_node_of_a_volume_that_fs_group_applies_to(all_objects):
    claim = yaml.safe_load((K8S_DIRECTORY / "audit/claim.yaml").read_text())
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    job = all_objects["Job", "askwhy-audit"]
    spec = job["spec"]["template"]["spec"]
    assert spec["securityContext"]["fsGroup"] == spec["securityContext"]["runAsGroup"]
    (term,) = spec["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["topologyKey"] == "kubernetes.io/hostname"
    assert [
        name
        for name, workload in filter_by_kind(all_objects, "Deployment", "Job").items()
        if matches_selector(term["labelSelector"], get_pod_labels(workload))
    ] == ["askwhy-audit"]


def test_only_model_servers_request_gpu():
    for name, deployment in filter_by_kind(
        render_manifests(K8S_DIRECTORY / "overlays/gpu"), "Deployment"
    ).items():
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        has_gpu = "nvidia.com/gpu" in container["resources"]["limits"]
        assert has_gpu == container["image"].startswith("askwhy-gpu:") == ("model" in name)


def test_servers_can_send_traces_only_to_labeled_collectors(all_objects):
    policies = filter_by_kind(all_objects, "NetworkPolicy").values()
    for name in ("attribution", "attack", "model-blip"):
        labels = get_pod_labels(all_objects["Deployment", f"askwhy-{name}"])
        assert is_traffic_allowed(policies, labels, "egress", {"askwhy/collector": "true"}, 4318)
        assert not is_traffic_allowed(policies, labels, "egress", {}, 4318)


def matches_selector(selector, labels):
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        {"In": labels.get(term["key"]) in term["values"]}[term["operator"]]
        for term in selector.get("matchExpressions", [])
    )


def is_traffic_allowed(policies, labels, direction, peer, port):
    """Evaluate `policies` for traffic between a pod with `labels` and `peer` in one namespace."""
    applicable_specs = [
        spec
        for spec in (policy["spec"] for policy in policies)
        if direction.title() in spec["policyTypes"]
        and matches_selector(spec["podSelector"], labels)
    ]
    peers_key = {"ingress": "from", "egress": "to"}[direction]
    return not applicable_specs or any(
        port in [entry["port"] for entry in rule["ports"]]
        and any(
            "podSelector" in rule_peer and matches_selector(rule_peer["podSelector"], peer)
            for rule_peer in rule.get(peers_key, [{"podSelector": {}}])
        )
        for spec in applicable_specs
        for rule in spec.get(direction, [])
    )


@pytest.mark.parametrize(
    ("target", "port", "expected_callers"),
    [
        ("attribution", 50051, {"product", "audit", "attack"}),
        ("attack", 50051, {"product", "audit", "attack"}),
        ("attack", 8080, {"product"}),
        ("model-blip", 50051, {"attribution", "attack"}),
        ("redis", 6379, {"attribution"}),
        ("model-blip", 9464, {"prometheus"}),
        ("attribution", 8081, set()),
        ("pod-state", 8080, {"prometheus"}),
        ("prometheus", 9090, {"grafana"}),
    ],
)
def test_network_policies_allow_only_expected_callers(all_objects, target, port, expected_callers):
    workloads = filter_by_kind(all_objects, "Deployment", "Job")
    pods = {name.removeprefix("askwhy-"): get_pod_labels(item) for name, item in workloads.items()}
    pods |= {"product": {"askwhy/client": "true"}, "unlabeled": {}}
    policies = filter_by_kind(all_objects, "NetworkPolicy").values()
    assert expected_callers == {
        name
        for name, labels in pods.items()
        if is_traffic_allowed(policies, labels, "egress", pods[target], port)
        and is_traffic_allowed(policies, pods[target], "ingress", labels, port)
    }
