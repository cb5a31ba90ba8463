"""The web page in Chromium, with local, remote and proxied chat models, and with a token."""

import asyncio
import json
import threading

import pytest
from playwright.sync_api import expect

from askwhy import Credentials
from askwhy_server.attribution import explainer
from askwhy_server.inference.config import ModelSettings
from askwhy_server.server.config import ServerSettings
from askwhy_server.server.local import serve_in_background
from tests.chat_server import ChatServer, create_error
from tests.server.web.page_actions import (
    click_button,
    drop_file,
    press_tab_until,
    run_copied_request,
    submit_documents,
    wait_for_answer,
)

QUESTION = "Who built the Kell bridge?"
DOCUMENTS = "Ivo Brandt built the Sarn bridge.", "Mara Voss built the Kell bridge."


@pytest.fixture
def endpoint():
    with ChatServer() as chat_server:
        yield chat_server


def start_server(model, **settings):
    return serve_in_background(
        ServerSettings(model=model, http="127.0.0.1:0", grace_seconds=0, **settings)
    )


def test_token_is_requested_and_answers_alone_rank_documents(open_page, endpoint):
    model = ModelSettings(**endpoint.local_options)
    with start_server(model, credentials=Credentials(token="sesame")) as server:
        endpoint.requests.clear()
        page = open_page(server)
        expect(page.get_by_label("Token", exact=True)).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.locator("#token-error")).to_have_text("The server refused that token.")
        page.keyboard.type("sesame\n")
        expect(page.get_by_label("Title of document 1")).to_have_value("Monthly plans")
        expect(page.get_by_role("radio", name="Image")).to_be_disabled()
        assert endpoint.requests == []  # The example waits for the user.

        endpoint.queued.append(create_error(400, "planted"))
        submit_documents(page, QUESTION, *DOCUMENTS)
        expect(page.locator("#progress").get_by_role("alert")).to_contain_text("400")
        click_button(page, "Try again")
        wait_for_answer(page, "Mara Voss")
        expect(page.locator(".document h3")).to_have_text(["1. Document 2", "2. Document 1"])
        expect(page.locator("#answer-section")).not_to_contain_text("probability")
        expect(page.locator(".word small")).to_have_count(0)
        for language in ("curl", "Python"):
            code, response = run_copied_request(page, language, ASKWHY_TOKEN="sesame")
            assert (response["explanation"]["answer"], "sesame" in code) == ("Mara Voss", False)

        click_button(page, "Kell")
        page.keyboard.type("Sarn\n")
        wait_for_answer(page, "Ivo Brandt")
        click_button(page, "Run the attacks")
        expect(page.locator("#attack-section")).to_contain_text("broke the answer")
        expect(page.locator("#attack-section")).to_contain_text("Left out: it needs word")


def test_selection_becomes_the_focus_of_a_proxy(open_page, endpoint, tiny_model):
    answer = "Mara Voss built it, said Ivo Voss."
    endpoint.respond = lambda _: answer
    model = ModelSettings(**endpoint.local_options, attribution_model=str(tiny_model("llama")))
    with start_server(model) as server:
        page = open_page(server)
        expect(page.get_by_label("Title of document 1")).to_have_value("Monthly plans")
        submit_documents(page, QUESTION, *DOCUMENTS)
        wait_for_answer(page, answer)
        expect(page.locator("#answer-section")).to_contain_text("those of the proxy")
        expect(page.locator(".word small")).to_have_count(6)

        box = page.locator("#answer").bounding_box()
        page.mouse.move(box["x"] + 15, box["y"] + 15)
        page.mouse.down()
        page.mouse.move(box["x"] + 75, box["y"] + 15)
        page.mouse.up()
        click_button(page, "Explain “Mara Voss”")
        expect(page.locator("#answer mark")).to_have_text("Mara Voss")
        assert run_copied_request(page, "curl")[1]["explanation"]["focus"] == "Mara Voss"

        # "Voss" alone would select its first occurrence.
        press_tab_until(page, page.locator("#answer"))
        for key in ("End", "ArrowLeft", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#answer mark")).to_have_text("Ivo Voss")
        for key in ("Home", "Shift+ArrowRight", "Shift+ArrowRight", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#answer mark")).to_have_text("Mara Voss built")
        click_button(page, "Explain the whole answer")
        expect(page.locator("#answer mark")).to_have_count(0)

        history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        row = {"question": "Who?", "context": "Voss built it.", "response": "Brandt did."}
        row |= {"system": "Be brief.", "history": history}
        drop_file(page, "log.json", json.dumps(row).encode())
        page.locator(".log-row").click()
        wait_for_answer(page, "Brandt did.")
        expect(page.locator(".answers h2")).to_have_text("Logged answer")
        system_message = {"role": "system", "content": "Be brief."}
        assert endpoint.requests[-1][2]["messages"][:3] == [system_message, *history]


def test_answer_precedes_its_scores_and_stop_cancels_them(open_page, tiny_model, monkeypatch):
    cancelled = threading.Event()

    async def wait_for_cancellation(*_):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    with start_server(ModelSettings(str(tiny_model("llama")), max_answer_tokens=4)) as server:
        with monkeypatch.context() as patch:
            patch.setattr(explainer, "compute_explanation", wait_for_cancellation)
            page = open_page(server)
            expect(page.locator("#progress")).to_contain_text("Scoring")
            early_answer = page.locator("#answer").text_content()
            click_button(page, "Stop")
            expect(page.locator("#progress")).to_contain_text("Stopped.")
            assert cancelled.wait(60)
        (prediction,) = run_copied_request(page, "curl")[1]["predictions"]
        assert prediction["answer"] == early_answer
        click_button(page, "Explain")
        expect(page.locator(".document .score")).to_have_count(3)
        assert page.locator("#answer").text_content() == early_answer
