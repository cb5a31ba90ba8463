"""QANet's training settings, presets and task."""

import copy
import math
from collections.abc import Mapping, Sequence
from itertools import batched, starmap
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import xxhash
from msgspec import convert, field, structs
from torch import Tensor, nn

from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import Context
from askwhy_server.datasets import METRICS, compute_exact_match
from askwhy_server.inference.adapters.spans import gather_span_log_probs
from askwhy_server.inference.backends.torch_backend import TorchBackend
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.reference_models.qanet.adapter import QANetAdapter, QANetGraphs
from askwhy_server.reference_models.qanet.batches import BatchBuilder, TrainingBatch
from askwhy_server.reference_models.qanet.config import CheckpointConfig, ModelConfig
from askwhy_server.reference_models.qanet.corpus import Corpus, group_by_passage, read_examples
from askwhy_server.reference_models.qanet.optimizer import MuonAndAdamW
from askwhy_server.reference_models.qanet.vectors import build_word_vectors
from askwhy_server.reference_models.qanet.words import Vocabulary
from askwhy_server.reference_models.ranges import (
    Fraction,
    NonNegativeInt,
    PositiveFraction,
    PositiveInt,
)
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.holdout import split_by_context
from askwhy_server.training.settings import serialize_settings
from askwhy_server.training.task import TrainingJob, TrainingTask

MAX_CHUNK_TOKENS = 400
_SHORT_EPOCH_TOKEN_RANGE = 50, 100
_WARMUP_STEPS = 1_000
# Output layers and depthwise kernels have a dimension below this, and gain nothing from Muon.
_MIN_MUON_SIZE = 9
_MAX_DEV_PASSAGES = 300
_MAX_INTERIM_DEV_PASSAGES = 200
_EVALUATION_BATCH_SIZE = 64


class Settings(ModelConfig, frozen=True):
    """The model configuration and the training schedule. The defaults are the published ones."""

    vectors_path: Path | None = field(default=None, name="vectors")
    """A GloVe text file, optionally gzipped. By default, words get random vectors."""
    unseen_words: NonNegativeInt = 100_000
    """The number of leading words in that file to keep even if the training data lacks them."""
    epochs: PositiveInt = 22
    short_epochs: NonNegativeInt = 0
    """Additional initial epochs, on only the sentences around each answer."""
    negative_fraction: Fraction = field(default=0.05, name="strays")
    """The fraction of questions that are also paired with another question's passage chunk."""
    batch_size: PositiveInt = field(default=32, name="batch")
    learning_rate: PositiveFraction = field(default=0.001, name="rate")
    use_muon: bool = field(default=False, name="muon")
    """Use Muon with linear decay to zero, instead of the paper's Adam at a constant rate."""
    weight_decay: Fraction = 3e-7
    ema_decay: Fraction = field(default=0.9999, name="average")


PRESETS = {
    "published": Settings(),
    "small": Settings(
        hidden_size=96,
        head_count=1,
        character_size=16,
        character_filters=48,
        embedding_convolutions=2,
        embedding_kernel_size=5,
        block_count=1,
        dropout=0,
        character_dropout=0,
        layer_dropout=0,
        position_scale=0.2,
        use_match_features=True,
        attention_range=16,
        trainable_words=1_000,
        use_gelu=True,
        epochs=4,
        short_epochs=2,
        batch_size=64,
        learning_rate=0.004,
        use_muon=True,
        weight_decay=0.1,
        ema_decay=0.999,
    ),
}


