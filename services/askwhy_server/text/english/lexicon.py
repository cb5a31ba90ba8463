"""Word lookups in TextBlob's tag lexicon and LemmInflect's tables, both loaded on first use."""

from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.metadata import distribution
from threading import Lock
from types import ModuleType

_LOAD_LOCK = Lock()  # LemmInflect's lazy table loading is not thread-safe.
_VERB_TAGS = ("VB", "VBD", "VBG", "VBN", "VBZ")
_MAX_WORD_LENGTH = 64  # Exceeds every table entry, and bounds the size of the lemma cache.


def parse_word_set(words: str) -> frozenset[str]:
    """Return the set of whitespace-separated words in `words`."""
    return frozenset(words.split())


@cache
def _load_tags() -> Mapping[str, str]:
    """Parse the lexicon file directly, because importing TextBlob also imports NLTK and SciPy."""
    path = distribution("textblob").locate_file("textblob/en/en-lexicon.txt")
    entries = map(str.split, path.read_text(encoding="utf-8").splitlines())
    return {entry[0]: entry[1].split("|")[0] for entry in entries if entry and entry[0] != ";;;"}


@cache
def _load_lemminflect() -> ModuleType:
    with _LOAD_LOCK:
        import lemminflect

        lemminflect.getAllLemmas("load")
        lemminflect.getAllInflections("load")
        module: ModuleType = lemminflect
        return module


def get_lexicon_tag(word: str) -> str:
    """Return the most frequent Penn tag of `word` (case-sensitive), or "" if it is unknown."""
    return _load_tags().get(word, "")


def get_lemmas(word: str) -> Mapping[str, tuple[str, ...]]:
    """Return the lemmas of `word`, keyed by part of speech: NOUN, VERB, ADJ or ADV."""
    return _look_up_lemmas(word.lower()) if len(word) <= _MAX_WORD_LENGTH else {}


@lru_cache(10_000)
def _look_up_lemmas(word: str) -> Mapping[str, tuple[str, ...]]:
    return dict(_load_lemminflect().getAllLemmas(word))


def get_stems(word: str) -> frozenset[str]:
    """Return `word` in lowercase and all its lemmas. Inflections of one word share an element."""
    return frozenset({word.lower()}.union(*get_lemmas(word).values()))


def inflect_lemma(lemma: str, tag: str) -> str:
    """Return the inflection of `lemma` for the Penn tag `tag`, or `lemma` if there is none."""
    forms: tuple[str, ...] = _load_lemminflect().getInflection(lemma, tag)
    return forms[0] if forms else lemma


def get_verb_tags(word: str) -> set[str]:
    """Return every Penn tag that `word` can have as a verb. VBP is reported as VB."""
    lemmas, get_forms = get_lemmas(word).get("VERB", ()), _load_lemminflect().getInflection
    return {tag for lemma in lemmas for tag in _VERB_TAGS if word.lower() in get_forms(lemma, tag)}
