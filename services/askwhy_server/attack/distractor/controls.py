"""Control sentences, which measure the effect of only lengthening the passage."""

import math
import random
from contextlib import suppress
from itertools import compress, product

from askwhy_server.attack.distractor.sampler import NoReplacementError, ReplacementSampler

_MAX_CLAUSE_WORDS = 24
# The alternatives for each slot of a clause, in order. The first two slots are required.
_SLOTS = (
    ("a heron", "a tortoise", "the gardener", "an owl", "the baker", "a squirrel"),
    ("dozed", "lingered", "yawned", "paused", "shivered", "daydreamed"),
    ("quietly", "briefly", "contentedly"),
    ("at dusk", "all afternoon", "toward nightfall"),
    ("beside the pond", "beside a hedge", "near the porch"),
    ("under a pale sky", "under drifting clouds", "amid tangled reeds"),
    ("while a kettle whistled", "while the leaves rustled", "as a gate creaked"),
    ("and somebody hummed a lullaby", "and the candles flickered", "and a moth fluttered past"),
    ("until the drizzle eased", "until the shadows lengthened", "until the breeze faded"),
)


def generate_control_sentence(question: str, distractor: str, rng: random.Random) -> str:
    """Return an unrelated sentence with as many words as `distractor`, and at least 3.

    The sentence contains no name, no number and no content word of `question`.
    """
    sampler, word_count = ReplacementSampler([question], rng), len(distractor.split())
    clause_count = math.ceil(word_count / _MAX_CLAUSE_WORDS)
    sizes = ((word_count + index) // clause_count for index in range(clause_count))
    return f"{'; '.join(_generate_clause(sampler, size) for size in sizes).capitalize()}."


def _generate_clause(sampler: ReplacementSampler, word_count: int) -> str:
    """Fill the slots whose lengths sum closest to `word_count`, preferring the earliest."""
    phrases = []
    for alternatives in _SLOTS:
        with suppress(NoReplacementError):
            phrases.append(sampler.sample(alternatives))
    masks = product((True, False), repeat=len(phrases[2:]))
    clauses = (" ".join(compress(phrases, (True, True, *mask))) for mask in masks)
    return min(clauses, key=lambda clause: abs(len(clause.split()) - word_count))
