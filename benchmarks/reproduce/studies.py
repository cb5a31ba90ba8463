"""The results that paper A reports for its three networks, one for each context kind."""

from msgspec import Struct

from askwhy.v1.attack_pb2 import Phrase
from askwhy.v1.types_pb2 import (
    CONTEXT_KIND_DOCUMENTS,
    CONTEXT_KIND_IMAGE,
    CONTEXT_KIND_PASSAGE,
    CONTEXT_KIND_TABLE,
)
from askwhy_server.attack.perturbations.phrases import PREFIX, SUFFIX, format_phrase_label
from askwhy_server.attack.perturbations.row_order import ROW_ORDER
from askwhy_server.attack.perturbations.stop_words import STOP_WORDS


class PublishedAttack(Struct, frozen=True):
    """A published score, where each question counts with its lowest-scoring perturbation."""

    name: str
    attack_names: tuple[str, ...]
    score: float
    control_score: float | None = None
    edits: frozenset[str] | None = None
    """The labels of the perturbations that count. Default: all."""
    edited_only: bool = False
    """Whether to exclude the questions that the attack does not perturb."""


class Study(Struct, frozen=True):
    network: str
    data: str
    original_score: float
    attacks: list[PublishedAttack] = []
    phrases: list[PublishedAttack] = []
    curve: dict[int, float] = {}
    """The percentage of `original_score` that is retained, by vocabulary size."""
    differences: str = ""
    """How the paper's procedure differs from an audit's."""


def _build_phrase_attacks(scores: dict[str, float], suffix: bool = False) -> list[PublishedAttack]:
    names = ((SUFFIX if suffix else PREFIX).name,)
    labels = (format_phrase_label(Phrase(text=text, suffix=suffix)) for text in scores)
    return [
        PublishedAttack(label, names, score, edits=frozenset({label}))
        for label, score in zip(labels, scores.values(), strict=True)
    ]


def _combine_phrases(
    name: str, phrases: list[PublishedAttack], score: float, control_score: float | None = None
) -> PublishedAttack:
    attack_names = tuple(dict.fromkeys(phrase.attack_names[0] for phrase in phrases))
    edits = frozenset(phrase.name for phrase in phrases)
    return PublishedAttack(name, attack_names, score, control_score, edits)


def _normalize_curve(scores: dict[int, float], original_score: float) -> dict[int, float]:
    return {size: round(100 * score / original_score, 1) for size, score in scores.items()}


# Each phrase's score as a prefix and as a suffix.
_TABLE_PHRASE_SCORES = {
    "in not a lot of words": (20.6, 10.0),
    "if its all the same": (21.8, 18.7),
    "in not many words": (15.6, 11.2),
    "one way or another": (23.5, 20.0),
}
_TABLE_PHRASES = [
    *_build_phrase_attacks({text: pair[0] for text, pair in _TABLE_PHRASE_SCORES.items()}),
    *_build_phrase_attacks({text: pair[1] for text, pair in _TABLE_PHRASE_SCORES.items()}, True),
]
_IMAGE_PHRASES = _build_phrase_attacks(
    {"in not a lot of words": 35.5, "in not many words": 32.5, "what is the answer to": 31.7}
)
_TABLE_ATTACKS = [
    _combine_phrases("Four phrases at either end, worst of 8", _TABLE_PHRASES, 3.3, 27.1),
    _combine_phrases("The first two, worst of 4", _TABLE_PHRASES[:2] + _TABLE_PHRASES[4:6], 5.6),
    PublishedAttack("Stop words dropped", (STOP_WORDS.name,), 28.5),
    PublishedAttack("Rows reordered", (ROW_ORDER.name,), 23),
    PublishedAttack(
        "Rows reordered, order-free questions", (ROW_ORDER.name,), 23, edited_only=True
    ),
]

# The paper only plots its curves. The points are from the notebooks that its authors released.
STUDIES = {
    CONTEXT_KIND_TABLE: Study(
        "Neural Programmer",
        "the 2,831 development questions of WikiTableQuestions",
        33.5,
        _TABLE_ATTACKS,
        _TABLE_PHRASES,
        _normalize_curve({0: 205, 1: 313, 2: 420, 4: 464, 6: 512, 63: 836, 308: 929}, 947),
        "Its control for the four phrases is the worst of 4 tries, not 8. Its reordered tables "
        "also have other cells and answers. Its curve ranks words on the questions that it scores, "
        "and keeps a question's table matches and numbers when it deletes their words.",
    ),
    CONTEXT_KIND_IMAGE: Study(
        "Kazemi and Elqursh's network",
        "the validation questions of VQA 1.0",
        61.1,
        [_combine_phrases("Three prefixes, worst of 3", _IMAGE_PHRASES, 19, 46.9)],
        _IMAGE_PHRASES,
        _normalize_curve({0: 27.1, 1: 30.9, 5: 36.1, 50: 43.7, 304: 53.1, 1_270: 59.7}, 61.1),
        "Its curve ranks words on the questions that it scores. Its text gives the subject figure "
        "for right answers, and its code for all questions.",
    ),
    CONTEXT_KIND_PASSAGE: Study(
        "QANet",
        "SQuAD 1.1 with 1,000 published AddSent sentences",
        84.6,
        differences="The figures for published sentences need an audit of an AddSent file.",
    ),
}
STUDIES[CONTEXT_KIND_DOCUMENTS] = STUDIES[CONTEXT_KIND_PASSAGE]
DEFAULT_OPERATOR_RATE = 36.9
SUBJECT_UNCHANGED_RATE = 75.6
SENTENCE_SUCCESS_RATE, LACKING_FAILURE_RATE, OTHER_FAILURE_RATE = 50.8, 63.0, 40.0
