"""Chooses between float16 and bfloat16 for a language model that is stored in 16 bits.

bfloat16 has three fewer significant bits, which puts noise in the probability along the path. So
float16 is the default, unless the model's activations exceed its range.
"""

from typing import Any

import numpy as np
import torch

from askwhy.errors import InvalidInput, ModelFailed
from askwhy.v1.model_pb2 import GradientsRequest, Query
from askwhy_server.context import probes
from askwhy_server.inference.adapters.base import Adapter
from askwhy_server.inference.backends.half_weights_backend import HalfWeightsBackend
from askwhy_server.inference.batch import Array
from askwhy_server.inference.runner import ModelRunner
from askwhy_server.logs import log

# Of a log probability, relative to 1 plus its magnitude. It allows for bfloat16's own rounding.
_TOLERANCE = 0.1


def select_half_precision(
    name: str, adapter: Adapter[Any], backend: HalfWeightsBackend, precision: str
) -> None:
    """Convert `backend` to float16 if that reproduces its results, and otherwise to bfloat16."""
    expected = _score_probes(name, adapter, backend)
    if precision == "bfloat16":
        return
    use_float16 = all(w.abs().max() < 2**15 for w in backend.network.parameters() if w.numel())
    if use_float16 and backend.dtype != torch.float16:
        backend.convert_weights(torch.float16)
        actual = _score_probes(name, adapter, backend)
    else:
        actual = expected
    use_float16 &= bool(np.allclose(actual, expected, _TOLERANCE, _TOLERANCE))
    log.info("speed-up", model=name, name="float16 weights", kept=use_float16)
    if not use_float16:
        if precision == "float16":
            raise InvalidInput(f"{name} overflows in float16; use --precision bfloat16 or float32")
        backend.convert_weights(torch.bfloat16)


def _score_probes(name: str, adapter: Adapter[Any], backend: HalfWeightsBackend) -> Array:
    """The log probabilities of the probes' answers, or NaN if one or its gradient overflows."""
    context, questions = probes.create_example(adapter.kinds[0])
    log_probs: list[float] = []
    try:
        runner = ModelRunner(name, adapter, backend)
        for question, answer in zip(questions, probes.ANSWERS_BY_QUESTION.values(), strict=True):
            (prediction,) = runner.predict_sync(context, [Query(question=question, answer=answer)])
            request = GradientsRequest(
                context=context, question=question, target=prediction.target, positions=[1]
            )
            log_probs += runner.run_sync(runner.preprocess_gradients(request)).log_probabilities
    except ModelFailed:
        return np.array(np.nan)
    return np.array(log_probs)
