"""Measures answer accuracy by question family, and agreement with the expert layouts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch

from askwhy_server.reference_models.dmn.config import get_metric
from askwhy_server.reference_models.dmn.dataset import Collator, Sample
from askwhy_server.reference_models.dmn.layouts import Layout, decode_layout
from askwhy_server.reference_models.dmn.network import ModularNetwork
from askwhy_server.training.task import to_device

_BATCH_SIZE = 128


class SampleResult(NamedTuple):
    sample: Sample
    score: float
    """The metric's score of the predicted answer, from 0 to 1."""
    layout: Layout
    """The executed layout. It is empty for a question-only network."""


@torch.no_grad()
def evaluate_samples(
    network: ModularNetwork, collator: Collator, samples: Sequence[Sample]
) -> Iterator[SampleResult]:
    """Yield a result for each sample. Layouts come from the policy or parser, never a program."""
    config, device = network.config, network.encoder.embedding.weight.device
    metric, rng = get_metric(config.style), np.random.default_rng(0)
    for chunk in batched(samples, _BATCH_SIZE):
        batch = to_device(collator.collate_samples(chunk, rng), device)
        question = network.encoder(batch.ids, batch.mask)
        if config.question_only:
            logits, layouts = network.compute_prior_logits(question), batch.layouts[:, :0]
        else:
            layouts = batch.layouts if config.parser else network.decoder.generate_layouts(question)
            images, image_indices = network.sight(batch.images), batch.image_indices
            logits = network.execute_layouts(question, layouts, images, image_indices)[1].logits
        answers = [config.answers[index] for index in logits.argmax(1).tolist()]
        for sample, answer, ids in zip(chunk, answers, layouts.tolist(), strict=True):
            yield SampleResult(sample, metric.score(answer, sample.answers), decode_layout(ids))


def group_scores(results: Iterable[SampleResult]) -> dict[str, list[float]]:
    """Group answer scores under "accuracy" and by family, and layout matches under "layout"."""
    scores: dict[str, list[float]] = defaultdict(list)
    family_scores: dict[str, list[float]] = defaultdict(list)
    for sample, score, layout in results:
        scores["accuracy"].append(score)
        family_scores[sample.family].append(score)
        if layout:
            scores["layout"].append(layout == sample.expert_layout)
    return scores | dict(sorted(family_scores.items()))
