"""Locates and runs external programs. A missing program skips a test, or fails it in CI."""

import os
import shutil
import subprocess

import pytest

from tests.processes import ROOT

# These are never taken from PATH: a system kubectl may be a wrapper that queries a real cluster
# for its version, and Debian's Prometheus has no Kubernetes service discovery.
_INSTALLED_BY_MAKE_TOOLS = {
    "docker-compose",
    "etcd",
    "grpcurl",
    "kube-apiserver",
    "kubectl",
    "prometheus",
}


def skip_or_fail_missing(dependency):
    reason = f"{dependency} is not installed: see `make tools` and .ci/run"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def find_program(name):
    path = ROOT / ".cache/tools/bin" if name in _INSTALLED_BY_MAKE_TOOLS else None
    return shutil.which(name, path=path) or skip_or_fail_missing(name)


def run_program(name, *arguments, **run_options):
    """Run the program `name`, assert that it exits with status 0, and return its stdout."""
    command = [find_program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **run_options)
    assert result.returncode == 0, result.stderr + result.stdout
    return result.stdout
