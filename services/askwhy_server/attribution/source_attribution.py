"""Attributes an answer's log probability to the sentences, rows or regions of its context.

docs/sources.md describes both methods: integration over attention biases, and deletion.
"""

import asyncio
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from askwhy.v1.attribution_pb2 import Explanation, SourceDeletion
from askwhy.v1.model_pb2 import Prediction, Query
from askwhy.v1.types_pb2 import CONTEXT_KIND_DOCUMENTS, Context, Documents
from askwhy_server.attribution.source_ablation import SourceAblator
from askwhy_server.context.base import TextContext
from askwhy_server.context.documents import DocumentsContext
from askwhy_server.context.kinds import parse_context
from askwhy_server.model_client.session import ModelSession

type Scores = NDArray[np.float64]

# A midpoint rule. Attention grows exponentially with alpha, so little changes in the first half.
_PATH_ALPHAS, _PATH_WEIGHTS = np.array([[0.25, 0.625, 0.875], [0.5, 0.25, 0.25]])
VERIFIED_SOURCE_COUNT = 3
# Above this many nats the answer rests on the context, whatever the model says without it.
_MAX_AMBIGUOUS_LOG_RATIO = 12.0
# Nor is an answer generated without context if one of its tokens is this far behind another.
_MAX_GREEDY_GAP = 1.0
# An image encoder spreads a region over all patches, so the top regions are really deleted.
_DELETED_REGION_COUNT = 11
_MAX_SINGLE_DELETIONS, _FIRST_GROUP_COUNT, _MAX_DELETIONS = 12, 6, 96
_NEGLIGIBLE_EFFECT = 0.05


async def attribute_sources(
    explanation: Explanation, prediction: Prediction, session: ModelSession, verify: bool
) -> None:
    """Fill the fields of `explanation` that describe the context's part in `prediction`."""
    context = parse_context(session.context)
    sources = await asyncio.to_thread(context.list_sources)
    ablator = SourceAblator(session, context, sources, explanation.question, prediction)
    if not sources:
        scores = np.zeros(0)
    elif not session.description.capabilities.source_gradients:
        scores = await _attribute_by_deletion(ablator)
    elif isinstance(context, TextContext):
        scores = await _integrate_in_two_stages(ablator)
    else:
        scores = await _integrate_and_delete(ablator)
    for source, score in zip(sources, scores.tolist(), strict=True):
        source.score = score
    explanation.sources.extend(sources)
    documents = session.context.documents.items
    totals = np.zeros(len(documents))
    if documents:
        np.add.at(totals, [source.document_index for source in sources], scores)
    for index, (document, total) in enumerate(zip(documents, totals, strict=True)):
        explanation.documents.add(id=document.id or str(index), title=document.title, score=total)
    await _compare_without_context(explanation, ablator, verify)
    if verify:
        top_indices = [
            int(index) for index in np.argsort(-scores, kind="stable")[:VERIFIED_SOURCE_COUNT]
        ]
        deletions = (
            _verify_deletion(ablator, top_indices[:count])
            for count in range(1, len(top_indices) + 1)
        )
        explanation.source_deletions.extend(await asyncio.gather(*deletions))


async def _integrate_path(ablator: SourceAblator, deleted: Sequence[int] = ()) -> Scores:
    """Integrated Gradients of the log probability over the biases. `deleted` sources get 0.

    A title is deleted with its document's last sentence, so those sentences share its score.
    """
    session, remaining = await ablator.open_session(deleted)
    titles = DocumentsContext(session.context).list_titles()
    _, gradients = await session.compute_gradients(
        ablator.question, ablator.prediction, _PATH_ALPHAS, remaining + titles, approximate=True
    )
    own_scores, title_scores = np.split(_PATH_WEIGHTS @ gradients[:, 0], [len(remaining)])
    document_indices = np.array([source.document_index for source in remaining])
    for title, score in zip(titles, title_scores, strict=True):
        is_member = document_indices == title.document_index
        own_scores[is_member] += score / is_member.sum()
    scores = np.zeros(len(ablator.sources))
    scores[np.delete(np.arange(len(scores)), deleted)] = own_scores
    return scores


