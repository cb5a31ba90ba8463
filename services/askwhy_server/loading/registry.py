"""The models that one server offers. A request chooses among them and can never add one."""

import asyncio
import threading
from concurrent.futures import Future

from askwhy.errors import UnknownModel
from askwhy.v1.types_pb2 import CONTEXT_KIND_PASSAGE
from askwhy_server.context.base import Kind
from askwhy_server.inference.config import DEFAULT_MODELS, ModelSettings
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.loading.loader import load_model


class ModelRegistry:
    """Serves `settings.model`, or else the default models, each loaded on first use."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._names = (
            [settings.model] if settings.model else list(dict.fromkeys(DEFAULT_MODELS.values()))
        )
        self._load_tasks: dict[str, asyncio.Task[ModelRunner]] = {}
        self._load_futures: list[Future[ModelRunner]] = []

    async def get_runner(self, name: str, kind: Kind) -> ModelRunner:
        """An empty `name` selects the model by `kind`."""
        name = name or self._settings.model or DEFAULT_MODELS[kind or CONTEXT_KIND_PASSAGE]
        if name not in self._names:
            raise UnknownModel(f"this server has no such model; it has {', '.join(self._names)}")
        if name not in self._load_tasks:
            self._load_tasks[name] = asyncio.create_task(self._load_runner(name))
        task = self._load_tasks[name]
        runner = task.result() if task.done() else await asyncio.shield(task)
        runner.check_kind(kind)
        return runner

    def close(self) -> None:
        """Close each adapter now, or as soon as it has loaded."""
        for future in self._load_futures:
            future.add_done_callback(_close_adapter)

    async def _load_runner(self, name: str) -> ModelRunner:
        future: Future[ModelRunner] = Future()
        self._load_futures.append(future)

        def load_in_thread() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(load_model(name, self._settings))
                except Exception as error:
                    future.set_exception(error)

        # Not the loop's executor, whose threads would block Ctrl-C until a download ends.
        threading.Thread(target=load_in_thread, name="askwhy-load", daemon=True).start()
        try:
            return await asyncio.wrap_future(future)
        except Exception:
            del self._load_tasks[name]  # A failed download may succeed on the next request.
            self._load_futures.remove(future)
            raise


def _close_adapter(future: Future[ModelRunner]) -> None:
    if not future.cancelled() and not future.exception():
        future.result().adapter.close()
