"""Rule-based models with intermediate steps. Each feature adds a known weight to some logits."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from askwhy.v1 import model_pb2 as pb
from askwhy.v1 import types_pb2 as types
from askwhy_server.inference.adapters.base import (
    Adapter,
    TokenizedQuery,
    build_token_features,
    to_tensors,
)
from askwhy_server.inference.adapters.classification import ClassTarget
from askwhy_server.inference.batch import Operation, Row
from askwhy_server.inference.config import ModelSettings
from askwhy_server.inference.network import Network
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from askwhy_server.text.segmentation import find_word_spans

# [output, class]. Output 0 is the answer, and outputs 1 to 4 are the steps.
LOGITS_SHAPE = 5, 3
MEDALS_CSV = "Nation,Gold,Silver\nKell,9,1\nOrn,7,8\nVale,5,2\nIsk,3,3\nMoor,2,4\nTarn,1,5\n"


class LinearInputs(NamedTuple):
    weights: torch.Tensor
    """[row, feature * output * class]"""
    bias: torch.Tensor
    """[row, output * class]"""


class LinearNetwork(Network):
    def score_classes(self, batch):
        alphas, (weights, bias) = batch.alphas, batch.inputs
        logits = bias + (alphas[..., None] * weights.view(*alphas.shape, -1)).sum(1)
        return (logits.view(-1, *LOGITS_SHAPE).log_softmax(-1),)

    def compute_log_probs(self, batch):
        return self.score_classes(batch)[0].gather(2, batch.target.answer[..., None])[..., 0]


class LinearQuery(TokenizedQuery):
    """Subclasses add weights, and define `decode_classes` to return the answer and the steps."""

    def __init__(self, question):
        spans = find_word_spans(question)
        self.words = [question[start:end].lower() for start, end in spans]
        self.features = build_token_features(spans)
        self.sparse_weights = []
        """Tuples of a feature index, an output index, a class index and a weight."""
        self.bias = np.zeros(LOGITS_SHAPE, np.float32) + np.float32([1, 0, -9])

    def add_word_weight(self, word, output_index, class_index, weight=6):
        self.sparse_weights += [
            (feature_index, output_index, class_index, weight)
            for feature_index, question_word in enumerate(self.words)
            if question_word == word
        ]

    def build_row(self, operation, target=None):
        weights = np.zeros((max(1, len(self.features)), *LOGITS_SHAPE), np.float32)
        for *indices, weight in self.sparse_weights:
            weights[tuple(indices)] += weight
        inputs = LinearInputs(*to_tensors(weights.ravel(), self.bias.ravel()))
        return Row(operation, inputs, np.full(len(weights), bool(self.features)), target=target)

    def build_prediction_rows(self, answer):
        return [self.build_row(Operation.PREDICT)]

    def build_gradient_row(self, target):
        return self.build_row(Operation.GRADIENT, ClassTarget(torch.tensor(target)))

    def decode_prediction(self, answer, outputs):
        (log_probs,) = outputs
        class_indices = log_probs.argmax(1)
        answer_text, choices = self.decode_classes(class_indices, answer)
        probabilities = np.exp(log_probs[range(len(class_indices)), class_indices])
        for choice, probability in zip(choices, probabilities[1:], strict=True):
            choice.probability = probability
        target = pb.Target(ids=class_indices)
        return pb.Prediction(
            answer=answer_text, probability=probabilities[0], target=target, choices=choices
        )


class LinearAdapter(Adapter):
    baseline, accepts_probes = "nothing", False

    def predict(self, backend, batch):
        return list(backend.run(LinearNetwork.score_classes, batch)[0].numpy())

    def load_network(self):
        return LinearNetwork()

    def get_identity(self):
        return type(self).__name__


class ProgramQuery(LinearQuery):
    """Selects the first row by default, the maximum on "most", and the row count on "many".

    For an empty question, a column named "Year" makes the maximum the default.
    """

    def __init__(self, question, table):
        super().__init__(question)
        self.table = table
        self.column_indices = sorted(range(3), key=lambda index: table.columns[index])
        self.bias[[2, 4]] = [[0, 0, 1], [0, 1, 0]]
        for word, output_index in [("most", 0), ("most", 1), ("many", 3)]:
            self.add_word_weight(word, output_index, 1)
        if not question:
            self.features = [
                pb.Feature(kind=pb.FEATURE_KIND_COLUMN_NAME, label=name) for name in table.columns
            ]
            self.sparse_weights = [
                (index, 1, 1, 3) for index, name in enumerate(table.columns) if name == "Year"
            ]
            return
        self.add_word_weight("gold", 2, 0)
        self.features += [
            pb.Feature(kind=pb.FEATURE_KIND_MARKER, label="match", meaning="a cell"),
            pb.Feature(kind=pb.FEATURE_KIND_PRIOR, label="prior"),
        ]
        self.sparse_weights += [(-2, 3, 1, 0.5), (-1, 1, 1, 0.5)]

    def decode_classes(self, class_indices, answer):
        _, uses_max, key_class, uses_count, output_class = class_indices
        key_column, output_column = (
            self.column_indices[key_class],
            self.column_indices[output_class],
        )
        rows, column_names = self.table.rows, self.table.columns
        selected_row = max(rows, key=lambda row: row[key_column]) if uses_max else rows[0]
        operator_kind, column_kind = types.CHOICE_KIND_OPERATOR, types.CHOICE_KIND_COLUMN
        steps = [
            ("operator 1", operator_kind, "max" if uses_max else "first", not uses_count),
            ("column 1", column_kind, column_names[key_column], uses_max and not uses_count),
            ("operator 2", operator_kind, "count" if uses_count else "print", True),
            ("column 2", column_kind, column_names[output_column], not uses_count),
        ]
        return str(len(rows)) if uses_count else selected_row[output_column], [
            pb.Choice(name=name, kind=kind, value=value, affects_answer=bool(affects_answer))
            for name, kind, value, affects_answer in steps
        ]


class TableProgramAdapter(LinearAdapter):
    """Requires tables of three columns. Class i is the i-th column in alphabetical order."""

    kinds = (types.CONTEXT_KIND_TABLE,)

    def preprocess_context(self, context):
        return SimpleNamespace(table=context.decode(), nbytes=0)

    def tokenize_question(self, question, context):
        return ProgramQuery(question, context.table)


class LayoutQuery(LinearQuery):
    """Answers "yes" on "red" and selects the `or` module on "or", for any `attended_word`."""

    def __init__(self, question, attended_word):
        super().__init__(question)
        self.attended_word = attended_word
        self.add_word_weight("red", 0, 1)
        self.add_word_weight("ball", 0, 1, weight=1)
        self.add_word_weight("or", 3, 1)

    def decode_classes(self, class_indices, answer):
        if answer:
            class_indices[0] = answer == "yes"
        attention = [0.7 if word == self.attended_word else 0.05 for word in self.words]
        modules = [
            ("find", [], [1, 0, 0, 0, 0, 0]),
            ("find", [], [0, 0, 0, 0, 0, 1]),
            ("or" if class_indices[3] else "and", [0, 1], [1, 0, 0, 0, 0, 1]),
            ("exist", [2], None),
        ]
        return "yes" if class_indices[0] else "no", [
            pb.Choice(
                name=f"module {number}",
                kind=types.CHOICE_KIND_MODULE,
                value=module_name,
                affects_answer=True,
                inputs=input_indices,
                attention=attention,
                map=map_values and types.AttentionMap(height=2, width=3, values=map_values),
            )
            for number, (module_name, input_indices, map_values) in enumerate(modules, 1)
        ]


class FaithfulAttentionAdapter(LinearAdapter):
    """Attends to the word that determines its answer."""

    kinds, attended_word = (types.CONTEXT_KIND_IMAGE,), "red"

    def preprocess_context(self, context):
        return torch.zeros(1)

    def tokenize_question(self, question, context):
        return LayoutQuery(question, self.attended_word)


class UnfaithfulAttentionAdapter(FaithfulAttentionAdapter):
    """Attends to a word that has no effect on its answer."""

    attended_word = "there"


@contextmanager
def serve_adapter(adapter_class):
    """Serve an instance of `adapter_class` in this process, and yield the server's address."""
    settings = ServerSettings(model=ModelSettings(adapter_class.__name__), reveal_errors=True)
    with ExitStack() as stack:
        with mock.patch("askwhy_server.loading.loader.load_adapter", return_value=adapter_class()):
            server = stack.enter_context(serve_in_background(settings))
        yield server.address
