"""Turns an audit's failures into descriptions, and its findings into things to change."""

from collections.abc import Iterator
from typing import NamedTuple

from askwhy.formatting import format_answer
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.scoring import STABILITY
from askwhy_server.audit.analyses.wrong_answers import Failure
from askwhy_server.audit.answers import Citation
from askwhy_server.audit.diagnosis import Cause
from askwhy_server.audit.summary import Summary
from askwhy_server.reporting.attack_findings import list_weaknesses
from askwhy_server.reporting.formatting import format_count

_MAX_FIELD_LENGTH = 300
_QUESTION_REMEDY = (
    "Strip filler from questions before the model reads them, or train on such edits."
)
_CONTEXT_REMEDY = "Train on contexts with such edits, or keep such contexts from the model."


class Advice(NamedTuple):
    problem: str
    remedy: str


CAUSES: dict[Cause, Advice] = {
    "not-retrieved": Advice(
        "The evidence was not retrieved",
        "Fix the retriever or the index: no sentence of the context states the gold answer.",
    ),
    "ignored": Advice(
        "The evidence was retrieved and ignored",
        "Use short chunks with one fact each, put the best first, or use a stronger model. If it "
        "abstains, relax the prompt's instruction to do so.",
    ),
    "other-document": Advice(
        "Another document won",
        "Remove outdated and near-duplicate documents, rerank, or retrieve fewer. Give each a "
        "title that says what it applies to.",
    ),
    "no-document": Advice(
        "The answer came from no document",
        "Tell the model to answer only from the documents, or use a stronger model.",
    ),
    "misread": Advice(
        "The evidence was used, but misread",
        "Check the gold answer and --metric, since the answer may be right in other words. "
        "Otherwise use a stronger model.",
    ),
    "cut-off": Advice(
        "The answer was cut off", "Raise --max-answer-tokens, or ask for shorter answers."
    ),
    "undetermined": Advice(
        "The evidence could not be located",
        "Read these answers: their gold answer is yes, no or a paraphrase, so no cause is known.",
    ),
    "unanswerable": Advice(
        "An unanswerable question was answered",
        "Show the model examples of abstaining, or train it on them. Send no document that the "
        "retriever scores low.",
    ),
    "abstained": Advice(
        "A correct abstention was scored as wrong", "Use --metric contains, which accepts it."
    ),
}


def list_advice(summary: Summary) -> Iterator[Advice]:
    """Yield what to change: for wrong answers by frequency, and then for each weakness."""
    if summary.no_verdict:
        remedy = "Repeat the command, without --shard, to ask again for the missing answers."
        yield Advice("Answers are missing", remedy)
    if summary.metric == STABILITY:
        remedy = "Add the column 'answers' to find and diagnose wrong answers."
        yield Advice("There are no gold answers", remedy)
    if diagnosis := summary.diagnosis:
        for cause, count in diagnosis.causes.items():
            problem, remedy = CAUSES[cause]
            yield Advice(f"{problem} ({format_count(count, 'answer')})", remedy)
        if count := diagnosis.unanswerable_answered:
            problem, remedy = CAUSES["unanswerable"]
            yield Advice(f"{problem} ({count:,} of {diagnosis.unanswerable:,})", remedy)
        if count := diagnosis.abstentions_scored_wrong:
            problem, remedy = CAUSES["abstained"]
            yield Advice(f"{problem} ({format_count(count, 'answer')})", remedy)
    elif summary.wrong:
        remedy = (
            f"Run askwhy explain --attribute both on them to see the {summary.context_kind}'s part."
        )
        yield Advice(format_count(summary.wrong, "wrong answer"), remedy)
    names_by_remedy: dict[str, list[str]] = {}
    for name in list_weaknesses(summary):
        default = _CONTEXT_REMEDY if ATTACKS[name].kinds else _QUESTION_REMEDY
        names_by_remedy.setdefault(ATTACKS[name].remedy or default, []).append(name)
    for remedy, names in names_by_remedy.items():
        yield Advice(f"Weak under {', '.join(names)}", remedy)


def format_failure_title(failure: Failure) -> str:
    if failure.attack:
        return f"Broken by {failure.attack}"
    title = CAUSES[failure.cause].problem if failure.cause else "A wrong answer"
    return title if failure.earlier_answer is None else f"{title}; the earlier model was right"


def list_failure_fields(failure: Failure) -> list[tuple[str, str]]:
    """Return the label and the untrusted text of each line that describes `failure`."""
    earlier_answer = (
        None if failure.earlier_answer in failure.expected[:1] else failure.earlier_answer
    )
    fields = {
        "Question": failure.question,
        "Edit": failure.edit,
        "Answer": format_answer(failure.answer),
        "Expected": failure.expected[0] if failure.expected else "(no answer)",
        "Before": None if earlier_answer is None else format_answer(earlier_answer),
        "Source": None if failure.source == failure.evidence else _format_citation(failure.source),
        "Evidence": _format_citation(failure.evidence),
    }
    return [(label, shorten_text(text)) for label, text in fields.items() if text is not None]


def shorten_text(text: str) -> str:
    return text if len(text) <= _MAX_FIELD_LENGTH else f"{text[:_MAX_FIELD_LENGTH]} …"


def _format_citation(citation: Citation | None) -> str | None:
    if citation is None:
        return None
    return f"[{citation.document}] {citation.text}" if citation.document else citation.text
