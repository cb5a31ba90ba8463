"""A small QA application monitored by an askwhy server that serves the same model.

askwhy serve --model examples.sentence_picker:build --metrics 127.0.0.1:9464 &
python -m examples.watch_product --sample 1 &
curl 'localhost:8000/?question=Who+built+the+bridge'
curl -s localhost:9464 | grep '^askwhy_trust_[sc]'
"""

import json
import logging
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import click
import torch

from askwhy import Client, Credentials
from examples.sentence_picker import build

PASSAGE = Path(__file__).with_name("bridge.txt").read_text(encoding="utf-8")
MODEL = build()


@torch.no_grad()
def predict_answer(question: str, passage: str) -> str:
    """Run the application's inference, which does not involve askwhy."""
    token_ids = torch.tensor([[token_id for token_id, _, _ in MODEL.tokenize(question)]])
    logits = MODEL(MODEL.embedding(token_ids), torch.ones_like(token_ids), MODEL.encode(passage))
    return MODEL.answers(passage)[int(logits.argmax())]


@click.command()
@click.option("--port", default=8000)
@click.option("--sample", default=0.01, help="The fraction of questions sent to askwhy.")
@click.option("--server", default="localhost:50051", envvar="ASKWHY_SERVER")
@click.option("--model", envvar="ASKWHY_MODEL", help="The model's name on that server.")
@click.option("--token", envvar="ASKWHY_TOKEN")
def main(port: int, sample: float, server: str, model: str | None, token: str | None) -> None:
    # watch() never raises. It logs each failure at the INFO level.
    logging.basicConfig(level=logging.INFO)
    # Create one client per process. The server does not have to be running.
    client = Client(server, model=model, credentials=Credentials(token), timeout=60)

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            question = parse_qs(urlsplit(self.path).query).get("question", [""])[0]
            if not question.strip():
                self.send_error(400, "question is missing; use /?question=TEXT")
                return
            body = json.dumps({"answer": predict_answer(question, PASSAGE)})
            client.watch(question, passage=PASSAGE, sample=sample)  # Does not wait for askwhy.
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())

    with client, ThreadingHTTPServer(("127.0.0.1", port), RequestHandler) as http_server:
        http_server.serve_forever()


if __name__ == "__main__":
    main()
