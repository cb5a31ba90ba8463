"""Computes one explanation: predict, and attribute the answer to the question and the context."""

import numpy as np

from askwhy.errors import InvalidInput
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation, Step
from askwhy.v1.model_pb2 import Capabilities, Prediction, Query
from askwhy_server.attribution import quadrature
from askwhy_server.attribution.deletions import verify_attributions
from askwhy_server.attribution.feature_groups import FeatureGroups, group_features
from askwhy_server.attribution.quadrature import FloatArray, Integral
from askwhy_server.attribution.source_attribution import attribute_sources
from askwhy_server.attribution.trust import compute_trust_signals
from askwhy_server.model_client.base import check_capabilities
from askwhy_server.model_client.session import ModelSession, parse_gradients


def get_tolerance(request: ExplainRequest) -> float:
    return request.tolerance if request.HasField("tolerance") else quadrature.DEFAULT_TOLERANCE


def get_attribution_scope(request: ExplainRequest) -> str:
    """`request.attribute`, or its default: "question", "context" or "both"."""
    return request.attribute or ("both" if request.context.HasField("documents") else "question")


async def compute_explanation(request: ExplainRequest, session: ModelSession) -> Explanation:
    """Explain a validated `request`, without caching.

    The question's attribution needs `gradients`. `answer`, `verify` and the context's attribution
    need `answer_scoring`.
    """
    question, description, scope = (
        request.question,
        session.description,
        get_attribution_scope(request),
    )
    answer = request.answer if request.HasField("answer") else None
    needs_scoring = answer is not None or request.verify or scope != "question"
    check_capabilities(
        description, Capabilities(gradients=scope != "context", answer_scoring=needs_scoring)
    )
    positions = [] if request.steps else _get_shared_alphas(description.round_width)
    queries = [
        Query(question=question, answer=answer, positions=positions),
        Query(question=question, baseline=True),
    ]
    prediction, *baselines = await session.predict(queries[: 1 if scope == "context" else 2])
    if request.HasField("focus"):
        await _narrow_to_focus(prediction, request, session)
    explanation = Explanation(
        question=question,
        answer=prediction.answer,
        probability=prediction.probability,
        no_answer=prediction.no_answer,
        span=prediction.span if prediction.HasField("span") else None,
        document_index=prediction.document_index if prediction.HasField("document_index") else None,
        truncated=prediction.truncated,
        focus=request.focus if request.HasField("focus") else None,
        converged=True,
        model=description.model,
        fingerprint=description.fingerprint,
        baseline=description.baseline,
    )
    if baselines:
        explanation.MergeFrom(await _attribute_question(request, prediction, baselines[0], session))
        explanation.converged = explanation.error_estimate <= get_tolerance(request)
        explanation.trust.CopyFrom(compute_trust_signals(explanation))
        if request.verify:
            explanation.deletions.extend(
                await verify_attributions(explanation, prediction.target, session)
            )
    if scope != "question":
        await attribute_sources(explanation, prediction, session, request.verify)
    return explanation


def _get_shared_alphas(round_width: int) -> list[float]:
    """The alphas whose passes may also serve the prediction and its baseline."""
    is_wide = quadrature.uses_wide_rounds(round_width)
    return list(quadrature.get_first_alphas(round_width)) if is_wide else [0, 1]


async def _narrow_to_focus(
    prediction: Prediction, request: ExplainRequest, session: ModelSession
) -> None:
    """Replace the target and the probability of `prediction` with those of `request.focus`."""
    if not request.focus.strip() or request.focus not in prediction.answer:
        raise InvalidInput(
            f"focus {request.focus[:80]!r} is not in the answer {prediction.answer[:200]!r}"
        )
    if not session.description.capabilities.generative:
        if request.focus == prediction.answer:
            return
        raise InvalidInput(
            f"{session.description.model} chooses its answer as a whole, so focus cannot select a "
            "part of it; give that text as answer"
        )
    query = Query(question=request.question, target=prediction.target, focus=request.focus)
    (focused,) = await session.predict([query])
    prediction.target.CopyFrom(focused.target)
    prediction.probability, prediction.log_probability = (
        focused.probability,
        focused.log_probability,
    )


async def _attribute_question(
    request: ExplainRequest, prediction: Prediction, baseline: Prediction, session: ModelSession
) -> Explanation:
    """The fields that Integrated Gradients over the question's tokens gives."""
    question, description = request.question, session.description
    if not prediction.features:
        if request.default_program:
            raise InvalidInput(f"{description.model} has no default program")
        raise InvalidInput("question is empty: the model's tokenizer returns no tokens for it")
    # Gradients are summed by word first, so that the tolerance applies to the reported scores.
    groups = group_features(question, prediction.features)

    tolerance = get_tolerance(request)
    approximate = not request.steps and tolerance >= quadrature.DEFAULT_TOLERANCE

    evaluations: dict[float, tuple[FloatArray, FloatArray]] = {}
    if prediction.HasField("gradients"):
        shared_alphas = _get_shared_alphas(description.round_width)
        outputs = parse_gradients(prediction.gradients, len(shared_alphas), len(groups.matrix))
        evaluations.update(zip(shared_alphas, zip(*outputs, strict=True), strict=True))

    async def evaluate_path(alphas: FloatArray) -> tuple[FloatArray, FloatArray]:
        if missing := [alpha for alpha in alphas.tolist() if alpha not in evaluations]:
            outputs = await session.compute_gradients(
                question, prediction, np.array(missing), approximate=approximate
            )
            evaluations.update(zip(missing, zip(*outputs, strict=True), strict=True))
        log_probs, gradients = zip(*map(evaluations.__getitem__, alphas.tolist()), strict=True)
        return np.array(log_probs), np.array(gradients) @ groups.matrix

    if request.steps:
        integral = await quadrature.compute_midpoint_sum(evaluate_path, request.steps)
    else:
        integral = await quadrature.integrate_adaptively(
            evaluate_path, tolerance, description.round_width, description.log_probability_noise
        )

    return Explanation(
        baseline_answer=baseline.answer,
        baseline_probability=integral.baseline_probabilities[0],
        words=groups.build_words(integral.scores[0]),
        markers=groups.build_markers(integral.scores[0], include_meanings=True),
        steps=_build_steps(prediction, baseline, groups, integral),
        error_estimate=integral.error_estimate,
        evaluations=integral.evaluation_count,
    )


def _build_steps(
    prediction: Prediction, baseline: Prediction, groups: FeatureGroups, integral: Integral
) -> list[Step]:
    """Build one `Step` for each of `prediction.choices`, which are outputs 1 and above."""
    baseline_values = {choice.name: choice.value for choice in baseline.choices}
    return [
        Step(
            name=choice.name,
            kind=choice.kind,
            value=choice.value,
            detail=choice.detail,
            probability=choice.probability,
            baseline_value=baseline_values.get(choice.name, ""),
            baseline_probability=integral.baseline_probabilities[output_index],
            affects_answer=choice.affects_answer,
            significant=choice.affects_answer and choice.value != baseline_values.get(choice.name),
            words=groups.build_words(integral.scores[output_index]),
            markers=groups.build_markers(integral.scores[output_index]),
            inputs=choice.inputs,
            attention=groups.sum_by_word(choice.attention) if choice.attention else None,
            map=choice.map if choice.HasField("map") else None,
        )
        for output_index, choice in enumerate(prediction.choices, 1)
    ]
