"""The services through `local()` and both clients."""

import asyncio
import linecache
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import pytest

from askwhy import (
    AskwhyError,
    AsyncClient,
    Client,
    InvalidContext,
    InvalidInput,
    Unavailable,
    UnknownModel,
)
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.attribution_pb2 import ExplainRequest
from askwhy.v1.attribution_pb2_grpc import AttributionServiceStub
from askwhy.v1.model_pb2_grpc import ModelServiceStub
from askwhy.v1.types_pb2 import CONTEXT_KIND_IMAGE, CONTEXT_KIND_PASSAGE, Context
from askwhy_server import local
from askwhy_server.inference.config import DEFAULT_MODELS
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests import fault_models, tiny
from tests.processes import find_free_address
from tests.tiny import PASSAGE, QUESTION, draw_image


def get_scores(explanation):
    return [word.score for word in explanation.words]


def test_only_identical_request_hits_cache(tiny_model):
    with local(tiny_model("bert")) as client:
        first, second = (client.explain(QUESTION, passage=PASSAGE) for _ in range(2))
        assert (first.cached, second.cached) == (False, True)
        assert first.words == second.words
        overrides = [{"steps": 5}, {"tolerance": 0.1}, {"verify": True}, {"answer": "1911"}]
        for override in [*overrides, {"passage": PASSAGE + "."}]:
            assert not client.explain(QUESTION, **{"passage": PASSAGE} | override).cached


def test_concurrent_results_match_sequential_results(tiny_model):
    items = [
        (QUESTION + " Orn" * (index % 5), PASSAGE + " It spans." * index) for index in range(16)
    ]
    with local(tiny_model("roberta")) as client:
        sequential_results = [
            client.explain(question, passage=passage) for question, passage in items
        ]
    with local(tiny_model("roberta")) as client, ThreadPoolExecutor(16) as pool:
        concurrent_results = list(
            pool.map(lambda item: client.explain(item[0], passage=item[1]), items)
        )
    for expected, actual in zip(sequential_results, concurrent_results, strict=True):
        assert (expected.answer, expected.fingerprint) == (actual.answer, actual.fingerprint)
        tolerance = 0.02 * sum(map(abs, get_scores(expected)))
        assert get_scores(actual) == pytest.approx(get_scores(expected), abs=tolerance)


def test_fingerprint_depends_on_weights_not_directory(tiny_model, tiny_client, tmp_path):
    with (
        local(tiny.save_model("bert", tmp_path)) as copy_client,
        local(tiny_model("bert", seed=1)) as other_client,
    ):
        fingerprint = tiny_client("bert").describe().fingerprint
        assert (
            copy_client.describe().fingerprint == fingerprint != other_client.describe().fingerprint
        )


BATCH = [
    {"question": QUESTION, "passage": PASSAGE},
    {"question": QUESTION, "passage": " "},
    {"question": QUESTION, "image": draw_image()},
    *({"question": f"Who {index}?", "passage": PASSAGE} for index in range(40)),
]


def assert_batch_results(results):
    first, empty_passage_error, image_error, *explanations = results
    assert first.question == QUESTION
    assert (type(empty_passage_error), str(empty_passage_error)) == (
        InvalidContext,
        "passage is empty",
    )
    assert "reads passages and documents, not images" in str(image_error)
    assert [explanation.question for explanation in explanations] == [
        item["question"] for item in BATCH[3:]
    ]


def test_stream_preserves_order_and_isolates_invalid_items(tiny_client):
    assert_batch_results(list(tiny_client("bert").explain_many(BATCH)))


def test_exception_in_input_iterator_propagates_to_caller(tiny_client):
    def generate_items():
        yield BATCH[0]
        raise KeyError("mine")

    results = tiny_client("bert").explain_many(generate_items())
    assert next(results).question == QUESTION
    with pytest.raises(KeyError, match="mine"):
        next(results)


def test_async_client_matches_sync_client(tiny_client):
    sync_client = tiny_client("bert")

    async def run():
        async with AsyncClient(sync_client.address) as client:
            explanation = await client.explain(QUESTION, passage=PASSAGE)
            assert explanation.words == sync_client.explain(QUESTION, passage=PASSAGE).words
            assert (await client.predict(QUESTION, passage=PASSAGE)).answer == explanation.answer
            assert await client.describe() == sync_client.describe()
            assert_batch_results([result async for result in client.explain_many(BATCH)])
            with pytest.raises(UnknownModel):
                await client.explain(QUESTION, passage=PASSAGE, model="os:system")

    asyncio.run(run())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"passage": PASSAGE, "image": b"x"}, "exactly one of"),
        ({"passage": "x" * 1_000_001}, "passage has 1,000,001 characters; the limit is 1,000,000"),
        ({"passage": "\ud800"}, "not valid Unicode"),
        ({"passage": 7}, "wrong type"),
        ({"context": PASSAGE}, "give text as passage="),
        ({"passage": PASSAGE, "tolerence": 1}, "unknown option: tolerence"),
        ({"passage": PASSAGE, "tolerance": float("nan")}, "tolerance must be"),
        ({"passage": PASSAGE, "steps": 0}, "steps must be from 1 to 4,096"),
        ({"image": "missing.png"}, "cannot read 'missing.png'"),
        ({"table": ["ab", "cd"]}, "each table row"),
    ],
)
def test_invalid_argument_error_names_the_cause(options, message, tiny_client):
    with pytest.raises(InvalidInput, match=message):
        tiny_client("bert").explain(QUESTION, **options)


