"""Generation of one distractor per alterable word of a question, and selection among them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from askwhy.v1.attribution_pb2 import Word
from askwhy_server.attack.distractor.alterations import Alteration, generate_alterations
from askwhy_server.attack.distractor.answer_phrase import build_answer_phrase
from askwhy_server.attack.distractor.fake_answers import AnswerType, generate_fake_answer
from askwhy_server.attack.distractor.sampler import (
    NoReplacementError,
    ReplacementSampler,
    extract_stems,
)
from askwhy_server.text.english.clause import parse_question
from askwhy_server.text.english.lexicon import get_stems, inflect_lemma
from askwhy_server.text.english.statement import Fragment, build_statement, format_sentence
from askwhy_server.text.english.tokens import WH_WORDS, Token


@dataclass(frozen=True, slots=True)
class Distractor:
    """A `sentence` with a fake answer to the question in which `question[start:end]` is altered."""

    sentence: str
    start: int
    end: int
    in_passage: bool
    """Whether one of the altered words also occurs in the passage."""


def generate_distractors(
    question: str,
    passage: str,
    answers: Sequence[str],
    rng: random.Random,
    donor_answers: Sequence[str] = (),
) -> list[Distractor]:
    """Return one distractor per word or name of `question` that can be altered, in word order.

    `answers` are the gold answers, or else the model's prediction. All distractors state the same
    fake answer, so they differ only in the altered word. The list is empty if `question` has no
    wh-word or no alterable word. `donor_answers`, the answers of similar questions, supply names
    and noun phrases in place of the built-in ones.
    """
    clause = parse_question(question)
    if clause is None or sum(token.word in WH_WORDS for token in clause.wh_phrase[:3]) != 1:
        return []
    last_words = (word for answer in donor_answers for word in answer.split()[-1:])
    surnames = [word for word in last_words if word.istitle() and word.isalpha()]
    sampler = ReplacementSampler([question, passage, *answers], rng, surnames)
    try:
        fake_answer = generate_fake_answer(clause, answers, sampler)
    except NoReplacementError:
        return []
    if fake_answer.type in {AnswerType.NAME, AnswerType.COMMON_NOUN}:
        with suppress(NoReplacementError):
            fake_answer = replace(fake_answer, text=sampler.sample(donor_answers))
    sampler.exclude_words(fake_answer.text)
    statement = build_statement(clause, *build_answer_phrase(clause, fake_answer))
    token_starts = {fragment.start for fragment in statement if isinstance(fragment, Token)}
    passage_stems, distractors = extract_stems(passage), []
    for alteration in generate_alterations(clause, sampler):
        start, end = alteration.tokens[0].start, alteration.tokens[-1].end
        if start in token_starts:
            sentence = format_sentence(list(_apply_alteration(alteration, statement)))
            in_passage = any(get_stems(token.word) & passage_stems for token in alteration.tokens)
            distractors.append(Distractor(sentence, start, end, in_passage))
    return distractors


def _apply_alteration(alteration: Alteration, statement: list[Fragment]) -> Iterator[Fragment]:
    first, last = alteration.tokens[0], alteration.tokens[-1]
    for fragment in statement:
        if isinstance(fragment, str) or not first.start <= fragment.start < last.end:
            yield fragment
        elif fragment.start == first.start:
            text = alteration.replacement
            if fragment.tag != first.tag:  # The verb was inflected for a removed "did" or "does".
                text = inflect_lemma(text, fragment.tag)
            yield replace(fragment, text=text, end=last.end)


def select_distractor(
    distractors: Sequence[Distractor], words: Sequence[Word], rng: random.Random
) -> Distractor:
    """Return the distractor whose altered span has the lowest absolute attribution in `words`.

    Ties, and every choice if `words` is empty, prefer a span that is absent from the passage,
    because the model cannot have matched it. `rng` breaks the remaining ties.
    """

    def get_sort_key(distractor: Distractor) -> tuple[float, bool]:
        start, end = distractor.start, distractor.end
        scores = (word.score for word in words if word.start < end and start < word.end)
        return sum(map(abs, scores)), distractor.in_passage

    return min(rng.sample(distractors, len(distractors)), key=get_sort_key)
