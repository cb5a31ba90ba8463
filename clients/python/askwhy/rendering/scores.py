"""Renders scores as HTML: colored words, bars and background colors."""

from collections.abc import Sequence

from askwhy.colors import ScoredToken, get_color
from askwhy.formatting import format_share
from askwhy.rendering.markup import Html, create_element, join_html


def render_tokens_html(tokens: Sequence[ScoredToken]) -> Html:
    """Render `tokens` with inline styles."""
    return join_html(
        (
            token.leading_text,
            create_element(
                "b", token.text, style=f"color: {token.color}", title=format_share(token.share)
            ),
        )
        for token in tokens
    )


def render_bar(normalized_score: float) -> Html:
    """Render a bar that extends right of its axis for a positive score, and otherwise left."""
    style = (
        f"background: {get_color(normalized_score)}; width: {abs(normalized_score) / 2:.1%}; "
        f"margin-left: {(1 + min(normalized_score, 0)) / 2:.1%}"
    )
    return create_element("div", create_element("div", style=style), class_="bar")


def format_background(normalized_score: float, max_alpha: float = 0.48) -> str:
    """Return a CSS declaration: the color of the score's sign, more opaque for a larger score."""
    alpha = round(255 * max_alpha * abs(normalized_score))
    return f"background: {get_color(1 if normalized_score >= 0 else -1)}{alpha:02x}"
