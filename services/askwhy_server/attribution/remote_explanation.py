"""Explains the answer of a model that gives only answers, through a proxy or by regeneration."""

from copy import deepcopy
from dataclasses import replace

from askwhy import limits
from askwhy.errors import InvalidInput
from askwhy.v1.attribution_pb2 import ExplainRequest, Explanation
from askwhy.v1.model_pb2 import DescribeResponse, Query
from askwhy_server.attribution.integrated_gradients import (
    compute_explanation,
    get_attribution_scope,
)
from askwhy_server.attribution.regeneration import (
    Regenerator,
    attribute_by_regeneration,
    generate_reply,
    store_reply,
)
from askwhy_server.model_client.base import has_word_scores
from askwhy_server.model_client.concurrency import gather_or_cancel
from askwhy_server.model_client.session import ModelSession


def resolve_scope(request: ExplainRequest, description: DescribeResponse) -> ExplainRequest:
    """Return `request`, with `attribute` defaulting to "context" if words cannot be scored."""
    if description.remote and not (request.attribute or has_word_scores(description)):
        request = deepcopy(request)
        request.attribute = "context"
    return request


async def compute_remote_explanation(request: ExplainRequest, session: ModelSession) -> Explanation:
    """Explain a validated `request`. Every answer in the result is the remote model's own."""
    description, scope = session.description, get_attribution_scope(request)
    if request.default_program:
        raise InvalidInput(f"{description.model} has no default program")
    limits.check_size("answer", len(request.answer), limits.MAX_ANSWER_CHARACTERS, "characters")
    own_answer = None
    if not request.HasField("answer"):
        own_answer = (await session.predict([Query(question=request.question)]))[0].answer
    answer = own_answer or request.answer
    if request.HasField("focus") and not (request.focus.strip() and request.focus in answer):
        raise InvalidInput(f"focus {request.focus[:80]!r} is not in the answer {answer[:200]!r}")

    if description.HasField("attribution_model"):
        explanation = await _explain_with_proxy(request, answer, session)
    else:
        focus = request.focus if request.HasField("focus") else None
        explanation = Explanation(
            question=request.question, answer=answer, focus=focus, converged=True
        )
        if scope != "question":
            await attribute_by_regeneration(explanation, session, own_answer, request.verify)
    explanation.model, explanation.fingerprint = description.model, description.fingerprint
    if scope != "context":
        await _compare_without_question(explanation, session)
    return explanation


async def _explain_with_proxy(
    request: ExplainRequest, answer: str, session: ModelSession
) -> Explanation:
    """The proxy gives the scores and probabilities. The remote model answers every deletion."""
    proxy = deepcopy(session.description.attribution_model)
    proxy_name, proxy.model = proxy.model, session.description.model  # The fingerprint selects it.
    proxy_request = deepcopy(request)
    proxy_request.answer = answer
    explanation = await compute_explanation(proxy_request, replace(session, description=proxy))
    explanation.answer, explanation.attribution_model = answer, proxy_name
    explanation.ClearField("no_context_answer")

    calls = (generate_reply(session, deletion.question) for deletion in explanation.deletions)
    for deletion, reply in zip(explanation.deletions, await gather_or_cancel(calls), strict=True):
        store_reply(deletion, reply)
    if explanation.sources:
        regenerator = Regenerator(session, request.question, explanation.sources)
        tests = explanation.source_deletions
        replies = await regenerator.generate_without([test.source_indices for test in tests])
        for test, reply in zip(tests, replies, strict=True):
            store_reply(test, reply)
        if isinstance(reply := await regenerator.generate_without_context(), str):
            explanation.no_context_answer = reply
    return explanation


async def _compare_without_question(explanation: Explanation, session: ModelSession) -> None:
    """An endpoint has no baseline embedding, so its baseline input is the empty question."""
    reply = await generate_reply(session, "")
    explanation.baseline_answer = reply if isinstance(reply, str) else ""
    explanation.trust.Clear()  # `question_reliance` would describe the proxy.
    explanation.trust.same_as_baseline = (
        isinstance(reply, str) and reply.casefold() == explanation.answer.casefold()
    )
