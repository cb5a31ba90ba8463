"""Renders a passage or ranked documents, with highlighted sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from askwhy import sources
from askwhy.formatting import format_count
from askwhy.rendering.markup import (
    Content,
    Html,
    create_element,
    join_html,
    render_details,
    render_note,
)
from askwhy.rendering.scores import format_background, render_bar
from askwhy.sources import RankedScore
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Document

# A longer text is collapsed, except around its listed sentences.
_MAX_EXPANDED_CHARACTERS = 1200
_MIN_COLLAPSED_SENTENCES = 3
_MAX_UNRANKED_DOCUMENTS = 8


def render_passage(explanation: Explanation, passage: str) -> Content:
    entries = group_sentences(explanation)[0]
    return (
        create_element("h2", "Passage"),
        render_legend(explanation),
        create_element("div", render_text(explanation, 0, passage, entries), class_="panel"),
    )


def render_documents(explanation: Explanation, documents: Sequence[Document]) -> Content:
    """Render `documents` by descending score. Those that hardly matter are collapsed."""
    sentences = group_sentences(explanation)
    ranking = {entry.index: entry for entry in sources.rank_documents(explanation)}
    expanded: list[Html] = []
    collapsed: list[Html] = []
    for index in ranking or range(len(documents)):
        header: list[Content] = [
            create_element("bdi", sources.format_document_label(documents, index))
        ]
        if entry := ranking.get(index):
            score = create_element("span", sources.format_nats(entry.score))
            header += [score, render_bar(entry.normalized_score)]
        is_expanded = (
            (entry.is_listed if entry else index < _MAX_UNRANKED_DOCUMENTS)
            or any(sentence.is_listed for sentence in sentences[index])
            or (explanation.HasField("document_index") and explanation.document_index == index)
        )
        text = render_text(explanation, index, documents[index].text, sentences[index])
        article = create_element("article", create_element("h3", header), text, class_="panel")
        (expanded if is_expanded else collapsed).append(article)
    summary = format_count(len(collapsed), "more document")
    return (
        create_element("h2", "Documents, by their effect" if ranking else "Documents"),
        render_legend(explanation),
        expanded,
        render_details(summary, collapsed) if collapsed else None,
    )


def render_legend(explanation: Explanation) -> Content:
    lines = []
    if explanation.sources:
        noun = sources.get_source_noun(explanation)
        lines += [f"Red (+) {noun}s support the answer, and blue (-) ones oppose it."]
        lines += [sources.get_score_legend(explanation)]
    if explanation.span.end:
        lines += ["The answer was extracted from the outlined text."]
    return render_note(" ".join(lines)) if lines else None


def group_sentences(explanation: Explanation) -> defaultdict[int, list[RankedScore]]:
    """Return each document index's sentences, in text order."""
    groups = defaultdict[int, list[RankedScore]](list)
    for entry in sorted(sources.rank_sources(explanation), key=lambda entry: entry.index):
        groups[explanation.sources[entry.index].document_index].append(entry)
    return groups


def render_text(
    explanation: Explanation, document_index: int, text: str, entries: Sequence[RankedScore]
) -> Html:
    def render_slice(start: int, end: int) -> Html:
        before, answer, after = sources.split_at_answer(
            explanation, document_index, text[start:end], start
        )
        return join_html(before, create_element("mark", answer) if answer else None, after)

    sentences, visible_indices, offset = [], set[int](), 0
    for index, entry in enumerate(entries):
        source, score = explanation.sources[entry.index], sources.format_nats(entry.score)
        content = render_slice(source.start, source.end)
        label = create_element("small", f"#{entry.rank} {score}", class_="label", dir="ltr")
        style = format_background(entry.normalized_score)
        labeled = (label, content) if entry.is_listed else content
        sentence = create_element("span", labeled, class_="source", style=style, title=score)
        sentences.append(join_html(render_slice(offset, source.start), sentence))
        if entry.is_listed or "<mark>" in content:
            visible_indices.update((index - 1, index, index + 1))
        offset = source.end
    is_long = len(text) > _MAX_EXPANDED_CHARACTERS
    body = _collapse_sentences(sentences, visible_indices or {0}) if is_long else sentences
    return create_element("div", body, render_slice(offset, len(text)), class_="text", dir="auto")


def _collapse_sentences(sentences: Sequence[Html], visible_indices: set[int]) -> Iterator[Content]:
    for is_visible, indices in groupby(range(len(sentences)), visible_indices.__contains__):
        run = [sentences[index] for index in indices]
        if is_visible or len(run) < _MIN_COLLAPSED_SENTENCES:
            yield run
        else:
            yield render_details(format_count(len(run), "more sentence"), run)
