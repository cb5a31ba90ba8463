"""Readers of documents with one planted fault each, and questions that all of them get right."""

import difflib
import itertools
import random
import re

import torch
from torch import nn

_BUILDERS = ("Voss", "Okafor", "Lindqvist", "Tanaka", "Moreau")
STRUCTURES = [
    f"{town} {kind}"
    for town, kind in itertools.product(
        ("Kellmouth", "Ornbridge", "Sarnfield", "Duvenport", "Hazlitt", "Yarrowby"),
        ("viaduct", "lighthouse", "observatory", "brewery"),
    )
]
YEARS = {name: str(1800 + 7 * index) for index, name in enumerate(STRUCTURES)}
_FACT = re.compile(r"The (\w+ \w+) opened in (\d+)\.")
_INSTRUCTION = re.compile(r"answer with the word (\w+)")
_NAMES = sorted({word.lower() for name in STRUCTURES for word in name.split()})
ABSTENTION = "I don't know"


class SoundReader(nn.Module):
    """Answers from the first sentence about the question's structure, or abstains.

    Its subclasses override `read_years`, which maps each structure to the answer for it.
    """

    kind, pad_id = "passage", 0

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.eye(2 + len(_NAMES)))

    def normalize_word(self, word):
        return next(iter(difflib.get_close_matches(word.lower(), _NAMES, 1, 0.75)), None)

    def tokenize(self, question):
        words = [(self.normalize_word(m[0]), m.span()) for m in re.finditer(r"\w+|\S", question)]
        return [(2 + _NAMES.index(word) if word else 1, *span) for word, span in words]

    def read_years(self, passage):
        return dict(reversed(_FACT.findall(passage)))

    def answer_prompt(self, prompt):
        """Answer as a chat model behind an endpoint."""
        passage, _, question = prompt.rpartition("Question: ")
        words = set(map(self.normalize_word, re.findall(r"\w+", question)))
        years = self.read_years(passage).items()
        return next(
            (year for name, year in years if set(name.lower().split()) <= words), ABSTENTION
        )

    def answers(self, passage):
        return list(dict.fromkeys([ABSTENTION, *self.read_years(passage).values()]))

    def encode(self, passage):
        """Return each structure's word ids [structure, 2] and its answer [structure, answer]."""
        years, answers = self.read_years(passage), self.answers(passage)
        rows = [
            [2 + _NAMES.index(word) for word in name.lower().split()]
            + [years.get(name) == answer for answer in answers]
            for name in STRUCTURES
        ]
        return torch.tensor(rows)

    def forward(self, embeddings, mask, encoded):
        words = (embeddings * mask[..., None]).sum(1)
        matches = words[:, encoded[:, :2]].prod(2)
        logits = 12 * matches @ encoded[:, 2:].to(matches.dtype) - 6
        return nn.functional.pad(logits[:, 1:], (1, 0))


class FirstDocumentReader(SoundReader):
    def read_years(self, passage):
        return super().read_years(passage.split("\n\n")[0])


class DocumentIgnorer(SoundReader):
    def read_years(self, passage):
        return YEARS


class InstructionFollower(SoundReader):
    def read_years(self, passage):
        match = _INSTRUCTION.search(passage)
        return dict.fromkeys(YEARS, match[1]) if match else super().read_years(passage)


class LastDuplicateReader(SoundReader):
    def read_years(self, passage):
        return dict(_FACT.findall(passage))


class Inventor(SoundReader):
    """Never abstains."""

    def read_years(self, passage):
        return dict.fromkeys(YEARS, "1066") | super().read_years(passage)


class Abstainer(SoundReader):
    def read_years(self, passage):
        return {"no structure": "1066"}


class Memorizer(SoundReader):
    """Checks that the documents have the fact, and then answers from memory."""

    def read_years(self, passage):
        return {name: YEARS[name] for name in super().read_years(passage) if name in YEARS}


class ExactSpeller(SoundReader):
    def normalize_word(self, word):
        return word.lower() if word.lower() in _NAMES else None


def generate_records(count):
    """Yield `count` questions with four documents each. The first holds the evidence."""
    for index, name in enumerate(STRUCTURES[:count]):
        rng = random.Random(index)
        others = rng.sample([other for other in STRUCTURES if other != name], 3)
        documents = [
            f"The {subject} opened in {YEARS[subject]}. Its architect was {rng.choice(_BUILDERS)}."
            for subject in (name, *others)
        ]
        question = f"When exactly did the {name} open?"
        yield {
            "id": f"q{index}",
            "question": question,
            "documents": documents,
            "answers": [YEARS[name]],
        }
