"""`askwhy ui`"""

import os
import signal
import subprocess

from tests.chat_server import ChatServer
from tests.processes import ASKWHY, ROOT, wait_until
from tests.server.http_client import send_request


def test_page_opens_on_loopback_until_interrupted(tmp_path):
    browser, url_path = tmp_path / "browser", tmp_path / "url"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{url_path}"\n')
    browser.chmod(0o755)
    with ChatServer() as endpoint:
        process = subprocess.Popen(
            [*ASKWHY, "ui", *endpoint.cli_options],
            cwd=ROOT,
            env=os.environ | {"BROWSER": str(browser)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            assert wait_until(lambda: url_path.exists() and url_path.read_text().strip()) == url
            assert "<title>askwhy</title>" in send_request(url, "/").text
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "1 request to the endpoint" in errors
