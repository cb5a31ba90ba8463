"""A sequence of model calls about one context, pinned to one model fingerprint."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from askwhy.errors import ContextNeeded, ModelChanged, ModelFailed
from askwhy.v1 import model_pb2 as pb
from askwhy.v1.types_pb2 import Context, Source, Traffic
from askwhy_server.context.kinds import get_kind
from askwhy_server.model_client.base import ModelClient

# During a rolling update, another replica may still serve the pinned fingerprint.
_MAX_FINGERPRINT_MISMATCHES = 12


@dataclass
class ModelSession:
    """Sends `description.fingerprint` with every call, and a large `context` by its digest."""

    client: ModelClient
    description: pb.DescribeResponse
    context: Context
    traffic: Traffic.ValueType
    _context_digest: str = field(default="", init=False)
    _is_digest_rejected: bool = field(default=False, init=False)

    @classmethod
    async def open(
        cls, client: ModelClient, model_name: str, context: Context, traffic: Traffic.ValueType
    ) -> Self:
        """Pin the current fingerprint of `model_name`. An empty name selects by context kind."""
        request = pb.DescribeRequest(model=model_name, kind=get_kind(context))
        return cls(client, await client.describe(request), context, traffic)

    async def predict(self, queries: Sequence[pb.Query]) -> list[pb.Prediction]:
        response = await self._send_request(self.client.predict, pb.PredictRequest(queries=queries))
        if np.isnan([prediction.probability for prediction in response.predictions]).any():
            raise ModelFailed("the model gave NaN as an answer's probability")
        return list(response.predictions)

    async def compute_gradients(
        self,
        question: str,
        prediction: pb.Prediction,
        alphas: NDArray[np.float64],
        sources: Sequence[Source] = (),
        approximate: bool = False,
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Evaluate `prediction.target` at the interpolation coefficients `alphas`.

        Returns log probabilities [alpha, output] and their gradients [alpha, output, feature].
        The features are `sources` if any are given, and otherwise `prediction.features`.
        """
        target = prediction.target
        request = pb.GradientsRequest(
            question=question,
            target=target,
            positions=alphas.tolist(),
            sources=sources,
            approximate=approximate,
        )
        response = await self._send_request(self.client.compute_gradients, request)
        return parse_gradients(response, len(alphas), len(sources or prediction.features))

    async def _send_request[
        Request: (pb.PredictRequest, pb.GradientsRequest),
        Response: (pb.PredictResponse, pb.GradientsResponse),
    ](self, method: Callable[[Request], Awaitable[Response]], request: Request) -> Response:
        request.model, request.fingerprint = self.description.model, self.description.fingerprint
        request.traffic, mismatch_count = self.traffic, 0
        while True:
            digest = "" if self._is_digest_rejected else self._context_digest
            request.context.CopyFrom(Context(digest=digest) if digest else self.context)
            try:
                response = await method(request)
            except ContextNeeded:
                if not digest:
                    raise
                self._is_digest_rejected = True  # With round robin, the next call would miss too.
            except ModelChanged:
                mismatch_count += 1
                if mismatch_count == _MAX_FINGERPRINT_MISMATCHES:
                    raise
            else:
                self._context_digest = self._context_digest or response.context_digest
                return response


def parse_gradients(
    response: pb.GradientsResponse, alpha_count: int, feature_count: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Log probabilities [alpha, output] and their gradients [alpha, output, feature]."""
    log_probs = np.array(response.log_probabilities[:]).reshape(alpha_count, -1)
    gradients = np.array(response.slopes[:])
    if np.isnan(log_probs).any() or not np.isfinite(gradients).all():
        raise ModelFailed("the model gave NaN or infinity as a gradient")
    return log_probs, gradients.reshape(*log_probs.shape, feature_count)
