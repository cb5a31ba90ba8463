"""Starts a server with HTTP on loopback, and calls it with the standard library's client."""

import http.client
import json
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.tiny import PASSAGE, QUESTION

BODY = {"question": QUESTION, "context": {"passage": PASSAGE}}


def start_server(role="all", model="tests.fault_models:FailsOnTriggerWord", **settings):
    if role in {"all", "model"}:
        settings["model"] = ModelSettings(model)
    addresses = {"listen": "127.0.0.1:0", "http": "127.0.0.1:0"}
    return serve_in_background(ServerSettings(role, **addresses | settings))


def open_connection(url, ssl_context=None):
    if ssl_context:
        return http.client.HTTPSConnection(urlsplit(url).netloc, context=ssl_context)
    return http.client.HTTPConnection(urlsplit(url).netloc)


def send_request(url, path, body=None, headers=None, method=None, ssl_context=None):
    """POST `body`, as JSON if it is a dictionary, or GET without one. Return the whole response."""
    data = json.dumps(body) if isinstance(body, dict) else body
    with closing(open_connection(url, ssl_context)) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.headers.get_content_type() == "application/json"
    content = json.loads(text) if is_json else None
    return SimpleNamespace(
        status=response.status, headers=response.headers, text=text, json=content
    )


def count_requests(server, **labels):
    (family,) = server.metrics.requests.collect()
    return sum(
        sample.value
        for sample in family.samples
        if sample.name.endswith("_total") and labels.items() <= sample.labels.items()
    )
