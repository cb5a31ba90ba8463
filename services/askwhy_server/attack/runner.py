"""Runs the attacks on one question: explain, perturb, predict and score."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from askwhy.errors import AskwhyError, InvalidContext, Unsupported
from askwhy.v1.attack_pb2 import (
    BEHAVIOR_PLANTED,
    EXPECTATION_STAY,
    AttackPlan,
    AttackReport,
    AttackRequest,
    AttackResult,
)
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Traffic
from askwhy_server.attack.guidance import AttackGuide, ExplanationProvider
from askwhy_server.attack.overstability import restrict_vocabulary
from askwhy_server.attack.perturbations import select_attacks
from askwhy_server.attack.perturbations.base import Attack, AttackInput, Guidance, Perturbation
from askwhy_server.attack.query_cache import QueryCache
from askwhy_server.attack.scoring import CORRECT_THRESHOLD, STABILITY, AttackScorer
from askwhy_server.attack.validation import check_request, get_request_metric
from askwhy_server.attack.vocabulary import is_word
from askwhy_server.attribution.deletions import ablate_words
from askwhy_server.context.kinds import get_kind
from askwhy_server.model_client.admission import AdmissionController
from askwhy_server.model_client.base import ModelClient
from askwhy_server.model_client.retries import is_input_error
from askwhy_server.model_client.session import ModelSession
from askwhy_server.request_context import is_background


class AttackObserver:
    """Ignores every instrumentation event. The server's `Metrics` overrides the methods."""

    def record_attack(self, model: str, traffic: Traffic.ValueType, result: AttackResult) -> None:
        """Called once for each attack of a request."""

    def record_attack_queries(self, model: str, query_count: int) -> None:
        """Called at the end of a request, with its number of distinct perturbed inputs."""


@dataclass
class AttackRunner:
    """Attacks the models behind `client`, guided by the explanations of `explainer`."""

    client: ModelClient
    explainer: ExplanationProvider
    admission: AdmissionController
    observer: AttackObserver = field(default_factory=AttackObserver)

    async def run_attacks(self, request: AttackRequest) -> AsyncGenerator[AttackReport, None]:
        """Yield partial reports, which `MergeFrom` combines into the full report.

        The order is: the original answer, each attack's result, the overstability curve and the
        word deletions. The last two are present only if `request.plan` requests them.
        """
        check_request(request)
        plan = request.plan
        question, context, traffic = request.question, request.context, request.traffic
        # An audit names the same attacks for every question, including those without variants.
        has_variants = bool(request.variants or request.attacks)
        attacks = select_attacks(request.attacks, get_kind(context), has_variants)
        session = await ModelSession.open(self.client, request.model, context, traffic)
        model_name = session.description.model
        with self.admission.admit_request(model_name, traffic):
            guide = AttackGuide(self.explainer, session)
            explanation = await guide.get_explanation(request)
            # All predictions must come from the weights that were explained.
            session.description.fingerprint = explanation.fingerprint
            gold = list(request.gold.answers) if request.HasField("gold") else None
            metric = get_request_metric(request, session.description.capabilities.generative)
            scorer = AttackScorer(metric, explanation.answer, gold)
            cache = QueryCache(session, explanation)
            name = STABILITY if gold is None else metric.name
            original_score = scorer.original_score
            active_attacks = (a for a in attacks if not _is_omitted(a, plan, original_score))
            if any(attack.guidance is Guidance.SOURCES for attack in active_attacks):
                await guide.add_sources(explanation)
            yield AttackReport(explanation=explanation, metric=name, original=original_score)

            attack_input = AttackInput(
                explanation, context, scorer.references, plan, request.variants, request.seed
            )
            # Parsing the question would block the event loop.
            batches = await asyncio.to_thread(
                lambda: [
                    _generate_batch(attack, attack_input, request, original_score)
                    for attack in attacks
                ]
            )
            curve_inputs = restrict_vocabulary(question, plan.ranking, plan.vocabulary_sizes)
            if is_background(traffic):  # Prefetch in one batch: throughput outweighs latency.
                inputs = [item for batch in batches for item in batch.trials + batch.controls]
                await cache.predict(inputs + curve_inputs)
            for attack, batch in zip(attacks, batches, strict=True):
                outcomes = await cache.predict(batch.trials + batch.controls)
                count = len(batch.trials)
                result = scorer.score_attack(attack, outcomes[:count], outcomes[count:])
                result.not_english, result.skip_reason = batch.not_english, batch.skip_reason
                for trial in result.trials if attack.expectation == EXPECTATION_STAY else ():
                    if trial.behavior == BEHAVIOR_PLANTED:
                        await guide.rank_planted_document(trial)
                self.observer.record_attack(model_name, traffic, result)
                yield AttackReport(results=[result])
            if outcomes := await cache.predict(curve_inputs):
                yield AttackReport(curve=[scorer.score_trial(*outcome) for outcome in outcomes])
            if plan.test_attention and any(step.attention for step in explanation.steps):
                yield await _ablate_all_words(explanation, session)
            self.observer.record_attack_queries(model_name, cache.query_count)


class _AttackBatch(NamedTuple):
    trials: list[Perturbation]
    controls: list[Perturbation]
    not_english: bool = False
    skip_reason: str = ""


def _is_omitted(attack: Attack, plan: AttackPlan, original_score: float) -> bool:
    is_wrong = original_score < CORRECT_THRESHOLD
    return is_wrong and plan.skip_wrong_answers and attack.needs_correct_answer


def _generate_batch(
    attack: Attack, attack_input: AttackInput, request: AttackRequest, original_score: float
) -> _AttackBatch:
    """Return the perturbations of `attack` and their controls, or the reason for having none."""
    if not attack.supports_language(attack_input):
        return _AttackBatch([], [], not_english=True)
    if _is_omitted(attack, request.plan, original_score):
        return _AttackBatch([], [])
    if reason := attack.get_skip_reason(attack_input):
        return _AttackBatch([], [], skip_reason=reason)
    try:
        pairs = attack.perturb(attack_input)
    except InvalidContext as error:  # The context has too many sentences to list.
        return _AttackBatch([], [], skip_reason=str(error))
    if attack.is_retrieval_attack:
        pairs = pairs[: request.plan.max_trials or None]
    controls = [control for _, control in pairs if not request.skip_controls]
    if attack.is_retrieval_attack and request.plan.skip_wrong_answers and not original_score:
        # No control can lower a score of 0, so the original input, which costs no query, stands in.
        controls = [replace(control, label="unchanged", context=None) for control in controls]
    return _AttackBatch([trial for trial, _ in pairs], controls)


async def _ablate_all_words(explanation: Explanation, session: ModelSession) -> AttackReport:
    """Report an input error instead of raising it, so that the attack results are kept."""
    words = [word for word in explanation.words if is_word(word.text)]
    try:
        return AttackReport(deletions=await ablate_words(explanation, words, session))
    except Unsupported:
        return AttackReport()
    except AskwhyError as error:
        if not is_input_error(error):
            raise
        return AttackReport(deletion_failure=error.to_failure())
