"""Runs all services in a background thread on a private socket, behind the standard client."""

import asyncio
import gc
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

from askwhy import Client
from askwhy.channel import StrPath
from askwhy.connection import Connection, Stubs
from askwhy_server.inference.backends.threads import release_openmp_threads
from askwhy_server.inference.config import ModelSettings, PromptSetting
from askwhy_server.model_client.usage import Usage
from askwhy_server.server.app import RunningServer, run_server
from askwhy_server.server.config import ServerSettings

_has_uncollected_server = threading.Event()


def _collect_stopped_servers() -> None:
    """Free gRPC objects that a failed call left in a reference cycle through its traceback.

    gRPC's threads run until its last object is freed, and a child forked before then crashes on
    its first call. A full collection takes about 0.2 s, so it is deferred until a fork.
    """
    if _has_uncollected_server.is_set():
        _has_uncollected_server.clear()
        gc.collect()


os.register_at_fork(before=_collect_stopped_servers)


class _LocalClient(Client):
    def _use_stubs(self, connection: Connection) -> AbstractContextManager[Stubs]:
        release_openmp_threads()
        return super()._use_stubs(connection)


@contextmanager
def local(
    model: StrPath | None = None,
    *,
    backend: str = ModelSettings.backend,
    device: str = ModelSettings.device,
    precision: str = ModelSettings.precision,
    prompt: PromptSetting | None = None,
    max_answer_tokens: int = ModelSettings.max_answer_tokens,
    revision: str | None = None,
    base_url: str | None = None,
    attribution_model: StrPath | None = None,
    max_requests: int = ModelSettings.max_requests,
    request_timeout: float = ModelSettings.request_timeout,
    extra_body: Mapping[str, object] | None = None,
    on_usage: Callable[[Usage], None] | None = None,
) -> Iterator[Client]:
    """Run the services in this process, and yield a `Client` of them.

        with local(model="deepset/roberta-base-squad2") as client:
            explanation = client.explain("Who built the bridge?", passage=text)

    Args:
        model: a hub name, a bundled name, a directory or `package.module:factory`. Default:
            selected by each request's context kind.
        backend: "torch" (default), or "onnx" for a directory from `askwhy export`.
        device: "auto" (default), "cpu", "cuda" or "cuda:N".
        precision: "auto" (default), "float32", "float16" or "bfloat16".
        prompt: for a generative model, a template or a list of chat messages, with `{context}`
            and `{question}`.
        max_answer_tokens: the length at which a generated answer is truncated. Default: 32, or
            1,024 with `base_url`.
        revision: the branch, tag or commit of a hub model. Default: its main branch.
        base_url: an OpenAI-compatible endpoint that serves `model` (docs/remote.md). The key is
            read from `ASKWHY_API_KEY`. Default: load `model` in this process.
        attribution_model: a local generative model that attributes the endpoint's answers.
            `backend`, `device`, `precision` and `revision` apply to it.
        max_requests: the number of concurrent requests to the endpoint. Default: 8.
        request_timeout: the timeout of each, in seconds. Default: 120.
        extra_body: further fields of each. None as a value removes a default field.
        on_usage: with `base_url`, called when the block ends, with the request and token counts.
    """
    source = None if model is None else os.fspath(model)
    model_settings = ModelSettings(
        source,
        backend,
        device,
        precision,
        prompt,
        max_answer_tokens,
        revision,
        base_url=base_url,
        attribution_model=None if attribution_model is None else os.fspath(attribution_model),
        max_requests=max_requests,
        request_timeout=request_timeout,
        extra_body=extra_body,
    )
    with (
        serve_in_background(ServerSettings(model=model_settings, reveal_errors=True)) as server,
        _LocalClient(server.address, timeout=None) as client,
    ):
        try:
            yield client
        finally:
            if on_usage and base_url:
                on_usage(server.usage)


@contextmanager
def serve_in_background(settings: ServerSettings) -> Iterator[RunningServer]:
    """Serve from a thread of this process while the block runs."""
    started: Future[RunningServer] = Future()
    stop_signal: Future[None] = Future()

    async def serve_until_stopped() -> None:
        try:
            async with run_server(settings) as server:
                started.set_result(server)
                await asyncio.wrap_future(stop_signal)
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    coroutine = serve_until_stopped()
    thread = threading.Thread(target=asyncio.run, args=[coroutine], name="askwhy", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        stop_signal.set_result(None)
        if started.done():  # After Ctrl-C during startup, do not wait for a model download.
            thread.join()
        _has_uncollected_server.set()
