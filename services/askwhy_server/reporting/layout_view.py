"""Renders a module layout for the terminal: its tree, word attention and attention maps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image
from rich.color import Color
from rich.columns import Columns
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from askwhy import network_steps
from askwhy.colors import split_question
from askwhy.network_steps import ModuleNode
from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy.v1.types_pb2 import AttentionMap, Context
from askwhy_server.context.image import read_image
from askwhy_server.reporting import heatmap
from askwhy_server.reporting.formatting import escape_text

_MAP_WIDTH, _MAX_MAP_LINES = 24, 12
_ASCII_RAMP = ".:+*#@"


def render_layout(explanation: Explanation, context: Context) -> list[RenderableType]:
    """Render the modules of `explanation`. Return an empty list if it has none."""
    if not (roots := network_steps.build_module_trees(explanation)):
        return []
    headers = "Word attention", "Attribution of the choice"
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(Column("Layout", no_wrap=True), *columns, box=None, padding=(0, 0, 0, 2))
    for prefix, node in (row for root in roots for row in _traverse_tree(root)):
        table.add_row(
            Text.assemble((prefix, "dim"), _render_title(node.number, node.step)),
            escape_text(network_steps.format_attended_words(explanation.question, node.step)),
            _render_attribution(explanation.question, node.step),
        )
    return [table, "", *_render_maps(explanation, context)]


def _traverse_tree(
    node: ModuleNode, prefix: str = "", child_prefix: str = ""
) -> Iterator[tuple[str, ModuleNode]]:
    """Yield `node` and its descendants in preorder, each with the ASCII guide that precedes it."""
    yield prefix, node
    for child in node.inputs:
        connector, indent = ("`-", "  ") if child is node.inputs[-1] else ("|-", "| ")
        yield from _traverse_tree(child, child_prefix + connector, child_prefix + indent)


def _render_title(number: int, step: Step) -> Text:
    return Text.assemble(f"{number} ", escape_text(step.value, "bold"))


def _render_attribution(question: str, step: Step) -> Text:
    if not step.significant:
        return Text(network_steps.describe_insignificance(step), "dim")
    pieces = network_steps.select_top_pieces(split_question(question, step))
    labels = (escape_text(f"{piece.text} {piece.score:+.2f}", piece.color) for piece in pieces)
    return Text(", ").join(labels)


def _render_maps(explanation: Explanation, context: Context) -> list[RenderableType]:
    if not (context.image and any(step.HasField("map") for step in explanation.steps)):
        return []
    image = read_image(context.image)
    line_count = min(_MAX_MAP_LINES, max(1, round(_MAP_WIDTH * image.height / image.width / 2)))
    thumbnail = image.resize((_MAP_WIDTH, 2 * line_count), Image.Resampling.BOX)
    tiles = [
        Group(_render_title(number, step), _AttentionMapView(thumbnail, step.map))
        for number, step in enumerate(explanation.steps, 1)
        if step.HasField("map")
    ]
    return [Columns(tiles, padding=(1, 2), width=_MAP_WIDTH), ""]


@dataclass(frozen=True)
class _AttentionMapView:
    """Draws `attention` over `image` at two pixels per character, or alone as ASCII if no color."""

    image: Image.Image
    attention: AttentionMap

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(self.image.width, self.image.width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if console.no_color or options.ascii_only or console.color_system in {None, "standard"}:
            mask = heatmap.create_mask(self.attention, (self.image.width, self.image.height // 2))
            for levels in np.asarray(mask, int) * len(_ASCII_RAMP) // 256:
                yield Text("".join(_ASCII_RAMP[level] for level in levels))
            return
        pixels = np.asarray(heatmap.overlay_attention(self.image, self.attention)).tolist()
        for upper_row, lower_row in zip(pixels[::2], pixels[1::2], strict=True):
            styles = (
                Style(color=Color.from_rgb(*upper), bgcolor=Color.from_rgb(*lower))
                for upper, lower in zip(upper_row, lower_row, strict=True)
            )
            yield Text.assemble(*(("▀", style) for style in styles))
