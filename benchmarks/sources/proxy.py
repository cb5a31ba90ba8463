"""Measures how well a small proxy's source scores predict a larger model's top-3 drop on HotpotQA.

The drop is the fall in the larger model's log probability of its own answer after three sentences
are really deleted. The proxy's ranking is compared with that model's own, and with a random one.
Both models run in this process: the proxy scores the larger model's answer, as it does for
`--attribution-model`. An interrupted run resumes from --records.

python -m benchmarks.sources.proxy hotpot_dev_distractor_v1.json --limit 20
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers as hf

from askwhy import Client
from askwhy_server import local
from askwhy_server.datasets import Example, read_dataset
from askwhy_server.storage.atomic import write_atomically
from benchmarks.measurement import print_table
from benchmarks.sources.faithfulness import compare_metrics
from benchmarks.sources.records import TaskRecord
from benchmarks.sources.stock import StockTask

RECORDS_DIRECTORY = Path(__file__).parent / "recorded"
FORMAT_VERSION = 1
TOP_COUNT = 3


def measure_drops(
    example: Example, task: StockTask, remote: Client, proxy: Client, directory: Path
) -> dict[str, float] | None:
    """The drop under each ranking. None if the reply is cut off or empty, which is no answer."""
    options: dict[str, Any] = {"context": example.load_context(), "attribute": "context"}
    prediction = remote.predict(example.question, context=options["context"])
    if prediction.truncated or not prediction.answer:
        return None
    task.set_answer(prediction.answer, truncated=False)
    record = TaskRecord(directory, task)
    explanations = {
        "own": remote.explain(example.question, **options),
        "proxy": proxy.explain(example.question, answer=prediction.answer, **options),
    }
    scores = {name: [s.score for s in result.sources] for name, result in explanations.items()}
    scores["random"] = (
        np.random.default_rng(int(record.digest, 16)).random(task.num_sources).tolist()
    )
    rankings = {
        name: np.argsort(np.negative(values), kind="stable") for name, values in scores.items()
    }
    return {
        name: record.get_log_prob(()) - record.get_log_prob(ranking[:TOP_COUNT].tolist())
        for name, ranking in rankings.items()
    }


@click.command(help=__doc__)
@click.argument("data_path", metavar="DATA", type=Path)
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--proxy", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--limit", default=20, help="Number of answered questions with ten documents.")
@click.option("--max-answer-tokens", default=64, show_default=True)
@click.option("--records", type=Path, default=RECORDS_DIRECTORY, show_default=True)
def main(
    data_path: Path, model: str, proxy: str, limit: int, max_answer_tokens: int, records: Path
) -> None:
    examples = [e for e in read_dataset(data_path).examples if len(e.documents or ()) == 10]
    tokenizer, directory = hf.AutoTokenizer.from_pretrained(model), records / Path(model).name
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock_model = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(device)
    results, unanswered_count = [], 0
    with local(model, max_answer_tokens=max_answer_tokens) as remote, local(proxy) as proxy_client:
        fingerprints = [client.describe().fingerprint for client in (remote, proxy_client)]
        for example in examples:
            task = StockTask(stock_model, tokenizer, example.question, example.load_context())
            inputs = json.dumps([FORMAT_VERSION, fingerprints, task.question, task.context])
            path = directory / "proxy" / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.json"
            if not path.exists():
                drops = measure_drops(example, task, remote, proxy_client, directory)
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(path) as temporary_path:
                    temporary_path.write_text(
                        json.dumps({"format": FORMAT_VERSION, "drops": drops})
                    )
            if (drops := json.loads(path.read_text())["drops"]) is None:
                unanswered_count += 1
                continue
            results.append(drops)
            click.echo(f"{len(results)} of {limit}: {drops}", err=True)
            if len(results) == limit:
                break
    if not results:
        raise click.ClickException(f"{model} answered no question; raise --max-answer-tokens")
    labels = {"proxy": "Top-3 drop, proxy's ranking", "random": "Top-3 drop, random ranking"}
    actual = [{label: drops[name] for name, label in labels.items()} for drops in results]
    own = [dict.fromkeys(labels.values(), drops["own"]) for drops in results]
    print_table(compare_metrics(actual, own, "The model's own ranking"))
    click.echo(f"{len(results)} questions; {unanswered_count} more had no complete answer.")


if __name__ == "__main__":
    main()
