"""Replaces one number, name or word of a context with another of the same type."""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import regex

from askwhy.v1.types_pb2 import Context
from askwhy_server.attack.distractor.contrasts import get_contrasts
from askwhy_server.attack.distractor.sampler import YEAR_RE, NoReplacementError, ReplacementSampler
from askwhy_server.attack.evidence import Evidence, contains_words, extract_keys
from askwhy_server.text.english.lexicon import (
    get_lemmas,
    get_lexicon_tag,
    get_stems,
    parse_word_set,
)
from askwhy_server.text.english.tokens import SMALL_NUMBERS

_START, _END = r"(?<!\w|\d[,:–-]|\w\.)", r"(?!\w|[.,:]\d)"
_TOKEN = regex.compile(rf"{_START}(?:\d+(?:[.,:]\d+)*(?:st|nd|rd|th|s)?|\p{{L}}+){_END}")
_MIN_NAME_LENGTH = 3
_LEGAL_FORMS = parse_word_set("Inc Ltd LLC LLP PLC Corp GmbH")
_ENUMERATION = regex.compile(r"[,:(].* (?:and|or) ")
_ASKS_FOR_SHARED_VALUE = regex.compile(r"(?i)\b(?:both|in common)\b")
_MONTH = regex.compile(r"\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)")


def replace_word(text: str, old: str, new: str, ignore_case: bool = False) -> str:
    """Return `text` with each occurrence of the whole word or number `old` replaced by `new`.

    A name's plural is replaced too.
    """
    flags, suffix = regex.IGNORECASE if ignore_case else 0, "s?" if old[0].isupper() else ""
    pattern = f"{_START}{regex.escape(old)}(?={suffix}{_END})"
    return regex.sub(pattern, lambda _: new, text, flags=flags)


def _is_optional_name(word: str, answer: str) -> bool:
    """Return whether `word` is a middle name, a nationality before a noun, or a later qualifier."""
    if not word[0].isupper():
        return False
    is_qualifier = regex.search(
        rf"\p{{Lu}}[\w.]*, {regex.escape(word)}|\([^)]*{regex.escape(word)}", answer
    )
    if get_contrasts(word, "NNP") and regex.search(rf"{regex.escape(word)} \p{{Ll}}{{4}}", answer):
        return True
    words = _TOKEN.findall(answer)
    is_middle_name = word in words[1:-1] and all(other[0].isupper() for other in words)
    return bool(is_qualifier) or (is_middle_name and not get_lemmas(words[0]))


def _counts_listed_items(word: str, sentence: str) -> bool:
    """Return whether a list follows the number `word`, and would contradict another number."""
    return word in SMALL_NUMBERS.split() and bool(_ENUMERATION.search(sentence.partition(word)[2]))


@dataclass(frozen=True)
class FactEdit:
    """Replaces `old` with `new` in the `sentence_indices` of a context, or everywhere if None."""

    old: str
    new: str
    sentence_indices: Collection[int] | None

    def apply(self, context: Context, evidence: Evidence) -> Context:
        """Return a copy of `context`, whose sentences are those of `evidence`, with the edit."""
        edited = Context()
        edited.CopyFrom(context)
        documents = edited.documents.items
        texts = [document.text for document in documents] or [edited.passage]
        if self.sentence_indices is None:
            texts = list(map(self.apply_to_text, texts))
            for document in documents:
                document.title = self.apply_to_text(document.title)
        for index in sorted(self.sentence_indices or (), reverse=True):
            source = evidence.sentences[index]
            text = texts[source.document_index]
            texts[source.document_index] = (
                text[: source.start] + self.apply_to_text(source.text) + text[source.end :]
            )
        for document, text in zip(documents, texts, strict=False):
            document.text = text
        if not documents:
            edited.passage = texts[0]
        return edited

    def apply_to_text(self, text: str) -> str:
        return replace_word(text, self.old, self.new)


