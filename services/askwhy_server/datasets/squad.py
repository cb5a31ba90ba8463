"""Reads SQuAD 1.1 and 2.0, and the AddSent files, which have the same schema."""

import re
from typing import Any

from askwhy.errors import InvalidInput
from askwhy.limits import MAX_QUESTION_CHARACTERS
from askwhy_server.datasets.answers import parse_answers
from askwhy_server.datasets.builder import DatasetBuilder
from askwhy_server.datasets.dataset import Dataset, Example
from askwhy_server.datasets.json_parsing import get_field
from askwhy_server.datasets.metrics import METRICS


def read_squad(articles: list[object], digest: str) -> Dataset:
    """Build a dataset from `articles`, the "data" array of a SQuAD file."""
    paragraphs = [child for article in articles for child in _get_children(article, "paragraphs")]
    entries = [(parent, entry) for parent in paragraphs for entry in _get_children(parent, "qas")]
    builder = DatasetBuilder(len(entries), "question")
    records = (entry for _, entry in entries if isinstance(entry, dict))
    questions_by_id = {str(record.get("id")): record.get("question") for record in records}
    for question_number, (paragraph, entry) in enumerate(entries, 1):
        with builder.process_row(question_number):
            if isinstance(entry, InvalidInput):
                raise entry
            question = get_field(entry, "question", str)
            if len(question) > MAX_QUESTION_CHARACTERS:
                # One question of the official training file is padded with 25,000 spaces.
                question = " ".join(question.split())
            question_id, raw_answers = str(entry.get("id") or ""), entry.get("answers")
            answers = () if entry.get("is_impossible") is True else parse_answers(raw_answers)
            passage, start = get_field(paragraph, "context", str), _parse_answer_start(raw_answers)
            original_id = _find_original_id(question_id, question, questions_by_id)
            builder.add_example(
                Example(
                    question_id,
                    question,
                    answers,
                    passage,
                    variant_of=original_id,
                    answer_start=start,
                )
            )
    return builder.build_dataset(METRICS["f1"], digest, accepts_free_text=True)


def _get_children(parent: object, key: str) -> list[Any]:
    """Return the list `parent[key]`. A malformed parent has its InvalidInput as its only child."""
    try:
        return [parent] if isinstance(parent, InvalidInput) else get_field(parent, key, list)
    except InvalidInput as error:
        return [error]


def _parse_answer_start(answers: object) -> int | None:
    """Return the first answer's offset: None if absent, -1 if invalid, which scoring ignores."""
    match answers:
        case [{"answer_start": start}, *_] | {"answer_start": [start, *_]} if start is not None:
            return int(start) if re.fullmatch(r"[0-9]{1,12}", str(start)) else -1
    return None


def _find_original_id(question_id: str, question: str, questions: dict[str, Any]) -> str | None:
    """Return ORIGINAL if `question_id` is an AddSent variant's id, "ORIGINAL-TAG".

    Other ids have hyphens too, so an unknown TAG also needs `questions[ORIGINAL] == question`.
    """
    if match := re.fullmatch(r"(.+)-high-conf-turk\d+", question_id):
        return match[1]
    original_id, hyphen, _ = question_id.partition("-")
    return original_id if hyphen and questions.get(original_id) == question else None
