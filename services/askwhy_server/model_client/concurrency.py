"""Concurrent model calls that stop at the first failure."""

import asyncio
from collections.abc import Awaitable, Iterable


async def gather_or_cancel[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but an error cancels the other `calls`, which may cost money."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
