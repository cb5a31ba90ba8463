"""Ablation tests of word scores: delete one word from the question and predict again."""

from collections.abc import Sequence

import numpy as np

from askwhy.limits import MAX_ANSWER_CHARACTERS
from askwhy.v1.attribution_pb2 import Deletion, Explanation, Word
from askwhy.v1.model_pb2 import Capabilities, Query, Target
from askwhy_server.attribution.feature_groups import delete_words
from askwhy_server.model_client.base import check_capabilities
from askwhy_server.model_client.session import ModelSession

VERIFIED_WORD_COUNT = 2


async def verify_attributions(
    explanation: Explanation, target: Target, session: ModelSession
) -> list[Deletion]:
    """Ablate up to `VERIFIED_WORD_COUNT` highest-scoring words, and as many nearest to zero."""
    words = [word for word in explanation.words if any(map(str.isalnum, word.text))]
    words = sorted(words or explanation.words, key=lambda word: -word.score)
    top_count = min(VERIFIED_WORD_COUNT, (len(words) + 1) // 2)
    words[top_count:] = sorted(words[top_count:], key=lambda word: abs(word.score))[:top_count]
    # The text of a truncated answer would be scored with an end token that was never generated,
    # and the text of a long answer exceeds the limit of `Query.answer`.
    needs_target = (
        explanation.truncated
        or explanation.focus
        or len(explanation.answer) > MAX_ANSWER_CHARACTERS
    )
    deletions = await ablate_words(explanation, words, session, target if needs_target else None)
    for deletion in deletions[:top_count]:
        deletion.top = True
    return deletions


async def ablate_words(
    explanation: Explanation,
    words: Sequence[Word],
    session: ModelSession,
    target: Target | None = None,
) -> list[Deletion]:
    """For each of `words`, predict on the question without that word.

    The explained answer's probability is that of `target` if given, and otherwise of its text.
    """
    check_capabilities(session.description, Capabilities(answer_scoring=True))
    question, answer = explanation.question, explanation.answer
    deletions = [Deletion(word=word, question=delete_words(question, [word])) for word in words]
    forced_answer = None if target is not None and len(answer) > MAX_ANSWER_CHARACTERS else answer
    queries = [
        Query(question=deletion.question, answer=query_answer)
        for deletion in deletions
        for query_answer in (None, forced_answer)
    ]
    results = await session.predict(queries)
    for deletion, decoded, forced in zip(deletions, results[::2], results[1::2], strict=True):
        deletion.answer = decoded.answer
        deletion.probability = (decoded if decoded.answer == answer else forced).probability
        if target is not None:
            forced.target.CopyFrom(target)
            log_probs, _ = await session.compute_gradients(deletion.question, forced, np.ones(1))
            deletion.probability = np.exp(log_probs[0, 0])
    return deletions
