"""The `judge` metric, which asks a Python function or a model whether an answer is correct."""

import inspect
import json
import numbers
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from askwhy.errors import InfrastructureError, InvalidInput
from askwhy_server.datasets.metrics.base import FreeTextMetric
from askwhy_server.datasets.metrics.free_text.contains import normalize_free_text

JUDGE_METRIC = "judge"
_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")
_PARAMETERS = ("question", "answer", "gold_answers", "context")
_VERDICT = re.compile(r"(?i)\W*(?:(?P<correct>yes)|no)\b")


class JudgeFunction(Protocol):
    """Returns a bool, or a score from 0 to 1. Several threads may call it at once."""

    def __call__(
        self, *, question: str, answer: str, gold_answers: Sequence[str], context: str
    ) -> float: ...


class JudgeError(InfrastructureError):
    """The judge gave no verdict. It is never the audited model's failure, nor a score."""


def is_function_name(judge: str) -> bool:
    """Return whether `judge` has the form `package.module:function` instead of naming a model."""
    return bool(_FUNCTION_NAME.fullmatch(judge))


def import_judge_function(name: str) -> JudgeFunction:
    """Import the function `name`, given as `package.module:function`."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # As for a model's factory.
    try:
        function: JudgeFunction = pkgutil.resolve_name(name)
    except Exception as error:  # Importing runs the user's code.
        raise InvalidInput(f"cannot import the judge {name}: {error!r}") from error
    return function


def build_model_judge(generate_reply: Callable[[str], str]) -> JudgeFunction:
    """Return a judge that uses `generate_reply`, which maps a prompt to a model's reply."""

    def judge_answer(
        *, question: str, answer: str, gold_answers: Sequence[str], context: str
    ) -> float:
        references = list(gold_answers) or ["I don't know."]
        # JSON quoting keeps a line break in `answer` from starting a new part of the prompt.
        question, reference, answer = (
            " or ".join(json.dumps(text, ensure_ascii=False) for text in dict.fromkeys(texts))
            for texts in ([question], references, [answer or "I don't know."])
        )
        reply = generate_reply(
            f"Question: {question}\nReference answer: {reference}\nCandidate answer: {answer}\n\n"
            "Does the candidate answer state the same fact as the reference answer? Wording does "
            "not matter, but numbers, names and negation do."
        )
        if not (verdict := _VERDICT.match(reply)):
            raise ValueError(f"the reply {reply[:60]!r} is neither yes nor no")
        return bool(verdict["correct"])

    return judge_answer


def build_judge_metric(name: str, function: JudgeFunction) -> FreeTextMetric:
    """Return the metric that calls `function`. `name` identifies it in error messages."""
    try:
        inspect.signature(function).bind(**dict.fromkeys(_PARAMETERS))
    except TypeError as error:
        parameters = ", ".join(_PARAMETERS)
        raise InvalidInput(f"the judge {name} must take {parameters} by keyword: {error}") from None

    def compute_score(
        answer: str, gold_answers: Sequence[str], question: str = "", context: str = ""
    ) -> float:
        try:
            score = function(
                question=question, answer=answer, gold_answers=list(gold_answers), context=context
            )
        except Exception as error:
            raise JudgeError(f"the judge {name} failed: {error!r}") from error
        if not (isinstance(score, numbers.Real | np.bool_) and 0 <= float(score) <= 1):
            raise JudgeError(f"the judge {name} returned {score!r:.60}; expected a bool or 0 to 1")
        return float(score)

    return FreeTextMetric(JUDGE_METRIC, compute_score, normalize_free_text, f"judge {name}")
