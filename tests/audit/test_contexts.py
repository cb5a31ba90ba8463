"""Audits of documents with a conversation, and of text that is not English."""

import json

import pytest

from askwhy import Client
from askwhy.requests import make_context
from askwhy_server.datasets import read_dataset
from askwhy_server.inference.engine import InferenceEngine
from tests.attack import rule_based_models
from tests.attack.rule_based_models import FIRST_WORD, PASSAGE, QUESTION

CONVERSATION = {
    "system": "Be brief.",
    "history": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
}
DOCUMENTS = [{"id": "kb-1", "title": "Plans", "text": PASSAGE}, {"text": "It is <b>late</b>."}]
GERMAN_ROW = {"question": "Was kostet der Pro-Tarif?", "passage": "Er kostet 29 Euro im Monat."}


class DistractedModel(rule_based_models.FirstWord):
    """Answers "unknown" once the last document has a second sentence."""

    def answers(self, passage):
        return super().answers(passage) if passage.endswith("</b>.") else ["unknown"] * 4


@pytest.mark.parametrize("content", [{"passage": PASSAGE}, {"documents": DOCUMENTS}], ids=str)
def test_every_query_keeps_conversation_and_documents(get_address, monkeypatch, content):
    contexts, predict = [], InferenceEngine.predict

    async def record_context(engine, runner, request):
        contexts.append(request.context)
        return await predict(engine, runner, request)

    monkeypatch.setattr(InferenceEngine, "predict", record_context)
    original = make_context(**content, **CONVERSATION)
    with Client(get_address(FIRST_WORD)) as client:
        report = client.attack(QUESTION, context=original, gold="1911")
    assert all(context.system == "Be brief." for context in contexts)
    assert all(context.history == original.history for context in contexts)
    trials = {result.name: result.trials for result in report.results}["addsent"]
    assert len(trials) == 1
    for trial in trials:
        if original.passage:
            original.passage += f" {trial.edit}"
        else:
            original.documents.items[-1].text += f" {trial.edit}"
        assert trial.context == original and original in contexts


def test_exported_failures_keep_conversation_and_documents(run_audit, tmp_path):
    row = {"question": QUESTION, "documents": DOCUMENTS, "answers": ["1911"], **CONVERSATION}
    data = rule_based_models.write_jsonl(tmp_path / "chat.jsonl", [row])
    options = "--attack", "prefix", "--attack", "addsent"
    result = run_audit("out", *options, data=data, model=f"{__name__}:DistractedModel")
    failures = result.directory / "failures.jsonl"
    sentence = json.loads(failures.read_text().splitlines()[1])["edit"]
    edited_documents = [DOCUMENTS[0], {"text": f"{DOCUMENTS[1]['text']} {sentence}"}]
    assert [example.load_context() for example in read_dataset(failures).examples] == [
        make_context(documents=documents, **CONVERSATION)
        for documents in (DOCUMENTS, edited_documents)
    ]
    page = (result.directory / "report.html").read_text()
    assert "It is &lt;b&gt;late" in page and f"+ {sentence}" in page


def test_german_question_gets_no_english_edit_or_type(run_audit, tmp_path):
    data = rule_based_models.write_jsonl(tmp_path / "german.jsonl", [GERMAN_ROW])
    result = run_audit("out", data=data)
    attacks = result.summary["attacks"]
    assert (result.status, list(result.summary["question_types"])) == (0, ["not English"])
    assert [name for name in attacks if attacks[name]["queries"]] == ["reduction"]
    assert [name for name in attacks if not attacks[name]["not_english"]] == ["reduction"]
    page = (result.directory / "report.html").read_text()
    assert "Left out on 1 question whose text is not English: prefix, suffix" in page
    assert "No clear weakness showed under prefix" not in page


def test_german_questions_do_not_change_english_scores(run_audit, tmp_path):
    rows = [*rule_based_models.generate_records(3, gold=False), GERMAN_ROW]
    data = rule_based_models.write_jsonl(tmp_path / "mixed.jsonl", rows)
    summary = run_audit("out", "--attack", "prefix", "--search", 0, data=data).summary
    prefix = summary["attacks"]["prefix"]
    assert (prefix["count"], prefix["not_english"], prefix["score"]) == (3, 1, 0)


def test_english_sentence_is_not_added_to_german_passage(cli, get_address):
    arguments = "--passage", GERMAN_ROW["passage"], "--server", get_address(FIRST_WORD)
    result = cli("attack", QUESTION, *arguments, "--attack", "addsent")
    assert result.status == 0 and "left out: the text is not English" in result.out
