"""Scores a model's answers on a data set."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from msgspec import Struct

from askwhy.errors import AskwhyError, InvalidInput, ModelChanged, ModelFailed
from askwhy.v1.model_pb2 import DescribeResponse, Prediction
from askwhy_server.audit.client import AuditClient
from askwhy_server.audit.concurrency import map_concurrently
from askwhy_server.audit.coverage import has_enough_answers
from askwhy_server.audit.questions import join_context_text
from askwhy_server.datasets import METRICS, Dataset, Example, Metric, compute_exact_match, summarise
from askwhy_server.model_client.base import check_answer
from askwhy_server.model_client.retries import RetryPolicy, is_input_error

# With this many calls in flight, the server can batch sequences of similar length.
_CONCURRENCY = 32
_EXACT_MATCH = Metric("exact_match", compute_exact_match, METRICS["f1"].normalize)
TRUNCATION_MESSAGE = "the answer was cut off at the token limit (--max-answer-tokens)"


class Evaluation(Struct, frozen=True):
    """The result of `evaluate`. Field names are the keys of `--json`; scores run from 0 to 100."""

    count: int
    metric: str
    score: float
    exact_match: float | None
    """None unless `metric` is "f1"."""
    refused: int
    """The number of questions in `count` that the model rejected. They score 0."""
    skipped: int
    """The number of rows not in `count`: unreadable, or without a gold answer."""
    problems: list[str]
    """One message for each skipped row, and each refused, failed or truncated question."""
    failed: int = 0
    """The number of valid questions that the model failed on. They are not in `count`."""
    truncated: int = 0
    """The number of answers that were cut off at the token limit, and scored as they stand."""


def select_labeled_examples(examples: Sequence[Example]) -> list[Example]:
    """Return the `examples` that have gold answers. Raise `InvalidInput` if there are none."""
    if not (labeled := [example for example in examples if example.answers is not None]):
        raise InvalidInput("no question has a gold answer; add `answers`, or use `askwhy audit`")
    return labeled


def evaluate_examples(
    client: AuditClient,
    dataset: Dataset,
    examples: Sequence[Example],
    on_answer: Callable[[], None],
) -> Evaluation:
    """Score `examples` with the metric of `dataset`, calling `on_answer` after each question.

    Raises `ModelFailed` if the model fails on too many questions for a score to mean anything.
    """
    labeled = sorted(select_labeled_examples(examples), key=_get_sort_key)
    model = client.describe(kind=labeled[0].kind)  # No retries: a wrong address fails at once.
    metric = dataset.select_metric(model.capabilities.generative)
    predictions = _predict_answers(client, labeled, model, on_answer)
    outcomes = list(zip(labeled, predictions, strict=True))
    refusals, failures, truncations = list[str](), list[str](), list[str]()
    for example, outcome in outcomes:
        if isinstance(outcome, AskwhyError):
            messages = failures if isinstance(outcome, ModelFailed) else refusals
            messages.append(f"question {example.id}: {outcome}")
        elif outcome.truncated:
            truncations.append(f"question {example.id}: {TRUNCATION_MESSAGE}")
    if len(refusals) == len(labeled):
        raise InvalidInput(f"the model refused every question; {refusals[0]}")
    if not has_enough_answers(len(failures), len(labeled) - len(refusals)):
        counts = f"{len(failures):,} of {len(labeled):,}"
        raise ModelFailed(f"no score: the model failed on {counts} questions; {failures[0]}")
    outcomes = [pair for pair in outcomes if not isinstance(pair[1], ModelFailed)]
    scored_examples = [example for example, _ in outcomes]

    def compute_mean_score(metric: Metric) -> float:
        scores = [
            example.bind_metric(metric).score(outcome.answer, example.answers or ())
            if isinstance(outcome, Prediction)
            else 0
            for example, outcome in outcomes
        ]
        return summarise(scored_examples, scores)

    skipped = list(map(str, dataset.problems))
    skipped += [f"question {row.id}: no gold answer" for row in examples if row.answers is None]
    return Evaluation(
        count=len({example.variant_of or example.id for example in scored_examples}),
        metric=metric.name,
        score=compute_mean_score(metric),
        exact_match=compute_mean_score(_EXACT_MATCH) if metric.name == "f1" else None,
        refused=len(refusals),
        skipped=len(skipped),
        problems=skipped + refusals + failures + truncations,
        failed=len(failures),
        truncated=len(truncations),
    )


def _predict_answers(
    client: AuditClient,
    examples: Sequence[Example],
    model: DescribeResponse,
    on_answer: Callable[[], None],
) -> list[Prediction | AskwhyError]:
    """Return the prediction or the input error of each of `examples`, all from one model."""
    policy, describe = (
        RetryPolicy(not model.remote),
        partial(client.describe, kind=examples[0].kind),
    )

    def predict_answer(example: Example) -> Prediction:
        context = example.load_context()
        return check_answer(client.predict(example.question, context=context, traffic="audit"))

    def get_outcome(example: Example) -> Prediction | AskwhyError:
        try:
            return policy.call(partial(predict_answer, example))
        except AskwhyError as error:
            if not is_input_error(error):
                raise
            return error
        finally:
            on_answer()

    with closing(policy):
        outcomes = map_concurrently(get_outcome, examples, _CONCURRENCY)
        if policy.call(describe).fingerprint != model.fingerprint:
            raise ModelChanged("the model was replaced during the evaluation; run it again")
    return outcomes


def _get_sort_key(example: Example) -> tuple[int, str]:
    """Order by text length for batching, then by context for the server's context cache."""
    text = join_context_text(example)
    return len(text), str(text or example.table or example.image)
