"""A model behind an OpenAI-compatible endpoint: prompts, failures, retries and the key."""

import asyncio
import json
import subprocess
import sys
import threading
import time
import traceback
from email.utils import formatdate
from functools import partial

import pytest
import transformers as hf
from prometheus_client import generate_latest

from askwhy import Client, errors, to_dict
from askwhy.requests import make_context
from askwhy_server import local
from askwhy_server.context.kinds import parse_context
from askwhy_server.inference.config import ModelSettings
from askwhy_server.loading.loader import load_model
from askwhy_server.model_client import chat_endpoint
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.chat_server import ChatServer, Response, create_error, create_reply
from tests.server.http_client import BODY, send_request
from tests.tiny import PASSAGE, QUESTION, draw_image

KEY = "sk-test-0123456789abcdefWXYZ"
ATTEMPT_COUNT = chat_endpoint.MAX_RETRIES + 1
CHAT_PROMPT = [
    {"role": "system", "content": "Use this: {context}"},
    {"role": "user", "content": "Q: {question}"},
]


@pytest.fixture
def client(chat_server):
    with local(**chat_server.local_options) as client:
        chat_server.requests.clear()
        yield client


def predict(client):
    return client.predict(QUESTION, passage=PASSAGE)


def test_prediction_has_an_answer_and_no_probability(client, chat_server):
    fields = to_dict(predict(client))
    assert fields["answer"] == "Mara Voss"
    assert not {"probability", "log_probability"} & fields.keys()
    ((path, _, body),) = chat_server.requests
    assert path == "/v1/chat/completions"
    assert (body["model"], body["temperature"], body["max_completion_tokens"]) == ("mock", 0, 1024)


@pytest.mark.parametrize("prompt", [None, CHAT_PROMPT])
def test_messages_render_to_the_prompt_of_a_local_chat_model(prompt, chat_server, tiny_model):
    directory = tiny_model("llama")
    adapter = load_model(directory, ModelSettings(device="cpu", prompt=prompt)).adapter
    tokenizer = hf.AutoTokenizer.from_pretrained(directory)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    contexts = [
        make_context(documents=["{question}", {"title": "Kell", "text": PASSAGE}]),
        make_context(passage=PASSAGE, system="Be brief.", history=history),
        make_context(table=b"Bridge,Year\nKell,1911\n"),
    ]
    with local(**chat_server.local_options, prompt=prompt) as client:
        for context in contexts:
            client.predict(QUESTION, context=context)
            actual = tokenizer.apply_chat_template(
                chat_server.requests[-1][2]["messages"], add_generation_prompt=True, tokenize=False
            )
            parsed = adapter.preprocess_context(parse_context(context))
            expected = adapter.text_prompt.tokenize(parsed.text, QUESTION, parsed.conversation)
            assert actual == expected.text


def test_extra_body_adds_and_removes_fields_and_changes_the_fingerprint(client, chat_server):
    extra_body = {"temperature": None, "reasoning_effort": "low"}
    with local(**chat_server.local_options, extra_body=extra_body) as other:
        assert other.describe().fingerprint != client.describe().fingerprint
    body = chat_server.requests[-1][2]
    assert (body["reasoning_effort"], "temperature" in body) == ("low", False)


@pytest.mark.parametrize("content", ["<think>Hm, Lee?</think>\nVoss ", "Hm, Lee?</think>Voss"])
def test_reasoning_is_not_part_of_the_answer(content, client, chat_server):
    chat_server.respond = lambda _: content
    assert predict(client).answer == "Voss"


@pytest.mark.parametrize(
    ("response", "error_type", "cause", "request_count"),
    [
        (create_reply(" \n"), errors.ModelFailed, "empty", 3),
        (create_reply(None), errors.ModelFailed, "empty", 3),
        (create_reply("<think>Mara"), errors.ModelFailed, "empty", 3),
        (Response(body={"choices": []}), errors.ModelFailed, "empty", 3),
        (create_reply("Mara", "length"), errors.ModelFailed, "--max-answer-tokens", 1),
        (create_reply("Mara", "content_filter"), errors.ModelFailed, "filtered", 1),
        (create_reply("Mara", "abort"), errors.ModelFailed, "incomplete", 1),
        (create_reply("Mara", refusal="No."), errors.ModelFailed, "refused", 1),
        (create_error(400, code="content_filter"), errors.ModelFailed, "filtered", 1),
        (create_error(400, "context too long"), errors.InvalidInput, "context too long", 1),
        (create_error(401), errors.Unauthenticated, "ASKWHY_API_KEY", 1),
        (create_error(404), errors.UnknownModel, "check --model", 1),
        (create_error(429), errors.Overloaded, "HTTP 429", ATTEMPT_COUNT),
        (create_error(500), errors.InternalError, "HTTP 500", ATTEMPT_COUNT),
        (create_error(503), errors.Overloaded, "HTTP 503", ATTEMPT_COUNT),
        (Response(body=b"<html>"), errors.InternalError, "no chat completion", 1),
        (Response(body={"error": "busy"}), errors.InternalError, "no chat completion", 1),
    ],
)
def test_failure_is_never_an_answer(
    response, error_type, cause, request_count, client, chat_server
):
    chat_server.respond = lambda _: response
    with pytest.raises(error_type, match=cause):
        predict(client)
    assert len(chat_server.requests) == request_count


