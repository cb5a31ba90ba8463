import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """Not shared between modules: Playwright's event loop would block other tests' asyncio.run."""
    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu"])


@pytest.fixture
def open_page(browser):
    """`open_page(server, **context_options)` returns a page of that server.

    A script error, a security policy violation or a request to another origin fails the test.
    """
    errors = []

    def record_console_error(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    def open_server_page(server, **context_options):
        permissions = ["clipboard-read", "clipboard-write"]
        options = {"reduced_motion": "reduce", "permissions": permissions} | context_options
        page = stack.enter_context(browser.new_context(**options)).new_page()
        page.on("pageerror", errors.append)
        page.on("console", record_console_error)
        prefixes = f"{server.http_url}/", "data:"
        page.on("request", lambda call: call.url.startswith(prefixes) or errors.append(call.url))
        page.goto(server.http_url)
        return page

    with ExitStack() as stack:
        yield open_server_page
    assert errors == []