async def _integrate_in_two_stages(ablator: SourceAblator) -> Scores:
    """A hidden source still acts through the cached keys of later ones, and a strong source masks
    a second one. So the others' scores are averaged with those after really deleting the top one.
    """
    scores = await _integrate_path(ablator)
    if len(scores) > 1 and scores[top_index := int(scores.argmax())] > 0:
        second_scores = await _integrate_path(ablator, [top_index])
        second_scores[top_index] = scores[top_index]
        scores = (scores + second_scores) / 2
    return scores


async def _integrate_and_delete(ablator: SourceAblator) -> Scores:
    """The strongest regions get their real effects, to which the others' scores are regressed."""
    scores = await _integrate_path(ablator)
    indices = np.argsort(-np.abs(scores), kind="stable")[:_DELETED_REGION_COUNT]
    log_probs = await ablator.score_deletions([index] for index in indices.tolist())
    effects = ablator.prediction.log_probability - np.array(log_probs)
    scores *= np.linalg.lstsq(scores[indices, None], effects)[0].clip(0, 1)
    scores[indices] = effects
    return scores


async def _attribute_by_deletion(ablator: SourceAblator) -> Scores:
    """Leave-one-out. Many sources are deleted in groups, and only groups that matter are split.

    The sources of a group that is not split share its effect equally.
    """
    indices, ignored = _split_by_window(ablator)
    (full_log_prob,) = (
        await ablator.score_deletions([ignored])
        if ignored
        else [ablator.prediction.log_probability]
    )
    group_count = len(indices) if len(indices) <= _MAX_SINGLE_DELETIONS else _FIRST_GROUP_COUNT
    groups, deletion_count = np.array_split(indices, group_count), 0
    scores, candidates = np.zeros(len(ablator.sources)), []
    while groups:
        log_probs = await ablator.score_deletions([*ignored, *group.tolist()] for group in groups)
        for group, log_prob in zip(groups, log_probs, strict=True):
            scores[group] = (effect := full_log_prob - log_prob) / len(group)
            if len(group) > 1 and abs(effect) > _NEGLIGIBLE_EFFECT:
                candidates.append((abs(effect), group))
        deletion_count += len(groups)
        # Depth first among equal effects, so that single sources are reached within the budget.
        candidates.sort(key=lambda candidate: (-round(candidate[0], 1), len(candidate[1])))
        split_count = min(4, (_MAX_DELETIONS - deletion_count) // 2)
        groups = [
            half for _, group in candidates[:split_count] for half in np.array_split(group, 2)
        ]
        del candidates[:split_count]
    return scores


def _split_by_window(ablator: SourceAblator) -> tuple[list[int], list[int]]:
    """The indices of the sources that the model read together with its answer, and of the rest."""
    context, window = ablator.context, ablator.prediction.window
    if not (window.end and isinstance(context, TextContext)):
        return list(range(len(ablator.sources))), []
    is_read = [
        start < window.end and end > window.start
        for start, end in context.locate_sources(ablator.sources)
    ]
    return np.flatnonzero(is_read).tolist(), np.flatnonzero(np.logical_not(is_read)).tolist()


async def _compare_without_context(
    explanation: Explanation, ablator: SourceAblator, verify: bool
) -> None:
    if (
        isinstance(ablator.context, TextContext)
        and CONTEXT_KIND_DOCUMENTS in ablator.session.description.kinds
    ):
        session = ablator.with_context(
            ablator.context.replace_content(Context(documents=Documents()))
        )
    else:
        session, _ = await ablator.open_session(range(len(ablator.sources)))
    if (scored := await ablator.score_answer(session)) is None:
        return
    explanation.context_log_ratio = ablator.prediction.log_probability - scored.log_probability
    may_be_same = (
        explanation.context_log_ratio < _MAX_AMBIGUOUS_LOG_RATIO
        and scored.greedy_gap < _MAX_GREEDY_GAP
    )
    if (verify or may_be_same) and (
        prediction := await ablator.predict(session, Query(question=ablator.question))
    ):
        explanation.no_context_answer = prediction.answer


async def _verify_deletion(ablator: SourceAblator, deleted: list[int]) -> SourceDeletion:
    session, _ = await ablator.open_session(deleted)
    scored = await ablator.score_answer(session)
    prediction = await ablator.predict(session, Query(question=ablator.question))
    return SourceDeletion(
        source_indices=deleted,
        answer=prediction.answer if prediction else "",
        probability=scored.probability if scored else 0.0,
    )
