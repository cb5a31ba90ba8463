"""Show-Ask-Attend's training settings, presets and task."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import batched
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct, convert, field
from msgspec.structs import replace
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from askwhy_server.datasets import METRICS, Metric
from askwhy_server.reference_models.ranges import (
    Fraction,
    LayerCount,
    LayerSize,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
)
from askwhy_server.reference_models.show_ask_attend.adapter import (
    CheckpointConfig,
    ShowAskAttendGraphs,
)
from askwhy_server.reference_models.show_ask_attend.network import ModelConfig
from askwhy_server.reference_models.vision.backbone import Backbone
from askwhy_server.reference_models.vision.features import cache_features, check_images
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.reference_models.vision.questions import (
    ImageQuestion,
    filter_answerable,
    read_questions,
    split_by_image,
)
from askwhy_server.reference_models.vocabulary import AnswerClasses, Vocabulary
from askwhy_server.training.settings import serialize_settings
from askwhy_server.training.task import TrainingJob, TrainingTask, to_device
from askwhy_server.training.weights import load_weights

_MAX_INTERIM_DEV_QUESTIONS = 1_000


class Settings(Struct, frozen=True):
    """The defaults are the published ones. `name=` pins a field's spelling in `--set`."""

    use_image: bool = field(default=True, name="image")
    """False trains the question-only baseline."""
    backbone: str = "microsoft/resnet-152"
    stage_count: int = field(default=4, name="stages")
    image_size: int = field(default=448, name="pixels")
    crop: float = 448 / 512
    embedding_size: LayerSize = field(default=300, name="embedding")
    lstm_size: LayerSize = field(default=1024, name="lstm")
    attention_size: LayerSize = field(default=512, name="attention")
    glimpses: LayerCount = 2
    classifier_size: LayerSize = field(default=1024, name="classifier")
    max_answers: PositiveInt = field(default=3000, name="answers")
    dropout: Fraction = 0.5
    grid_dropout: Fraction = 0.5
    batch_size: PositiveInt = field(default=128, name="batch")
    epochs: PositiveInt = 50
    learning_rate: PositiveFraction = field(default=0.001, name="rate")
    half_life: NonNegativeInt = 50_000
    """The learning rate's half-life in steps. 0 selects warmup and cosine decay instead."""


PRESETS = {
    "published": Settings(),
    "small": Settings(
        backbone="microsoft/resnet-18",
        image_size=224,
        crop=0,
        embedding_size=128,
        lstm_size=256,
        attention_size=128,
        classifier_size=512,
        max_answers=1000,
        dropout=0.3,
        grid_dropout=0,
        batch_size=64,
        epochs=20,
        learning_rate=0.003,
        half_life=0,
    ),
}


class TrainingBatch(NamedTuple):
    ids: Tensor
    mask: Tensor
    grid: Tensor | None
    targets: Tensor
    """[row, answer]: the fraction of the question's gold answers in each class."""


