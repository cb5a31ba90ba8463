"""Writes the gate's checks as JUnit XML. A case fails exactly if it makes the command fail."""

import re
from pathlib import Path
from xml.etree import ElementTree

from askwhy.errors import InvalidInput
from askwhy_server.audit.gate_policy import COVERAGE_CHECK, FAILED, INCONCLUSIVE, PASSED
from askwhy_server.audit.regression_gate import NO_VERDICT
from askwhy_server.audit.summary import Summary
from askwhy_server.reporting.gate_findings import format_check
from askwhy_server.storage.atomic import write_atomically

_SKIPPED = "skipped"
_TAGS = {FAILED: "failure", INCONCLUSIVE: "failure", NO_VERDICT: "error", _SKIPPED: _SKIPPED}
_INVALID_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


def check_junit_path(path: Path) -> None:
    """Raise `InvalidInput` if `path` cannot become a file, before the audit spends any time."""
    if path.is_dir() or any(parent.is_file() for parent in path.parents):
        raise InvalidInput(f"--junit {path} is a directory, or is below a file; name a file")


def write_junit(summary: Summary, path: Path) -> None:
    """Write one test case for each check of `summary.gate` to `path`."""
    cases = _list_cases(summary)
    suite_name = _INVALID_IN_XML.sub("\ufffd", f"askwhy audit of {summary.model} on {summary.data}")
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=suite_name, tests=str(len(cases)))
    for name, outcome, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="askwhy.gate", name=name)
        if outcome in _TAGS:
            ElementTree.SubElement(case, _TAGS[outcome], message=f"{outcome}: {message}")
        ElementTree.SubElement(case, "system-out").text = message
    for attribute, tag in {"failures": "failure", "errors": "error", _SKIPPED: _SKIPPED}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    with write_atomically(path) as temporary_path:
        ElementTree.ElementTree(root).write(temporary_path, "utf-8", xml_declaration=True)


def _list_cases(summary: Summary) -> list[tuple[str, str, str]]:
    """Return each case's name, outcome and message."""
    if gate := summary.gate:
        checks = gate.checks.items()
        return [(name, outcome, format_check(summary, gate, name)) for name, outcome in checks]
    message = f"Parts with too few answers: {', '.join(summary.no_verdict) or 'none'}."
    return [
        (COVERAGE_CHECK, NO_VERDICT if summary.no_verdict else PASSED, message),
        ("gate", _SKIPPED, "Give --against or --min-score."),
    ]
