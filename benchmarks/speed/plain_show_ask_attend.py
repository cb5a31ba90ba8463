"""Captum on Show-Ask-Attend's unoptimized forward pass, which runs the ResNet at every step.

As a script, it times askwhy against a faster baseline: Captum on precomputed image features.

python -m benchmarks.speed.plain_show_ask_attend DATA --model CHECKPOINT [--timed 40]
"""

from pathlib import Path

import click
import numpy as np
import torch
from captum.attr import LayerIntegratedGradients
from torch import Tensor

from askwhy.v1.types_pb2 import Context
from askwhy_server.reference_models.show_ask_attend.adapter import ShowAskAttendAdapter
from askwhy_server.reference_models.vocabulary import PAD_ID
from askwhy_server.storage.checkpoint import Checkpoint
from benchmarks.measurement import print_table, sample_examples, time_call
from benchmarks.speed.explainers import AskwhyExplainer
from benchmarks.speed.stock import CaptumResult, IntegrationRule


class CaptumReference:
    """The Captum reference for Show-Ask-Attend."""

    def __init__(self, adapter: ShowAskAttendAdapter, device: str) -> None:
        self.adapter, self.device = adapter, device
        self.graphs = adapter.load_network().to(device).eval().requires_grad_(False)
        self.captum = LayerIntegratedGradients(
            self._compute_probabilities, self.graphs.network.embedding
        )

    def explain(self, question: str, context: Context, rule: IntegrationRule) -> CaptumResult:
        ids = torch.from_numpy(self.adapter.vocabulary.encode(question))[None].to(self.device)
        image = self._load_image(context.image)
        probability, class_index = self._compute_probabilities(ids, image)[0].max(0)
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN LSTMs lack eval-mode gradients.
            scores = self.captum.attribute(ids, PAD_ID, int(class_index), image, **vars(rule))
        answer = self.adapter.config.answers[class_index]
        return CaptumResult(answer, probability.item(), np.array(scores[0].sum(-1).tolist()))

    def _load_image(self, data: bytes) -> Tensor:
        return torch.from_numpy(self.adapter.config.image_resize.decode_pixels(data))[None].to(
            self.device
        )

    def _compute_probabilities(self, ids: Tensor, image: Tensor) -> Tensor:
        grid = self.graphs.backbone(image) if self.graphs.backbone else None
        return self.graphs.network(ids, torch.ones_like(ids, dtype=torch.bool), grid).softmax(-1)


class CachedFeatures(CaptumReference):
    """Runs the ResNet once per image, and reuses its features for consecutive questions."""

    cached: tuple[bytes, Tensor] | None = None

    def _load_image(self, data: bytes) -> Tensor:
        if not self.cached or self.cached[0] != data:
            self.cached = data, self.graphs.backbone(super()._load_image(data))
        return self.cached[1]

    def _compute_probabilities(self, ids: Tensor, image: Tensor) -> Tensor:
        return self.graphs.network(ids, torch.ones_like(ids, dtype=torch.bool), image).softmax(-1)


@click.command(help=__doc__)
@click.argument("data", type=Path)
@click.option("--model", type=Path, required=True)
@click.option("--timed", "count", default=40, help="Questions to sample; one per image is timed.")
def main(data: Path, model: Path, count: int) -> None:
    sample = sample_examples(data, count, seed=0)
    warmup_example, *examples = {example.image: example for example in sample}.values()
    baseline = CachedFeatures(ShowAskAttendAdapter(Checkpoint.open(model)), "cpu")
    with AskwhyExplainer(str(model), "torch", "cpu").open() as explain_with_askwhy:
        explainers = (
            explain_with_askwhy,
            lambda example: baseline.explain(
                example.question, example.load_context(), IntegrationRule()
            ),
        )
        seconds = [
            [[time_call(explain, example)[0] for explain in explainers] for _ in range(2)]
            for example in (warmup_example, *examples)
        ]
    means = zip(("Uncached", "Cached"), 1000 * np.mean(seconds[1:], 0), strict=True)
    print_table(
        [
            {
                "Image": name,
                "askwhy": f"{askwhy_ms:.1f} ms",
                "Captum": f"{captum_ms:.1f} ms",
                "Ratio": f"{captum_ms / askwhy_ms:.1f}",
            }
            for name, (askwhy_ms, captum_ms) in means
        ]
    )


if __name__ == "__main__":
    main()