class ShowAskAttendTask(TrainingTask):
    """Minimizes the cross-entropy with the distribution of gold answers, on cached features."""

    network: ShowAskAttendGraphs
    config: CheckpointConfig
    use_cpu_bfloat16 = True

    def __init__(self, job: TrainingJob, settings: Settings) -> None:
        super().__init__()
        self._settings, self._device = settings, job.device
        train, metric, unlabeled_count = read_questions(job.data_path)
        dev, self._metric, dev_unlabeled = (
            read_questions(job.dev_path) if job.dev_path else ([], metric, 0)
        )
        backbone = None
        if job.initial_checkpoint:
            config = job.initial_checkpoint.parse_config(CheckpointConfig)
            dropouts = {"dropout": settings.dropout, "grid_dropout": settings.grid_dropout}
            self.config = replace(config, model=replace(config.model, **dropouts))
            self.network = load_weights(job.initial_checkpoint, ShowAskAttendGraphs(self.config))
            resize, backbone = config.image_resize, self.network.backbone
            job.log(
                "The backbone, sizes, words and answers are those of "
                f"{job.initial_checkpoint.directory}"
            )
        else:
            resize = ImageResize(settings.image_size, settings.image_size, settings.crop)
            if settings.use_image:
                backbone = Backbone.from_pretrained(settings.backbone, settings.stage_count)

        images, self._features = [question.image for question in (*train, *dev)], None
        if backbone:
            self._features = cache_features(images, resize, backbone, job.device, job.log)
        digests = self._features.digests if self._features else check_images(images, job.log)
        train, self._dev = (train, dev) if dev else split_by_image(train, digests)

        if not job.initial_checkpoint:
            self.config = _build_config(settings, train, metric, resize, backbone)
            torch.manual_seed(job.seed)  # Loading the backbone may have advanced the generator.
            self.network = ShowAskAttendGraphs(self.config, backbone)
        classes = AnswerClasses(self.config.answers, METRICS[self.config.metric])
        self._encode = cache(Vocabulary(self.config.words).encode)
        self._find_class = cache(classes.find_index)
        unlabeled_count += dev_unlabeled
        self._train = filter_answerable(job, train, classes, len(self._dev), unlabeled_count)
        self._batch_count = math.ceil(len(self._train) / settings.batch_size)
        self.step_count = settings.epochs * self._batch_count

    def sample_batches(self, epoch: int, rng: np.random.Generator) -> Sequence[Any]:
        return np.array_split(rng.permutation(len(self._train)), self._batch_count)

    def load_batch(self, keys: Sequence[Any], step: int, rng: np.random.Generator) -> TrainingBatch:
        return self._collate_batch([self._train[key] for key in keys])

    def forward(self, batch: TrainingBatch, step: int) -> Mapping[str, Tensor]:
        log_probs = self.network.network(batch.ids, batch.mask, batch.grid).float().log_softmax(-1)
        return {"loss": -(batch.targets * log_probs).sum(-1).mean()}

    def create_optimizer(self) -> torch.optim.Optimizer:
        parameters = self.network.network.parameters()
        return torch.optim.Adam(parameters, self._settings.learning_rate, fused=True)

    def compute_lr_multiplier(self, step: int) -> float:
        half_life = self._settings.half_life
        return math.pow(0.5, step / half_life) if half_life else super().compute_lr_multiplier(step)

    def compute_dev_metrics(self, final: bool) -> Mapping[str, float]:
        stride = 1 if final else math.ceil(len(self._dev) / _MAX_INTERIM_DEV_QUESTIONS)
        return {"accuracy": 100 * fmean(self.score_questions(self._dev[::stride]))}

    def score_questions(self, questions: Sequence[ImageQuestion]) -> Iterator[float]:
        """Yield a score from 0 to 1 for each of `questions`, whose images must be the job's."""
        for group in batched(questions, self._settings.batch_size):
            batch = to_device(self._collate_batch(group), self._device)
            logits = self.network.network(batch.ids, batch.mask, batch.grid)
            for question, class_index in zip(group, logits.argmax(-1).tolist(), strict=True):
                yield self._metric.score(self.config.answers[class_index], question.answers)

    def _collate_batch(self, questions: Sequence[ImageQuestion]) -> TrainingBatch:
        texts, images, answer_lists = zip(*questions, strict=True)
        sequences = [torch.from_numpy(self._encode(text)) for text in texts]
        ids = pad_sequence(sequences, batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([[len(tokens)] for tokens in sequences])
        targets = np.zeros((len(questions), len(self.config.answers)), np.float32)
        for row, answers in zip(targets, answer_lists, strict=True):
            for class_index in map(self._find_class, answers):
                if class_index is not None:
                    row[class_index] += 1 / len(answers)
        grid = self._features.read_grids(images) if self._features else None
        return TrainingBatch(ids, mask, grid, torch.from_numpy(targets))


def _build_config(
    settings: Settings,
    train: Sequence[ImageQuestion],
    metric: Metric,
    resize: ImageResize,
    backbone: Backbone | None,
) -> CheckpointConfig:
    vocabulary = Vocabulary.from_questions(example.question for example in train)
    gold_answers = (answer for example in train for answer in example.answers)
    answers = AnswerClasses.from_answers(gold_answers, metric, settings.max_answers).answers
    channels, architecture = (backbone.channels, backbone.architecture) if backbone else (0, None)
    data_sizes = {"words": len(vocabulary), "answers": len(answers), "channels": channels}
    model = convert(serialize_settings(settings) | data_sizes, ModelConfig)
    return CheckpointConfig(model, resize, architecture, metric.name, vocabulary.words, answers)


create_task = ShowAskAttendTask
"""The entry point that `train_network` calls with a job and settings."""
