"""Serves a Neural Programmer checkpoint, with the answer and its eight selections as targets."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from askwhy.errors import InvalidInput
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.types_pb2 import CHOICE_KIND_COLUMN, CHOICE_KIND_OPERATOR, CONTEXT_KIND_TABLE
from askwhy_server.context.base import BaseContext
from askwhy_server.context.tables import ParsedTable
from askwhy_server.datasets.metrics.denotations import (
    compute_denotation_accuracy,
    format_items,
    parse_items,
)
from askwhy_server.inference.adapters.base import (
    INVALID_TARGET,
    Adapter,
    TokenizedQuery,
    build_token_features,
    to_tensors,
)
from askwhy_server.inference.backends.base import Backend
from askwhy_server.inference.backends.devices import SMALL_NETWORK_LIMITS
from askwhy_server.inference.batch import Array, Operation, Row, split_rows
from askwhy_server.reference_models.neural_programmer import decoding, encoding, network, validation
from askwhy_server.reference_models.neural_programmer.decoding import SelectionLogProbs
from askwhy_server.reference_models.neural_programmer.matching import MAX_PIVOTS, find_mentions
from askwhy_server.reference_models.neural_programmer.operators import (
    COMPARISONS,
    NUM_STEPS,
    Operator,
    Program,
    Step,
    execute_program,
)
from askwhy_server.reference_models.neural_programmer.search import Edge, search_programs
from askwhy_server.reference_models.neural_programmer.table import IndexedTable
from askwhy_server.storage.checkpoint import Checkpoint
from askwhy_server.training.weights import load_weights

VERSION = 2
"""Increment it with any change to the parsing of cells or questions, or to an operator."""
_NO_PROGRAM_MESSAGE = (
    "no program of four steps gives that answer; give a count of rows, or cells of one column "
    "with ' | ' between them"
)


def create_adapter(checkpoint: Checkpoint) -> Adapter[Any]:
    return ProgrammerAdapter(checkpoint)


class _PreprocessedTable(NamedTuple):
    table: IndexedTable
    arrays: dict[str, Array]
    nbytes: int


class ProgrammerAdapter(Adapter[_PreprocessedTable]):
    kinds = (CONTEXT_KIND_TABLE,)
    baseline = "a zero vector"
    cpu_limits = SMALL_NETWORK_LIMITS  # Per-call overhead equals several integration steps.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.parse_config(network.ModelConfig)
        self._encoder = encoding.Encoder(self._config.words)

    def load_network(self) -> network.NeuralProgrammer:
        return load_weights(self._checkpoint, network.NeuralProgrammer(self._config))

    def get_identity(self) -> object:
        return [self._checkpoint.network, VERSION, self._checkpoint.config]

    def preprocess_context(self, context: BaseContext[ParsedTable]) -> _PreprocessedTable:
        table = IndexedTable(context.decode())
        return _PreprocessedTable(table, self._encoder.encode_table(table), table.nbytes)

    def tokenize_question(self, question: str, context: _PreprocessedTable) -> TokenizedQuery:
        return _TableQuery(question, context, self._encoder)

    def predict(
        self, backend: Backend, batch: network.ProgrammerBatch
    ) -> list[tuple[SelectionLogProbs, bool]]:
        """Return each row's log probabilities, and whether the row is the baseline input."""
        rows = split_rows(backend.run(network.NeuralProgrammer.compute_selections, batch))
        is_baseline = (batch.alphas[:, 0] == 0).tolist()
        return list(zip(map(SelectionLogProbs._make, rows), is_baseline, strict=True))

    def save(self, directory: Path) -> None:
        self._checkpoint.write_config(directory)


