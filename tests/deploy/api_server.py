"""A real Kubernetes API server on loopback, with no nodes and no controllers."""

import json
import secrets
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

from tests.deploy.programs import find_program, run_program
from tests.processes import find_free_address, wait_until


class ApiServer:
    def __init__(self, directory):
        self.directory, self.address, self._token = (
            directory,
            find_free_address(),
            secrets.token_hex(),
        )
        self.url, self.ca_path = f"https://{self.address}", directory / "apiserver.crt"

    def run_kubectl(self, *arguments, **run_options):
        return run_program(
            "kubectl",
            *(
                "--kubeconfig",
                self.directory / "kubeconfig",
                "--cache-dir",
                self.directory / "cache",
            ),
            *("--server", self.url, "--certificate-authority", self.ca_path),
            *("--token", self._token, *arguments),
            **run_options,
        )

    def register_pod(self, pod):
        """Create `pod` with the status Running, in place of a controller and a kubelet."""
        template = pod.workload["spec"]["template"]
        metadata = template["metadata"] | {"name": pod.name, "namespace": "askwhy"}
        manifest = template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        self.run_kubectl("create", "-f", "-", input=json.dumps(manifest))
        status = json.dumps({"status": {"phase": "Running", "podIP": pod.ip}})
        self.run_kubectl(
            "-n", "askwhy", "patch", "pod", pod.name, "--subresource=status", "-p", status
        )

    @contextmanager
    def run_processes(self):
        """Run etcd and kube-apiserver for the duration of the `with` block."""
        directory = self.directory
        etcd_url, etcd_peer_url = f"http://{find_free_address()}", f"http://{find_free_address()}"
        (directory / "kubeconfig").touch()
        (directory / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        run_program("openssl", "genrsa", "-out", key_path := directory / "accounts.key", 2048)
        etcd_command = [
            find_program("etcd"),
            f"--listen-client-urls={etcd_url}",
            f"--advertise-client-urls={etcd_url}",
            f"--listen-peer-urls={etcd_peer_url}",
        ]
        api_command = [
            find_program("kube-apiserver"),
            f"--etcd-servers={etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.address.partition(':')[2]}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={directory}",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount",  # No controller creates them.
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=askwhy-tests",
            f"--service-account-key-file={key_path}",
            f"--service-account-signing-key-file={key_path}",
        ]
        with ExitStack() as exit_stack:
            log, processes = exit_stack.enter_context((directory / "log").open("w")), []
            for command in (etcd_command, api_command):
                processes.append(subprocess.Popen(command, cwd=directory, stdout=log, stderr=log))
                exit_stack.enter_context(processes[-1])
                exit_stack.callback(processes[-1].kill)
            wait_until(lambda: self._is_ready(processes))
            yield self

    def _is_ready(self, processes):
        assert all(process.poll() is None for process in processes), (
            self.directory / "log"
        ).read_text()
        request = urllib.request.Request(f"{self.url}/readyz")
        request.add_header("Authorization", f"Bearer {self._token}")
        try:
            ssl_context = ssl.create_default_context(cafile=self.ca_path)
            urllib.request.urlopen(request, context=ssl_context, timeout=5).close()
        except OSError:
            return False
        return True
