"""Decides whether a text is English, for the rules and phrases that suit no other language.

A question is too short for character statistics, so its words are looked up instead. Names are
ignored, because they are the same in every language.
"""

from functools import lru_cache

from askwhy_server.text.english.lexicon import get_lemmas, get_lexicon_tag, parse_word_set
from askwhy_server.text.segmentation import find_word_spans

_MAX_CHARACTERS = 1_000
_FUNCTION_WORD_WEIGHT = 3
# Function words of English that other languages in Latin script rarely have.
_ENGLISH_WORDS = parse_word_set(
    """the and or that this these those there their they them with from what which who whom whose
    when where why how does did were been being would could should can you your she his it its many
    about between during after before than"""
)
# The converse: German, Dutch, French, Spanish, Portuguese, Italian and the Nordic languages.
_FOREIGN_WORDS = parse_word_set(
    """wer wen wem wessen wie wo wann warum welche welcher welches welchen welchem ist sind wird
    wurde der das dem ein eine einen und im von für auf ich er sie wat waar welke hoeveel het een
    zijn quel quelle quels quelles qui que quoi où combien pourquoi quand est sont une dans je
    qué quién cuál cuánto cuándo cómo dónde es una por para qual quem quanto quando onde é uma che
    cosa quale è il della vad hvad hva hvem hvor är och"""
)
# English words that are frequent in one of those languages too, such as German "was".
_HOMOGRAPHS = parse_word_set(
    """a i o e y an am as at be by do he in is me my no of on so to us we are for had has her was
    will die den hat war man mit de des du la le les en et un comment pour son car el al con sin era
    come per dove chi van met door hoe op men open"""
)


def is_english(text: str) -> bool:
    """Return False if the start of `text` has more evidence for another language than for English.

    A text without evidence, such as a number, counts as English.
    """
    return _weigh_evidence(text[:_MAX_CHARACTERS]) >= 0


@lru_cache(1_000)
def _weigh_evidence(text: str) -> int:
    spans = (text[start:end] for start, end in find_word_spans(text))
    words = [word for word in spans if word[0].isalpha() and not any(map(str.isdigit, word))]
    # In upper case or title case, capitals do not mark names.
    common_words = [word for word in words[1:] if word == word.lower()] or words[1:]
    return sum(map(_weigh_word, (*words[:1], *common_words)))


def _weigh_word(word: str) -> int:
    word = word.lower().replace("’", "'").removesuffix("'s").removesuffix("n't").split("-")[-1]
    if word in _ENGLISH_WORDS:
        return _FUNCTION_WORD_WEIGHT
    if word in _FOREIGN_WORDS:
        return -_FUNCTION_WORD_WEIGHT
    if word in _HOMOGRAPHS:
        return 0
    if get_lexicon_tag(word) not in {"", "FW", "NNP"} or get_lemmas(word):
        return 1
    return 0 if get_lexicon_tag(word.title()) else -1  # A name may be written in lower case.
