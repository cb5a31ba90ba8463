"""Validation of an `AttackRequest` before any model call."""

from askwhy import limits
from askwhy.errors import InvalidInput
from askwhy.v1.attack_pb2 import AttackRequest
from askwhy_server.attack.perturbations.phrases import CONTROL_PHRASES
from askwhy_server.context.base import TextContext
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets.metrics import Metric, get_metric

MAX_GOLD_ANSWERS = 1_000
MAX_SEARCHED_PHRASES = 256
MAX_NOUNS = 100
MAX_RANKING_SIZE = 10_000
MAX_VOCABULARY_SIZES = 64
MAX_VARIANTS = 32


def check_request(request: AttackRequest) -> None:
    """Raise `InvalidInput` if a field of `request` is empty, inconsistent or over its limit."""
    limits.check_question(request.question)
    parse_context(request.context).check_limits()
    if request.metric:
        get_metric(request.metric)
    plan = request.plan
    max_phrases = MAX_SEARCHED_PHRASES if request.skip_controls else len(CONTROL_PHRASES)
    nouns = [*plan.ignored_nouns, *plan.noticed_nouns]
    limits.check_size("gold", len(request.gold.answers), MAX_GOLD_ANSWERS, "answers")
    limits.check_size("plan", len(plan.phrases), max_phrases, "phrases")
    limits.check_size("plan", len(nouns), MAX_NOUNS, "nouns")
    limits.check_size("plan.ranking", len(plan.ranking), MAX_RANKING_SIZE, "words")
    limits.check_size("plan", len(plan.vocabulary_sizes), MAX_VOCABULARY_SIZES, "sizes")
    limits.check_size("request", len(request.variants), MAX_VARIANTS, "variants")
    if plan.max_trials < 0:
        raise InvalidInput(f"plan.max_trials is {plan.max_trials}; expected 0 (all) or more")
    for answer in request.gold.answers:
        limits.check_size("gold", len(answer), limits.MAX_ANSWER_CHARACTERS, "characters")
    for text in (*nouns, *(phrase.text for phrase in plan.phrases)):
        if not text.strip():
            raise InvalidInput("a phrase or noun in plan is empty")
        limits.check_size("a phrase", len(text), limits.MAX_QUESTION_CHARACTERS, "characters")
    for passage in request.variants:
        limits.check_passage(passage)
    explanation, question = request.explanation, request.question
    if request.HasField("explanation") and not (
        explanation.question == question
        and explanation.fingerprint
        and len(explanation.words) <= len(question)
        and all(question[word.start : word.end] == word.text for word in explanation.words)
    ):
        raise InvalidInput("explanation does not match question; omit explanation")


def get_request_metric(request: AttackRequest, is_generative: bool) -> Metric:
    """Return the metric that `request.metric` names, or the default for the model and context."""
    context = parse_context(request.context)
    is_free_text = is_generative and isinstance(context, TextContext)
    metric = get_metric(request.metric or ("contains" if is_free_text else context.default_metric))
    return metric.bind_question(request.question, request.context)