def test_transient_failures_are_retried_and_counted(chat_server):
    usages = []
    with local(**chat_server.local_options, on_usage=usages.append) as client:
        chat_server.queued += [create_error(429), create_error(500), ""]
        assert predict(client).answer == "Mara Voss"
    assert len(chat_server.requests) == 5
    assert list(map(str, usages)) == [
        "5 requests to the endpoint: 30 prompt and 6 completion tokens."
    ]


def test_timeout_is_retried_and_then_named(chat_server, monkeypatch):
    monkeypatch.setattr(chat_endpoint, "MAX_RETRIES", 1)
    with local(**chat_server.local_options, request_timeout=1) as client:
        chat_server.respond = lambda _: str(chat_server.stopped.wait())
        with pytest.raises(errors.TimedOut, match="--request-timeout is 1 s"):
            predict(client)
    assert len(chat_server.requests) == 3


def test_refused_connection_names_the_url(monkeypatch):
    monkeypatch.setattr(chat_endpoint, "MAX_RETRIES", 0)
    with ChatServer() as stopped_server:
        options = stopped_server.local_options
    with pytest.raises(errors.InfrastructureError, match=options["base_url"]), local(**options):
        pass


def test_retry_after_delays_the_next_call_too(chat_server, monkeypatch):
    monkeypatch.setattr(chat_endpoint, "MAX_RETRIES", 0)
    events, sleep = [], asyncio.sleep

    async def record_sleep(seconds):
        if seconds > 30:
            events.append((round(seconds, -1), len(chat_server.requests)))
            clock.offset += seconds
        await sleep(min(seconds, 0.01))

    class Clock:
        offset, time = 0, time.time

        def monotonic(self):
            return self.offset

    monkeypatch.setattr(chat_endpoint, "time", clock := Clock())
    monkeypatch.setattr(asyncio, "sleep", record_sleep)
    with local(**chat_server.local_options) as client:
        chat_server.queued.append(Response(429, {}, {"Retry-After": "60"}))
        with pytest.raises(errors.Overloaded):
            predict(client)
        assert predict(client).answer == "Mara Voss"
    assert events == [(60, 2)]


@pytest.mark.parametrize("is_date", [False, True])
def test_no_request_is_sent_during_a_long_retry_after(is_date, client, chat_server):
    value = formatdate(time.time() + 3600, usegmt=True) if is_date else "3600"
    chat_server.queued.append(Response(429, {}, {"Retry-After": value}))
    for cause in ("HTTP 429", r"no requests for 3,\d{3} s"):
        with pytest.raises(errors.Overloaded, match=cause):
            predict(client)
    assert len(chat_server.requests) == 1


def test_requests_in_flight_reach_but_never_exceed_max_requests(chat_server):
    barrier, slots = threading.Barrier(3, timeout=30), threading.Semaphore(3)

    def respond(prompt):
        if not slots.acquire(blocking=False):
            return "too many"
        barrier.wait()
        slots.release()
        return prompt.rpartition(" ")[2]

    with local(**chat_server.local_options, max_requests=3) as client:
        chat_server.respond, questions = respond, [f"q{index % 9}" for index in range(12)]
        predictions = client.predict_many(questions, passage=PASSAGE)
    assert [prediction.answer for prediction in predictions] == questions
    assert len(chat_server.requests) == 1 + 9


def test_reply_from_another_model_changes_the_fingerprint(client, chat_server):
    fingerprint = client.describe().fingerprint
    chat_server.respond = lambda _: create_reply("Lee", model="mock-v2")
    with pytest.raises(errors.ModelChanged):
        predict(client)
    assert client.describe().fingerprint != fingerprint
    assert predict(client).answer == "Lee"


def test_request_cannot_select_another_model_or_url(client, chat_server):
    with ChatServer() as other:
        with pytest.raises(errors.UnknownModel):
            client.predict(QUESTION, passage=PASSAGE, model=other.url)
        chat_server.queued.append(Response(307, {}, {"Location": f"{other.url}/chat/completions"}))
        with pytest.raises(errors.Unsupported, match="redirect"):
            predict(client)
    assert (len(chat_server.requests), other.requests) == (1, [])


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_plaintext_requests_do_not_pass_through_a_proxy(variable, chat_server, monkeypatch):
    with ChatServer() as proxy:
        monkeypatch.setenv(variable, proxy.url.removesuffix("/v1"))
        with local(**chat_server.local_options):
            assert (len(chat_server.requests), proxy.requests) == (1, [])


