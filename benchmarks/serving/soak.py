"""Soak test: sends mixed traffic through five processes, and reports errors and memory growth.

python -m benchmarks.serving.soak [--minutes 20]
"""

import io
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import click
from PIL import Image

from askwhy import AskwhyError, Client, InvalidInput
from benchmarks.measurement import get_memory_megabytes, print_table
from tests import tiny
from tests.processes import Processes

REQUESTS_PER_SECOND = 4
REQUEST_KINDS = (
    "explain",
    "repeat",
    "predict",
    "image",
    "batch",
    "attack",
    "watch",
    "verify",
    "invalid",
)


def send_request(client: Client, kind: str, seed: int) -> str:
    """Send one random request of type `kind`, and return "ok" or an unexpected error's text."""
    rng = random.Random(seed)
    question = " ".join(rng.choices(tiny.QUESTION.split(), k=rng.randint(2, 9)))
    sentence_count = rng.choice([1, 1, 2, 4, 8, 40])
    passage = " ".join([str(seed), *rng.choices(tiny.PASSAGE.split(), k=13 * sentence_count)])
    try:
        if kind == "repeat":
            client.explain(tiny.QUESTION, passage=tiny.PASSAGE)
        elif kind == "predict":
            client.predict(question, passage=passage)
        elif kind == "image":
            noise = Image.frombytes("RGB", (160, 120), rng.randbytes(160 * 120 * 3))
            noise.save(file := io.BytesIO(), "PNG")
            client.explain(question, image=file.getvalue())
        elif kind == "batch":
            items = [
                {"question": f"{question} {index}", "passage": passage[:60]} for index in range(3)
            ]
            if any(isinstance(result, AskwhyError) for result in client.explain_many(items)):
                return "error in a stream"
        elif kind == "attack":
            client.attack(question, passage=passage[:80], traffic="audit")
        elif kind == "watch":
            client.watch(question, passage=passage, sample=1)
        elif kind == "invalid":
            client.explain(question, image=rng.randbytes(999))
        else:
            client.explain(question, passage=passage, verify=kind == "verify")
    except AskwhyError as error:
        if not (kind == "invalid" and isinstance(error, InvalidInput)):
            return f"{kind}: {error}"
    return "ok"


@click.command(help=__doc__)
@click.option("--minutes", default=20)
def main(minutes: int) -> None:
    with tempfile.TemporaryDirectory() as directory, Processes(directory) as processes:
        servers, upstreams = {}, []
        for family in ("bert", "blip"):
            model = tiny.save_model(family, f"{directory}/{family}")
            servers[family] = processes.start_server(
                "model", "--model", model, "--max-answer-tokens", 3
            )
            upstreams += ["--upstream", f"{family}={servers[family].address}"]
        cache = processes.start_redis("--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lru")
        attribution_server = servers["attribution"] = processes.start_server(
            "attribution", *upstreams, "--redis", cache.url
        )
        attack_server = servers["attack"] = processes.start_server(
            "attack", "--attribution", attribution_server.address
        )
        for server in servers.values():
            server.wait_until_ready()
        calls, rows = [], []
        with (
            Client(attribution_server.address, attack_address=attack_server.address) as client,
            ThreadPoolExecutor(32) as pool,
        ):
            for minute in range(1, minutes + 1):
                for _ in range(60 * REQUESTS_PER_SECOND):
                    calls.append(
                        pool.submit(
                            send_request,
                            client,
                            REQUEST_KINDS[len(calls) % len(REQUEST_KINDS)],
                            len(calls),
                        )
                    )
                    time.sleep(1 / REQUESTS_PER_SECOND)
                memory = {
                    f"{name} MB": f"{get_memory_megabytes('VmRSS', server.process.pid):.0f}"
                    for name, server in servers.items()
                }
                rows.append({"Minute": minute} | memory)
                click.echo(rows[-1], err=True)
            outcomes = Counter(call.result() for call in calls)
    print_table(rows)
    print(dict(outcomes))
    raise SystemExit(outcomes.keys() != {"ok"})


if __name__ == "__main__":
    main()