class QANetTask(TrainingTask):
    """Maximizes the log likelihood of the gold answer's start and end tokens."""

    network: QANetGraphs
    config: CheckpointConfig
    max_gradient_norm = 5.0
    use_cpu_bfloat16 = True

    def __init__(self, job: TrainingJob, settings: Settings) -> None:
        super().__init__()
        self._job, self._settings, self.ema_decay = job, settings, settings.ema_decay
        train, data_digest = read_examples(job.data_path, check_spans=True)
        if job.dev_path:
            dev, _ = read_examples(job.dev_path, check_spans=False)
        else:
            digests = [xxhash.xxh3_64_hexdigest((row.passage or "").encode()) for row in train]
            train, dev = split_by_context(train, digests, "passage", _MAX_DEV_PASSAGES)
        self._dev_passages = list(group_by_passage(dev).items())
        corpus = Corpus.from_examples(train, data_digest, job.output_directory / "cache")
        self._initialize_network(corpus, not all(example.answers for example in train))
        self._batch_builder = BatchBuilder(
            corpus, Vocabulary(self.config.words), settings.batch_size, settings.negative_fraction
        )
        self.step_count = (
            settings.short_epochs + settings.epochs
        ) * self._batch_builder.batch_count
        job.log(f"Training on {len(train):,} questions and scoring on {len(dev):,}")

    def _initialize_network(self, corpus: Corpus, may_abstain: bool) -> None:
        job, settings = self._job, self._settings
        if job.initial_checkpoint:
            initial = job.initial_checkpoint.parse_config(CheckpointConfig)
            values = structs.asdict(settings)
            dropouts = {name: value for name, value in values.items() if name.endswith("dropout")}
            model = structs.replace(initial.model, **dropouts)
            self.config = structs.replace(initial, model=model, may_abstain=may_abstain)
            self.network = QANetGraphs(self.config)
            job.log(
                "The architecture, vocabulary and vectors are those of "
                f"{job.initial_checkpoint.directory}"
            )
        else:
            words, vectors = build_word_vectors(
                corpus.word_counts, settings.vectors_path, settings.unseen_words, job.seed
            )
            model = convert(serialize_settings(settings), ModelConfig)
            self.config = CheckpointConfig(model, words, vectors.shape[1], may_abstain)
            self.network = QANetGraphs(self.config)
            self.network.embedding.vectors[1:] = torch.from_numpy(vectors)
            if not settings.vectors_path:
                job.log("Word vectors are random; --set vectors=GLOVE.txt gives a better model")

    def sample_batches(self, epoch: int, rng: np.random.Generator) -> Sequence[Any]:
        limits = np.geomspace(*_SHORT_EPOCH_TOKEN_RANGE, self._settings.short_epochs)
        max_tokens = round(limits[epoch]) if epoch < len(limits) else MAX_CHUNK_TOKENS
        return self._batch_builder.sample_batches(max_tokens, rng)

    def load_batch(self, keys: Sequence[Any], step: int, rng: np.random.Generator) -> TrainingBatch:
        return self._batch_builder.collate_batch(np.asarray(keys))

    def forward(self, batch: TrainingBatch, step: int) -> Mapping[str, Tensor]:
        network = self.network
        embeddings = network.embedding(*(tensor[None] for tensor in batch.words))[0]
        passages, questions = network.encode_indexed(embeddings, batch.passages, batch.questions)
        log_probs = network.predict_span(passages.select_rows(batch.passage_indices), questions)
        return {"loss": -gather_span_log_probs(batch.spans, *log_probs).mean()}

    def create_optimizer(self) -> torch.optim.Optimizer:
        parameters, modules = list(self.network.parameters()), self.network.modules()
        learning_rate, weight_decay = self._settings.learning_rate, self._settings.weight_decay
        if not self._settings.use_muon:
            return torch.optim.Adam(parameters, learning_rate, (0.8, 0.999), 1e-7, weight_decay)
        weights = (module.weight for module in modules if isinstance(module, nn.Linear | nn.Conv2d))
        matrices = [weight for weight in weights if min(weight.flatten(1).shape) >= _MIN_MUON_SIZE]
        others = [parameter for parameter in parameters if parameter not in set(matrices)]
        return MuonAndAdamW(matrices, others, learning_rate, weight_decay)

    def compute_lr_multiplier(self, step: int) -> float:
        if self._settings.use_muon:
            return min((step + 1) / (0.02 * self.step_count), 1, 1.2 * (1 - step / self.step_count))
        return min(1, math.log(step + 2) / math.log(_WARMUP_STEPS))

    def compute_dev_metrics(self, final: bool) -> Mapping[str, float]:
        """Compute F1 and exact match through the adapter, so that they match served results."""
        adapter = QANetAdapter(
            Checkpoint(self._job.output_directory, "qanet", serialize_settings(self.config))
        )
        backend = TorchBackend(copy.deepcopy(self.network), self._job.device)
        runner, results = ModelRunner("qanet", adapter, backend), []
        stride = 1 if final else math.ceil(len(self._dev_passages) / _MAX_INTERIM_DEV_PASSAGES)
        for passage, examples in self._dev_passages[::stride]:
            for batch in batched(examples, _EVALUATION_BATCH_SIZE):
                queries = [Query(question=example.question) for example in batch]
                predictions = runner.predict_sync(Context(passage=passage), queries)
                for prediction, example in zip(predictions, batch, strict=True):
                    results.append((prediction.answer, example.answers or ()))
        metrics = {"F1": METRICS["f1"].score, "EM": compute_exact_match}
        return {name: 100 * fmean(starmap(metric, results)) for name, metric in metrics.items()}


create_task = QANetTask
"""The entry point that `train_network` calls with a job and settings."""
