import re
import shutil
import subprocess

import pytest

from tests.attack import rule_based_models

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = '</script><img src=x onerror="document.title=1">'
# The page's content security policy blocks other scripts, so this one runs in a parent frame.
DRIVER = """<iframe src="report.html" width="375"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, counts = [];
  const countVisible = () => counts.push(page.querySelectorAll(".example:not([hidden])").length);
  const setInput = (id, value) => {
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new Event("input"));
    countVisible();
  };
  countVisible();
  page.getElementById("more").click();
  countVisible();
  setInput("search", "ONERROR when");
  setInput("tag", "suffix");
  const root = page.documentElement;
  counts.push(page.images.length, root.scrollWidth - root.clientWidth);
  document.querySelector("pre").textContent = counts.join(" ");
};
</script>"""


@pytest.fixture
def directory(run_audit, tmp_path):
    rows = list(rule_based_models.generate_records(25))
    rows[0] |= {"id": MARKUP, "question": f"When {MARKUP} {'x' * 200}?"}
    rows[0]["passage"] += MARKUP
    data = rule_based_models.write_jsonl(tmp_path / "<b>.jsonl", rows)
    return run_audit(
        "out", "--search", 0, "--attack", "prefix", "--attack", "suffix", data=data
    ).directory


def test_page_has_no_external_resources_and_escapes_user_text(directory):
    page = (directory / "report.html").read_text()
    assert "<img" not in page and "<b>" not in page and "&lt;/script&gt;" in page
    assert not re.search(r"https?:|<link|<script src", page)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_search_filters_examples_in_browser_and_page_fits_phone_width(directory, tmp_path):
    (directory / "driver.html").write_text(DRIVER)
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [CHROMIUM, *flags, (directory / "driver.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search("<pre>(.*)</pre>", dom)[1] == "20 25 1 0 0 0"
