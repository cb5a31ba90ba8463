"""An in-memory `ModelClient` whose Integrated Gradients scores have a closed form."""

import math
import re

from askwhy.errors import ModelChanged
from askwhy.v1 import model_pb2 as pb

BASELINE_PROBABILITY = 0.1
WORD_WEIGHTS = {"When": 0.5, "bridge": 0.2, "built": -0.05, "please": -0.4}
QUESTION = "When was the bridge built"
PASSAGE = "The bridge was built in 1911."
ANSWER = "1911"


class LinearModelClient:
    """P(ANSWER) = BASELINE_PROBABILITY + alpha * the sum of the question's `WORD_WEIGHTS`.

    A word's exact score is therefore its weight. Below 0.5, the model answers "unknown".
    """

    def __init__(self, capabilities=None):
        self.capabilities, self.fingerprint = capabilities, "version-1"
        self.predict_requests = []

    async def describe(self, request):
        return pb.DescribeResponse(
            model="linear",
            fingerprint=self.fingerprint,
            round_width=2,
            capabilities=self.capabilities,
        )

    async def predict(self, request):
        self._check_fingerprint(request)
        self.predict_requests.append(request)
        return pb.PredictResponse(predictions=map(_predict_query, request.queries))

    async def compute_gradients(self, request):
        self._check_fingerprint(request)
        weights = _get_weights(request.question)
        probabilities = [BASELINE_PROBABILITY + alpha * sum(weights) for alpha in request.positions]
        return pb.GradientsResponse(
            log_probabilities=map(math.log, probabilities),
            slopes=[weight / probability for probability in probabilities for weight in weights],
        )

    def _check_fingerprint(self, request):
        if request.fingerprint != self.fingerprint:
            raise ModelChanged("fingerprint mismatch")


def _get_weights(question):
    return [WORD_WEIGHTS.get(word, 0) for word in question.split()]


def _predict_query(query):
    alpha = 0 if query.baseline else 1
    probability = BASELINE_PROBABILITY + alpha * sum(_get_weights(query.question))
    answer = query.answer or (ANSWER if probability >= 0.5 else "unknown")
    features = [
        pb.Feature(kind=pb.FEATURE_KIND_QUESTION_TOKEN, start=match.start(), end=match.end())
        for match in re.finditer(r"\S+", query.question)
    ]
    probability = probability if answer == ANSWER else 1 - probability
    return pb.Prediction(answer=answer, probability=probability, features=features)
