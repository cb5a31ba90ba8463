"""Runs rendered manifests as local processes, in place of a kubelet and the cluster's DNS.

A container keeps its command, environment and ports. BIND is replaced by a per-pod loopback
address, a Service name by the address of the pod that it selects, and a mount by a directory.
"""

import functools
import json
import math
import os
import re
import secrets
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.deploy.programs import find_program, run_program
from tests.processes import ROOT, get_health_status, wait_until

K8S_DIRECTORY = ROOT / "k8s"


@functools.cache
def render_manifests(directory):
    """Return the objects of the kustomization in `directory`, keyed by (kind, name)."""
    objects = yaml.safe_load_all(run_program("kubectl", "kustomize", directory))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects}


def filter_by_kind(objects, *kinds):
    return {name: item for (kind, name), item in objects.items() if kind in kinds}


def get_pod_labels(workload):
    return workload["spec"]["template"]["metadata"]["labels"]


def get_image_environment():
    """Return the ENV of the Dockerfile's runtime stage, with this interpreter on PATH."""
    stage = (ROOT / "Dockerfile").read_text().partition("AS runtime")[2]
    variables = dict(pair.split("=") for pair in re.search("^ENV (.*)", stage, re.M)[1].split())
    return variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"}


class Cluster:
    def __init__(self, objects, directory):
        self.objects, self.directory, self._all_pods = objects, directory, []
        self.secret = {"token": secrets.token_hex(), "redis-password": secrets.token_hex()}
        # Linux routes all of 127.0.0.0/8 to loopback. A random subnet isolates concurrent runs.
        self._subnet = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
        self.pods = {}
        for name, workload in filter_by_kind(objects, "Deployment").items():
            self.pods[name] = self.create_pod(name, workload)

    def create_pod(self, name, workload, annotations=None):
        ip = f"{self._subnet}.{2 + len(self._all_pods)}"
        self._all_pods.append(Pod(self, name, workload, ip, annotations or {}))
        return self._all_pods[-1]

    def resolve_service(self, name, port):
        service = self.objects["Service", name]["spec"]
        (target_port,) = (
            entry["targetPort"] for entry in service["ports"] if entry["port"] == int(port)
        )
        selector = service["selector"].items()
        (pod,) = (
            pod for pod in self.pods.values() if selector <= get_pod_labels(pod.workload).items()
        )
        return pod.get_address(target_port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self._all_pods:
            pod.kill_process()


class Pod:
    def __init__(self, cluster, name, workload, ip, annotations):
        self.name, self.workload, self.ip, self.process = name, workload, ip, None
        self._cluster, self._spec = cluster, workload["spec"]["template"]["spec"]
        (self.container,) = self._spec["containers"]
        self._fields = {
            f"metadata.annotations['{key}']": value for key, value in annotations.items()
        }
        self._fields["status.podIP"] = ip
        self.log = cluster.directory / f"{name}.log"
        mounts = self.container.get("volumeMounts", [])
        self.mounts = {mount["mountPath"]: self._create_volume(mount["name"]) for mount in mounts}

    def get_address(self, port):
        port_numbers = {entry["name"]: entry["containerPort"] for entry in self.container["ports"]}
        return f"{self.ip}:{port_numbers.get(port, port)}"

    def start(self, **overrides):
        """Start the container, with `overrides` applied to its ConfigMap values."""
        variables = self._build_environment({"BIND": self.ip} | overrides)
        command = [*self.container["command"], *self.container["args"]]
        command = [
            self._rewrite_for_localhost(_expand_variables(part, variables)) for part in command
        ]
        if command[0] == "askwhy":
            variables = get_image_environment() | variables
        else:
            command[0] = find_program(command[0])
        env = {
            name: self._rewrite_for_localhost(value)
            for name, value in variables.items()
            if name != "PATH"
        }
        env["PATH"] = get_image_environment()["PATH"]
        directory = self.mounts.get("/models", self._cluster.directory)  # The image's WORKDIR.
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, cwd=directory, stdout=log, stderr=log)
        return self

    @contextmanager
    def restart_temporarily(self, **overrides):
        self.kill_process()
        try:
            yield self.start(**overrides)
        finally:
            self.kill_process()
            self.start().wait_until_ready()

    def passes_probe(self, probe):
        probe = self.container[probe]
        if check := probe.get("grpc"):
            return (
                get_health_status(self.get_address(check["port"]), check.get("service", ""))
                == "SERVING"
            )
        try:
            if check := probe.get("httpGet"):
                self.fetch_path(check["port"], check["path"])
            else:
                socket.create_connection((self.ip, probe["tcpSocket"]["port"])).close()
        except OSError:
            return False
        return True

    def fetch_path(self, port, path):
        with urllib.request.urlopen(
            f"http://{self.get_address(port)}{path}", timeout=30
        ) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else response.read().decode()

    def wait_until_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.passes_probe("readinessProbe"))
        assert self.process.poll() is None, self.log.read_text()
        return self

    def kill_process(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _create_volume(self, name):
        (volume,) = (volume for volume in self._spec["volumes"] if volume["name"] == name)
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        directory = self._cluster.directory / (
            f"claims/{claim}" if claim else f"{self.name}/{name}"
        )
        directory.mkdir(parents=True, exist_ok=True)
        if "configMap" in volume:
            for file, text in self._get_config_map(volume["configMap"]).items():
                (directory / file).write_text(text)
        return directory

    def _get_config_map(self, reference):
        return self._cluster.objects["ConfigMap", reference["name"]]["data"]

    def _build_environment(self, overrides):
        variables = {}
        for source in self.container.get("envFrom", []):
            variables |= self._get_config_map(source["configMapRef"])
        variables |= {name: value for name, value in overrides.items() if name in variables}
        for entry in self.container.get("env", []):
            match entry.get("valueFrom"):
                case None:
                    value = _expand_variables(entry["value"], variables)
                case {"secretKeyRef": {"name": "askwhy", "key": key}}:
                    value = self._cluster.secret[key]
                case {"fieldRef": {"fieldPath": path}}:
                    value = self._fields[path]
                case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                    cpu = self.container["resources"]["requests"]["cpu"]
                    value = str(math.ceil(float(cpu.replace("m", "e-3"))))
                case unknown:
                    raise AssertionError(f"cannot resolve {unknown}")
            variables[entry["name"]] = value
        return variables

    def _rewrite_for_localhost(self, text):
        assert "0.0.0.0" not in text, "tests listen on loopback only"
        text = re.sub(
            r"(askwhy-[\w-]+):(\d+)",
            lambda match: self._cluster.resolve_service(*match.groups()),
            text,
        )
        if not self.mounts:
            return text
        mount_pattern = rf"(?:^|(?<==))({'|'.join(self.mounts)})(?=/|$)"
        return re.sub(mount_pattern, lambda match: str(self.mounts[match[1]]), text)


def _expand_variables(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)
