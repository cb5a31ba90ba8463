"""Renders a table with highlighted rows, and an image beside a heat map of its regions."""

from askwhy import network_steps, sources
from askwhy.formatting import format_count
from askwhy.rendering.context import DecodedContext
from askwhy.rendering.markup import (
    Content,
    Html,
    create_element,
    render_details,
    render_note,
    render_row,
    render_table,
)
from askwhy.rendering.scores import format_background
from askwhy.v1.attribution_pb2 import Explanation

_MAX_EXPANDED_ROWS = 25


def render_context_table(explanation: Explanation, context: DecodedContext) -> Content:
    """Render the table. A long one with scores shows its listed rows, and collapses the whole."""
    used_columns = network_steps.get_used_columns(explanation)
    ranking = {
        explanation.sources[entry.index].row_index: entry
        for entry in sources.rank_sources(explanation)
    }
    excluded_rows = (row for row in explanation.excluded_rows if row.HasField("row_index"))
    reasons = {row.row_index: row.reason for row in excluded_rows}
    headers = ["Row", "Score"] if ranking else ["Row"]
    headers += [create_element("mark", c) if c in used_columns else c for c in context.columns]

    def render_table_row(index: int) -> Html:
        number = f"{index + 1:,} ({reasons[index]})" if index in reasons else f"{index + 1:,}"
        if not (entry := ranking.get(index)):
            return render_row(number, *context.rows[index])
        score = sources.format_nats(entry.score)
        label = f"#{entry.rank} {score}"
        cell = create_element("small", label, class_="label") if entry.is_listed else score
        style = format_background(entry.normalized_score)
        return render_row(number, cell, *context.rows[index], style=style)

    table: Content = render_table(headers, map(render_table_row, range(len(context.rows))), "rows")
    if ranking and len(context.rows) > _MAX_EXPANDED_ROWS:
        listed_rows = (render_table_row(i) for i, entry in ranking.items() if entry.is_listed)
        summary = f"All {format_count(len(context.rows), 'row')}"
        table = render_table(headers, listed_rows, "rows"), render_details(summary, table)
    return (
        create_element("h2", "Table"),
        _render_legend(explanation, "rows") if ranking else None,
        render_note("The program reads the outlined columns.") if used_columns else None,
        table,
    )


def render_image(explanation: Explanation, image_url: str) -> Content:
    """Render the image, and a heat map over a grayscale copy if its regions have scores."""
    image = create_element("img", src=image_url, alt="The image that the question is about")
    if not explanation.sources:
        return create_element("div", image, class_="picture")
    width = max(source.box.right for source in explanation.sources)
    height = max(source.box.bottom for source in explanation.sources)
    regions = []
    for entry in sources.rank_sources(explanation):
        box, score = explanation.sources[entry.index].box, sources.format_nats(entry.score)
        style = (
            f"left: {box.left / width:.2%}; width: {(box.right - box.left) / width:.2%}; "
            f"top: {box.top / height:.2%}; height: {(box.bottom - box.top) / height:.2%}; "
            + format_background(entry.normalized_score, max_alpha=0.65)
        )
        label = create_element("small", f"#{entry.rank} {score}", class_="label")
        content = label if entry.is_listed else None
        regions.append(create_element("div", content, class_="region", style=style, title=score))
    background = create_element("img", src=image_url, alt="The same image, under its scores")
    figures = create_element("div", image), create_element("div", background, regions, class_="map")
    max_width = f"max-width: {44 * width / height + 1:.0f}rem"  # Limits the height to 22rem.
    return (
        create_element("h2", "Image"),
        _render_legend(explanation, "regions"),
        create_element("div", figures, class_="figures", style=max_width),
    )


def _render_legend(explanation: Explanation, noun: str) -> Html:
    colors = f"Red (+) {noun} support the answer, and blue (-) ones oppose it."
    return render_note(f"{colors} {sources.get_score_legend(explanation)}")