class FactEditor:
    """Chooses edits of the English sentences of `evidence`, whose replacements occur nowhere."""

    def __init__(
        self, question: str, evidence: Evidence, answers: Sequence[str], rng: random.Random
    ) -> None:
        self._evidence, self._answers, self._rng = evidence, answers, rng
        self._question_keys = extract_keys(question)
        self._question_stems = {stem for key in self._question_keys for stem in get_stems(key)}
        self._asks_for_shared_value = bool(_ASKS_FOR_SHARED_VALUE.search(question))
        self._answer_keys = extract_keys(" ".join(answers))
        texts = (source.text for source in evidence.sentences)
        self._sampler = ReplacementSampler([question, *answers, *texts], rng)

    def edit_answer(self, predicted_answer: str) -> FactEdit | None:
        """Return an edit of a word of the answer, or None if none has a replacement.

        The word is in `predicted_answer` and in every reference, so no correct answer omits it.
        """
        evidence = self._evidence
        if not evidence.is_stated or any(map(self._is_named_in_question, self._answers)):
            return None
        sentence = evidence.sentences[evidence.best_index].text
        words = [
            word
            for word in self._list_words(sentence)
            if all(extract_keys(word) <= extract_keys(answer) for answer in self._answers)
            and contains_words(predicted_answer, word)
            and not _is_optional_name(word, predicted_answer)
            and not _counts_listed_items(word, sentence)
        ]
        if self._asks_for_shared_value and len(self._find_documents(words)) < 2:
            return None  # The other document implies the value in other words.
        if _MONTH.search(predicted_answer):  # The year is the most general part of a date.
            words.sort(key=lambda word: not YEAR_RE.match(word))
        # A short number or a common word has other meanings in unrelated sentences.
        related_indices = {evidence.best_index} | {
            index
            for index in evidence.mention_indices
            if extract_keys(evidence.sentences[index].text) & self._question_keys
        }
        is_one_word = len(extract_keys(predicted_answer) - self._question_keys) == 1
        return self._edit_first(words, related_indices, is_one_word)

    def edit_other_fact(self) -> FactEdit | None:
        """Return an edit of a number or name that neither the question nor the answer has."""
        evidence = self._evidence
        indices = self._rng.sample(range(len(evidence.sentences)), len(evidence.sentences))
        indices.sort(key=lambda i: evidence.sentences[i].document_index != evidence.document_index)
        for index in indices:
            sentence = evidence.sentences[index].text
            words = [word for word in self._list_words(sentence) if not self._is_in_answer(word)]
            if edit := self._edit_first(words, {index}, allows_common_words=False):
                return edit
        return None

    def _list_words(self, sentence: str) -> list[str]:
        """Return the content words and numbers of `sentence` that are not in the question."""
        return [
            word
            for word in _TOKEN.findall(sentence)
            if word not in _LEGAL_FORMS
            and any(self._question_stems.isdisjoint(get_stems(key)) for key in extract_keys(word))
        ]

    def _find_documents(self, words: Sequence[str]) -> set[int]:
        sentences = self._evidence.sentences
        return {s.document_index for s in sentences if any(word in s.text for word in words)}

    def _is_named_in_question(self, answer: str) -> bool:
        """Return whether `answer` is a name whose last word, such as a surname, is in the question.

        The question's form of the name would still be correct after an edit of another word.
        """
        words = _TOKEN.findall(answer)
        is_name = len(words) > 1 and all(word[0].isupper() for word in words)
        is_surname = is_name and not get_lemmas(words[-1])
        return is_surname and extract_keys(words[-1]) <= self._question_keys

    def _is_in_answer(self, word: str) -> bool:
        return extract_keys(word) <= self._answer_keys

    def _edit_first(
        self,
        words: Sequence[str],
        related_indices: Collection[int],
        allows_common_words: bool,
    ) -> FactEdit | None:
        for old, new in self._generate_replacements(words, allows_common_words):
            self._sampler.exclude_words(new)
            is_distinctive = old[0].isupper() or (old[0].isdecimal() and len(old) > 2)
            return FactEdit(old, new, None if is_distinctive else related_indices)
        return None

    def _generate_replacements(
        self, words: Sequence[str], allows_common_words: bool
    ) -> Iterator[tuple[str, str]]:
        """Yield `(old, new)` for `words`: numbers, names, and then common nouns and adjectives."""
        sampler = self._sampler
        numbers = [word for word in words if word[0].isdecimal() or word in SMALL_NUMBERS.split()]
        for word in numbers:
            with suppress(NoReplacementError):
                yield word, sampler.sample_number(word)
        names = [word for word in words if word[0].isupper() and len(word) >= _MIN_NAME_LENGTH]
        for word in reversed(names):  # The last word of a name is the most often used alone.
            if allows_common_words or get_lexicon_tag(word) != "JJ":
                with suppress(NoReplacementError):
                    yield word, self._sample_name(word)
        for word in words if allows_common_words else ():
            if word.islower() and (tag := get_lexicon_tag(word)).startswith(("NN", "JJ")):
                with suppress(NoReplacementError):
                    yield word, sampler.sample(get_contrasts(word, tag))

    def _sample_name(self, word: str) -> str:
        if contrasts := get_contrasts(word, "NNP"):
            return self._sampler.sample(contrasts)
        is_common_word = get_lemmas(word) or get_lexicon_tag(word.lower()) not in {"", "NNP"}
        is_adjective_or_plural = get_lexicon_tag(word) in {"JJ", "NNS", "NNPS"}
        if is_common_word or is_adjective_or_plural:
            raise NoReplacementError
        return self._sampler.sample_acronym() if word.isupper() else self._sampler.sample_surname()
