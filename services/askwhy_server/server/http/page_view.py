"""Builds what the web page displays of an explanation, with the exported page's own renderers."""

from html.parser import HTMLParser
from itertools import zip_longest
from typing import Any

from askwhy import formatting, sources
from askwhy.colors import split_question
from askwhy.rendering import page, steps, text_sources
from askwhy.rendering.markup import Content, join_html, render_note
from askwhy.rendering.scores import format_background, render_bar
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import DescribeResponse
from askwhy.v1.types_pb2 import Context
from askwhy_server.model_client.base import has_word_scores
from askwhy_server.reporting.page import decode_context

type Node = str | list[Any]
"""Text, or an element as [tag name, attributes, *child nodes]."""


def build_view(
    explanation: Explanation, context: Context, model: DescribeResponse
) -> dict[str, Any]:
    """Return JSON values: plain strings, and lists of `Node` for rendered fragments."""
    decoded = decode_context(explanation, context)
    texts = [item.text for item in decoded.documents] or list(filter(None, [decoded.passage]))
    probability = formatting.format_probability(explanation.probability)
    word_notes = formatting.format_marker_legend(explanation)
    if explanation.words:
        word_notes += [page.WORD_LEGEND, formatting.format_baseline(explanation)]
    elif not has_word_scores(model):
        word_notes += ["A remote model's words have scores only with --attribution-model."]
    context_content = (
        text_sources.render_legend(explanation)
        if texts
        else page.render_context(explanation, decoded),
        map(render_note, formatting.format_excluded_rows(explanation)),
    )
    details = (
        page.render_source_tests(explanation),
        page.render_word_tests(explanation),
        steps.render_program(explanation),
        steps.render_layout(explanation, decoded.map_urls),
    )
    return {
        "answer": explanation.answer,
        "answer_parts": formatting.split_at_focus(explanation),
        "probability": probability if explanation.HasField("probability") else None,
        "warnings": [*formatting.get_warnings(explanation), *filter(None, [model.device_warning])],
        "words": _list_words(explanation),
        "word_notes": word_notes,
        "context": convert_to_nodes(context_content),
        "documents": _list_documents(explanation, texts),
        "details": convert_to_nodes(details),
        "footer": formatting.format_convergence(explanation) if explanation.evaluations else "",
    }


def _list_words(explanation: Explanation) -> list[dict[str, Any]]:
    """Return the question's words, then its markers, which have no `span`."""
    tokens = split_question(explanation.question, explanation)
    return [
        {
            "text": token.text,
            "share": formatting.format_share(token.share),
            "style": format_background(token.normalized_score),
            "span": None if word is None else (word.start, word.end),
        }
        for token, word in zip_longest(tokens, explanation.words)
    ]


def _list_documents(explanation: Explanation, texts: list[str]) -> list[dict[str, Any]]:
    """Return the documents by descending score, or in context order if they have no scores."""
    sentences = text_sources.group_sentences(explanation)
    ranking = {entry.index: entry for entry in sources.rank_documents(explanation)}
    documents = []
    for index in ranking or range(len(texts)):
        text = text_sources.render_text(explanation, index, texts[index], sentences[index])
        document = {"index": index, "text": convert_to_nodes(text)}
        if entry := ranking.get(index):
            bar = convert_to_nodes(render_bar(entry.normalized_score))
            document |= {"rank": entry.rank, "score": sources.format_nats(entry.score), "bar": bar}
        documents.append(document)
    return documents


def convert_to_nodes(content: Content) -> list[Node]:
    """The page builds elements from nodes, so its security policy can forbid all HTML parsing."""
    builder = _NodeBuilder()
    builder.feed(join_html(content))
    builder.close()
    return builder.open_elements[0]


class _NodeBuilder(HTMLParser):
    """Parses the output of `create_element`, in which only `img` has no end tag."""

    def __init__(self) -> None:
        super().__init__()
        self.open_elements: list[list[Any]] = [[]]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.open_elements[-1].append(element := [tag, dict(attrs)])
        if tag != "img":
            self.open_elements.append(element)

    def handle_endtag(self, tag: str) -> None:
        self.open_elements.pop()

    def handle_data(self, data: str) -> None:
        self.open_elements[-1].append(data)
