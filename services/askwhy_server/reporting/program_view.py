"""Renders a program and its alignment matrix for the terminal."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from askwhy import network_steps
from askwhy.formatting import format_probability, format_step_choice
from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy_server.reporting.formatting import escape_control_characters, escape_text

_CELL_WIDTH = 7
_LEGEND = (
    "Each column scores the words for one selection. Only those marked * matter: the others are "
    "greyed, as they have no effect on the answer or are chosen without the question too."
)


def render_program(explanation: Explanation) -> list[RenderableType]:
    """Render the selections of `explanation`. Return an empty list if it has none."""
    if not (selections := network_steps.get_selections(explanation)):
        return []
    parts: list[RenderableType] = []
    if program := network_steps.build_program(explanation):
        operators = (escape_text(text, "bold" if is_used else "dim") for text, is_used in program)
        parts += [Text.assemble("Program   ", Text(" -> ").join(operators)), ""]
    matrix = _render_matrix(explanation, selections)
    return [*parts, _render_selections(selections), "", matrix, Text(_LEGEND, "dim"), ""]


def _render_selections(selections: Sequence[Step]) -> Table:
    headers = "Selection", "Chosen", "Probability", "Blanked out", ""
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for step in selections:
        remark = network_steps.describe_insignificance(step) or "*"
        cells = (
            step.name,
            format_step_choice(step),
            format_probability(step.probability),
            step.baseline_value,
            remark,
        )
        table.add_row(*map(escape_text, cells), style="" if step.significant else "dim")
    return table


def _render_matrix(explanation: Explanation, selections: Sequence[Step]) -> Padding:
    table = Table(Column(overflow="fold"), box=None, padding=(0, 0, 0, 1))
    for step in selections:
        table.add_column(
            _render_header(step),
            header_style="bold" if step.significant else "not bold dim",
            justify="right",
            width=_CELL_WIDTH,
            no_wrap=True,
            overflow="crop",
        )
    for row in network_steps.build_alignment_matrix(explanation):
        cells = [escape_text(row[0].text)]
        for piece, step in zip(row, selections, strict=True):
            style = f"bold {piece.color}" if step.significant else "dim"
            cells.append(Text(network_steps.format_matrix_cell(piece.score), style))
        table.add_row(*cells)
    return Padding.indent(table, 1)


def _render_header(step: Step) -> Text:
    """Render the abbreviated name of `step` above its value, such as "*col 3" above "Gold"."""
    kind, _, number = escape_control_characters(step.name).partition(" ")
    name = f"{'*' if step.significant else ''}{'op' if kind == 'operator' else kind[:3]} {number}"
    return Text(f"{name}\n{escape_control_characters(step.value)}")
