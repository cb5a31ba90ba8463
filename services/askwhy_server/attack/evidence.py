"""Locates an answer's evidence in a text context by word overlap, without a model."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import regex

from askwhy.v1.types_pb2 import Context, Source
from askwhy_server.attack.vocabulary import is_content_word
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets.metrics.free_text.terms import extract_terms, split_tokens
from askwhy_server.datasets.metrics.squad import has_unspaced_script

type Keys = frozenset[str]

# Deliberately low: a partial mention, such as a surname, can be enough to answer from.
_MENTION_COVERAGE = 0.5
_STATEMENT_COVERAGE = 0.75
_POLAR_ANSWERS = {("yes",), ("no",)}
_MAX_NAME_KEYS = 6
_CAPITALIZED_WORD = regex.compile(r"\b\p{Lu}\w{2,}")
_PLURAL_SUFFIX = regex.compile(r"(?<=\p{L}{2}[^\Ws\d])s$")


def extract_keys(text: str) -> Keys:
    """Return the case-folded singular content words of `text`, or bigrams in unspaced scripts."""
    keys: set[str] = set()
    for is_unspaced, group in groupby(split_tokens(text), has_unspaced_script):
        tokens = list(group)
        if is_unspaced:
            keys.update(map("".join, pairwise(tokens)) if len(tokens) > 1 else tokens)
        else:
            keys.update(_PLURAL_SUFFIX.sub("", token) for token in tokens if is_content_word(token))
    return frozenset(keys)


def contains_words(answer: str, text: str) -> bool:
    """Return whether `answer` has every word of `text`, in any case, inflection or numeral form."""
    if set(split_tokens(text)) <= set(split_tokens(answer)):
        return True
    keys = {term.key for term in extract_terms(text)}
    return bool(keys) and keys <= {term.key for term in extract_terms(answer)}


@dataclass(frozen=True)
class Evidence:
    """The `sentences` of a context, and the indices of those that bear on the answer."""

    sentences: Sequence[Source]
    mention_indices: Sequence[int]
    """The sentences that have half of an answer's words or one of its names, or such a title."""
    best_index: int
    """The sentence with the most of an answer's words, and then of the question's."""
    is_stated: bool
    """Whether that sentence states the answer. False for "yes", "no" and computed answers."""
    is_in_conversation: bool
    """Whether the system message or the history states the answer too."""

    @property
    def document_index(self) -> int:
        return self.sentences[self.best_index].document_index

    def list_document_sentences(self, document_index: int) -> list[int]:
        """Return the indices of the sentences in the document at `document_index`."""
        sentences = enumerate(self.sentences)
        return [index for index, source in sentences if source.document_index == document_index]


def locate_evidence(question: str, context: Context, answers: Sequence[str]) -> Evidence | None:
    """Return the evidence of `answers` in `context`, or None if it has no sentence."""
    if not (sentences := parse_context(context).list_sources()):
        return None
    question_keys = extract_keys(question)
    answer_keys = [
        keys - question_keys or keys  # A question can offer its answer as an option.
        for answer in answers
        if split_tokens(answer) not in _POLAR_ANSWERS and (keys := extract_keys(answer))
    ]

    short_answers = (answer for answer in answers if len(extract_keys(answer)) <= _MAX_NAME_KEYS)
    name_keys = extract_keys(" ".join(_CAPITALIZED_WORD.findall(" ".join(short_answers))))
    name_keys &= frozenset().union(*answer_keys)

    def compute_coverage(keys: Keys) -> float:
        coverages = (_compute_coverage(expected, keys) for expected in answer_keys)
        return max([_MENTION_COVERAGE * bool(name_keys & keys), *coverages])

    title_keys = [extract_keys(item.title) for item in context.documents.items] or [frozenset()]
    sentence_keys = [extract_keys(source.text) for source in sentences]
    coverages = list(map(compute_coverage, sentence_keys))
    title_coverages = list(map(compute_coverage, title_keys))
    shared_keys = [
        (keys | title_keys[source.document_index]) & question_keys
        for source, keys in zip(sentences, sentence_keys, strict=True)
    ]
    frequencies = Counter(key for keys in shared_keys for key in keys)

    def get_rank(index: int) -> tuple[float, float]:
        weights = (math.log1p(len(sentences) / frequencies[key]) for key in shared_keys[index])
        return coverages[index] * (coverages[index] >= _MENTION_COVERAGE), math.fsum(weights)

    best_index = max(range(len(sentences)), key=get_rank)
    conversation = context.system, *(message.content for message in context.history)
    return Evidence(
        sentences,
        [
            index
            for index, source in enumerate(sentences)
            if max(coverages[index], title_coverages[source.document_index]) >= _MENTION_COVERAGE
        ],
        best_index,
        coverages[best_index] >= _STATEMENT_COVERAGE,
        any(compute_coverage(extract_keys(text)) >= _STATEMENT_COVERAGE for text in conversation),
    )


def _compute_coverage(expected: Keys, actual: Keys) -> float:
    """Return the fraction of `expected` in `actual`. A long answer's numbers count as half."""
    numbers = {key for key in expected if key[0].isdecimal()}
    has_numbers = bool(numbers) and numbers <= actual
    return max(len(expected & actual) / len(expected), _MENTION_COVERAGE * has_numbers)
