"""Joins each audited question with its record and diagnosis, and exports them."""

import json
from collections.abc import Iterator

from msgspec import Struct, to_builtins

from askwhy.sources import format_source_location
from askwhy.v1.types_pb2 import Source
from askwhy_server.attack.scoring import CORRECT_THRESHOLD
from askwhy_server.audit.diagnosis import Diagnosis, diagnose_answer, is_diagnosable
from askwhy_server.audit.run_directory import Record
from askwhy_server.audit.runner import Audit
from askwhy_server.datasets import Example

ANSWERS_FILENAME = "answers.jsonl"


class Citation(Struct, frozen=True):
    """A sentence of a question's context."""

    document: str
    """The document's id and title. Empty for a passage."""
    text: str


class AuditedAnswer(Struct, frozen=True):
    example: Example
    record: Record

    @property
    def is_wrong(self) -> bool:
        return not self.record.refusal and self.record.report.original < CORRECT_THRESHOLD

    @property
    def broken_by(self) -> list[str]:
        return [result.name for result in self.record.report.results if result.broke]

    def diagnose_answer(self) -> Diagnosis | None:
        """Return None unless the answer is wrong, and has gold answers and a text context."""
        if self.is_wrong and is_diagnosable(self.example):
            return diagnose_answer(self.example, self.record.report.explanation)
        return None

    def cite_source(self, source: Source | None) -> Citation | None:
        if source is None:
            return None
        documents = self.example.load_context().documents.items
        return Citation(format_source_location(source, documents), source.text)


def export_answers(audit: Audit) -> Iterator[tuple[AuditedAnswer, Diagnosis | None]]:
    """Write a row for each question of both splits, and yield it. Exhaust the iterator."""
    with audit.directory.open_for_writing(ANSWERS_FILENAME) as file:
        for stage in (audit.ranking_stage, audit.attack_stage):
            records = audit.executor.read_records(stage)
            for question, record in zip(stage.questions, records, strict=True):
                answer = AuditedAnswer(question.example, record)
                diagnosis = answer.diagnose_answer()
                row = {
                    "id": question.example.id,
                    "question": question.example.question,
                    "answers": question.example.answers,
                    "answer": None if record.refusal else record.report.explanation.answer,
                    "score": None if record.refusal else 100 * record.report.original,
                    "refusal": record.refusal or None,
                    "cause": diagnosis and diagnosis.cause,
                    "source": diagnosis and answer.cite_source(diagnosis.source),
                    "evidence": diagnosis and answer.cite_source(diagnosis.evidence),
                    "broken_by": answer.broken_by if stage is audit.attack_stage else None,
                }
                file.write(f"{json.dumps(to_builtins(row), ensure_ascii=False)}\n".encode())
                yield answer, diagnosis
