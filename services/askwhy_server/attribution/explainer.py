"""Serves explanation requests: validation, cache lookup, request coalescing and restarts."""

import asyncio
import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import TTLCache

from askwhy import limits
from askwhy.errors import InvalidInput, ModelChanged
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation
from askwhy.v1.model_pb2 import DescribeResponse
from askwhy.v1.types_pb2 import TRAFFIC_MONITOR
from askwhy_server.attribution.cache import Cache
from askwhy_server.attribution.context_details import (
    add_excluded_rows,
    clear_context_text,
    restore_context,
)
from askwhy_server.attribution.integrated_gradients import (
    compute_explanation,
    get_attribution_scope,
    get_tolerance,
)
from askwhy_server.attribution.observer import AttributionObserver
from askwhy_server.attribution.remote_explanation import compute_remote_explanation, resolve_scope
from askwhy_server.attribution.single_flight import SingleFlight
from askwhy_server.attribution.support import compute_support
from askwhy_server.context.base import Kind
from askwhy_server.context.kinds import compute_digest, get_kind, parse_context
from askwhy_server.model_client.admission import AdmissionController
from askwhy_server.model_client.base import ModelClient
from askwhy_server.model_client.session import ModelSession
from askwhy_server.request_context import get_traffic_label

# Increment on any change to an explanation's fields or computation.
CACHE_FORMAT_VERSION = 8
_MAX_RESTARTS = 3
# A cache hit within this time of a Describe call needs no other. Replacing a model takes longer.
DESCRIPTION_TTL_SECONDS = 0.5


@dataclass
class Explainer:
    """Explains the answers of the models behind `client`.

    Only computations pass through `admission`: a cache hit or a shared result is never rejected.
    """

    client: ModelClient
    cache: Cache
    admission: AdmissionController
    observer: AttributionObserver = field(default_factory=AttributionObserver)
    _in_flight: SingleFlight[bytes] = field(default_factory=SingleFlight, init=False)
    _descriptions: TTLCache[tuple[str, Kind], DescribeResponse] = field(
        default_factory=lambda: TTLCache(64, DESCRIPTION_TTL_SECONDS), init=False
    )

    async def explain(self, request: ExplainRequest) -> Explanation:
        """Explain one answer. If the model is replaced meanwhile, restart with its new weights.

        Raises `InvalidInput` if `request` is invalid or the model lacks a required capability.
        """
        _validate_request(request)
        for _ in range(_MAX_RESTARTS):
            with suppress(ModelChanged):
                return await self._get_or_compute(request)
            self._descriptions.clear()
        return await self._get_or_compute(request)

    async def _open_session(self, request: ExplainRequest) -> ModelSession:
        key = request.model, get_kind(request.context)
        if description := self._descriptions.get(key):
            return ModelSession(self.client, description, request.context, request.traffic)
        session = await ModelSession.open(
            self.client, request.model, request.context, request.traffic
        )
        self._descriptions[key] = session.description
        return session

    async def _get_or_compute(self, request: ExplainRequest) -> Explanation:
        traffic, session = request.traffic, await self._open_session(request)
        request = resolve_scope(request, session.description)
        cache_key = _compute_cache_key(request, session.description.fingerprint)
        # Coalescing across traffic classes would run an interactive request at audit priority.
        task_key = cache_key, get_traffic_label(traffic)
        # A remote model's weights can change without a change of its fingerprint.
        skips_cache = session.description.remote or task_key in self._in_flight
        cached = None if skips_cache else await self.cache.get(cache_key)
        miss_type = "shared" if task_key in self._in_flight else "miss"
        self.observer.record_cache_lookup("hit" if cached else miss_type)
        serialized = cached or await self._in_flight.run(
            task_key, lambda: self._compute_and_cache(request, session, cache_key)
        )
        explanation = Explanation.FromString(serialized)
        explanation.cached, explanation.model = bool(cached), session.description.model
        if session.description.device_warning:
            explanation.device_warning = session.description.device_warning
        await restore_context(explanation, request.context)
        if explanation.HasField("trust"):
            self.observer.record_trust_signals(explanation, traffic)
        if traffic == TRAFFIC_MONITOR and get_attribution_scope(request) != "question":
            support = await asyncio.to_thread(compute_support, explanation)
            self.observer.record_support(explanation, support)
        return explanation

    async def _compute_and_cache(
        self, request: ExplainRequest, session: ModelSession, cache_key: str
    ) -> bytes:
        with self.admission.admit_request(session.description.model, request.traffic):
            if is_remote := session.description.remote:
                explanation = await compute_remote_explanation(request, session)
            else:
                explanation = await compute_explanation(request, session)
            await add_excluded_rows(explanation, request.context)
        if explanation.evaluations:
            self.observer.record_integral(explanation)
        clear_context_text(explanation)
        serialized = explanation.SerializeToString()
        if not is_remote:
            await self.cache.put(cache_key, serialized)
        return serialized


def _validate_request(request: ExplainRequest) -> None:
    if not request.default_program:
        limits.check_question(request.question)
    elif request.question:
        raise InvalidInput("question must be empty when default_program is set")
    parse_context(request.context).check_limits()
    if get_attribution_scope(request) not in {"question", "context", "both"}:
        raise InvalidInput(
            f"attribute must be question, context or both, not {request.attribute[:30]!r}"
        )
    limits.check_size("focus", len(request.focus), limits.MAX_ANSWER_CHARACTERS, "characters")
    if not limits.MIN_TOLERANCE <= get_tolerance(request) <= 1:
        raise InvalidInput(f"tolerance must be from {limits.MIN_TOLERANCE} to 1")
    if request.HasField("steps") and not 1 <= request.steps <= limits.MAX_STEPS:
        raise InvalidInput(f"steps must be from 1 to {limits.MAX_STEPS:,}")


def _compute_cache_key(request: ExplainRequest, fingerprint: str) -> str:
    answer = request.answer if request.HasField("answer") else None
    focus = request.focus if request.HasField("focus") else None
    inputs = fingerprint, compute_digest(request.context), request.question, answer
    options = (
        get_tolerance(request),
        request.steps,
        request.verify,
        get_attribution_scope(request),
        focus,
    )
    digest = hashlib.sha256(json.dumps(inputs + options).encode()).hexdigest()
    return f"askwhy:{CACHE_FORMAT_VERSION}:{digest}"
