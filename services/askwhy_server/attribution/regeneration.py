"""Attribution from answers alone: delete parts of the context, and generate the answer again.

docs/remote.md defines the score. It is the mean of a source's first and last marginal
contributions, so two documents that each suffice both get a score.
"""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from askwhy.errors import AskwhyError
from askwhy.v1.attribution_pb2 import Deletion, Explanation, SourceDeletion
from askwhy.v1.model_pb2 import Query
from askwhy.v1.types_pb2 import Context, Source
from askwhy_server.attribution.source_attribution import VERIFIED_SOURCE_COUNT
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets.metrics.free_text.terms import extract_terms, split_tokens
from askwhy_server.model_client.concurrency import gather_or_cancel
from askwhy_server.model_client.retries import is_input_error
from askwhy_server.model_client.session import ModelSession

# More sources are deleted in runs, which bounds an explanation at 2 * MAX_GROUPS + 1 regenerations.
MAX_GROUPS = 24

type Reply = str | AskwhyError
"""An answer, or the reason why this input has none."""


class Regenerator:
    """Asks the model of `session` `question` again, once for each distinct deletion.

    `own_answer` is its answer with nothing deleted, if that is known.
    """

    def __init__(
        self,
        session: ModelSession,
        question: str,
        sources: Sequence[Source],
        own_answer: str | None = None,
    ) -> None:
        self._session, self._question, self.sources = session, question, sources
        self._context = parse_context(session.context)
        self._replies: dict[frozenset[int], Reply] = {frozenset(): own_answer} if own_answer else {}

    async def generate_without(self, deletions: Sequence[Collection[int]]) -> list[Reply]:
        """Return the reply after each of `deletions`, which are indices in `sources`."""

        async def generate(deleted: frozenset[int]) -> None:
            session = self._session
            if deleted:
                context, _ = await asyncio.to_thread(
                    self._context.delete_sources, self.sources, deleted
                )
                session = replace(session, context=context)
            self._replies[deleted] = await generate_reply(session, self._question)

        keys = list(map(frozenset, deletions))
        await gather_or_cancel(
            generate(key) for key in dict.fromkeys(keys) if key not in self._replies
        )
        return [self._replies[key] for key in keys]

    async def generate_without_context(self) -> Reply:
        return (await self.generate_without([range(len(self.sources))]))[0]


async def generate_reply(session: ModelSession, question: str) -> Reply:
    """Return the answer to `question`, or an error that concerns only this input."""
    try:
        return (await session.predict([Query(question=question)]))[0].answer
    except AskwhyError as error:
        if not is_input_error(error):
            raise
        return error


def store_reply(deletion: Deletion | SourceDeletion, reply: Reply) -> None:
    deletion.answer, deletion.failure = (reply, "") if isinstance(reply, str) else ("", str(reply))


async def attribute_by_regeneration(
    explanation: Explanation, session: ModelSession, own_answer: str | None, verify: bool
) -> None:
    """Fill the context's fields of `explanation`. Each document is one source."""
    documents = session.context.documents.items
    sources = await asyncio.to_thread(_list_sources, session.context)
    regenerator = Regenerator(session, explanation.question, sources, own_answer)
    if sources:
        await _score_sources(regenerator, explanation)
    explanation.regenerated = True
    explanation.sources.extend(sources)
    for index, (document, source) in enumerate(zip(documents, sources, strict=False)):
        score = source.score if source.HasField("score") else None
        explanation.documents.add(id=document.id or str(index), title=document.title, score=score)
    if isinstance(reply := await regenerator.generate_without_context(), str):
        explanation.no_context_answer = reply
    if verify:
        scored = [index for index, source in enumerate(sources) if source.HasField("score")]
        top_indices = sorted(scored, key=lambda i: -sources[i].score)[:VERIFIED_SOURCE_COUNT]
        deletions = [top_indices[: count + 1] for count in range(len(top_indices))]
        for deleted, reply in zip(
            deletions, await regenerator.generate_without(deletions), strict=True
        ):
            store_reply(explanation.source_deletions.add(source_indices=deleted), reply)


def count_regenerations(context: Context) -> int:
    """The number of requests that attribute an answer to `context`, with the answer's own."""
    group_count = min(len(_list_sources(context)), MAX_GROUPS)
    return min(2 * group_count + 2, 1 << group_count)


def compute_recall(answer: str, reply: str, question: str) -> float:
    """The fraction of the content terms of `answer` that `reply` has, with the same polarity.

    Terms of `question` do not count unless `answer` has no others, because even "the text does
    not say who built the bridge" repeats them.
    """
    if not (terms := _find_terms(answer)):  # As in "No."
        tokens = set(split_tokens(answer))
        return float(tokens <= set(split_tokens(reply)) if tokens else answer in reply)
    question_keys = {key for key, _ in _find_terms(question)}
    expected = {term for term in terms if term[0] not in question_keys} or terms
    return len(expected & _find_terms(reply)) / len(expected)


def _find_terms(text: str) -> set[tuple[str, bool]]:
    return {(term.key, term.is_negated) for term in extract_terms(text)}


def _list_sources(context: Context) -> list[Source]:
    return [
        Source(document_index=index, start=0, end=len(document.text), text=document.text)
        for index, document in enumerate(context.documents.items)
    ] or parse_context(context).list_sources()


async def _score_sources(regenerator: Regenerator, explanation: Explanation) -> None:
    """A difference that lacks a reply is left out. A source that lacks both gets no score."""
    indices = set(range(len(regenerator.sources)))
    runs = np.array_split(sorted(indices), min(len(indices), MAX_GROUPS))
    groups = [set(run.tolist()) for run in runs]
    replies = await regenerator.generate_without(
        [(), indices, *groups, *(indices - group for group in groups)]
    )
    answer, question = explanation.focus or explanation.answer, explanation.question
    with_context, without_context, *recalls = await asyncio.to_thread(
        lambda: [
            compute_recall(answer, r, question) if isinstance(r, str) else None for r in replies
        ]
    )
    for group, without, alone in zip(groups, recalls, recalls[len(groups) :], strict=False):
        pairs = (with_context, without), (alone, without_context)
        if effects := [a - b for a, b in pairs if a is not None and b is not None]:
            for index in group:
                regenerator.sources[index].score = fmean(effects) / len(group)
