"""Trains Neural Programmer from questions and answers, without program supervision."""

from collections.abc import Mapping, Sequence
from itertools import batched
from statistics import fmean
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from askwhy.errors import InvalidInput
from askwhy_server.datasets.metrics.denotations import format_items
from askwhy_server.inference.batch import Operation, Row, collate_rows, split_rows
from askwhy_server.reference_models.neural_programmer import decoding, encoding, network
from askwhy_server.reference_models.neural_programmer.likelihood import (
    GraphBatch,
    compute_likelihood,
)
from askwhy_server.reference_models.neural_programmer.operators import execute_program
from askwhy_server.reference_models.neural_programmer.soft_execution import (
    TableBatch,
    compute_soft_loss,
)
from askwhy_server.reference_models.neural_programmer.training_examples import (
    TrainingExample,
    build_vocabulary,
    load_examples,
)
from askwhy_server.reference_models.ranges import Fraction, LayerSize, PositiveFraction, PositiveInt
from askwhy_server.training.task import TrainingJob, TrainingTask, to_device

_Coefficient = Annotated[float, msgspec.Meta(ge=0, le=1000)]

_HOLDOUT_INTERVAL = 10  # Without a development set, every tenth table is held out.
_EVALUATION_BATCH_SIZE = 128
_BATCHES_PER_BUCKET = 8
_MAX_PADDED_CELLS = 2**21  # Bounds the memory of soft execution.
_POWER_WARMUP_FRACTION = 0.7  # The fraction of the run over which the power rises to 1.
# Added to the likelihood, so that answers with only improbable, spurious programs are ignored.
_LIKELIHOOD_FLOOR = 1e-6


class Settings(msgspec.Struct, frozen=True):
    """Training hyperparameters. The field names are the keys of `--set` and training.json."""

    width: LayerSize = 256
    steps: PositiveInt = 2_000
    batch: PositiveInt = 64
    rate: PositiveFraction = 0.002
    anneal: bool = True
    """Whether the learning rate has linear warmup and cosine decay."""
    weight_decay: _Coefficient = 0.1
    """Decoupled from the gradient, as in AdamW."""
    penalty: _Coefficient = 0.0
    """The coefficient of the paper's L2 penalty."""
    dropout: Fraction = 0.2
    word_dropout: Fraction = 0.1
    min_count: PositiveInt = 4
    """The number of tables that a word must occur with to enter the vocabulary."""
    soft_weight: _Coefficient = 0.3
    """The weight of the paper's loss on soft execution."""
    search_weight: _Coefficient = 1.0
    """The weight of the marginal likelihood of the programs that give the gold answer."""
    step_weight: PositiveFraction = 0.1
    """A factor per operator in that likelihood, since long programs are often spurious."""
    first_power: PositiveFraction = 0.3
    """The initial exponent of program probabilities, so that no program dominates too early."""

    def __post_init__(self) -> None:
        if not (self.soft_weight or self.search_weight):
            raise ValueError("soft_weight or search_weight must be above 0")


PRESETS = {
    "small": Settings(),
    "published": Settings(
        steps=100_000,
        batch=20,
        rate=0.001,
        anneal=False,
        weight_decay=0.0,
        penalty=1e-4,
        min_count=10,
        soft_weight=1.0,
        search_weight=0.0,
    ),
}


class _TrainingBatch(NamedTuple):
    inputs: network.ProgrammerBatch
    graphs: GraphBatch | None
    tables: TableBatch | None


def create_task(job: TrainingJob, settings: Settings) -> TrainingTask:
    """Load the data of `job`, search for its programs, and return the training task."""
    return _ProgrammerTask(job, settings)


