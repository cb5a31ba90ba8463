"""Reads questions with their answers and expert layouts, and collates them into batches."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from askwhy.errors import InvalidInput
from askwhy_server.datasets.clevr import is_clevr, read_clevr_questions
from askwhy_server.datasets.compression import read_data_file
from askwhy_server.reference_models.dmn.config import ModelConfig, QuestionStyle
from askwhy_server.reference_models.dmn.experts import expert_layout
from askwhy_server.reference_models.dmn.layouts import Layout, encode_layout
from askwhy_server.reference_models.dmn.parser import clevr_layout, parse_layout, vqa_layout
from askwhy_server.reference_models.vision.features import CachedFeatures
from askwhy_server.reference_models.vision.questions import read_questions
from askwhy_server.reference_models.vocabulary import PAD_ID


class Sample(NamedTuple):
    question: str
    image: Path
    answers: tuple[str, ...]
    expert_layout: Layout
    """From the question's program, or from the parser if it has no program."""
    family: str
    """The CLEVR program family, or else the VQA answer type."""


class SampleBatch(NamedTuple):
    ids: Tensor
    """[row, token]"""
    mask: Tensor
    """[row, token]: false at padding."""
    layouts: Tensor
    """[row, step]: the expert layouts, or the parser's if `config.parser` is true."""
    labels: Tensor
    """[row]: the class of one gold answer, sampled uniformly."""
    images: Tensor | None
    """[image, height, width, channel]: the pixels or features of each distinct image."""
    image_indices: Tensor
    """[row]: the index of each row's image in `images`."""


def read_samples(path: Path) -> tuple[list[Sample], QuestionStyle, int]:
    """Return the labeled samples in `path`, their question style and the unlabeled count."""
    samples = []
    if not is_clevr(read_data_file(path)):
        labeled, _, unlabeled_count = read_questions(path)
        for text, image, answers in labeled:
            samples.append(Sample(text, image, answers, vqa_layout(text), _infer_type(answers)))
        return samples, "vqa", unlabeled_count
    records = read_clevr_questions(path)
    for number, record in enumerate(records, 1):
        if record.answer is None:
            continue
        text, answers = record.question, (record.answer,)
        try:
            layout = expert_layout(record.program) if record.program else clevr_layout(text)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: question {number}: {error}") from None
        family = record.family or _infer_type(answers)
        samples.append(Sample(text, record.image, answers, layout, family))
    if not samples:
        raise InvalidInput(f"{path} has no answers; use CLEVR's train or val split")
    return samples, "clevr", len(records) - len(samples)


def _infer_type(answers: Sequence[str]) -> str:
    """Return the VQA answer type of the most frequent answer: yes_no, number or other."""
    mode = max(answers, key=answers.count).lower()
    return "yes_no" if mode in ("yes", "no") else "number" if mode.isdecimal() else "other"


def shuffle_by_image(
    samples: Sequence[Sample], indices: Sequence[int], chunk_size: int, rng: np.random.Generator
) -> list[int]:
    """Shuffle `indices` in chunks of up to `chunk_size` `samples` that share an image.

    A batch then encodes each chunk's image once.
    """
    groups: dict[Path, list[int]] = defaultdict(list)
    for index in rng.permutation(indices).tolist():
        groups[samples[index].image].append(index)
    chunks = [chunk for group in groups.values() for chunk in batched(group, chunk_size)]
    return [index for chunk_index in rng.permutation(len(chunks)) for index in chunks[chunk_index]]


class Collator:
    """Converts samples to tensors, and reads only each batch's images from `features`."""

    def __init__(self, config: ModelConfig, features: CachedFeatures | None) -> None:
        self._config, self._features = config, features
        self._parse_layout = cache(parse_layout)
        self._find_class = cache(config.create_answer_classes().find_index)
        self._encode_layout = cache(lambda layout: torch.tensor(encode_layout(layout)))
        # Cache by whitespace-separated word: no token spans a space, and few questions repeat.
        self._tokenize_word = cache(config.create_vocabulary().tokenize)

    def collate_samples(self, samples: Sequence[Sample], rng: np.random.Generator) -> SampleBatch:
        """Build a batch from `samples`. `rng` selects one gold answer for each."""
        token_ids, layouts, classes = [], [], []
        for question, _, answers, layout, _ in samples:
            tokens = chain(*map(self._tokenize_word, question.split()))
            token_ids.append(torch.tensor([token_id for token_id, _, _ in tokens] or [PAD_ID]))
            if self._config.parser:
                layout = self._parse_layout(question, self._config.style)
            layouts.append(self._encode_layout(layout))
            classes.append([i for i in map(self._find_class, answers) if i is not None] or [0])
        ids = pad_sequence(token_ids, batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in token_ids])[:, None]
        choices = rng.integers([len(row) for row in classes]).tolist()
        labels = torch.tensor([row[choice] for row, choice in zip(classes, choices, strict=True)])
        paths: dict[Path, int] = {}
        image_indices = [paths.setdefault(sample.image, len(paths)) for sample in samples]
        images = self._features.read_grids(paths) if self._features else None
        module_ids = pad_sequence(layouts, batch_first=True)
        return SampleBatch(ids, mask, module_ids, labels, images, torch.tensor(image_indices))
