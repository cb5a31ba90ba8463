"""Request coalescing: concurrent requests with the same key share one computation."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from contextvars import copy_context
from dataclasses import dataclass, replace

from askwhy_server.request_context import RequestContext, current_request, get_request_context


@dataclass
class _SharedTask[T]:
    task: asyncio.Task[T]
    request_context: RequestContext
    waiter_count: int = 0


class SingleFlight[T]:
    """A shared task has its waiters' latest deadline, and is cancelled when none remains."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, _SharedTask[T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def run(self, key: Hashable, compute: Callable[[], Coroutine[None, None, T]]) -> T:
        """Await the task for `key`, and first start it with `compute()` if none is in flight."""
        caller = get_request_context()
        if key not in self._tasks:
            request_context, task_context = replace(caller), copy_context()
            task_context.run(current_request.set, request_context)
            task = asyncio.create_task(compute(), context=task_context)
            self._tasks[key] = _SharedTask(task, request_context)
        shared = self._tasks[key]
        shared.request_context.deadline = max(shared.request_context.deadline, caller.deadline)
        shared.waiter_count += 1
        try:
            return await asyncio.shield(shared.task)
        finally:
            shared.waiter_count -= 1
            if not shared.waiter_count:
                self._tasks.pop(key).task.cancel()
