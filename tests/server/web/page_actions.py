"""What a user does on the web page."""

import json
import mimetypes
import os
import subprocess
import sys

from playwright.sync_api import expect

_DROP_SCRIPT = """([name, type, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name, { type }));
  for (const eventType of ["dragenter", "drop"])
    document.body.dispatchEvent(new DragEvent(eventType, { dataTransfer, bubbles: true }));
}"""


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def wait_for_answer(page, expected_answer):
    expect(page.locator("#answer")).to_have_text(expected_answer)
    expect(page.locator("#progress")).to_contain_text("Done")


def submit_documents(page, question, *texts):
    click_button(page, "New question")
    page.locator("#question").fill(question)
    for number, text in enumerate(texts, 1):
        if number > 1:
            click_button(page, "Add a document")
        page.get_by_label(f"Text of document {number}").fill(text)
    page.keyboard.press("Control+Enter")


def drop_file(page, name, data):
    page.evaluate(_DROP_SCRIPT, [name, mimetypes.guess_type(name)[0] or "", list(data)])


def press_tab_until(page, locator):
    for _ in range(60):
        page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"{locator} is not reachable with the Tab key")


def run_copied_request(page, language, **variables):
    """Copy the request as "curl" or "Python", and return that code and the JSON that it prints."""
    click_button(page, f"Copy as {language}")
    expect(page.locator("#request-section")).to_contain_text(f"Copied as {language}.")
    code = page.evaluate("navigator.clipboard.readText()")
    command = ["sh" if language == "curl" else sys.executable, "-c", code]
    environment = {"PATH": os.environ["PATH"], **variables}
    return code, json.loads(subprocess.check_output(command, env=environment))
