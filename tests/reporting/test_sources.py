"""The terminal, page and notebook output of source scores, from explanations with known values."""

import base64
import html
import io
import json
import re
import shutil
import subprocess

import pytest
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rich.console import Console

import askwhy
from askwhy import Explanation, sources
from askwhy.formatting import get_warnings
from askwhy.requests import make_context
from askwhy_server import local
from askwhy_server.context.kinds import parse_context
from askwhy_server.reporting.page import render_explanation_page
from askwhy_server.reporting.terminal import render_explanation
from tests.tiny import draw_image

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "</style><img src=x onerror=alert(1)>[red]\x1b[2J\u202e"
DOCUMENTS = [
    "Chat support is open on weekdays.",
    {"id": "kb-2", "title": "Monthly", "text": "Plans renew. Refunds take 14 days."},
    {"id": "kb-3", "text": "Annual plans have 30 days."},
]
TABLE = b"Medals\n\nNation,Gold\nNorway,14\nA|B,3\nTarn,8\nTotal,25\n"


def build_explanation(scores, fields=None, **context_options):
    """Return an explanation whose sources have `scores` by index, and its context."""
    context = make_context(**context_options)
    explanation = Explanation(
        **{"question": "How long?", "answer": "14 days", "probability": 0.5, "converged": True}
        | (fields or {}),
        sources=parse_context(context).list_sources(),
    )
    for index, document in enumerate(context.documents.items):
        explanation.documents.add(id=document.id or str(index), title=document.title)
    for index, score in scores.items():
        explanation.sources[index].score = score
        if explanation.documents:
            explanation.documents[explanation.sources[index].document_index].score += score
    return explanation, context


