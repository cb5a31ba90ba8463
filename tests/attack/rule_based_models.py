"""Test models with known decision rules, and questions that both models answer correctly."""

import itertools
import json
import random
import re

import torch
from torch import nn

from askwhy import InvalidInput

FIRST_WORD, ROBUST_MODEL = f"{__name__}:FirstWord", f"{__name__}:RobustModel"
PASSAGE = "The baker will paint the red bridge in 1911 at Kell with Ada."
QUESTION = "When will the baker paint the red bridge?"

_WH_WORDS = ("when", "where", "who")
_FACT_SLOTS = (
    ("baker", "sailor", "farmer", "tailor", "doctor", "mayor"),
    ("paint", "sell", "repair", "open", "clean"),
    ("red", "old", "narrow", "wooden", "large"),
    ("bridge", "tower", "boat", "gate", "house", "mill"),
)
_VOCABULARY = ("", "?", *_WH_WORDS, *itertools.chain(*_FACT_SLOTS))
_TOKEN_IDS = {word: index for index, word in enumerate(_VOCABULARY)}
_FACT_PATTERN = re.compile(r"The (\w+) will (\w+) the (\w+) (\w+) in (\d+) at (.+?) with (.+?)\.")


class FirstWord(nn.Module):
    """Predicts the year, location or person from only the first word of the question."""

    kind, pad_id = "passage", 0

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.eye(len(_TOKEN_IDS)))

    def tokenize(self, question):
        words = list(re.finditer(r"\w+|\S", question))
        assert question != "Crash?"
        if len(words) > 40:
            raise InvalidInput("question is too long for this model")
        return [(_TOKEN_IDS.get(word[0].lower(), 1), *word.span()) for word in words]

    def answers(self, passage):
        return ["unknown", *self._parse_fact(passage)[4:]]

    def _parse_fact(self, passage):
        match = _FACT_PATTERN.search(passage)
        return match.groups() if match else ("",) * 4 + ("a", "b", "c")

    def encode(self, passage):
        return torch.tensor([_TOKEN_IDS[word] for word in self._parse_fact(passage)[:4]])

    def compute_logits(self, words, fact_ids):
        return words[:, 0, 2:5] - 0.5

    def forward(self, embeddings, mask, encoded):
        logits = 8 * self.compute_logits(embeddings * mask[..., None], encoded)
        return nn.functional.pad(logits, (1, 0))


class RobustModel(FirstWord):
    """Requires all four content words, and the wh-word within three tokens before the subject."""

    def compute_logits(self, words, fact_ids):
        subject = nn.functional.pad(words[:, :, fact_ids[0]], (0, 3))
        precedes_subject = subject.unfold(1, 3, 1)[:, 1:].sum(2, keepdim=True)
        content = words[:, :, fact_ids].amax(1).sum(1, keepdim=True)
        return (words[:, :, 2:5] * precedes_subject).sum(1) + content - 4.5


def generate_records(count, gold=True):
    """Yield `count` dataset records, with an "answers" field if `gold` is true."""
    facts = random.Random(0).sample(list(itertools.product(*_FACT_SLOTS)), count)
    for index, fact in enumerate(facts):
        event = "the {} {} the {} {}".format(*fact)
        passage = "The {} will {} the {} {} in 1911 at Kell with Ada.".format(*fact)
        question, answer = [
            (f"When will {event}?", "1911"),
            (f"Where will {event}?", "Kell"),
            (f"Who will {event} with?", "Ada"),
        ][index % 3]
        row = {"id": f"q{index}", "question": question, "passage": passage}
        yield row | {"answers": [answer]} if gold else row


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
