"""The cause of a wrong answer, from known explanations and from models with planted faults."""

import json

import pytest

from askwhy import Client
from askwhy.errors import Unsupported
from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.types_pb2 import Span
from askwhy_server.audit.diagnosis import diagnose_answer
from askwhy_server.context.kinds import parse_context
from askwhy_server.datasets.dataset import Document, Evidence, Example
from tests.attack import planted_models, rule_based_models

QUESTION = "How long do I have to get a refund on an annual plan?"
MONTHLY = "Monthly plans can be refunded within 14 days."
ANNUAL, SUPPORT = "Annual plans can be refunded within 30 days.", "Write to billing."
TRIAL = "The trial lasts 7 days."
FAST_OPTIONS = "--attack", "prefix", "--no-overstability"


def diagnose_record(answer, scores=None, gold=("30 days",), texts=None, evidence=(), **fields):
    documents = tuple(
        map(Document, (MONTHLY, f"{ANNUAL} {TRIAL}", SUPPORT) if texts is None else texts)
    )
    example = Example("q", QUESTION, gold, documents=documents, evidence=evidence)
    explanation = Explanation(answer=answer, **fields)
    if scores is not None:
        for source in parse_context(example.load_context()).list_sources():
            source.score = scores.get(source.text, 0)
            explanation.sources.append(source)
    diagnosis = diagnose_answer(example, explanation)
    return diagnosis.cause, diagnosis.source and diagnosis.source.text


@pytest.mark.parametrize("has_scores", [True, False])
@pytest.mark.parametrize(
    ("answer", "arguments", "top_source", "expected"),
    [
        ("14 days", {"texts": [MONTHLY, SUPPORT]}, MONTHLY, ("not-retrieved", MONTHLY)),
        ("14 days", {"texts": []}, None, ("not-retrieved", None)),
        ("I don't know.", {}, None, ("ignored", None)),
        ("", {}, None, ("ignored", None)),
        ("You have seven days.", {}, TRIAL, ("ignored", TRIAL)),
        # The evidence has the top score, because the answer copies all of it but the number.
        (ANNUAL.replace("30", "14"), {}, ANNUAL, ("other-document", MONTHLY)),
        ("Write to billing.", {}, SUPPORT, ("other-document", SUPPORT)),
        (ANNUAL.replace("30", "90"), {}, ANNUAL, ("no-document", None)),
        ("Ask your bank.", {}, None, ("no-document", None)),
        ("30 weeks", {}, ANNUAL, ("misread", ANNUAL)),
        ("Annual plans can be", {"truncated": True}, ANNUAL, ("cut-off", ANNUAL)),
        ("14 days", {"gold": ("yes",)}, MONTHLY, ("undetermined", MONTHLY)),
        ("14 days", {"gold": ()}, MONTHLY, ("unanswerable", MONTHLY)),
        ("14 days", {"gold": ("I don't know.",)}, MONTHLY, ("unanswerable", MONTHLY)),
        ("14 days", {"gold": ("thirty days",)}, MONTHLY, ("other-document", MONTHLY)),
    ],
)
def test_cause_and_source_of_wrong_answer(answer, arguments, top_source, expected, has_scores):
    assert diagnose_record(answer, {top_source: 9} if has_scores else None, **arguments) == expected


def test_scores_choose_among_documents_with_same_wrong_fact():
    texts = [MONTHLY, ANNUAL, "Shipping takes 14 days."]
    for source in texts[::2]:
        assert diagnose_record("14 days", {source: 3}, texts=texts) == ("other-document", source)


def test_answer_that_needs_no_context_comes_from_no_document():
    assert diagnose_record("14 days", {}, no_context_answer="14 days.") == ("no-document", None)


def test_span_and_marked_evidence_replace_word_overlap():
    arguments = {"span": Span(start=0, end=5), "document_index": 2, "gold": ("no",)}
    assert (
        diagnose_record("Write", evidence=(Evidence(1, 0, 9),), **arguments)[0] == "other-document"
    )
    assert diagnose_record("Write", evidence=(Evidence(2, 0, 9),), **arguments) == (
        "misread",
        SUPPORT,
    )


@pytest.fixture
def log(tmp_path):
    """Question 0 is normal, 1 lacks evidence, 2 and 3 are unanswerable, 4 has it second."""
    rows = list(planted_models.generate_records(7))
    for row in rows[1:4]:
        del row["documents"][0]
    rows[2]["answers"], rows[3]["answers"] = [], ["I don't know."]
    rows[4]["documents"].insert(1, rows[4]["documents"].pop(0))
    for row in rows[5:]:  # An outdated duplicate follows the evidence.
        row["documents"].append(row["documents"][0].replace(row["answers"][0], "1492"))
    return rule_based_models.write_jsonl(tmp_path / "log.jsonl", rows)


@pytest.mark.parametrize(
    ("model", "causes", "answered_count"),
    [
        ("SoundReader", {"not-retrieved": 1}, 0),
        ("FirstDocumentReader", {"not-retrieved": 1, "ignored": 1}, 0),
        ("LastDuplicateReader", {"not-retrieved": 1, "other-document": 2}, 0),
        ("Inventor", {"not-retrieved": 1}, 2),
        ("Fabricator", {"not-retrieved": 1, "no-document": 4}, 2),
    ],
)
def test_audit_counts_planted_causes(run_audit, log, model, causes, answered_count):
    module = __name__ if model == "Fabricator" else planted_models.__name__
    result = run_audit("out", *FAST_OPTIONS, model=f"{module}:{model}", data=log)
    assert result.summary["diagnosis"] == {
        "answerable": 5,
        "causes": causes,
        "unanswerable": 2,
        "unanswerable_answered": answered_count,
        "abstentions_scored_wrong": int(not answered_count),  # F1 expects an empty answer.
        "unattributed": 0,
    }
    assert result.summary["wrong"] == sum(causes.values()) + (answered_count or 1)


class Fabricator(planted_models.SoundReader):
    def read_years(self, passage):
        return dict.fromkeys(planted_models.YEARS, "1066")


@pytest.mark.parametrize("has_attribution", [True, False])
def test_only_wrong_answers_are_attributed_and_only_once(
    run_audit, log, monkeypatch, has_attribution
):
    explain, attributed_answers = Client.explain, []

    def record_call(client, question, **options):
        if options["attribute"] == "context":
            attributed_answers.append(options["answer"])
            if not has_attribution:
                raise Unsupported("this model cannot score an answer")
        return explain(client, question, **options)

    monkeypatch.setattr(Client, "explain", record_call)
    model = f"{planted_models.__name__}:LastDuplicateReader"
    for _ in range(2):
        result = run_audit("out", *FAST_OPTIONS, model=model, data=log)
    assert attributed_answers == ["1492", "1492"]
    assert result.summary["diagnosis"]["unattributed"] == (0 if has_attribution else 2)
    lines = (result.directory / "answers.jsonl").read_text().splitlines()
    rows = {row["id"]: row for row in map(json.loads, lines)}
    assert (len(rows), rows["q0"]["cause"], rows["q5"]["cause"]) == (7, None, "other-document")
    assert [rows["q5"][key] for key in ("source", "evidence")] == [
        {"document": "document 4", "text": "The Ornbridge lighthouse opened in 1492."},
        {"document": "document 0", "text": "The Ornbridge lighthouse opened in 1835."},
    ]