def test_doctor_names_the_missing_capability(chat_server, cli):
    result = cli("doctor", *chat_server.cli_options)
    assert (result.status, "does not support gradients" in result.err) == (2, True)


def test_image_is_refused_by_name(client):
    with pytest.raises(errors.InvalidInput, match="reads text, not images"):
        client.predict(QUESTION, image=draw_image())


def test_only_the_askwhy_key_is_sent_and_it_is_not_in_the_fingerprint(chat_server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    fingerprints = set()
    for key in ("", KEY):
        monkeypatch.setenv("ASKWHY_API_KEY", f"{key}\n")
        with local(**chat_server.local_options) as client:
            fingerprints.add(client.describe().fingerprint)
        headers = chat_server.requests[-1][1]
        assert headers["Authorization"] == (f"Bearer {key}" if key else None)
        assert "ambient" not in str(headers)
    assert len(fingerprints) == 1


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500])
def test_key_that_the_endpoint_repeats_reaches_no_error_or_log(
    status, chat_server, monkeypatch, caplog
):
    monkeypatch.setenv("ASKWHY_API_KEY", KEY)
    caplog.set_level("INFO")
    chat_server.respond = lambda _: create_error(status, f"bad key '{KEY}', or sk-***{KEY[-4:]}")
    with pytest.raises(errors.AskwhyError) as raised, local(**chat_server.local_options):
        pass
    assert KEY[-4:] not in "".join(traceback.format_exception(raised.value)) + caplog.text
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", "qanet", "--attribution-model", "x"], "--attribution-model needs --base-url"),
        (["--base-url", "{url}"], "--base-url needs --model"),
        (["--model", "m", "--base-url", ""], "http or https URL"),
        (["--model", "m", "--base-url", "{host}"], "http or https URL"),
        (["--model", "m", "--base-url", "http://user:secret@{host}"], "without a password"),
        (["--model", "m", "--base-url", "{url}?key=secret"], "without a password or a query"),
        (["--model", "m", "--base-url", "{url}", "--revision", "x"], "--revision is for a local"),
        (["--model", "m", "--base-url", "{url}", "--max-requests", "0"], "must be positive"),
        (["--model", "m", "--base-url", "{url}", "--extra-body", "[]"], "must be a JSON object"),
        (["--model", "m", "--base-url", "{url}", "--extra-body", '{{"stream":1}}'], "set stream"),
        (["--model", "m", "--base-url", "{url}", "--prompt", "{{question}}"], "{context}"),
    ],
)
def test_invalid_option_is_refused_before_any_request(arguments, cause, chat_server, cli):
    values = {"url": chat_server.url, "host": chat_server.url.removeprefix("http://")}
    arguments = [argument.format(**values) for argument in arguments]
    result = cli("explain", QUESTION, "--passage", PASSAGE, *arguments)
    assert (result.status, chat_server.requests) == (2, [])
    assert cause in result.err
    assert "secret" not in result.err


def test_malformed_key_is_refused_without_repeating_it(chat_server, cli, monkeypatch):
    monkeypatch.setenv("ASKWHY_API_KEY", "first\nsecret")
    result = cli("explain", QUESTION, "--passage", PASSAGE, *chat_server.cli_options)
    assert (result.status, "secret" in result.err) == (2, False)


def test_server_exports_request_and_token_counts(chat_server):
    with (
        serve_in_background(
            ServerSettings(model=ModelSettings(**chat_server.local_options))
        ) as server,
        Client(server.address) as client,
    ):
        predict(client)
    get_value = server.metrics.registry.get_sample_value
    assert get_value("askwhy_endpoint_requests_total") == 2
    assert get_value("askwhy_endpoint_tokens_total", {"kind": "prompt"}) == 20


def test_http_api_and_page_explain_a_remote_answer(chat_server):
    settings = ServerSettings(model=ModelSettings(**chat_server.local_options), http="127.0.0.1:0")
    with serve_in_background(settings) as server:
        send = partial(send_request, server.http_url)
        explanation = send("/v1/explain", BODY | {"attribute": "both"}).json["explanation"]
        view = json.loads(send("/ui/explain", BODY).text.splitlines()[-1])["view"]
        assert send("/v1/explain", BODY | {"base_url": chat_server.url}).status == 400
        assert "attribution_model" in send("/openapi.json").text
    assert [source["score"] for source in explanation["sources"]] == [1, 0]
    assert explanation["trust"] == {"same_as_baseline": False}
    assert (view["answer"], view["probability"]) == ("Mara Voss", None)
    assert "question_reliance" not in generate_latest(server.metrics.registry).decode()


def test_remote_audit_imports_no_torch(chat_server, tmp_path):
    record = {"question": QUESTION, "passage": PASSAGE, "answer": "Mara Voss"}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    arguments = "audit", "data.jsonl", "--out", "audit", *chat_server.cli_options
    command = [sys.executable, "-X", "importtime", "-m", "askwhy_server", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "openai" in modules
    assert not {"torch", "transformers"} & modules
