"""Arranges a network's steps for display: selections as a program, and modules as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass

from askwhy.colors import ScoredToken, split_question
from askwhy.formatting import format_step_choice
from askwhy.v1.attribution_pb2 import Explanation, Step
from askwhy.v1.types_pb2 import CHOICE_KIND_COLUMN, CHOICE_KIND_MODULE, CHOICE_KIND_OPERATOR

_MAX_TOP_WORDS = 4
_MIN_RELATIVE_SCORE, _MIN_ABSOLUTE_SCORE = 0.25, 0.005


def get_selections(explanation: Explanation) -> list[Step]:
    """Return the steps that select an operator or a column, as opposed to a module."""
    return [step for step in explanation.steps if step.kind != CHOICE_KIND_MODULE]


def build_program(explanation: Explanation) -> list[tuple[str, bool]]:
    """Return each operator with the column that it reads, and whether it affects the answer."""
    lines: list[tuple[str, bool]] = []
    for step in explanation.steps:
        if step.kind == CHOICE_KIND_OPERATOR:
            lines.append((format_step_choice(step), step.affects_answer))
        elif step.kind == CHOICE_KIND_COLUMN and step.affects_answer and lines:
            lines[-1] = f"{lines[-1][0]} ({step.value})", lines[-1][1]
    return lines


def get_used_columns(explanation: Explanation) -> set[str]:
    steps = explanation.steps
    return {step.value for step in steps if step.kind == CHOICE_KIND_COLUMN and step.affects_answer}


def build_alignment_matrix(explanation: Explanation) -> list[tuple[ScoredToken, ...]]:
    """Return the scores as [word or marker][selection] (paper A, figure 3)."""
    columns = (split_question(explanation.question, step) for step in get_selections(explanation))
    return list(zip(*columns, strict=True))


def format_matrix_cell(score: float) -> str:
    return f"{score:+.2f}" if abs(score) >= _MIN_ABSOLUTE_SCORE else "."


def describe_insignificance(step: Step) -> str:
    """Return the reason why `step` is not significant, or "" if it is."""
    if not step.affects_answer:
        return "no effect on the answer"
    return "" if step.significant else "needs no question"


@dataclass(frozen=True)
class ModuleNode:
    number: int
    """The 1-based index of `step` in the explanation."""
    step: Step
    inputs: list["ModuleNode"]

    def __str__(self) -> str:
        inputs = ", ".join(map(str, self.inputs))
        return f"{self.step.value}({inputs})" if inputs else self.step.value


def build_module_trees(explanation: Explanation) -> list[ModuleNode]:
    """Return the modules that are no other module's input. A complete layout has one such root."""
    roots: dict[int, ModuleNode] = {}
    for step_index, step in enumerate(explanation.steps):
        if step.kind == CHOICE_KIND_MODULE:
            inputs = [roots.pop(index) for index in step.inputs if index in roots]
            roots[step_index] = ModuleNode(step_index + 1, step, inputs)
    return list(roots.values())


def format_outline(explanation: Explanation) -> str:
    """Format the program or the layout as one line. Return "" if the model has neither."""
    program = " → ".join(text for text, _ in build_program(explanation))
    return program or ", ".join(map(str, build_module_trees(explanation)))


def get_attention_pieces(question: str, step: Step) -> list[ScoredToken]:
    """Return the words of `question`, with `step`'s attention weights as their scores."""
    max_weight = max(step.attention, default=0) or 1
    return [
        ScoredToken(piece.leading_text, piece.text, weight, weight / max_weight)
        for piece, weight in zip(split_question(question, step), step.attention, strict=False)
    ]


def format_attended_words(question: str, step: Step) -> str:
    """Join the words of `question` that have at least half of `step`'s maximum attention."""
    pieces = get_attention_pieces(question, step)
    return " ".join(piece.text for piece in pieces if piece.normalized_score >= 0.5)


def select_top_pieces(pieces: Sequence[ScoredToken]) -> list[ScoredToken]:
    """Return up to four `pieces` with the largest non-negligible scores, in question order."""
    ranking = sorted(range(len(pieces)), key=lambda index: -abs(pieces[index].normalized_score))
    return [
        piece
        for piece in (pieces[index] for index in sorted(ranking[:_MAX_TOP_WORDS]))
        if abs(piece.normalized_score) >= _MIN_RELATIVE_SCORE
        and abs(piece.score) >= _MIN_ABSOLUTE_SCORE
    ]
