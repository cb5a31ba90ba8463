"""Presets and the training task: behavioral cloning of the expert layouts, then REINFORCE."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from askwhy.errors import InvalidInput
from askwhy_server.reference_models.dmn import dataset
from askwhy_server.reference_models.dmn.config import Architecture, ModelConfig, get_metric
from askwhy_server.reference_models.dmn.evaluation import evaluate_samples, group_scores
from askwhy_server.reference_models.dmn.layouts import NULL_MODULE
from askwhy_server.reference_models.dmn.network import ModularNetwork
from askwhy_server.reference_models.ranges import (
    Fraction,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
)
from askwhy_server.reference_models.vision.backbone import Backbone
from askwhy_server.reference_models.vision.features import cache_features, check_images
from askwhy_server.reference_models.vision.image_resize import ImageResize
from askwhy_server.reference_models.vision.questions import filter_answerable, split_by_image
from askwhy_server.reference_models.vocabulary import AnswerClasses, Vocabulary
from askwhy_server.training.task import TrainingJob, TrainingTask, compute_warmup_cosine
from askwhy_server.training.weights import load_weights

_INTERIM_SAMPLE_COUNT = 2_000
_BASELINE_DECAY = 0.99
# For each curriculum stage: the maximum layout length, and the fraction of the curriculum's steps.
_CURRICULUM_STAGES = ((2, 0.35), (4, 0.65))


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(Architecture):
    """Field names are released as `--set` names and training.json keys."""

    backbone: str = ""
    """A pretrained ResNet, which stays frozen. If empty, a stem is trained on the pixels."""
    stages: PositiveInt = 4
    """The number of the backbone's stages to use."""
    answers: PositiveInt = 3_000
    """The maximum number of answer classes."""
    steps: PositiveInt = 10_000
    reinforce: Annotated[float, Meta(ge=0, le=1)] = 0.1
    """The fraction of the steps, at the end, that sample layouts. 1 disables cloning."""
    curriculum_steps: NonNegativeInt = 1_200
    """The initial steps that train only on short layouts, capped at half of the cloning steps."""
    batch: PositiveInt = 96
    """The batch size."""
    questions_per_image: PositiveInt = 12
    rate: PositiveFraction = 0.003
    """The peak learning rate for cloning."""
    reinforce_rate: PositiveFraction = 0.0002
    decay: bool = True
    """True gives each phase a warmup and a cosine decay. False keeps its learning rate constant."""
    weight_decay: Fraction = 0.02
    sparsity: Fraction = 0.001
    """The L1 penalty on word attention in the second half of training, to drop irrelevant words."""
    entropy: Fraction = 0.005
    """The weight of REINFORCE's entropy bonus."""
    clip: Annotated[float, Meta(gt=0)] = 2.0
    """The maximum gradient norm."""

    @property
    def cloning_steps(self) -> int:
        return round(self.steps * (1 - self.reinforce))


_PUBLISHED = TrainingConfig(
    word_width=300,
    lstm_width=512,
    lstm_layers=2,
    module_width=250,
    image_width=480,
    image_height=320,
    backbone="microsoft/resnet-152",
    steps=130_000,
    reinforce=8 / 13,
    curriculum_steps=0,
    batch=64,
    questions_per_image=1,
    rate=0.001,
    reinforce_rate=0.0001,
    decay=False,
    weight_decay=5e-6,
    clip=10,
)
_PUBLISHED_VQA = replace(
    _PUBLISHED,
    lstm_width=1000,
    module_width=1024,
    dropout=0.5,
    image_width=448,
    image_height=448,
    steps=160_000,
    reinforce=0.5,
)
PRESETS = {"small": TrainingConfig(), "published": _PUBLISHED, "published-vqa": _PUBLISHED_VQA}


def create_task(job: TrainingJob, settings: TrainingConfig) -> TrainingTask:
    return ModularTask(job, settings)


