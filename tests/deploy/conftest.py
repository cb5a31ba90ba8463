import shutil
from contextlib import suppress

import pytest

from askwhy import Client, Credentials
from askwhy.errors import Unavailable
from tests.deploy.api_server import ApiServer
from tests.deploy.cluster import K8S_DIRECTORY, Cluster, render_manifests
from tests.deploy.programs import find_program
from tests.processes import ROOT, wait_until

# The kustomization of an additional model, as docs/operations.md describes it.
PICKER_KUSTOMIZATION = """\
resources: [../../../templates/model]
nameSuffix: -picker
labels: [{pairs: {askwhy/model: picker}, includeSelectors: true}]
configMapGenerator:
  - name: askwhy-model
    literals: ["ASKWHY_MODEL=examples.sentence_picker:build", PYTHONPATH=code]
"""


@pytest.fixture(scope="package")
def api_server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("api")).run_processes() as server:
        server.run_kubectl("create", "-f", K8S_DIRECTORY / "base/namespace.yaml", "--save-config")
        yield server


@pytest.fixture(scope="package")
def cluster(tmp_path_factory, tiny_model):
    """The base kustomization with a third model. The monitoring pods exist but are not started."""
    find_program("redis-server")
    directory = tmp_path_factory.mktemp("cluster")
    base = shutil.copytree(K8S_DIRECTORY, directory / "k8s") / "base"
    (base / "models/picker").mkdir()
    (base / "models/picker/kustomization.yaml").write_text(PICKER_KUSTOMIZATION)
    text = (base / "kustomization.yaml").read_text()
    for line in ("  - models/blip\n", "        blip=dns:///askwhy-model-blip:50051\n"):
        text = text.replace(line, line + line.replace("blip", "picker"))
    (base / "kustomization.yaml").write_text(text)

    objects = render_manifests(directory / "k8s/overlays/monitoring") | render_manifests(
        K8S_DIRECTORY / "audit"
    )
    with Cluster(objects, directory) as cluster:
        # A local directory named like the hub model takes precedence, so the command is unchanged.
        for model, path, link_target in [
            ("picker", "code", ROOT),
            (
                "distilbert",
                "distilbert/distilbert-base-cased-distilled-squad",
                tiny_model("distilbert"),
            ),
            ("blip", "Salesforce/blip-vqa-base", tiny_model("blip")),
        ]:
            link = cluster.pods[f"askwhy-model-{model}"].mounts["/models"] / path
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(link_target)
        monitoring_pods = {"askwhy-prometheus", "askwhy-pod-state", "askwhy-grafana"}
        for pod in [
            pod.start(ASKWHY_REVISION="")  # A directory has no revision.
            for name, pod in cluster.pods.items()
            if name not in monitoring_pods
        ]:
            pod.wait_until_ready()
        yield cluster


@pytest.fixture(scope="package")
def address(cluster):
    return cluster.resolve_service("askwhy-attribution", 50051)


@pytest.fixture
def client(cluster, address):
    attack_address = cluster.resolve_service("askwhy-attack", 50051)
    credentials = Credentials(cluster.secret["token"])
    with Client(address, attack_address=attack_address, credentials=credentials) as client:

        def describe_if_reachable():
            with suppress(Unavailable):
                return client.describe("picker")

        wait_until(describe_if_reachable)  # An earlier test may have restarted that pod.
        yield client
