"""A `ModelClient` that selects another client by the request's model name."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from copy import deepcopy

from askwhy.errors import AskwhyError, InvalidInput, UnknownModel
from askwhy.v1 import model_pb2 as pb
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import get_kind, get_kind_plural
from askwhy_server.model_client.base import ModelClient

type _ModelRequest = pb.DescribeRequest | pb.PredictRequest | pb.GradientsRequest

KINDS_TTL_SECONDS = 30.0
_REFRESH_TIMEOUT_SECONDS = 2.0


class ModelRouter:
    """Routes by the names of `--upstream`, which are the keys of `clients`.

    A request without a name goes to the first model that supports its context kind. A model can
    be replaced under its name, so its kinds are cached for `KINDS_TTL_SECONDS` only, and are
    fetched again before such a request is refused.
    """

    def __init__(self, clients: Mapping[str, ModelClient]) -> None:
        self._clients = clients
        self._supported_kinds: dict[str, list[Kind]] = {}
        self._fetch_times: dict[str, float] = {}

    async def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        async def describe_model(name: str) -> pb.DescribeResponse:
            response = await self._clients[name].describe(remove_model_name(request))
            response.model = name
            return response

        return await self._route_call(request.model, request.kind, describe_model)

    async def predict(self, request: pb.PredictRequest) -> pb.PredictResponse:
        return await self._route_call(
            request.model,
            get_kind(request.context),
            lambda name: self._clients[name].predict(remove_model_name(request)),
        )

    async def compute_gradients(self, request: pb.GradientsRequest) -> pb.GradientsResponse:
        return await self._route_call(
            request.model,
            get_kind(request.context),
            lambda name: self._clients[name].compute_gradients(remove_model_name(request)),
        )

    async def _route_call[Response](
        self, requested_name: str, kind: Kind, call: Callable[[str], Awaitable[Response]]
    ) -> Response:
        """An unavailable model raises an error; there is no failover to a different model."""
        if requested_name and requested_name not in self._clients:
            raise UnknownModel(f"this server has no such model; it has {', '.join(self._clients)}")
        if requested_name or len(self._clients) == 1 or not kind:
            return await call(requested_name or next(iter(self._clients)))
        name = await self._find_model(kind, KINDS_TTL_SECONDS) or await self._find_model(kind, 0)
        if name:
            try:
                return await call(name)
            except InvalidInput:
                if (current_name := await self._find_model(kind, 0)) == name:
                    raise
                if current_name:
                    return await call(current_name)
        raise InvalidInput(f"none of this server's models supports {get_kind_plural(kind)}")

    async def _find_model(self, kind: Kind, max_age_seconds: float) -> str | None:
        for name in self._clients:
            if name not in self._supported_kinds:
                await self._fetch_kinds(name)
            elif time.monotonic() - self._fetch_times[name] >= max_age_seconds:
                self._fetch_times[name] = time.monotonic()
                # An unreachable model keeps its last kinds, so that calls to later ones succeed.
                with suppress(AskwhyError, TimeoutError):
                    await asyncio.wait_for(self._fetch_kinds(name), _REFRESH_TIMEOUT_SECONDS)
            if kind in self._supported_kinds[name]:
                return name
        return None

    async def _fetch_kinds(self, name: str) -> None:
        description = await self._clients[name].describe(pb.DescribeRequest())
        self._supported_kinds[name] = list(description.kinds)
        self._fetch_times[name] = time.monotonic()


def remove_model_name[T: _ModelRequest](request: T) -> T:
    """Copy `request` without `model`: a model server does not know its `--upstream` name."""
    request = deepcopy(request)
    request.model = ""
    return request
