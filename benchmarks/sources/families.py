"""Compares source scores with leave-one-out's on any model: top-3 drop and time.

Leave-one-out runs on the same server code, with as many concurrent calls. Each method has a server
of its own, so that neither finds a context cached. Both times include the prediction.

python -m benchmarks.sources.families DATA --model MODEL --limit 20
"""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from askwhy import Client, InvalidInput
from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import TRAFFIC_INTERACTIVE
from askwhy_server import local
from askwhy_server.attribution.source_ablation import SourceAblator
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets import Example
from askwhy_server.model_client.grpc_client import GrpcModelClient
from askwhy_server.model_client.session import ModelSession
from benchmarks.measurement import print_table, sample_examples, time_call
from benchmarks.sources.faithfulness import compare_metrics

type Metrics = dict[str, float]


async def compare_with_leave_one_out(
    client: Client, example: Example, scores: Sequence[float]
) -> tuple[float, list[Metrics]]:
    """Leave-one-out's seconds, and the top-3 drops of `scores` and of its own."""
    model_client, message = (
        GrpcModelClient(client.address, client.credentials),
        example.load_context(),
    )
    session = await ModelSession.open(model_client, "", message, TRAFFIC_INTERACTIVE)
    start_time, context = time.perf_counter(), parse_context(message)
    (prediction,) = await session.predict([Query(question=example.question)])
    ablator = SourceAblator(session, context, context.list_sources(), example.question, prediction)
    single_log_probs = await ablator.score_deletions([index] for index in range(len(scores)))
    seconds = time.perf_counter() - start_time
    log_probs = await ablator.score_deletions(
        np.argsort(keys, kind="stable")[:3].tolist()
        for keys in (np.negative(scores), single_log_probs)
    )
    await model_client.aclose()
    return seconds, [{"Top-3 drop": prediction.log_probability - value} for value in log_probs]


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", required=True)
@click.option("--limit", default=20)
@click.option("--seed", default=7)
def main(data_path: Path, model: str, limit: int, seed: int) -> None:
    seconds, drops, source_counts = [], [], []
    with local(model) as client, local(model) as peer_client:
        for example in sample_examples(data_path, limit, seed):
            try:
                own_seconds, explanation = time_call(
                    client.explain,
                    example.question,
                    context=example.load_context(),
                    attribute="context",
                )
            except InvalidInput as error:
                click.echo(f"{example.id}: {error}", err=True)
                continue
            scores = [source.score for source in explanation.sources]
            peer_seconds, metrics = asyncio.run(
                compare_with_leave_one_out(peer_client, example, scores)
            )
            seconds.append((own_seconds, peer_seconds))
            drops.append(metrics)
            source_counts.append(len(scores))
    own_mean, peer_mean = np.mean(seconds, 0)
    click.echo(f"{model}: {len(drops)} questions of {np.mean(source_counts):.0f} sources\n")
    time_row = {"": "Seconds", "askwhy": f"{own_mean:.3g}", "Leave-one-out": f"{peer_mean:.3g}"}
    print_table([*compare_metrics(*zip(*drops, strict=True), "Leave-one-out"), time_row])


if __name__ == "__main__":
    main()