class _TableQuery(TokenizedQuery):
    def __init__(
        self, question: str, context: _PreprocessedTable, encoder: encoding.Encoder
    ) -> None:
        self._question, self._table = question, context.table
        self._mentions = mentions = find_mentions(question, context.table)
        self._edges_by_answer: dict[str, list[Edge]] = {}
        names = [] if question.strip() else context.table.source.columns
        arrays = encoder.encode_question(mentions, interpolate_names=bool(names))
        self._inputs = network.build_inputs(context.arrays | arrays)
        cell_words, name_words = map(self._format_terms, (mentions.cell_terms, mentions.name_terms))
        meanings = {
            "tm": cell_words and f"words found in cells: {cell_words}",
            "cm": name_words and f"words found in column names: {name_words}",
            encoding.TM_TOKEN: "a token added since the question mentions a cell",
            encoding.CM_TOKEN: "a token added since the question names a column",
        }

        def build_feature(kind: pb.FeatureKind.ValueType, label: str) -> pb.Feature:
            return pb.Feature(kind=kind, label=label, meaning=meanings[label])

        priors, markers = filter(meanings.get, ("tm", "cm")), encoding.get_marker_tokens(mentions)
        self.features = [
            *(build_feature(pb.FEATURE_KIND_PRIOR, label) for label in priors),
            *build_token_features([(term.start, term.end) for term in mentions.terms]),
            *(build_feature(pb.FEATURE_KIND_MARKER, label) for label in markers),
            *(pb.Feature(kind=pb.FEATURE_KIND_COLUMN_NAME, label=name) for name in names),
        ]
        alpha_count = encoding.NUM_PRIORS + len(arrays["words"]) + len(names)
        # Batches are sized by the mask's length, and a column takes as much memory as a token.
        self._attribution_mask = np.arange(max(alpha_count, len(self._table.columns))) < alpha_count
        self._attribution_mask[:3] = bool(cell_words), bool(name_words), bool(mentions.terms)

    def build_prediction_rows(self, answer: str | None) -> list[Row]:
        if answer is not None:  # Search here: `decode_prediction` runs on the server's event loop.
            edges = search_programs(self._table, self._mentions, parse_items(answer))
            self._edges_by_answer[answer] = edges
        return [Row(Operation.PREDICT, self._inputs, self._attribution_mask)]

    def decode_prediction(self, answer: str | None, outputs: Sequence[Any]) -> pb.Prediction:
        ((log_probs, is_baseline),) = outputs
        mentions = find_mentions("", self._table) if is_baseline else self._mentions
        program = decoding.decode_greedy_program(log_probs)
        items = execute_program(program, self._table, mentions)
        if answer is not None and not compute_denotation_accuracy(format_items(items), [answer]):
            if not self._edges_by_answer[answer]:  # Probability 0. Only its gradient is an error.
                return pb.Prediction(answer=answer, no_answer=not answer)
            program = decoding.decode_best_path(log_probs, self._edges_by_answer[answer])
            items = execute_program(program, self._table, self._mentions)
        if mentions.terms:
            validation.check_ambiguous_columns(program, self._table, self._question, items)
            validation.check_serial_dates(program, self._table, mentions)
        effect_mask = decoding.compute_effect_mask(program)
        steps = enumerate(program)
        step_log_probs = np.array([log_probs.get_step_log_probs(*step) for step in steps])
        return pb.Prediction(
            answer=format_items(items),
            no_answer=not items,
            probability=math.exp(step_log_probs[effect_mask].sum()),
            target=pb.Target(ids=[selection for step in program for selection in step]),
            choices=self._build_choices(program, np.exp(step_log_probs), effect_mask),
        )

    def build_gradient_row(self, target: Sequence[int]) -> Row:
        if not target:
            raise InvalidInput(_NO_PROGRAM_MESSAGE)
        ids = np.array(target, np.int64)
        id_limits = (len(Operator), len(self._table.columns), MAX_PIVOTS) * NUM_STEPS
        if len(ids) != len(id_limits) or ((ids < 0) | (ids >= id_limits)).any():
            raise InvalidInput(INVALID_TARGET)
        steps = ids.reshape(NUM_STEPS, -1).tolist()
        program = [Step(Operator(operator), column, pivot) for operator, column, pivot in steps]
        effect_mask = decoding.compute_effect_mask(program).ravel().astype(np.float32)
        program_target = network.ProgramTarget(*to_tensors(ids, effect_mask))
        return Row(Operation.GRADIENT, self._inputs, self._attribution_mask, target=program_target)

    def _build_choices(
        self, program: Program, probabilities: Array, effect_mask: Array
    ) -> Iterator[pb.Choice]:
        """Yield each step's operator and then its column. The arrays are [step, 3]."""
        for index, (operator, column, pivot) in enumerate(program):
            pivots = self._mentions.pivots if operator in COMPARISONS else []
            yield pb.Choice(
                name=f"operator {index + 1}",
                kind=CHOICE_KIND_OPERATOR,
                value=operator.name.lower(),
                detail=self._format_terms([pivots[pivot : pivot + 1]]),
                probability=probabilities[index, 0],
                affects_answer=bool(effect_mask[index, 0]),
            )
            yield pb.Choice(
                name=f"column {index + 1}",
                kind=CHOICE_KIND_COLUMN,
                value=self._table.columns[column].name,
                probability=probabilities[index, 1],
                affects_answer=bool(effect_mask[index, 1]),
            )

    def _format_terms(self, index_groups: Iterable[Iterable[int]]) -> str:
        """Join the distinct texts of the question's terms at these indices, in question order."""
        terms = (self._mentions.terms[index] for index in sorted(set().union(*index_groups)))
        return ", ".join(dict.fromkeys(self._question[term.start : term.end] for term in terms))
