"""The network's configuration. Field names are released as `--set` names and network.json keys."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from askwhy_server.datasets import METRICS, Metric
from askwhy_server.reference_models.ranges import Fraction, LayerCount, LayerSize
from askwhy_server.reference_models.vocabulary import AnswerClasses, Vocabulary

EvenWidth = Annotated[LayerSize, Meta(multiple_of=2)]
ImageSize = Annotated[int, Meta(ge=24)]
"""A width or height in pixels, of at least two 12-pixel grid cells."""
QuestionStyle = Literal["clevr", "vqa"]

# CLEVR uses only US spellings, and an out-of-vocabulary word gives a confident, wrong answer.
_SPELLING_ALIASES = ("colour", "color"), ("grey", "gray")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The hyperparameters that determine the network's weight shapes and computation."""

    word_width: LayerSize = 48
    """The word embedding size."""
    lstm_width: EvenWidth = 128
    """The decoder's hidden size. Each direction of the encoder has half of it."""
    lstm_layers: LayerCount = 1
    module_width: EvenWidth = 48
    """The feature size of a grid cell."""
    max_modules: Annotated[int, Meta(ge=2, le=32)] = 12
    dropout: Fraction = 0.0
    image_width: ImageSize = 144
    image_height: ImageSize = 96
    attention: bool = True
    """False is the paper's Baseline I: uniform word attention, and no self-attention."""
    parser: bool = False
    """True is the paper's Baseline II: a rule-based parser replaces the layout policy."""
    question_only: bool = False
    """True predicts from the question alone, without modules, to measure dataset bias."""

    @property
    def attribute_size(self) -> int:
        """The size of a grid cell's attribute vector."""
        return 2 * self.module_width // 3


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Architecture):
    """The architecture and the vocabularies, as a checkpoint stores them."""

    words: list[str]
    answers: list[str]
    style: QuestionStyle = "clevr"
    """Selects the parser and the metric. "vqa" also adds a question-only prior to the logits."""
    backbone: dict[str, Any] | None = None
    """The architecture of a frozen ResNet, or None to train a convolutional stem on the pixels."""

    def create_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.words, _SPELLING_ALIASES if self.style == "clevr" else ())

    def create_answer_classes(self) -> AnswerClasses:
        return AnswerClasses(self.answers, get_metric(self.style))


def get_metric(style: QuestionStyle) -> Metric:
    return METRICS["accuracy" if style == "clevr" else "vqa"]
