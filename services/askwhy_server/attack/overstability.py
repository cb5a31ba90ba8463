"""Paper A's overstability test: accuracy as a function of vocabulary size (section 4.3)."""

from collections.abc import Sequence

import numpy as np

from askwhy_server.attack.perturbations.base import Perturbation
from askwhy_server.attack.vocabulary import fold_case, split_words

_SIZE_COUNT = 25


def choose_vocabulary_sizes(word_count: int) -> list[int]:
    """Return 0 and up to 25 geometrically spaced sizes from 1 to `word_count`, ascending."""
    sizes = np.geomspace(1, word_count, _SIZE_COUNT) if word_count else ()
    return sorted({0, *map(round, sizes)})


def restrict_vocabulary(
    question: str, ranking: Sequence[str], sizes: Sequence[int]
) -> list[Perturbation]:
    """Return, for each of `sizes`, `question` with only the words in `ranking[:size]`.

    `ranking` holds case-folded words, most important first. Punctuation is removed.
    """
    ranks = {word: rank for rank, word in enumerate(ranking)}
    words = [(word.text, ranks.get(fold_case(word.text), np.inf)) for word in split_words(question)]
    return [
        Perturbation(str(size), " ".join(text for text, rank in words if rank < size))
        for size in sizes
    ]
