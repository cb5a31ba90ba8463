"""Checks the tables of docs/operations.md against the options, metrics and alert rules."""

import re

import click

from askwhy_server.cli.serve import serve
from askwhy_server.server.metrics import Metrics
from tests.deploy.cluster import K8S_DIRECTORY
from tests.processes import ROOT

PAGE_PATH = ROOT / "docs/operations.md"


def parse_table(heading):
    """Return the table rows of the section `heading`, keyed by their first cell."""
    section = PAGE_PATH.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line.replace("`", "") for line in section.splitlines() if line.startswith("| `")]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {first: rest for first, *rest in rows}


def test_every_option_is_listed_with_its_variable_and_default():
    rows = parse_table("Options")
    options = {param.opts[0]: param for param in serve.params if isinstance(param, click.Option)}
    assert rows.keys() == options.keys()
    for name, option in options.items():
        variable, default, _ = rows[name]
        assert variable == (option.envvar or "")
        if option.show_default:
            assert default == str(option.default), name


def test_every_metric_is_listed_with_its_type_and_labels():
    rows = parse_table("Metrics")
    assert rows.pop("askwhy_process_*")
    metrics, expected = Metrics(), {}
    for metric in vars(metrics).values():
        if metric is not metrics.registry:
            (family,) = metric.describe()
            name = family.name + ("_total" if family.type == "counter" else "")
            # prometheus_client has no public way to read the label names.
            expected[name] = [family.type, ", ".join(metric._labelnames)]
    assert {name: row[:2] for name, row in rows.items()} == expected


def test_every_alert_is_listed_with_its_severity():
    rules = (K8S_DIRECTORY / "components/monitoring/alerts.yaml").read_text()
    expected = dict(re.findall(r"alert: (\w+).*?severity: (\w+)", rules, re.S))
    assert {name: row[0] for name, row in parse_table("Alerts").items()} == expected