def build_gradients_request(target, positions):
    context = Context(passage=PASSAGE)
    return pb.GradientsRequest(context=context, target=pb.Target(ids=target), positions=positions)


@pytest.mark.parametrize(
    ("method", "request_", "field"),
    [
        ("Explain", ExplainRequest(question=" ", context=Context(passage=PASSAGE)), "question"),
        ("Explain", ExplainRequest(question="x" * 2**20, context=Context(passage="a")), "question"),
        ("Explain", ExplainRequest(question=QUESTION, context=Context(passage=" \n")), "passage"),
        ("Explain", ExplainRequest(question=QUESTION), "context"),
        ("Explain", ExplainRequest(question=QUESTION, context=Context(digest="ab")), "context"),
        ("Predict", pb.PredictRequest(context=Context(passage=PASSAGE)), "queries"),
        ("Predict", pb.PredictRequest(context=Context(passage=""), queries=[{}]), "passage"),
        ("Gradients", build_gradients_request([0, 0, 999], [0.5]), "target"),
        ("Gradients", build_gradients_request([], [0.5]), "target"),
        ("Gradients", build_gradients_request([0, 0, 0], [float("nan")]), "positions"),
    ],
)
def test_server_validates_raw_grpc_requests(method, request_, field, tiny_client):
    with grpc.insecure_channel(tiny_client("bert").address) as channel:
        stub = AttributionServiceStub(channel) if method == "Explain" else ModelServiceStub(channel)
        with pytest.raises(grpc.RpcError) as error_info:
            getattr(stub, method)(request_)
    assert error_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error_info.value.details().startswith(field)


def test_local_internal_error_includes_model_source_line():
    with (
        local("tests.fault_models:FailsOnTriggerWord") as client,
        pytest.raises(AskwhyError) as error_info,
    ):
        client.predict("memory", passage=PASSAGE)
    match = re.match(
        r"OutOfMemoryError in forward \(fault_models.py line (\d+)\): pl", str(error_info.value)
    )
    assert "raise torch.OutOfMemoryError" in linecache.getline(fault_models.__file__, int(match[1]))


def test_unavailable_error_names_server_address():
    address = find_free_address()
    with Client(address) as client, pytest.raises(Unavailable, match=f"no service at {address}"):
        client.explain(QUESTION, passage=PASSAGE)


@pytest.mark.parametrize(
    "modules",
    ["askwhy", "askwhy_server.server.app, askwhy_server.cli.explain, askwhy_server.cli.serve"],
)
def test_only_model_server_imports_torch(modules):
    forbidden_modules = (
        "{'torch', 'transformers'}" if "server" in modules else "{'numpy', 'askwhy_server'}"
    )
    code = f"import sys, {modules}; print({forbidden_modules} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_overwriting_weights_file_does_not_affect_running_model(tiny_model, tmp_path):
    model_directory = shutil.copytree(tiny_model("bert"), tmp_path / "model")
    with local(model_directory) as client:
        expected = client.predict(QUESTION, passage=PASSAGE)
        shutil.copy(f"{tiny_model('bert', seed=1)}/model.safetensors", model_directory)
        assert client.predict(QUESTION, passage=PASSAGE) == expected


def test_image_digest_routes_to_image_model(tiny_model, monkeypatch):
    monkeypatch.setitem(DEFAULT_MODELS, CONTEXT_KIND_PASSAGE, "never:loaded")
    monkeypatch.setitem(DEFAULT_MODELS, CONTEXT_KIND_IMAGE, "tests.fault_models:Visual")
    with serve_in_background(ServerSettings("model", listen="127.0.0.1:0")) as model:
        proxy_settings = ServerSettings(upstreams={"m": model.address})
        with serve_in_background(proxy_settings) as proxy, Client(proxy.address) as client:
            assert (
                client.explain(QUESTION, image=draw_image("blue") + bytes(2**16)).answer == "blue"
            )


def test_unavailable_error_names_upstream_address_not_proxy():
    proxy_settings = ServerSettings(upstreams={"m": (address := find_free_address())})
    with (
        serve_in_background(proxy_settings) as proxy,
        Client(proxy.address) as client,
        pytest.raises(Unavailable, match=f"^no service at {address}"),
    ):
        client.explain(QUESTION, passage=PASSAGE)


def test_local_client_releases_openmp_threads_before_each_call():
    with (
        local("tests.fault_models:FaultFree") as client,
        mock.patch("askwhy_server.server.local.release_openmp_threads") as release_threads,
    ):
        client.describe()
        client.predict(QUESTION, passage=PASSAGE)
        client.explain(QUESTION, passage=PASSAGE)
        list(client.explain_many(BATCH[:1]))
        client.attack(QUESTION, passage=PASSAGE, attacks="prefix")
    assert release_threads.call_count == 5