class _ProgrammerTask(TrainingTask):
    network: network.NeuralProgrammer
    max_gradient_norm = 1.0
    ema_decay = 0.999
    use_cpu_bfloat16 = save_float16 = True

    def __init__(self, job: TrainingJob, settings: Settings) -> None:
        super().__init__()
        self._settings, self._device, self.step_count = settings, job.device, settings.steps
        job.log("Reading the tables")
        examples, self._dev_examples = _load_splits(job)
        if job.initial_checkpoint:
            self.config = job.initial_checkpoint.parse_config(network.ModelConfig)
        else:
            words = build_vocabulary(examples, settings.min_count)
            self.config = network.ModelConfig(settings.width, words)
        self.network = network.NeuralProgrammer(self.config, settings.dropout)
        job.log(f"Searching for the programs that answer {len(examples):,} questions")
        solved = [(example, *result) for example in examples if (result := example.find_programs())]
        if not solved:
            raise InvalidInput(
                f"{job.data_path}: no program gives any of the answers; each must be a count of "
                "rows, or cells of one column with ' | ' between them"
            )
        job.log(f"Training on the {len(solved):,} that have one")
        self._targets = [(example.table, example.mentions, answer) for example, answer, _ in solved]
        self._graphs = [graph for _, _, graph in solved]
        self._rows = self._encode_examples([example for example, _, _ in solved])
        self._dev_examples.sort(key=lambda example: len(example.mentions.terms))
        self._dev_rows = self._encode_examples(self._dev_examples)

    def _encode_examples(self, examples: Sequence[TrainingExample]) -> list[Row]:
        encoder, rows = encoding.Encoder(self.config.words), []
        tables = {example.table for example in examples}
        table_arrays = {table: encoder.encode_table(table) for table in tables}
        for example in examples:
            arrays = table_arrays[example.table] | encoder.encode_question(example.mentions)
            attribution_mask = np.ones(encoding.NUM_PRIORS + len(arrays["words"]), bool)
            rows.append(Row(Operation.PREDICT, network.build_inputs(arrays), attribution_mask))
        return rows

    def sample_batches(self, epoch: int, random: np.random.Generator) -> Sequence[Sequence[Any]]:
        """Shuffle the examples, and sort each bucket of batches by length to reduce padding."""
        batch_size, order = self._settings.batch, random.permutation(len(self._rows)).tolist()
        lengths = [row.token_count for row in self._rows]
        if self._settings.soft_weight:
            lengths = [len(table.rows) for table, _, _ in self._targets]
        batches: list[list[int]] = []
        for bucket in batched(order, batch_size * _BATCHES_PER_BUCKET):
            for keys in batched(sorted(bucket, key=lengths.__getitem__), batch_size):
                shape = np.max([self._targets[key][0].sort_keys.shape[1:] for key in keys], 0)
                max_size = (
                    _MAX_PADDED_CELLS // shape.prod() if self._settings.soft_weight else len(keys)
                )
                batches += map(list, batched(keys, max(1, max_size)))
        return [batches[index] for index in random.permutation(len(batches))]

    def load_batch(
        self, keys: Sequence[Any], step: int, random: np.random.Generator
    ) -> _TrainingBatch:
        settings, batch = self._settings, collate_rows([self._rows[key] for key in keys])
        for ids in (batch.inputs.words.numpy(), batch.inputs.names.numpy()):
            is_dropped = random.random(ids.shape) < settings.word_dropout
            ids[is_dropped & (ids >= encoding.FIRST_WORD_ID)] = encoding.UNKNOWN_ID
        graphs, targets = [self._graphs[key] for key in keys], [self._targets[key] for key in keys]
        graph_batch = GraphBatch.from_graphs(graphs) if settings.search_weight else None
        table_batch = TableBatch.from_examples(targets) if settings.soft_weight else None
        return _TrainingBatch(batch, graph_batch, table_batch)

    def forward(self, batch: _TrainingBatch, step: int) -> Mapping[str, Tensor]:
        settings, selections, losses = (
            self._settings,
            self.network.compute_selections(batch.inputs),
            [],
        )
        if batch.graphs:
            schedule = (0, _POWER_WARMUP_FRACTION), (settings.first_power, 1)
            power = float(np.interp(step / self.step_count, *schedule))
            likelihood = compute_likelihood(selections, batch.graphs, power, settings.step_weight)
            losses.append(-settings.search_weight / power * (likelihood + _LIKELIHOOD_FLOOR).log())
        if batch.tables:
            losses.append(settings.soft_weight * compute_soft_loss(selections, batch.tables))
        return {"loss": torch.stack(losses).sum(0).mean()}

    def create_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            self.network.parameters(),
            self._settings.rate,
            eps=1e-6,
            weight_decay=self._settings.penalty or self._settings.weight_decay,
            decoupled_weight_decay=not self._settings.penalty,
            fused=True,
        )

    def compute_lr_multiplier(self, step: int) -> float:
        return super().compute_lr_multiplier(step) if self._settings.anneal else 1.0

    def compute_dev_metrics(self, final: bool) -> Mapping[str, float]:
        outputs, scores = [], []
        for rows in batched(self._dev_rows, _EVALUATION_BATCH_SIZE):
            outputs += split_rows(
                self.network.compute_selections(to_device(collate_rows(rows), self._device))
            )
        for example, output in zip(self._dev_examples, outputs, strict=True):
            program = decoding.decode_greedy_program(decoding.SelectionLogProbs(*output))
            items = execute_program(program, example.table, example.mentions)
            scores.append(example.metric.score(format_items(items), example.gold_answers))
        return {"accuracy": 100 * fmean(scores)} if scores else {}


def _load_splits(job: TrainingJob) -> tuple[list[TrainingExample], list[TrainingExample]]:
    """Return the training and development examples."""
    examples = load_examples(job.data_path, job.log)
    if job.dev_path:
        return examples, load_examples(job.dev_path, job.log)
    tables = list(dict.fromkeys(example.table for example in examples))
    dev_tables = set(tables[_HOLDOUT_INTERVAL - 1 :: _HOLDOUT_INTERVAL])
    if not dev_tables:
        job.log(
            f"With under {_HOLDOUT_INTERVAL} tables none is held out; give --dev for an accuracy"
        )
    dev_examples = [example for example in examples if example.table in dev_tables]
    return [example for example in examples if example.table not in dev_tables], dev_examples
