"""Random faults: each run gives the clean run's figures, or no verdict and a nonzero status."""

import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product
from threading import Lock
from types import SimpleNamespace

import grpc
import pytest

from askwhy.errors import ERROR_TYPE_KEY
from askwhy_server.inference.engine import InferenceEngine
from askwhy_server.model_client import retries
from tests.attack import rule_based_models
from tests.attack.rule_based_models import FIRST_WORD, ROBUST_MODEL

STATUS_CODES = [code for code in grpc.StatusCode if code != grpc.StatusCode.OK]
FAULTS = [*STATUS_CODES, ValueError("bad index"), RuntimeError("CUDA out of memory"), math.nan]
OPTIONS = "--attack", "prefix", "--no-overstability", "--search", 1, "--concurrency", 1


class FaultInjector(grpc.GenericRpcHandler):
    """Fails a share of the calls to one model: a status in a proxy, other faults in the model."""

    def __init__(self, channel):
        self.channel, self.lock = channel, Lock()
        self.set_fault(None, 0)

    def set_fault(self, fault, share):
        self.fault, self.share, self.fault_count = fault, share, 0
        self.rng = random.Random(f"{fault} {share}")

    def should_fail(self):
        with self.lock:
            is_failure = self.rng.random() < self.share
            self.fault_count += is_failure
            return is_failure

    def service(self, details):
        if not details.method.startswith("/askwhy"):  # The client's health watch never ends.
            return None

        def forward_call(request, context):
            # A failed Describe ends a run before it has shown anything.
            is_exposed = self.fault in STATUS_CODES and not details.method.endswith("Describe")
            if is_exposed and self.should_fail():
                context.abort(self.fault, "injected")
            try:
                if is_stream:
                    return iter(
                        list(self.channel.unary_stream(details.method)(request, timeout=60))
                    )
                return self.channel.unary_unary(details.method)(request, timeout=60)
            except grpc.RpcError as error:
                trailers = dict(error.trailing_metadata())
                context.set_trailing_metadata([(ERROR_TYPE_KEY, trailers[ERROR_TYPE_KEY])])
                context.abort(error.code(), error.details())

        if is_stream := details.method.endswith("/Attack"):
            return grpc.unary_stream_rpc_method_handler(forward_call)
        return grpc.unary_unary_rpc_method_handler(forward_call)

    def corrupt_outputs(self, outputs):
        if self.fault in STATUS_CODES or not self.should_fail():
            return outputs
        if isinstance(self.fault, Exception):
            raise type(self.fault)(*self.fault.args)
        return [tuple(array * math.nan for array in output) for output in outputs]


@pytest.fixture
def faulty_server(get_address, monkeypatch):
    monkeypatch.setattr(retries, "BACKOFF_SECONDS", 0)
    with ExitStack() as stack:
        channel = stack.enter_context(grpc.insecure_channel(get_address(FIRST_WORD)))
        injector, execute = FaultInjector(channel), InferenceEngine._execute

        async def execute_with_faults(*arguments):
            return injector.corrupt_outputs(await execute(*arguments))

        monkeypatch.setattr(InferenceEngine, "_execute", execute_with_faults)
        server = grpc.server(stack.enter_context(ThreadPoolExecutor(4)), [injector])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, None)
        yield SimpleNamespace(address=f"127.0.0.1:{port}", injector=injector)


def test_random_faults_never_change_scores(cli, faulty_server, get_address, tmp_path):
    rows = list(rule_based_models.generate_records(9))
    rows[0]["answers"] = ["never"]
    data = rule_based_models.write_jsonl(tmp_path / "data.jsonl", rows)
    reference, injector = tmp_path / "reference", faulty_server.injector
    cli("audit", data, "--out", reference, *OPTIONS, "--server", get_address(ROBUST_MODEL))

    def run_command(command, name):
        arguments = {
            "evaluate": ["evaluate", data],
            "audit": ["audit", data, *OPTIONS, "--out", tmp_path / name],
            "gate": ["audit", data, *OPTIONS, "--out", tmp_path / name, "--against", reference],
        }[command]
        result = cli(*arguments, "--server", faulty_server.address, "--json")
        return result.status, json.loads(result.out)

    expected = {command: run_command(command, "clean") for command in ("evaluate", "audit", "gate")}
    assert [status for status, _ in expected.values()] == [0, 0, 1]
    assert expected["audit"][1]["attacks"]["prefix"]["weakness"]

    def gate_against(name):
        arguments = "--out", reference, "--against", tmp_path / name, "--json"
        result = cli("audit", data, *OPTIONS, *arguments, "--server", get_address(ROBUST_MODEL))
        return result.status, json.loads(result.out)

    def assert_clean_or_no_verdict(result, expected_result):
        status, output = result
        has_no_verdict = (
            list(output) == ["error"]
            or output.get("no_verdict")
            or (output.get("comparison") or {}).get("verdict") == "no verdict"
        )
        assert result == expected_result or (status in {2, 3} and has_no_verdict), (fault, share)

    expected_against_clean, outcomes = gate_against("clean"), set()
    for (index, fault), share in product(enumerate(FAULTS), (0.25, 0.6)):
        injector.set_fault(fault, share)
        for command in ("evaluate", "audit" if share < 0.5 else "gate"):
            result = run_command(command, f"{index}-{share}")
            assert_clean_or_no_verdict(result, expected[command])
            outcomes.add((command, is_clean := result == expected[command]))
        assert injector.fault_count
        injector.set_fault(None, 0)
        # The audit that ran during the faults is now the gate's reference.
        assert_clean_or_no_verdict(gate_against(f"{index}-{share}"), expected_against_clean)
        if not is_clean and (share > 0.5 or fault not in STATUS_CODES):
            assert run_command(command, f"{index}-{share}") == expected[command], (fault, share)
    assert outcomes == set(product(expected, (False, True)))
