"""The model of the audit in this folder. Its fingerprint covers this file, so change nothing."""

import re

import torch
from torch import nn

WORDS = ("", "?", "kell", "orn", "vale", "many")


class Lookup(nn.Module):
    """Gives the gold medals of the nation that is named, or on "many" the number of nations."""

    kind, pad_id = "table", 0

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(torch.eye(len(WORDS)))

    def tokenize(self, question):
        words = re.finditer(r"\w+|\S", question.lower())
        return [(WORDS.index(it[0]) if it[0] in WORDS else 1, *it.span()) for it in words]

    def answers(self, table):
        return [row[1] for row in table[1:]] + [str(len(table) - 1)]

    def encode(self, table):
        return torch.tensor([WORDS.index(row[0].lower()) for row in table[1:]] + [5])

    def forward(self, embeddings, mask, encoded):
        return (embeddings * mask[..., None]).sum(1)[:, encoded] * encoded
