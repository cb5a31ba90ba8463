"""Asks a model again with some of a context's sources really deleted."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from askwhy.errors import InvalidInput
from askwhy.limits import MAX_ANSWER_CHARACTERS
from askwhy.v1.model_pb2 import Prediction, Query
from askwhy.v1.types_pb2 import Context, Source
from askwhy_server.context.base import BaseContext
from askwhy_server.model_client.session import ModelSession

# The effect, in nats, of a deletion that leaves a model unable to give the answer at all.
MAX_EFFECT = 20.0
_CONCURRENT_CALLS = 8


class SourceAblator:
    """Scores the answer of `prediction` to `question`, on edits of `context`."""

    def __init__(
        self,
        session: ModelSession,
        context: BaseContext[Any],
        sources: list[Source],
        question: str,
        prediction: Prediction,
    ) -> None:
        self.session, self.context, self.sources = session, context, sources
        self.question, self.prediction = question, prediction
        self._call_slots = asyncio.Semaphore(_CONCURRENT_CALLS)

    async def open_session(self, deleted: Collection[int]) -> tuple[ModelSession, list[Source]]:
        """A session on the context without the `deleted` indices, and the other sources in it."""
        if not deleted:
            return self.session, self.sources
        message, remaining = await asyncio.to_thread(
            self.context.delete_sources, self.sources, set(deleted)
        )
        return self.with_context(message), remaining

    def with_context(self, message: Context) -> ModelSession:
        return replace(self.session, context=message)

    async def score_deletions(self, deletions: Iterable[Collection[int]]) -> list[float]:
        """The answer's log probability after each deletion, or its floor if it is impossible."""

        async def score_deletion(deleted: Collection[int]) -> float:
            async with self._call_slots:
                scored = await self.score_answer((await self.open_session(deleted))[0])
            floor = self.prediction.log_probability - MAX_EFFECT
            if scored is None:
                return floor
            is_exact = self.session.description.capabilities.generative
            return scored.log_probability if is_exact else max(scored.log_probability, floor)

        return list(await asyncio.gather(*map(score_deletion, deletions)))

    async def score_answer(self, session: ModelSession) -> Prediction | None:
        """The answer's score on the context of `session`. None if it is impossible."""
        query, answer = Query(question=self.question), self.prediction.answer
        if session.description.capabilities.generative:
            query.target.CopyFrom(self.prediction.target)
        elif len(answer) <= MAX_ANSWER_CHARACTERS:
            query.answer = answer
        prediction = await self.predict(session, query)
        is_scored = query.HasField("target") or query.HasField("answer")
        return prediction if prediction and (is_scored or prediction.answer == answer) else None

    async def predict(self, session: ModelSession, query: Query) -> Prediction | None:
        """None if the model refuses the edited context, as when it no longer holds the answer."""
        try:
            return (await session.predict([query]))[0]
        except InvalidInput:
            return None
