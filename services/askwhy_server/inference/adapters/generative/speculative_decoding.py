"""Prompt-lookup speculative decoding: greedy decoding of several tokens in one pass.

A pass costs about the same for one token as for a few, and answers mostly repeat their prompt. So
each pass also reads a draft: the tokens that followed the latest n-gram when it last occurred. A
draft token is accepted only if greedy decoding would have produced it, so no answer changes.
"""

import numpy as np

from askwhy_server.inference.batch import Array

# With more tokens in a pass, a rejected draft is no longer nearly free.
MAX_TOKENS_PER_PASS = 16
_MAX_NGRAM_LENGTH = 4


def propose_draft(ids: Array, length: int) -> Array:
    """`length` tokens that followed the latest longest match of the end of `ids`, zero-padded."""
    match_ends = np.flatnonzero(ids[:-1] == ids[-1])
    for distance in range(1, min(_MAX_NGRAM_LENGTH, len(ids))):
        is_longer = (match_ends >= distance) & (ids[match_ends - distance] == ids[-1 - distance])
        if not is_longer.any():
            break
        match_ends = match_ends[is_longer]
    draft = ids[match_ends[-1] + 1 :][:length] if len(match_ends) else ids[:0]
    return np.pad(draft, (0, length - len(draft)))
