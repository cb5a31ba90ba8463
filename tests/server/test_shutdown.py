"""`local()` leaves no gRPC state that would crash a forked child."""

import subprocess
import sys

from tests.processes import ROOT

SCRIPT = """
import gc, multiprocessing, threading
from askwhy import AskwhyError
from askwhy_server import local

MODEL, CONTEXT = "tests.fault_models:FailsOnTriggerWord", {"passage": "A b. C d."}

def explain_once():
    with local(MODEL) as client:
        client.explain("Who?", **CONTEXT)
    return client

def fail_call():
    with local(MODEL) as client:
        try:
            client.explain("Who has memory?", **CONTEXT)
        except AskwhyError as error:
            return error

def abandon_calls():
    with local(MODEL) as client:
        client.watch("Who?", sample=1, **CONTEXT)
        results = client.explain_many({"question": f"Who is {i}?"} | CONTEXT for i in range(99))
        next(results)
    return results

def fail_startup():
    try:
        local("tests.fault_models:build_non_module").__enter__()
    except AskwhyError as error:
        return error

gc.disable()
client = explain_once()
print([thread.name for thread in threading.enumerate()])
for use_local in (explain_once, fail_call, abandon_calls, fail_startup):
    retained = use_local()
    assert retained is not None
    child = multiprocessing.get_context("fork").Process(target=explain_once, daemon=True)
    child.start()
    child.join(60)
    print(use_local.__name__, child.exitcode)
"""


def test_child_forked_after_local_can_use_local():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert result.stdout.splitlines() == [
        "['MainThread']",
        "explain_once 0",
        "fail_call 0",
        "abandon_calls 0",
        "fail_startup 0",
    ], result.stderr
