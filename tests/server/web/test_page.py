"""The web page in Chromium, against a server with a small local model for each kind of context."""

import json
import re

import openpyxl
import pytest
from playwright.sync_api import expect

from askwhy.formatting import format_share
from askwhy.sources import format_nats
from askwhy.v1 import types_pb2
from askwhy_server.attack.perturbations import select_attacks
from askwhy_server.inference.config import DEFAULT_MODELS
from tests.server.http_client import start_server
from tests.server.web.page_actions import (
    click_button,
    drop_file,
    press_tab_until,
    run_copied_request,
    submit_documents,
    wait_for_answer,
)
from tests.tiny import draw_image

PICKER = "examples.sentence_picker:build"
QUESTION = "Who built the Kell bridge?"
SARN, KELL = "Ivo Brandt built the Sarn bridge.", "Mara Voss built the Kell bridge."
DOCUMENTS = SARN, f"It rains here. {KELL}", "Tickets cost nothing."
MARKUP = "</p><img src=x onerror=alert(1)> &amp; '$(exit 1)' `exit 1` \\ \"true\""


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(DEFAULT_MODELS, types_pb2.CONTEXT_KIND_PASSAGE, PICKER)
        monkeypatch.setitem(DEFAULT_MODELS, types_pb2.CONTEXT_KIND_DOCUMENTS, PICKER)
        image_model = "tests.fault_models:Visual"
        monkeypatch.setitem(DEFAULT_MODELS, types_pb2.CONTEXT_KIND_IMAGE, image_model)
        with start_server(model=None) as running_server:
            yield running_server


@pytest.fixture
def page(open_page, server):
    page = open_page(server)
    expect(page.locator("#progress")).to_contain_text("Done")
    return page


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def get_style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_every_example_works_in_light_and_dark_at_phone_width(open_page, server):
    page = open_page(server, viewport={"width": 360, "height": 700})
    expect(page.locator("#answer")).to_contain_text("refund")  # The first runs without a click.
    assert get_style(page.locator("body"), "backgroundColor") == "rgb(246, 246, 244)"
    page.emulate_media(color_scheme="dark")
    assert get_style(page.locator("body"), "backgroundColor") == "rgb(20, 21, 23)"
    examples = page.get_by_role("navigation").get_by_role("button").all()
    expected_answers = ["refund", "Kell bridge", "Germany", "red|green|blue"]
    for example, expected_answer in zip(examples, expected_answers, strict=True):
        example.click()
        wait_for_answer(page, re.compile(expected_answer))
        expect(page.locator("#answer")).to_be_in_viewport()
        assert not has_horizontal_overflow(page)


def test_scores_equal_those_of_the_copied_requests(page):
    submit_documents(page, QUESTION, *DOCUMENTS)
    wait_for_answer(page, KELL)
    explanation = run_copied_request(page, "curl")[1]["explanation"]
    assert run_copied_request(page, "Python")[1]["explanation"] == explanation
    words, documents = explanation["words"], explanation["documents"]
    assert get_texts(page, ".word") == [w["text"] + format_share(w["share"]) for w in words]
    documents.sort(key=lambda document: -document["score"])
    assert get_texts(page, ".document .score") == [format_nats(d["score"]) for d in documents]
    assert get_texts(page, ".document h3")[0] == "1. Document 2"
    top_score = format_nats(max(source["score"] for source in explanation["sources"]))
    top_sentence = page.locator(".source", has_text=KELL)
    expect(top_sentence).to_have_text(f"#1 {top_score}{KELL}")
    top_word = page.locator(".word").nth(words.index(max(words, key=lambda word: word["score"])))
    for element in (top_sentence, top_word):
        assert get_style(element, "backgroundColor").startswith("rgba(255, 64, 64, 0.4")


def test_keyboard_switches_a_document_off_edits_a_word_and_undoes(page):
    submit_documents(page, QUESTION, *DOCUMENTS)
    wait_for_answer(page, KELL)
    switch = page.get_by_role("switch", name="Use Document 2")
    press_tab_until(page, switch)
    page.keyboard.press("Space")
    wait_for_answer(page, SARN)
    expect(page.locator("#previous-answer")).to_have_text(KELL)
    expect(page.locator(".changes")).to_contain_text(
        "Switched off “Document 2”. The answer changed"
    )
    expect(switch).to_be_focused()
    expect(switch).not_to_be_checked()
    before, now = (card.bounding_box() for card in page.locator(".answers .card").all())
    assert before["y"] == now["y"] and before["x"] < now["x"]

    press_tab_until(page, page.get_by_role("button", name="Undo"))
    page.keyboard.press("Enter")
    expect(page.locator(".answer-text")).to_have_text([KELL])
    expect(switch).to_be_checked()

    press_tab_until(page, page.locator(".word").first)
    for key in ("ArrowRight",) * 3 + ("Enter",):
        page.keyboard.press(key)
    page.keyboard.type("Sarn\n")
    wait_for_answer(page, SARN)
    expect(page.locator(".changes")).to_contain_text("Changed “Kell” to “Sarn”")
    for key in ("Enter", "Backspace", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".changes")).to_contain_text("Deleted “Sarn”")
    expect(page.locator("#question")).to_have_value("Who built the bridge?")


