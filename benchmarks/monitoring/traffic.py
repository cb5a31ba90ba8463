"""Simulates a retriever on SQuAD. Half of the questions do not get their evidence."""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, cycle
from pathlib import Path
from typing import Any, NamedTuple

from askwhy_server.text.segmentation import find_sentence_spans

SUPPORTED, NEAR_MISS, OFF_TOPIC = "supported", "near miss", "off topic"
_DOCUMENT_COUNT, _SENTENCES_PER_DOCUMENT, _MAX_DOCUMENT_WORDS = 3, 2, 50
_SELECTION_ARTICLE_INTERVAL = 3


class Query(NamedTuple):
    id: str
    question: str
    answers: list[str]
    documents: list[str]
    condition: str
    """`SUPPORTED`: one document is the evidence. `NEAR_MISS`: the article's best matches that lack
    the answer. `OFF_TOPIC`: the best matches in another article."""
    article_index: int

    @property
    def is_selection(self) -> bool:
        """Whether the query may choose signals and thresholds. The splits share no article."""
        return self.article_index % _SELECTION_ARTICLE_INTERVAL == 0


def _tokenize_text(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _split_documents(paragraph: str) -> Iterator[tuple[int, int]]:
    for spans in batched(find_sentence_spans(paragraph), _SENTENCES_PER_DOCUMENT, strict=False):
        if len(paragraph[spans[0][0] : spans[-1][1]].split()) <= _MAX_DOCUMENT_WORDS:
            yield spans[0][0], spans[-1][1]


def _rank_documents(question: str, documents: Sequence[str]) -> list[str]:
    """Order `documents` by the summed inverse document frequency of the question's words."""
    words = {text: _tokenize_text(text) & _tokenize_text(question) for text in documents}
    counts = Counter(word for shared in words.values() for word in shared)
    weights = {word: math.log(len(documents) / count) for word, count in counts.items()}
    return sorted(documents, key=lambda text: -math.fsum(weights[word] for word in words[text]))


def generate_queries(squad_path: Path, seed: int) -> Iterator[Query]:
    """Yield questions in random order. Conditions alternate within each split."""
    rng, corpora = random.Random(seed), list[list[str]]()
    candidates: list[tuple[int, dict[str, Any], str]] = []
    for article_index, article in enumerate(json.loads(squad_path.read_bytes())["data"]):
        corpora.append([])
        for paragraph in article["paragraphs"]:
            for start, end in _split_documents(text := paragraph["context"]):
                corpora[-1].append(text[start:end])
                candidates += [
                    (article_index, entry, text[start:end])
                    for entry in paragraph["qas"]
                    if all(start <= answer["answer_start"] < end for answer in entry["answers"])
                ]
    rng.shuffle(candidates)
    conditions = [cycle((SUPPORTED, NEAR_MISS, SUPPORTED, OFF_TOPIC)) for _ in range(2)]
    for article_index, entry, evidence in candidates:
        answers = sorted({answer["text"] for answer in entry["answers"]})
        query = Query(entry["id"], entry["question"], answers, [], "", article_index)
        condition, corpus = next(conditions[query.is_selection]), corpora[article_index]
        if condition == OFF_TOPIC:  # An article of the same split.
            others = corpora[
                article_index % _SELECTION_ARTICLE_INTERVAL :: _SELECTION_ARTICLE_INTERVAL
            ]
            corpus = rng.choice([other for other in others if other is not corpus])
        documents = [evidence] * (condition == SUPPORTED) + [
            text
            for text in _rank_documents(query.question, corpus)
            if text != evidence and not any(answer.lower() in text.lower() for answer in answers)
        ]
        del documents[_DOCUMENT_COUNT:]
        rng.shuffle(documents)
        yield query._replace(documents=documents, condition=condition)
