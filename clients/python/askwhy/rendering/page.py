"""Renders an explanation as an HTML fragment for notebooks, and as a page around that fragment."""

from importlib.resources import files

from askwhy import formatting, sources
from askwhy.colors import split_question
from askwhy.rendering import grid_sources, steps, text_sources
from askwhy.rendering.context import DecodedContext
from askwhy.rendering.markup import (
    Content,
    Html,
    create_element,
    join_html,
    render_note,
    render_row,
    render_table,
)
from askwhy.rendering.scores import render_bar, render_tokens_html
from askwhy.v1.attribution_pb2 import Explanation

_PAGE_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 16px system-ui, sans-serif; }
body { margin: 0 auto; padding: 1rem; max-width: 52rem; }
</style>
"""
WORD_LEGEND = (
    "Each word's share of the question's effect. Red (+) words raised the answer's probability, "
    "and blue (-) ones lowered it."
)


def render_page(explanation: Explanation, context: DecodedContext | None = None) -> str:
    """Return a self-contained page. `context` defaults to what `explanation` holds of it."""
    title = create_element("title", f"{explanation.question} · askwhy")
    body = create_element("body", Html(render_fragment(explanation, context)))
    return f"{_PAGE_HEAD}{title}\n</head>\n{body}\n</html>\n"


def render_fragment(explanation: Explanation, context: DecodedContext | None = None) -> str:
    """Return one element, whose style sheet affects nothing outside it."""
    context = context or DecodedContext.from_explanation(explanation)
    style = (files("askwhy.rendering") / "style.css").read_text(encoding="utf-8")
    context_section = render_context(explanation, context)
    # Unless it has scores, a long text or table would only push the words out of view.
    is_context_first = bool(explanation.sources or context.image_url)
    return create_element(
        "div",
        create_element("style", Html(style)),
        _render_header(explanation, context),
        context_section if is_context_first else None,
        render_source_tests(explanation),
        steps.render_program(explanation),
        steps.render_layout(explanation, context.map_urls),
        _render_words(explanation),
        None if is_context_first else context_section,
        create_element(
            "footer",
            create_element("div", explanation.model),
            formatting.format_convergence(explanation) if explanation.evaluations else None,
            class_="faint",
        ),
        # These classes stop MathJax from rendering the text between two dollar signs as a formula.
        class_="askwhy tex2jax_ignore mathjax_ignore",
    )


def _render_header(explanation: Explanation, context: DecodedContext) -> Content:
    warnings = formatting.get_warnings(explanation)
    tokens = split_question(explanation.question, explanation)
    question = render_tokens_html(tokens) if tokens else explanation.question
    before, focus, after = formatting.split_at_focus(explanation)
    answer = join_html(before, create_element("mark", focus) if focus else None, after)
    probability = formatting.format_probability(explanation.probability)
    suffix = f"with probability {probability}"
    if focus:
        suffix = f"The outlined part is explained, and has probability {probability}"
    if not explanation.HasField("probability"):
        suffix = "The outlined part is explained" if focus else ""
    if explanation.HasField("document_index"):
        label = sources.format_document_label(context.documents, explanation.document_index)
        suffix += f", extracted from {label}"
    return (
        [create_element("p", warning, class_="panel warning") for warning in warnings],
        create_element("h1", question, dir="auto"),
        create_element(
            "p",
            create_element("strong", answer, dir="auto"),
            create_element("span", f" {suffix}", class_="faint"),
            class_="answer",
        ),
        map(render_note, formatting.format_marker_legend(explanation)),
        map(render_note, formatting.format_excluded_rows(explanation)),
    )


def render_context(explanation: Explanation, context: DecodedContext) -> Content:
    if context.image_url:
        return grid_sources.render_image(explanation, context.image_url)
    if context.columns:
        return grid_sources.render_context_table(explanation, context)
    if context.documents:
        return text_sources.render_documents(explanation, context.documents)
    return text_sources.render_passage(explanation, context.passage) if context.passage else None


def render_source_tests(explanation: Explanation) -> Content:
    comparison = formatting.format_context_comparison(explanation)
    parts: list[Content] = [create_element("p", comparison) if comparison else None]
    if rows := [render_row(*row) for row in sources.format_source_deletions(explanation)]:
        parts += [
            create_element("h2", f"Without the top {sources.get_source_noun(explanation)}s"),
            render_table(("Deleted", "Probability", "Answer"), rows, "deletions"),
        ]
    return parts


def _render_words(explanation: Explanation) -> Content:
    if not (tokens := split_question(explanation.question, explanation)):
        return None
    rows = (
        render_row(
            token.text, formatting.format_share(token.share), render_bar(token.normalized_score)
        )
        for token in tokens
    )
    return (
        create_element("h2", "Question words"),
        render_note(WORD_LEGEND),
        render_table((), rows, "words"),
        create_element("p", formatting.format_baseline(explanation)),
        render_word_tests(explanation),
    )


def render_word_tests(explanation: Explanation) -> Content:
    if not (rows := [render_row(*row) for row in formatting.format_word_deletions(explanation)]):
        return None
    headers = "Deleted", "Share", "Probability", "Answer"
    return create_element("h2", "Without a word"), render_table(headers, rows, "deletions")
