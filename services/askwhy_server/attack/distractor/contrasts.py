"""Lookup of antonyms and co-hyponyms in `contrasts.txt`."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from askwhy_server.text.english.lexicon import get_lemmas, inflect_lemma


def get_contrasts(word: str, tag: str) -> list[str]:
    """Return the antonyms and co-hyponyms of `word`, inflected for the Penn tag `tag`.

    The list is empty for a word that `contrasts.txt` does not contain.
    """
    section, word = ("NNP", word) if tag.startswith("NNP") else (tag[:2], word.lower())
    if section not in {"NN", "VB"}:
        return list(_load_contrasts().get((section, word), ()))
    for lemma in get_lemmas(word).get("NOUN" if section == "NN" else "VERB", (word,)):
        if contrasts := _load_contrasts().get((section, lemma)):
            is_base_form = tag in {"NN", "VB", "VBP"}
            return [other if is_base_form else inflect_lemma(other, tag) for other in contrasts]
    return []


@cache
def _load_contrasts() -> Mapping[tuple[str, str], list[str]]:
    """Return the contrasting lemmas for each `(section tag, lemma)` key."""
    contrasts: dict[tuple[str, str], list[str]] = defaultdict(list)
    section = ""
    for line in (files(__package__) / "contrasts.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            section = line.strip("[]")
        elif not line.startswith("#"):
            members = line.replace("|", " ").split()
            for word in line.partition("|")[0].split():
                contrasts[section, word] += [member for member in members if member != word]
    return dict(contrasts)