def test_markup_stays_text_and_offsets_count_code_points(page):
    question, sentence = f"😀 Who built {MARKUP}", f"Voss built {MARKUP}."
    submit_documents(page, question, sentence, "Nothing.")
    wait_for_answer(page, sentence)
    page.get_by_label("Title of document 1").fill(MARKUP)
    page.get_by_text("Options").click()
    page.get_by_label("Test the scores by deletion").check()
    page.locator(".word", has_text="Who").click()
    page.keyboard.type("When\n")
    expect(page.locator("#details-section")).to_contain_text("Without a word")
    expect(page.locator(".document h3").first).to_have_text(f"1. {MARKUP}")
    expect(page.locator(".document .text").first).to_contain_text(sentence)
    expect(page.locator("#result img")).to_have_count(0)
    for language in ("curl", "Python"):
        explanation = run_copied_request(page, language)[1]["explanation"]
        assert explanation["question"] == question.replace("Who", "When")
        assert explanation["deletions"]


def test_attacks_come_from_the_server_and_a_trial_can_be_explained(page):
    submit_documents(page, QUESTION, *DOCUMENTS)
    wait_for_answer(page, KELL)
    attacks = select_attacks([], types_pb2.CONTEXT_KIND_DOCUMENTS, False)
    assert sorted(get_texts(page, ".attack strong")) == sorted(attack.name for attack in attacks)
    page.get_by_label("Expected answer").fill("Nobody")
    click_button(page, "Run the attacks")
    section = page.locator("#attack-section")
    expect(section).to_contain_text(re.compile(r"[1-9] of \d attacks broke the answer"))
    expect(section).to_contain_text("wrong already, so the attacks test only its stability")
    row = section.locator(".attack", has=page.get_by_text("evidence-removal", exact=True))
    expect(row.locator("summary")).to_contain_text("✕ Broke 1 of 1 broke it, control 0 of 1")
    trial_answer = row.locator(".preview strong").text_content()
    row.get_by_role("button").click()
    wait_for_answer(page, trial_answer)
    expect(page.locator("#previous-answer")).to_have_text(KELL)
    click_button(page, "Undo")
    expect(row.locator("summary")).to_contain_text("Broke")


def test_dropped_files_become_a_table_an_image_or_documents(page, tmp_path):
    click_button(page, "New question")
    drop_file(page, "medals.csv", b"Nation;Gold\nTarn;3\nNorway;14\n")
    expect(page.locator("#table")).to_have_value(re.compile("Tarn"))
    page.keyboard.type("Which nation won the most gold?\n")
    wait_for_answer(page, "Norway")
    expect(page.locator("table.rows tr", has_text="#1")).to_contain_text("Norway")

    workbook = openpyxl.Workbook()
    for row in (("Nation", "Gold"), ("Tarn", 30), ("Norway", 14)):
        workbook.active.append(row)
    workbook.save(tmp_path / "medals.xlsx")
    with page.expect_file_chooser() as chooser:
        click_button(page, "Choose a table…")
    chooser.value.set_files(tmp_path / "medals.xlsx")
    expect(page.locator("#table")).to_have_attribute("placeholder", "medals.xlsx is attached.")
    click_button(page, "Explain")
    wait_for_answer(page, "Tarn")

    drop_file(page, "ball.png", draw_image("blue"))
    expect(page.locator("#image")).to_be_visible()
    click_button(page, "Explain")
    wait_for_answer(page, "blue")
    expect(page.locator(".region", has_text="#1 ")).to_be_visible()

    drop_file(page, "scan.pdf", b"%PDF\xff\x00")
    expect(page.locator("#input-error")).to_contain_text("scan.pdf: this is not UTF-8 text")
    drop_file(page, "kell.txt", KELL.encode())
    expect(page.get_by_label("Text of document 1")).to_have_value(KELL)
    click_button(page, "Explain")
    wait_for_answer(page, KELL)
    assert get_texts(page, ".document h3") == ["1. kell.txt"]


def test_log_row_is_searched_and_explained(page):
    rows = [
        {"question": MARKUP, "passage": "Rain."},
        {"question": QUESTION, "documents": DOCUMENTS, "response": SARN, "reference": "Mara Voss"},
    ]
    drop_file(page, "log.jsonl", "\n".join([*map(json.dumps, rows), "{"]).encode())
    expect(page.locator(".log-row strong")).to_have_text([MARKUP, QUESTION])
    expect(page.locator("#log-problems")).to_contain_text("Skipped 1 invalid row")
    page.keyboard.type("kell\n\n")
    wait_for_answer(page, KELL)
    expect(page.get_by_label("Expected answer", exact=True)).to_have_value("Mara Voss")
    click_button(page, "Explain it: the logged answer")
    wait_for_answer(page, SARN)
    assert get_texts(page, ".document h3")[0] == "1. Document 1"


def test_errors_appear_in_place_and_keep_the_input(page):
    submit_documents(page, " ", KELL)
    expect(page.locator("#input-error")).to_have_text("Enter a question.")
    submit_documents(page, "a" * 2_001, KELL)
    alert = page.locator("#progress").get_by_role("alert")
    expect(alert).to_contain_text("question has 2,001 characters; the limit is 2,000")
    page.context.set_offline(True)
    page.locator("#question").fill(QUESTION)
    click_button(page, "Explain")
    expect(alert).to_contain_text("the server is unreachable")
    page.context.set_offline(False)
    click_button(page, "Try again")
    wait_for_answer(page, KELL)
    click_button(page, "Explain another answer…")
    page.keyboard.type("Nobody\n")
    click_button(page, "Dismiss")
    expect(alert).to_be_empty()
    click_button(page, "Explain another answer…")
    expect(page.get_by_label("Answer to explain")).to_have_value("Nobody")
