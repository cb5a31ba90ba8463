"""The order and the content of the terminal report, the page and the Markdown summary."""

import html
import re

import pytest
from markdown_it import MarkdownIt

from askwhy_server.reporting import audit_page
from tests.attack import rule_based_models
from tests.attack.rule_based_models import FIRST_WORD, ROBUST_MODEL

MARKUP = "`` <b>x</b> | [a](http://b.test) @team\n# **y** \\`"


@pytest.fixture
def render_reports(cli, get_address, tmp_path):
    """Audits `rows`, and returns the text of each output with its whitespace collapsed."""

    def run_command(rows, *options, model=FIRST_WORD, name="out"):
        data = rule_based_models.write_jsonl(tmp_path / "data.jsonl", rows)
        directory, server = tmp_path / name, get_address(model)
        result = cli("audit", data, "--out", directory, "--server", server, *options)
        page = (directory / "report.html").read_text().partition("<body>")[2]
        page = html.unescape(re.sub("<[^>]*>", " ", page))
        texts = result.out, page, (directory / "summary.md").read_text()
        return [" ".join(text.split()) for text in texts]

    return run_command


def test_gate_comes_first_then_failures_then_advice_then_tables(render_reports, tmp_path):
    rows, options = list(rule_based_models.generate_records(20)), ("--attack=prefix", "--search=0")
    render_reports(rows, *options, model=ROBUST_MODEL, name="reference")
    expected_order = (
        "The gate failed: this model is worse",
        "Its F1 under prefix went from 100.0 to 0.0 on 20 questions",
        "Worst failures",
        "Broken by prefix",
        "What to do",
        "Weak under prefix",
        "95% interval",
    )
    for text in render_reports(rows, *options, "--against", tmp_path / "reference"):
        indices = [text.index(phrase) for phrase in expected_order]
        assert indices == sorted(indices) and indices[0] < 4


def test_single_wrong_answer_leads_with_its_evidence(render_reports):
    rows = list(rule_based_models.generate_records(20))
    rows[3]["answers"] = ["Ada"]
    for text in render_reports(rows, "--attack=prefix", "--attack=stop-words"):
        assert "1 of 20 answers is wrong, and 1 attack found a weakness." in text[:70]
        failures = text.partition("Worst failures")[2]
        assert failures.index(rows[3]["passage"]) < failures.index("Broken by prefix")


def test_unchanged_answer_to_terse_question_is_only_note(render_reports):
    rows = rule_based_models.generate_records(20)
    terminal, *others = render_reports(rows, "--attack=reduction", "--attack=subject")
    for text in (terminal, *others):
        assert "0 of 20 answers are wrong, and no attack broke an answer." in text[:70]
        assert "Worst failures" not in text and "What to do" not in text
    assert "of right answers unchanged" in terminal.partition("Notes")[2]


def test_starred_row_shows_interval_that_excludes_zero(render_reports):
    # The control breaks this model too, so only the drop is significant.
    rows = rule_based_models.generate_records(20)
    for text in render_reports(rows, "--attack=prefix", "--attack=stop-words", "--search=0"):
        text = text.replace("| ", "")
        assert "prefix * 100.0 0.0 0.0 drop +76.0 to +100.0" in text
        assert "stop-words 100.0 100.0 100.0 vs control -8.9 to +8.9" in text


def test_page_lists_every_question_of_both_splits_and_refused_ones(render_reports, monkeypatch):
    monkeypatch.setattr(audit_page, "_MAX_DETAILED_ENTRIES", 3)
    rows = list(rule_based_models.generate_records(12))
    rows[0]["question"] += " and" * 40
    questions = render_reports(rows, "--attack=prefix")[1].partition("Every question")[2]
    assert set(re.findall(r"\bq\d+\b", questions)) == {row["id"] for row in rows}
    assert "No answer: question is too long" in questions


def test_user_text_stays_text_in_markdown(render_reports, tmp_path):
    (row,) = rule_based_models.generate_records(1)
    render_reports([row | {"id": MARKUP, "answers": [MARKUP]}], "--attack=prefix")
    rendered = MarkdownIt().enable("table").render((tmp_path / "out/summary.md").read_text())
    quoted = [html.unescape(text) for text in re.findall("<code>(.*?)</code>", rendered)]
    assert quoted.count(MARKUP.replace("\n", " ")) == 2
    assert "@team" not in re.sub("<code>.*?</code>", "", rendered) and "<table>" in rendered
