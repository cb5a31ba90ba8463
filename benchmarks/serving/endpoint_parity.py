"""Counts the questions on which an OpenAI-compatible server and the local model agree.

The server must have the weights of --model.

python -m benchmarks.serving.endpoint_parity dev-v1.1.json --base-url http://127.0.0.1:8000/v1
"""

from pathlib import Path

import click

from askwhy import Client
from askwhy.errors import ModelFailed
from askwhy_server import local
from askwhy_server.datasets import Example, read_dataset


def predict_answer(client: Client, example: Example) -> str | None:
    """Return None for a reply that is cut off, which is an error only for a remote model."""
    try:
        prediction = client.predict(example.question, context=example.load_context())
    except ModelFailed:
        return None
    return None if prediction.truncated else prediction.answer


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--base-url", required=True)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--limit", default=20, help="Number of sampled questions.")
@click.option("--max-answer-tokens", default=128)
def main(data_path: Path, base_url: str, model: str, limit: int, max_answer_tokens: int) -> None:
    pairs = []
    with (
        local(model, max_answer_tokens=max_answer_tokens) as local_client,
        local(model, max_answer_tokens=max_answer_tokens, base_url=base_url) as remote_client,
    ):
        for example in read_dataset(data_path).sample(limit, 0):
            pairs.append([predict_answer(c, example) for c in (local_client, remote_client)])
            click.echo(f"{len(pairs)} of {limit}: {pairs[-1]}", err=True)
    equal_count = sum(expected is not None and expected == actual for expected, actual in pairs)
    click.echo(
        f"Equal answers on {equal_count} of {len(pairs)} questions. "
        f"Both replies were cut off on {pairs.count([None, None])}."
    )


if __name__ == "__main__":
    main()
