"""Sends one question of an audit to the model, and turns the result or the error into a record."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from askwhy.errors import AskwhyError, ModelChanged, ModelFailed, Unsupported
from askwhy.v1.attack_pb2 import AttackPlan, AttackReport, AttackResult
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import DescribeResponse
from askwhy_server.attack.rescoring import apply_metric, get_service_metric
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, AttackScorer, select_example_trial
from askwhy_server.audit.client import AuditClient
from askwhy_server.audit.coverage import find_failures
from askwhy_server.audit.diagnosis import needs_source_scores
from askwhy_server.audit.questions import AuditQuestion, QuestionSplits
from askwhy_server.audit.run_directory import (
    Record,
)
from askwhy_server.datasets import Example
from askwhy_server.model_client.base import check_answer
from askwhy_server.model_client.retries import RetryPolicy, is_input_error

_HEALTH_CHECK_QUESTION_COUNT = 8


@dataclass(frozen=True)
class QuestionRunner:
    """Calls `model` through `client`. Raises `ModelChanged` if its fingerprint changes."""

    client: AuditClient
    model: DescribeResponse
    splits: QuestionSplits
    retry_policy: RetryPolicy

    def explain(
        self, question: AuditQuestion, tolerance: float | None, default_program: bool
    ) -> Record:
        """Explain and score the answer. A wrong one gets the source scores of its diagnosis."""

        def explain_example(example: Example) -> AttackReport:
            explanation = self.client.explain(
                "" if default_program else example.question,
                context=example.load_context(),
                attribute="question",
                default_program=default_program,
                tolerance=tolerance,
                traffic="audit",
            )
            if explanation.fingerprint != self.model.fingerprint:
                raise ModelChanged
            check_answer(explanation)
            explanation.cached = False  # A resumed run must write the same bytes as a clean run.
            metric = example.bind_metric(self.splits.metric)
            score = AttackScorer(metric, explanation.answer, example.answers).original_score
            if score < CORRECT_THRESHOLD and needs_source_scores(example, explanation):
                self._add_source_scores(example, explanation)
            metric_name = self.splits.metric_name
            return AttackReport(explanation=explanation, metric=metric_name, original=score)

        return self._create_record(question, explain_example)

    def attack(
        self,
        question: AuditQuestion,
        explanation: Explanation,
        plan: AttackPlan,
        attack_names: Sequence[str],
        seed: int,
        skip_controls: bool,
    ) -> Record:
        """Attack `question`, reusing its `explanation`."""

        def attack_example(example: Example) -> AttackReport:
            report = self.client.attack(
                example.question,
                context=example.load_context(),
                gold=example.answers,
                attacks=attack_names,
                skip_controls=skip_controls,
                plan=plan,
                metric=get_service_metric(self.splits.metric),
                seed=seed,
                explanation=explanation,
                variants=question.variants,
                traffic="audit",
            )
            apply_metric(report, example.bind_metric(self.splits.metric), example.answers)
            for result in report.results:
                _clear_unused_contexts(result)
            return report

        return self._create_record(question, attack_example)

    def _add_source_scores(self, example: Example, explanation: Explanation) -> None:
        """Attribute a wrong answer to the context. If the model cannot, the diagnosis uses text."""
        # Scoring a given answer is cheaper than generating it, but appends the end token.
        is_scorable = self.model.capabilities.answer_scoring and not explanation.truncated
        explain_sources = partial(
            self.client.explain,
            example.question,
            context=example.load_context(),
            answer=explanation.answer if is_scorable else None,
            attribute="context",
            traffic="audit",
        )
        try:
            scores = self.retry_policy.confirm_failures(explain_sources)
        except AskwhyError as error:
            if is_input_error(error) or isinstance(error, Unsupported):
                return
            raise
        if scores.fingerprint != self.model.fingerprint:
            raise ModelChanged
        if scores.answer == explanation.answer:
            explanation.sources.extend(scores.sources)
            explanation.documents.extend(scores.documents)
            explanation.regenerated = scores.regenerated
            if scores.HasField("no_context_answer"):
                explanation.no_context_answer = scores.no_context_answer

    def _create_record(
        self, question: AuditQuestion, call_model: Callable[[Example], AttackReport]
    ) -> Record:
        """Run `call_model` with retries. An error specific to `question` becomes its refusal."""
        report, refusal, refusal_type = AttackReport(), "", ""
        try:
            report = self.retry_policy.call(partial(call_model, question.example), find_failures)
        except ModelChanged:
            raise ModelChanged(
                "the model was replaced during the audit; restore it to resume, "
                "or choose another --out"
            ) from None
        except AskwhyError as error:
            is_server_fault = isinstance(error, ModelFailed) and not self._is_healthy(question)
            if is_server_fault or not is_input_error(error):
                raise
            refusal_type = type(error).__name__
            refusal = str(error) or refusal_type
        return Record(question.example.id, question.key, report, refusal, refusal_type)

    def _is_healthy(self, failed_question: AuditQuestion) -> bool:
        """Return whether the model still answers a question other than `failed_question`."""
        examples = (
            other.example for other in self.splits.evaluation_split if other is not failed_question
        )
        for example in islice(examples, _HEALTH_CHECK_QUESTION_COUNT):
            context = example.load_context()
            with suppress(AskwhyError):
                predict = partial(self.client.predict, context=context, traffic="audit")
                self.retry_policy.call(partial(predict, example.question))
                return True
        return False


def _clear_unused_contexts(result: AttackResult) -> None:
    """Clear the large edited contexts in `result` to save space, except the exported trial's."""
    exported_trial = select_example_trial(result)
    for trial in (*result.trials, *result.controls):
        if trial.HasField("context") and trial != exported_trial:
            del trial.context.history[:]
            match trial.context.WhichOneof("kind"):
                case "table":
                    trial.context.table.csv = ""
                case "image":
                    trial.context.image = b""
                case "documents":
                    del trial.context.documents.items[:]
