"""`Client` and `AsyncClient` send the same requests, and a server counts each one's outcome."""

import asyncio
import inspect

import pytest

from askwhy import AsyncClient, Client
from askwhy.v1.types_pb2 import TRAFFIC_MONITOR
from askwhy_server.attribution.explainer import Explainer
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.processes import wait_until
from tests.tiny import PASSAGE, QUESTION

CONTEXT = {
    "documents": ["Mara Voss built it.", {"id": "kb-17", "title": "Orn", "text": "It spans."}],
    "system": "Answer from the documents.",
    "history": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
}
OPTIONS = CONTEXT | {"attribute": "context", "answer": "Mara Voss", "focus": "Voss"}


@pytest.fixture(scope="module")
def server(tiny_model):
    model = ModelSettings(str(tiny_model("llama")), device="cpu", max_answer_tokens=4)
    with serve_in_background(ServerSettings(model=model)) as running_server:
        yield running_server


def test_clients_have_the_same_methods_and_parameters():
    def get_parameters(client_type):
        methods = inspect.getmembers(client_type, inspect.isfunction)
        return {
            name: inspect.signature(item).parameters for name, item in methods if name[0] != "_"
        }

    assert get_parameters(AsyncClient) == get_parameters(Client)


def test_explain_explain_many_and_watch_send_every_option(server, monkeypatch):
    requests, explain = [], Explainer.explain
    monkeypatch.setattr(
        Explainer,
        "explain",
        lambda self, request: requests.append(request) or explain(self, request),
    )
    item = {"question": QUESTION} | OPTIONS

    async def call_async_client():
        async with AsyncClient(server.address) as client:
            results = [await client.explain(**item)]
            results += [result async for result in client.explain_many([item])]
            assert client.watch(**item, sample=1)
            await asyncio.to_thread(wait_until, lambda: len(requests) == 3)
            return results, await client.predict(QUESTION, **CONTEXT)

    explanations, prediction = asyncio.run(call_async_client())
    with Client(server.address) as client:
        explanations += [client.explain(**item), *client.explain_many([item])]
        assert client.watch(**item, sample=1)
        wait_until(lambda: len(requests) == 6)
        assert client.predict(QUESTION, **CONTEXT).target == prediction.target
    assert requests[:3] == requests[3:]
    assert requests[2].traffic == TRAFFIC_MONITOR
    for request in requests:
        context = request.context
        assert (request.attribute, request.focus) == ("context", "Voss")
        assert (context.system, context.history[1].content) == (CONTEXT["system"], "Hello")
        assert [document.id for document in context.documents.items] == ["", "kb-17"]
    for explanation in explanations:
        assert (explanation.focus, explanation.documents[1].id) == ("Voss", "kb-17")
        assert explanation.sources == explanations[0].sources


def test_each_stream_item_is_counted_with_its_own_status():
    model = ModelSettings("tests.fault_models:FailsOnTriggerWord")
    items = [{"question": text, "passage": PASSAGE} for text in ("Who?", "Why?", "Who has memory?")]
    items.append(items[0] | {"model": "absent"})
    with (
        serve_in_background(ServerSettings(model=model)) as server,
        Client(server.address) as client,
    ):
        results = list(client.explain_many(items))
    (family,) = server.metrics.requests.collect()
    assert {
        sample.labels["code"]: sample.value
        for sample in family.samples
        if sample.name.endswith("_total") and sample.labels["method"] == "ExplainBatchItem"
    } == {"OK": 2, results[2].code().name: 1, "NOT_FOUND": 1}


def test_call_larger_than_the_queue_gets_the_same_scores():
    scores = []
    for max_queued_rows in (8_192, 5):
        model = ModelSettings("tests.fault_models:FaultFree")
        settings = ServerSettings(model=model, max_queued_rows=max_queued_rows)
        with serve_in_background(settings) as server, Client(server.address) as client:
            explanation = client.explain(QUESTION, passage=PASSAGE, steps=50)
        scores.append([word.score for word in explanation.words])
    assert scores[1] == pytest.approx(scores[0], abs=1e-6)
