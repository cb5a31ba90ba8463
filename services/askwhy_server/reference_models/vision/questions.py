"""Reads, splits and filters the training questions of a visual network."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from askwhy.errors import InvalidInput
from askwhy_server.datasets import Metric, read_dataset
from askwhy_server.reference_models.vocabulary import AnswerClasses
from askwhy_server.training.holdout import split_by_context
from askwhy_server.training.task import TrainingJob

_MAX_DEV_IMAGES = 4_000
_MAX_REPORTED_ERRORS = 3


class ImageQuestion(NamedTuple):
    question: str
    image: Path
    answers: tuple[str, ...]


class _LabeledImage(Protocol):
    @property
    def image(self) -> Path: ...
    @property
    def answers(self) -> tuple[str, ...]: ...


def read_questions(path: Path) -> tuple[list[ImageQuestion], Metric, int]:
    """Return the labeled questions in `path`, their metric, and the number of unlabeled ones.

    An invalid row, or one without an image, raises `InvalidInput`.
    """
    dataset, questions = read_dataset(path), []
    if row_errors := dataset.problems:
        raise InvalidInput(
            f"{path} has {len(row_errors):,} unusable rows; repair or remove them: "
            + "; ".join(map(str, row_errors[:_MAX_REPORTED_ERRORS]))
        )
    for example in dataset.examples:
        if example.image is None:
            raise InvalidInput(
                f"{path}: question {example.id} has no image, which this network needs; "
                "train qanet on passages and neural-programmer on tables"
            )
        if (answers := example.answers) is not None:
            questions.append(ImageQuestion(example.question, example.image, answers or ("",)))
    if not questions:
        raise InvalidInput(
            f"{path} has no gold answers; add `answers`, or put VQA's annotations file beside it"
        )
    return questions, dataset.metric, len(dataset.examples) - len(questions)


def split_by_image[Q: _LabeledImage](
    questions: Sequence[Q], digests: Mapping[Path, str]
) -> tuple[list[Q], list[Q]]:
    """Split `questions` into training and development sets by the image content `digests`."""
    image_digests = [digests[question.image] for question in questions]
    return split_by_context(questions, image_digests, "image", _MAX_DEV_IMAGES)


def filter_answerable[Q: _LabeledImage](
    job: TrainingJob, train: Sequence[Q], classes: AnswerClasses, num_dev: int, num_unlabeled: int
) -> list[Q]:
    """Return the `train` questions with a gold answer in `classes`, and log the dataset's sizes.

    `num_dev` and `num_unlabeled` only appear in that message.
    """
    has_class = cache(lambda answer: classes.find_index(answer) is not None)
    answerable = [question for question in train if any(map(has_class, question.answers))]
    if not answerable:
        raise InvalidInput(f"no answer in {job.data_path} is a class of the model; omit --from")
    job.log(
        f"Training on {len(answerable):,} questions and scoring on {num_dev:,}. Left out: "
        f"{len(train) - len(answerable):,} with no answer among the {len(classes):,} classes, "
        f"and {num_unlabeled:,} with no gold answer"
    )
    return answerable
