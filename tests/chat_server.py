"""A mock of an OpenAI-compatible endpoint, on a free loopback port."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Response:
    status: int = 200
    body: object = None
    headers: dict = field(default_factory=dict)


def create_reply(content, finish_reason="stop", model="mock-v1", **message_fields):
    message = {"role": "assistant", "content": content, **message_fields}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return Response(body={"model": model, "choices": [choice], "usage": usage})


def create_error(status, message="failure", **error_fields):
    """The `openai` package retries after `retry-after-ms`, so tests need not wait."""
    body = {"error": {"message": message, **error_fields}}
    return Response(status, body, {"retry-after-ms": "1"})


def find_builder(prompt):
    """Answer "Who built the X bridge?" from a sentence "NAME built the X bridge" of `prompt`."""
    context, _, question = prompt.rpartition("Question:")
    for name, bridge in re.findall(r"([A-Z]\w+ [A-Z]\w+) built the (\w+) bridge", context):
        if bridge in question:
            return name
    return "The text does not say."


class ChatServer:
    """`respond(prompt)` returns a `Response` or an answer. `prompt` is the last message's text.

    `queued` responses are sent first. `requests` has each request's path, headers and body.
    """

    def __init__(self):
        self.respond, self.queued, self.requests = find_builder, [], []
        self.stopped = threading.Event()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                server.requests.append((self.path, self.headers, body))
                prompt = body["messages"][-1]["content"]
                result = server.queued.pop(0) if server.queued else server.respond(prompt)
                result = create_reply(result) if isinstance(result, str) else result
                is_raw = isinstance(result.body, bytes)
                data = result.body if is_raw else json.dumps(result.body).encode()
                headers = {"Content-Type": "application/json", "Content-Length": len(data)}
                with suppress(ConnectionError):  # The client timed out.
                    self.send_response(result.status)
                    for name, value in (headers | result.headers).items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        self.local_options = {"model": "mock", "base_url": self.url}
        self.cli_options = ("--model", "mock", "--base-url", self.url)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()
