"""Renders a network's steps: a program with its alignment matrix, or a tree of modules."""

from collections.abc import Mapping

from askwhy import network_steps
from askwhy.colors import ScoredToken, split_question
from askwhy.formatting import format_probability, format_step_choice
from askwhy.network_steps import ModuleNode
from askwhy.rendering.markup import Content, Html, create_element, render_note, render_table
from askwhy.rendering.scores import format_background, render_tokens_html
from askwhy.v1.attribution_pb2 import Explanation, Step

_PROGRAM_LEGEND = (
    "Each column scores the words and [markers] for one selection. The value in parentheses is "
    "what is chosen with the question blanked out. A selection is greyed if it has no effect on "
    "the answer, or needs no question."
)
_LAYOUT_LEGEND = (
    "The top module answers, from the maps of those below it. Yellow is where a module looked. "
    "“Attention” is the words that the network says a module uses; “attribution” is the words "
    "that made it choose that module."
)


def render_program(explanation: Explanation) -> Content:
    """Render the selections of `explanation`, or nothing if it has none."""
    if not (selections := network_steps.get_selections(explanation)):
        return None
    operators = (
        create_element("li", text, class_="panel" if is_used else "panel idle")
        for text, is_used in network_steps.build_program(explanation)
    )
    rows: list[Content] = [(create_element("td"), map(_render_matrix_header, selections))]
    rows += [
        (create_element("th", row[0].text, scope="row"), map(_render_matrix_cell, row, selections))
        for row in network_steps.build_alignment_matrix(explanation)
    ]
    probabilities = (
        create_element("td", f"{step.probability:.2f}", class_=_get_class(step))
        for step in selections
    )
    rows.append((create_element("th", "probability", scope="row"), probabilities))
    return (
        create_element("h2", "Program"),
        create_element("ol", operators, class_="program"),
        render_note(_PROGRAM_LEGEND),
        render_table((), (create_element("tr", row) for row in rows), "matrix"),
    )


def _get_class(step: Step) -> str | None:
    return None if step.significant else "idle"


def _render_matrix_header(step: Step) -> Html:
    return create_element(
        "th",
        create_element("small", step.name),
        create_element("strong", format_step_choice(step)),
        create_element("small", f"({step.baseline_value})"),
        scope="col",
        class_=_get_class(step),
        title=network_steps.describe_insignificance(step) or None,
    )


def _render_matrix_cell(token: ScoredToken, step: Step) -> Html:
    style = format_background(token.normalized_score, max_alpha=0.7) if step.significant else None
    text = network_steps.format_matrix_cell(token.score)
    return create_element("td", text, class_=_get_class(step), style=style)


def render_layout(explanation: Explanation, map_urls: Mapping[int, str]) -> Content:
    """Render the modules of `explanation`, or nothing if it has none."""
    if not (roots := network_steps.build_module_trees(explanation)):
        return None
    trees = (_render_module_tree(explanation.question, root, map_urls) for root in roots)
    return (
        create_element("h2", "Layout"),
        render_note(_LAYOUT_LEGEND),
        create_element("ul", trees, class_="layout"),
    )


def _render_module_tree(question: str, node: ModuleNode, map_urls: Mapping[int, str]) -> Html:
    map_url, alt = map_urls.get(node.number), f"Where module {node.number} looked"
    panel = create_element(
        "div",
        create_element("div", _render_module_title(question, node), _render_words(question, node)),
        create_element("img", src=map_url, alt=alt) if map_url else None,
        class_="module panel",
    )
    inputs = [_render_module_tree(question, child, map_urls) for child in node.inputs]
    return create_element("li", panel, create_element("ul", inputs) if inputs else None)


def _render_module_title(question: str, node: ModuleNode) -> Html:
    step = node.step
    probabilities = (
        f"probability {format_probability(step.probability)}, or "
        f"{format_probability(step.baseline_probability)} with the question blanked out"
    )
    return create_element(
        "p",
        create_element("span", f"{node.number} ", class_="faint"),
        create_element("strong", format_step_choice(step)),
        f" “{network_steps.format_attended_words(question, step)}” " if step.attention else " ",
        create_element("small", probabilities, class_="faint"),
    )


def _render_words(question: str, node: ModuleNode) -> Html:
    step, reason = node.step, network_steps.describe_insignificance(node.step)
    attention = [
        (token.leading_text, _render_attended_word(token))
        for token in network_steps.get_attention_pieces(question, step)
    ]
    attribution = (
        render_tokens_html(split_question(question, step)),
        create_element("small", f" ({reason})") if reason else None,
    )
    attention_item = create_element("dt", "Attention"), create_element("dd", attention, dir="auto")
    return create_element(
        "dl",
        attention_item if attention else None,
        create_element("dt", "Attribution"),
        create_element("dd", attribution, dir="auto", class_=_get_class(step)),
    )


def _render_attended_word(token: ScoredToken) -> Html:
    style = f"background: rgb(255 208 64 / {0.6 * token.normalized_score:.0%})"
    return create_element("span", token.text, style=style, title=f"{token.score:.2f}")
