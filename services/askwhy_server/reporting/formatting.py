"""Formats values and sentences for both the terminal and the HTML pages."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.table import Column, Table
from rich.text import Text

from askwhy.formatting import CONTROL_CODES
from askwhy.formatting import format_count as format_count
from askwhy.v1.attack_pb2 import Trial

_MAX_PRINTED_PROBLEMS = 10
_WHITESPACE_CODES = map(ord, "\t\n\r\u2028\u2029")
_REPLACEMENTS = dict.fromkeys(CONTROL_CODES, "�") | dict.fromkeys(_WHITESPACE_CODES, " ")


def escape_control_characters(text: str) -> str:
    """Replace tabs and line breaks in `text` with spaces, and other control codes with U+FFFD."""
    return text.translate(_REPLACEMENTS)


def escape_text(text: str, style: str = "") -> Text:
    """Return untrusted `text` as a rich `Text` in `style`, without markup or control codes."""
    return Text(escape_control_characters(text), style)


def render_marked_text(before: str, marked: str, after: str, style: str = "") -> Text:
    """Join three untrusted strings. Guillemets delimit `marked` even where styles are off."""
    middle = escape_text(f"«{marked}»" if marked else "", "bold underline")
    return Text.assemble(escape_text(before), middle, escape_text(after), style=style)


def create_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Create an indented table of untrusted `rows`, whose long cells wrap."""
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(escape_text, row))
    return table


def format_bar(normalized_score: float, max_width: int) -> str:
    """Return up to `max_width` plus or minus signs, for `normalized_score` in [-1, 1]."""
    return ("+" if normalized_score > 0 else "-") * round(max_width * abs(normalized_score))


def format_interval(interval: tuple[float, float]) -> str:
    """Format a confidence `interval`, such as "-1.2 to +3.4"."""
    return f"{interval[0]:+.1f} to {interval[1]:+.1f}"


def format_percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.0f}%"


def format_problems(data_path: Path, problems: Sequence[str]) -> Iterable[str]:
    """Yield a line for each of the first 10 `problems`, and one that counts the rest."""
    yield from (f"{data_path}: {problem}" for problem in problems[:_MAX_PRINTED_PROBLEMS])
    if len(problems) > _MAX_PRINTED_PROBLEMS:
        yield f"{data_path}: and {len(problems) - _MAX_PRINTED_PROBLEMS:,} more"


def format_perturbation(trial: Trial) -> str:
    """Return the perturbed question of `trial`, or a description of its change to the context."""
    if not trial.HasField("context"):
        return trial.question
    texts = trial.context.passage, *(document.text for document in trial.context.documents.items)
    return f"+ {trial.edit}" if any(trial.edit in text for text in texts) else f"({trial.edit})"
