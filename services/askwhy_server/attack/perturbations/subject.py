"""Replacement of the question's subject with a low-attribution noun (paper A, section 4.4)."""

from collections.abc import Sequence

from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE
from askwhy_server.attack.perturbations.base import Attack, AttackInput, Pair, Perturbation
from askwhy_server.attack.vocabulary import split_words
from askwhy_server.text.english.clause import find_subject
from askwhy_server.text.english.lexicon import get_stems

_NOUN_COUNT = 3
_RARE_NOUNS = ("thimble", "errand", "postscript", "hiccup", "footnote", "whim")
_COMMON_NOUNS = ("man", "city", "dog", "team", "car", "year")


def _replace_subject(example: AttackInput) -> list[Pair]:
    question, rng = example.question, example.create_rng()
    if (subject := find_subject(question)) is None:
        return []
    question_stems = {stem for word in split_words(question) for stem in get_stems(word.text)}

    def substitute_nouns(nouns: Sequence[str], defaults: Sequence[str]) -> list[Perturbation]:
        return [
            Perturbation(noun, question[: subject.start] + noun + question[subject.end :])
            for noun in dict.fromkeys([*rng.sample(list(nouns), len(nouns)), *defaults])
            if question_stems.isdisjoint(get_stems(noun))
        ][:_NOUN_COUNT]

    perturbations = substitute_nouns(example.plan.ignored_nouns, _RARE_NOUNS)
    controls = substitute_nouns(example.plan.noticed_nouns, _COMMON_NOUNS)
    return list(zip(perturbations, controls, strict=False))


SUBJECT = Attack(
    "subject",
    "Replacing the subject with a noun that the model ignores",
    "replacing it with a noun that the model relies on",
    _replace_subject,
    EXPECTATION_CHANGE,
)
