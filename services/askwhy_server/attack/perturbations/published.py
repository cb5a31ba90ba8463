"""The AddSent passages published by Jia and Liang, whose sentences crowd workers corrected."""

from askwhy.v1.attribution_pb2 import Explanation
from askwhy_server.attack.distractor.controls import generate_control_sentence
from askwhy_server.attack.perturbations.addsent import CONTROL_DESCRIPTION, append_sentence
from askwhy_server.attack.perturbations.base import (
    TEXT_KINDS,
    Attack,
    AttackInput,
    Pair,
    Perturbation,
)
from askwhy_server.text.english import tag_words
from askwhy_server.text.english.lexicon import get_stems

_HIGH_ATTRIBUTION_RATIO = 0.5


def _substitute_variants(example: AttackInput) -> list[Pair]:
    pairs, question, rng = [], example.question, example.create_rng()
    for passage in example.variants if example.final_text else ():
        sentence = passage.replace(example.final_text.strip(), "").strip()
        control = append_sentence(example, generate_control_sentence(question, sentence, rng))
        pairs.append(
            (Perturbation(sentence, question, example.replace_final_text(passage)), control)
        )
    return pairs


def omits_high_attribution_word(explanation: Explanation, sentence: str) -> bool:
    """Return whether `sentence` omits a highly attributed noun or adjective of the question.

    A word is highly attributed if it has at least half of the maximum score in `explanation`.
    Paper A reports that such sentences succeed less often (section 6.3).
    """
    threshold = _HIGH_ATTRIBUTION_RATIO * max((w.score for w in explanation.words), default=0)
    sentence_stems = {stem for token in tag_words(sentence) for stem in get_stems(token.word)}
    return any(
        word.start < token.end and token.start < word.end and word.score >= threshold > 0
        for token in tag_words(explanation.question)
        if token.is_noun or (token.tag.startswith("JJ") and token.word not in {"many", "much"})
        if sentence_stems.isdisjoint(get_stems(token.word))
        for word in explanation.words
    )


ADDSENT_PUBLISHED = Attack(
    "addsent-published",
    "Adding one of the published AddSent sentences",
    CONTROL_DESCRIPTION,
    _substitute_variants,
    kinds=TEXT_KINDS,
    needs_variants=True,
)