class ModularTask(TrainingTask):
    network: ModularNetwork
    config: ModelConfig
    use_cpu_bfloat16 = True

    def __init__(self, job: TrainingJob, settings: TrainingConfig) -> None:
        super().__init__()
        self._settings, self.max_gradient_norm, self.step_count = (
            settings,
            settings.clip,
            settings.steps,
        )
        self._curriculum_steps = min(settings.curriculum_steps, settings.cloning_steps // 2)
        self._is_fine_tuning = job.initial_checkpoint is not None
        self.baseline = nn.Buffer(torch.tensor(0.5))
        """REINFORCE's baseline: an exponential moving average of the answer loss."""
        train, style, unlabeled_count = dataset.read_samples(job.data_path)
        dev, _, dev_unlabeled_count = (
            dataset.read_samples(job.dev_path) if job.dev_path else ([], style, 0)
        )
        architecture: Architecture = settings
        backbone = None
        if job.initial_checkpoint:
            architecture = self.config = job.initial_checkpoint.parse_config(ModelConfig)
            _check_ablations(settings, self.config)
            self.network = load_weights(job.initial_checkpoint, ModularNetwork(self.config))
            backbone = self.network.backbone
            job.log(
                "Using the architecture, dropout and vocabularies of "
                f"{job.initial_checkpoint.directory}"
            )
        elif settings.backbone and not settings.question_only:
            backbone = Backbone.from_pretrained(settings.backbone, settings.stages)

        images = [sample.image for sample in (*train, *dev)]
        features = None
        if not architecture.question_only:
            resize = ImageResize(architecture.image_width, architecture.image_height)
            encoder = backbone or nn.Identity()
            features = cache_features(images, resize, encoder, job.device, job.log)
        if not dev:
            digests = features.digests if features else check_images(images, job.log)
            train, dev = split_by_image(train, digests)

        if not job.initial_checkpoint:
            _check_layout_lengths(settings, train)
            words = (word for sample in train for word in sample.question.split())
            answers = (answer for sample in train for answer in sample.answers)
            self.config = ModelConfig(
                **{field.name: getattr(settings, field.name) for field in fields(Architecture)},
                words=Vocabulary.from_questions(words).words,
                answers=AnswerClasses.from_answers(
                    answers, get_metric(style), settings.answers
                ).answers,
                style=style,
                backbone=backbone.architecture if backbone else None,
            )
            torch.manual_seed(job.seed)  # Loading the backbone may have advanced the generator.
            self.network = ModularNetwork(self.config, backbone)
        self._collator, self._dev = dataset.Collator(self.config, features), dev
        classes = self.config.create_answer_classes()
        unlabeled_count += dev_unlabeled_count
        self._train = filter_answerable(job, train, classes, len(dev), unlabeled_count)

    def sample_batches(self, epoch: int, rng: np.random.Generator) -> Sequence[Sequence[Any]]:
        """Return an epoch's batches of sample indices. The first epochs are curriculum stages."""
        samples, settings = self._train, self._settings
        indices = list(range(len(samples)))
        batch_count = math.ceil(len(indices) / settings.batch)
        if self._curriculum_steps and epoch < len(_CURRICULUM_STAGES):
            max_length, fraction = _CURRICULUM_STAGES[epoch]
            indices = [i for i in indices if len(samples[i].expert_layout) <= max_length] or indices
            batch_count = math.ceil(fraction * self._curriculum_steps)
        batches: list[list[int]] = []
        while len(batches) < batch_count:
            order = dataset.shuffle_by_image(samples, indices, settings.questions_per_image, rng)
            chunks = np.array_split(order, math.ceil(len(indices) / settings.batch))
            batches += [chunk.tolist() for chunk in chunks]
        return batches[:batch_count]

    def load_batch(
        self, keys: Sequence[Any], step: int, rng: np.random.Generator
    ) -> dataset.SampleBatch:
        return self._collator.collate_samples([self._train[index] for index in keys], rng)

    def forward(self, batch: dataset.SampleBatch, step: int) -> Mapping[str, Tensor]:
        network, config = self.network, self.config
        question = network.encoder(batch.ids, batch.mask)
        if config.question_only:
            return {"loss": cross_entropy(network.compute_prior_logits(question), batch.labels)}
        is_late_phase = self._is_fine_tuning or 2 * step > self.step_count
        network.sight.whitening.frozen = is_late_phase
        if word_attention := network.decoder.read:
            # Frozen in the first stage, in which a single `find` module needs all the words.
            word_attention.requires_grad_(step >= _CURRICULUM_STAGES[0][1] * self._curriculum_steps)
        is_sampling = step >= self._settings.cloning_steps and not config.parser
        layouts = batch.layouts
        if is_sampling:
            layouts = network.decoder.generate_layouts(question, sample=True)
        images = network.sight(batch.images)
        decoded, output = network.execute_layouts(question, layouts, images, batch.image_indices)
        answer_losses = cross_entropy(output.logits, batch.labels, reduction="none")
        logits, answer_loss = decoded.logits.float(), answer_losses.mean()
        attention_norm = decoded.attention.sum(2)[layouts != NULL_MODULE].mean()
        loss = answer_loss + self._settings.sparsity * is_late_phase * attention_norm
        if is_sampling:
            loss = loss + self._compute_reinforce_loss(logits, layouts, answer_losses)
        elif not config.parser:
            nll_sum = cross_entropy(logits.mT, layouts, ignore_index=NULL_MODULE, reduction="sum")
            loss = loss + nll_sum / len(layouts)
        return {"loss": loss, "answer": answer_loss}

    def _compute_reinforce_loss(self, logits: Tensor, layouts: Tensor, losses: Tensor) -> Tensor:
        """Return the surrogate loss for the answers' `losses` [row], and update the baseline."""
        log_policy = self.network.decoder.compute_log_policy(logits, layouts)
        log_probs = log_policy.gather(2, layouts[..., None]).sum((1, 2))
        entropy = -(log_policy.exp() * log_policy).sum((1, 2))
        centered_losses = losses.detach() - self.baseline
        self.baseline.add_((1 - _BASELINE_DECAY) * centered_losses.mean())
        return (centered_losses * log_probs - self._settings.entropy * entropy).mean()

    def create_optimizer(self) -> torch.optim.Optimizer:
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0},
        ]
        rate, weight_decay = self._settings.rate, self._settings.weight_decay
        return torch.optim.AdamW(groups, rate, (0.9, 0.99), weight_decay=weight_decay, fused=True)

    def compute_lr_multiplier(self, step: int) -> float:
        """Return the learning rate multiplier at `step`. Each phase has its own schedule."""
        settings = self._settings
        peak, phase_steps = 1.0, settings.cloning_steps
        if step >= phase_steps:
            if phase_steps or self._is_fine_tuning:  # Only trained weights need the lower rate.
                peak = settings.reinforce_rate / settings.rate
            step, phase_steps = step - phase_steps, self.step_count - phase_steps
        return peak * compute_warmup_cosine(step, phase_steps, 0.01) if settings.decay else peak

    def compute_dev_metrics(self, final: bool) -> Mapping[str, float]:
        samples = self._dev if final else self._dev[:_INTERIM_SAMPLE_COUNT]
        scores = group_scores(evaluate_samples(self.network, self._collator, samples))
        return {name: 100 * fmean(values) for name, values in scores.items()}


def _check_ablations(settings: TrainingConfig, checkpoint_config: ModelConfig) -> None:
    """Reject an ablation that the checkpoint lacks, since it would be silently ignored."""
    for name in ("attention", "parser", "question_only"):
        default, stored = getattr(Architecture, name), getattr(checkpoint_config, name)
        if getattr(settings, name) not in (default, stored):
            raise InvalidInput(f"--set {name} cannot change a trained network; omit --from")


def _check_layout_lengths(settings: TrainingConfig, samples: Sequence[dataset.Sample]) -> None:
    longest = max(samples, key=lambda sample: len(sample.expert_layout))
    if settings.cloning_steps and (length := len(longest.expert_layout)) > settings.max_modules:
        problem = f"a question about {longest.image.name} needs {length} modules"
        raise InvalidInput(f"{problem}; use --set max_modules={length}")
