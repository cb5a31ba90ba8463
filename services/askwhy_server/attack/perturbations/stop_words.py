"""Stop word removal, which imitates a search query (paper A, section 5.5)."""

from askwhy_server.attack.perturbations.base import Attack, AttackInput, Pair, Perturbation
from askwhy_server.attack.vocabulary import split_words
from askwhy_server.attribution.feature_groups import delete_words
from askwhy_server.text.english.lexicon import parse_word_set

# The list that produced the paper's result, which differs slightly from the printed list. Unlike
# standard stop word lists, it excludes negations and comparatives.
_STOP_WORDS = parse_word_set(
    """a an and are as at based be been bring by chart did do does draw for from get got had has
    have i in is listed me my of on only our should show sorted tell than that the there this to
    want wanted was we were whole with would you your"""
)


def _drop_words(example: AttackInput) -> list[Pair]:
    question, words = example.question, split_words(example.question)
    # After the first word, capitalization indicates a name, as in "vitamin A" and "World War I".
    texts = [word.text if index else word.text.lower() for index, word in enumerate(words)]
    stop_words = [word for word, text in zip(words, texts, strict=True) if text in _STOP_WORDS]
    if len(stop_words) in (0, len(words)):
        return []
    label, text = " ".join(word.text for word in stop_words), question.rstrip()
    control = text.rstrip("?") if text.endswith("?") else f"{text}?"
    return [(Perturbation(label, delete_words(question, stop_words)), Perturbation("?", control))]


STOP_WORDS = Attack(
    "stop-words", "Dropping stop words", "dropping or adding the question mark", _drop_words
)