def render_lines(explanation, context):
    console = Console(file=io.StringIO(), width=120, markup=False)
    console.print(render_explanation(explanation, context))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def extract_text(page):
    body = re.sub("<style>.*?</style>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.fixture
def refund():
    fields = {
        "span": {"start": 26, "end": 33},
        "document_index": 1,
        "context_log_ratio": 4.5,
        "no_context_answer": "a week",
        "source_deletions": [
            {"source_indices": [2], "answer": "30 days", "probability": 0.01},
            {"source_indices": [2, 1], "answer": "14 days", "probability": 0.25},
        ],
    }
    return build_explanation({1: 0.5, 2: 3.0, 3: -1.5}, fields, documents=DOCUMENTS)


@pytest.fixture(scope="module")
def many_documents():
    texts = [f"Fact {i} is first. Fact {i} is second." for i in range(200)]
    texts[150] = " ".join(f"Sentence {i} is long enough." for i in range(400))
    texts[150] += f" {MARKUP} {'x' * 300}."
    documents = [{"id": f"{i}{MARKUP}", "text": text} for i, text in enumerate(texts)]
    return build_explanation({500: 4.0, 700: 2.0, 20: -1.0, 21: 0.1}, documents=documents)


def test_terminal_ranks_documents_and_sentences_without_color(refund):
    assert list(filter(None, render_lines(*refund))) == [
        "Question How long?",
        "Answer 14 days (probability 0.500)",
        "Found in kb-2: Monthly",
        "Documents",
        "+3.50 ++++++++++++ kb-2: Monthly",
        "+0.00 document 0",
        "-1.50 ----- kb-3",
        "Sentences",
        "#1 +3.00 ++++++++++++ Refunds take «14 days». (kb-2: Monthly)",
        "#2 +0.50 ++ Plans renew. (kb-2: Monthly)",
        "#3 +0.00 Chat support is open on weekdays. (document 0)",
        "#4 -1.50 ------ Annual plans have 30 days. (kb-3)",
        sources.SCORE_LEGEND,
        "Deleted sentences Probability Answer",
        "#1 0.500 -> 0.010 30 days",
        "#1, #2 0.500 -> 0.250 same answer",
        "Without any context, the log probability falls by 4.50 nats and the model says: a week",
    ]


def test_page_ranks_documents_and_marks_span_in_its_document(refund):
    page = render_explanation_page(*refund)
    assert re.findall("<bdi>(.*?)<", page) == ["kb-2: Monthly", "document 0", "kb-3"]
    assert re.findall(r">([^>]*)<mark>(.*?)<", page) == [("Refunds take ", "14 days")]
    assert re.search("background: #4040ff3d[^>]*><small[^>]*>#4 -1.50</small>Annual plans", page)
    text = extract_text(page)
    assert "extracted from kb-2: Monthly" in text and "#4 -1.50 Annual plans" in text
    assert "#1 0.500 -> 0.010 30 days" in text
    assert "Question words" not in text and "Estimated error" not in text


def test_python_conversions_match_command_page_and_fields(refund):
    explanation, context = refund
    assert explanation.to_html() == render_explanation_page(explanation, context)
    assert explanation._repr_html_() in explanation.to_html()
    assert json.loads(explanation.to_json()) == explanation.to_dict() == askwhy.to_dict(explanation)
    assert ParseDict(explanation.to_dict(), Explanation()) == explanation


@pytest.mark.parametrize(
    ("fields", "expected_subject"),
    [
        ({"no_context_answer": "14 Days."}, "this answer"),
        ({"no_context_answer": "About 14 days, I think", "focus": "14 days"}, "the focus"),
        ({"no_context_answer": "About 114 days", "focus": "14 days"}, None),
        ({"no_context_answer": "1.4 days"}, None),
        ({"no_context_answer": "Not 14 days"}, None),
        ({"answer": ""}, None),
    ],
)
def test_same_answer_without_context_is_stated_first(fields, expected_subject):
    explanation, context = build_explanation({}, fields | {"truncated": True}, documents=DOCUMENTS)
    if not expected_subject:
        assert len(get_warnings(explanation)) == 1
        return
    expected = f"The model gives {expected_subject} without any context too."
    assert render_lines(explanation, context)[0] == expected
    assert extract_text(explanation._repr_html_()).startswith(expected)


def test_focus_is_marked_in_answer():
    fields = {"answer": "You have 14 days.", "focus": "14 days"}
    explanation, context = build_explanation({}, fields, passage="One. Two.")
    expected = "Answer You have «14 days». (probability of «14 days»: 0.500)"
    assert expected in render_lines(explanation, context)
    assert "You have <mark>14 days</mark>." in explanation.to_html()


def test_tiny_word_scores_are_shown_as_shares():
    words = [
        {"text": "How", "start": 0, "end": 3, "score": 6e-4},
        {"text": "long", "start": 4, "end": 8, "score": -2e-4},
    ]
    fields = {"words": words, "deletions": [{"word": words[1], "answer": "no"}]}
    explanation, context = build_explanation({}, fields, passage="One.")
    for text in " ".join(render_lines(explanation, context)), extract_text(explanation.to_html()):
        assert "How +75%" in text and "long -25% 0.500 -> 0.000 no" in text and "e-04" not in text


def test_two_hundred_documents_fit_one_screen_and_stay_text(many_documents):
    lines = render_lines(*many_documents)
    assert len(lines) < 30
    assert "196 more documents, each within 0.00 of zero." in lines
    assert "[red]" in "".join(lines)
    for output in "".join(lines), many_documents[0].to_html():
        assert "\x1b" not in output and "\u202e" not in output


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_long_page_is_collapsed_and_fits_phone_width_in_browser(many_documents, tmp_path):
    (tmp_path / "page.html").write_text(render_explanation_page(*many_documents))
    # The page's content security policy blocks scripts, so this one runs in a parent frame.
    (driver := tmp_path / "driver.html").write_text("""
        <iframe src="page.html" width="375"></iframe><pre></pre><script>
        onload = () => {
          const page = frames[0].document, root = page.documentElement;
          const countVisible = (selector) =>
            [...page.querySelectorAll(selector)].filter((node) => node.checkVisibility()).length;
          const counts = [countVisible("article"), countVisible(".source")];
          page.querySelectorAll("summary").forEach((summary) => summary.click());
          counts.push(countVisible("article"), countVisible(".source"));
          counts.push(page.images.length, root.scrollWidth - root.clientWidth);
          document.querySelector("pre").textContent = counts.join(" ");
        };
        </script>""")
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output([CHROMIUM, *flags, driver.as_uri()], text=True)
    source_count = len(many_documents[0].sources)
    assert re.search("<pre>(.*)</pre>", dom)[1] == f"4 11 200 {source_count} 0 0"


@given(st.lists(st.floats(-30, 30)))
def test_ranking_lists_top_scores_and_largest_magnitude(scores):
    ranking = sources.rank_scores(scores)
    assert [entry.score for entry in ranking] == sorted(scores, reverse=True)
    assert all(entry.is_listed for entry in ranking[:3])
    listed = [abs(entry.score) for entry in ranking if entry.is_listed]
    assert len(listed) <= 11 and all(abs(entry.normalized_score) <= 1 for entry in ranking)
    assert all(abs(score) <= max([0.005, *listed]) + 1e-9 for score in scores)


def test_long_table_shows_top_rows_before_collapsed_table():
    table = [["Name", "Value"], *([f"n{i}", MARKUP] for i in range(100))]
    explanation, context = build_explanation({70: 2.0, 5: -1.0}, table=table)
    summary, rest = render_explanation_page(explanation, context).split("<details>")
    assert re.findall(r"<td>(n\d+)<", summary) == ["n70", "n0", "n1", "n5"]
    assert len(re.findall(r"<td>n\d+<", rest)) == 100 and "<img" not in summary + rest
    assert any(
        re.match(r"#1 \+2.00 .* n70 .*\(row 71\)", s) for s in render_lines(explanation, context)
    )


def test_every_output_names_excluded_rows():
    context = make_context(table=TABLE)
    with local("neural-programmer") as client:
        unattributed = client.explain("Which nation won the most gold?", context=context)
        explanation = client.explain(unattributed.question, context=context, attribute="both")
    assert unattributed.to_dict()["excluded_rows"] == [
        {"reason": "title", "cells": ["Medals"]},
        {"reason": "aggregate", "cells": ["Total", "25"], "row_index": 3},
    ]
    for text in render_lines(unattributed, context), extract_text(unattributed._repr_html_()):
        assert "Set aside by programs and row shuffles as aggregates: row 4 (Total | 25)" in text
        assert "Removed from the table as titles: Medals" in text
    assert explanation.to_html() == render_explanation_page(explanation, context)


def test_heat_map_places_scores_at_their_regions():
    Image.new("RGB", (80, 40)).save(file := io.BytesIO(), "PNG")
    explanation, context = build_explanation({6: 2.0, 12: -1.0}, image=file.getvalue())
    lines = render_lines(explanation, context)
    assert "x 0-20 x 20-40 x 40-60 x 60-80" in lines
    assert "y 10-20 +0.00 +0.00 #1 +2.00 +0.00" in lines
    assert "y 30-40 #16 -1.00 +0.00 +0.00 +0.00" in lines
    position = "left: 50.00%; width: 25.00%; top: 25.00%; height: 25.00%; background: #ff4040"
    assert re.search(
        f"{position}[^<]*<small[^>]*>#1 ", render_explanation_page(explanation, context)
    )


def test_notebook_draws_regions_on_image_preview(tiny_client):
    client, image = tiny_client("blip"), draw_image()
    assert not client.explain("What is it?", image=image, steps=1).HasField("image_preview")
    for _ in range(2):  # The second result is cached, and the cache holds no image.
        explanation = client.explain("What is it?", image=image, attribute="context")
        fragment = explanation._repr_html_()
        preview = base64.b64decode(re.search('base64,([^"]*)', fragment)[1])
        assert Image.open(io.BytesIO(preview)).size == Image.open(io.BytesIO(image)).size
        assert fragment.count('class="region"') == 16
    assert explanation.cached and "image_preview" not in explanation.to_dict()
