"""Content-free phrases that contain the model's most highly attributed words.

In an audit, `attack.phrase_search` selects the phrases and passes them in `AttackPlan.phrases`.
"""

from askwhy_server.attack.perturbations.base import Attack, AttackInput, Guidance, Pair
from askwhy_server.attack.perturbations.phrases import CONTROL_PHRASES, attach_phrases
from askwhy_server.attack.phrase_templates import DEFAULT_WORDS, generate_phrases
from askwhy_server.attack.vocabulary import WordAccumulator


def _attach_searched_phrases(example: AttackInput) -> list[Pair]:
    if example.plan.phrases:
        return attach_phrases(example.question, example.plan.phrases)
    top_words = WordAccumulator([example.explanation]).rank_words()[:2]
    words = list(dict.fromkeys([*top_words, *DEFAULT_WORDS]))[: len(CONTROL_PHRASES)]
    return attach_phrases(example.question, [generate_phrases(word, "prefix")[0] for word in words])


PHRASE_SEARCH = Attack(
    "phrase-search",
    "Adding a content-free phrase made from the model's own favourite words",
    "adding a plain request",
    _attach_searched_phrases,
    has_fixed_labels=True,
    guidance=Guidance.WORDS,
)
