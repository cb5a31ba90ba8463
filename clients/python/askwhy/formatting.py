"""Formats an explanation's fields for terminal, HTML and notebook output."""

import re

from askwhy.colors import split_question
from askwhy.v1.attribution_pb2 import Deletion, Explanation, SourceDeletion, Step

CONTROL_CODES = *range(32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A)
"""C0 and C1 control codes, and the bidirectional embedding, override and isolate characters."""
_MAX_ROW_CHARACTERS = 60


def format_answer(answer: str) -> str:
    """Return `answer`, or "(no answer)" if it is empty."""
    return answer or "(no answer)"


def format_probability(value: float) -> str:
    """Format `value` with three decimals, or in scientific notation if it is in (1e-99, 0.001)."""
    return f"{value:.1e}" if 1e-99 < value < 0.001 else f"{value:.3f}"


def format_share(share: float) -> str:
    return f"{share:+z.0%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shorten_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def split_at_focus(explanation: Explanation) -> tuple[str, str, str]:
    """Return the answer's text before its focus, the focus or "", and the text after it."""
    if explanation.focus:
        return explanation.answer.partition(explanation.focus)
    return format_answer(explanation.answer), "", ""


def format_step_choice(step: Step) -> str:
    """Return the `value` of `step`, followed by its `detail` if it has one."""
    return f"{step.value} {step.detail}".rstrip()


def format_marker_legend(explanation: Explanation) -> list[str]:
    """Return a "[label]: meaning" line for each marker of `explanation` that has a meaning."""
    markers = explanation.markers
    return [f"[{marker.label}]: {marker.meaning}" for marker in markers if marker.meaning]


def format_baseline(explanation: Explanation) -> str:
    return (
        "With the question blanked out, this answer has probability "
        f"{format_probability(explanation.baseline_probability)} and the model says: "
        f"{format_answer(explanation.baseline_answer)}"
    )


def format_convergence(explanation: Explanation) -> str:
    return (
        f"Estimated error {explanation.error_estimate:.1%} from {explanation.evaluations} points, "
        f"baseline {explanation.baseline!r}{', cached' if explanation.cached else ''}"
    )


def format_deletion_result(
    explanation: Explanation, deletion: Deletion | SourceDeletion
) -> tuple[str, str]:
    """Format the probability and the answer after `deletion`, relative to `explanation`."""
    before, after = map(format_probability, (explanation.probability, deletion.probability))
    change, answer = "-" if explanation.regenerated else f"{before} -> {after}", deletion.answer
    if deletion.failure:
        return change, f"(failed: {deletion.failure})"
    return change, "same answer" if answer == explanation.answer else format_answer(answer)


def format_word_deletions(explanation: Explanation) -> list[tuple[str, str, str, str]]:
    """Return each deleted word, its share, the change in probability and the new answer."""
    tokens = split_question(explanation.question, explanation)
    pairs = zip(explanation.words, tokens, strict=False)
    shares = {word.start: token.share for word, token in pairs}
    return [
        (
            deletion.word.text,
            format_share(shares[deletion.word.start]),
            *format_deletion_result(explanation, deletion),
        )
        for deletion in explanation.deletions
    ]


def format_context_comparison(explanation: Explanation) -> str:
    """Describe the model's behavior without any context. "" if it was not measured."""
    if explanation.regenerated and explanation.HasField("no_context_answer"):
        return f"Without any context, the model says: {explanation.no_context_answer}"
    if not explanation.HasField("context_log_ratio"):
        return ""
    log_ratio = explanation.context_log_ratio
    change = f"{'falls' if log_ratio >= 0 else 'rises'} by {abs(log_ratio):.2f} nats"
    text = f"Without any context, the log probability {change}"
    if explanation.HasField("no_context_answer"):
        return f"{text} and the model says: {format_answer(explanation.no_context_answer)}"
    return f"{text}."


def format_excluded_rows(explanation: Explanation) -> list[str]:
    """Return a line that names the table's aggregate rows, and one for each other reason."""
    names_by_reason: dict[str, list[str]] = {}
    for row in explanation.excluded_rows:
        cells = shorten_text(" | ".join(filter(None, row.cells)), _MAX_ROW_CHARACTERS)
        if row.HasField("row_index"):
            reason = f"Set aside by programs and row shuffles as {row.reason}s"
            names_by_reason.setdefault(reason, []).append(f"row {row.row_index + 1:,} ({cells})")
        else:
            reason = f"Removed from the table as {row.reason}s"
            names_by_reason.setdefault(reason, []).append(cells)
    return [
        f"{reason}: {'; '.join(dict.fromkeys(names))}" for reason, names in names_by_reason.items()
    ]


def is_same_without_context(explanation: Explanation) -> bool:
    """Whether `no_context_answer` equals the answer, or contains its focus, ignoring case."""
    if not explanation.HasField("no_context_answer"):
        return False
    expected = _normalize_answer(explanation.focus or explanation.answer)
    actual = _normalize_answer(explanation.no_context_answer)
    return f" {expected} " in f" {actual} " if explanation.focus else expected == actual


def _normalize_answer(answer: str) -> str:
    """Drop case and final punctuation. Signs and decimal points stay, so 1.5 is not -15."""
    return " ".join(re.sub(r"[.,;:!?]+(?!\S)", "", answer.casefold()).split())


def get_warnings(explanation: Explanation) -> list[str]:
    """Return a warning for each condition that makes the scores of `explanation` unreliable."""
    messages = []
    if proxy := explanation.attribution_model:
        messages.append(
            f"Scores and probabilities are those of the proxy {proxy}. The answers are those of "
            f"{explanation.model}."
        )
    if explanation.regenerated and (
        count := sum(not s.HasField("score") for s in explanation.sources)
    ):
        messages.append(
            f"No score for {format_count(count, 'source')}, shown as 0: the replies after deletion "
            "were empty, filtered or cut off (--max-answer-tokens)."
        )
    if explanation.HasField("trust") and not (
        explanation.words or explanation.HasField("probability")
    ):
        messages.append("The question's words have no scores without --attribution-model.")
    if is_same_without_context(explanation):
        subject = "the focus" if explanation.focus else "this answer"
        messages.append(f"The model gives {subject} without any context too.")
    # repr escapes terminal control characters.
    if unknown_words := dict.fromkeys(
        repr(word.text) for word in explanation.words if word.unknown
    ):
        messages.append(f"Unknown to the model, and read as blank: {', '.join(unknown_words)}.")
    if explanation.trust.same_as_baseline:
        messages.append(
            "The model gives this answer without the question too: word scores mean little."
        )
    if not explanation.converged:
        messages.append(
            f"Not converged: the scores may be off by {explanation.error_estimate:.0%}."
        )
    if explanation.truncated:
        messages.append("The answer was cut off at the token limit (--max-answer-tokens).")
    return messages
