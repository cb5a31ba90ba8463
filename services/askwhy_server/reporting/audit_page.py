"""Renders an audit's `report.html`."""

import base64
import hashlib
import heapq
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from askwhy.channel import read_file
from askwhy.errors import InvalidInput
from askwhy.v1.attack_pb2 import EXPECTATION_CHANGE
from askwhy.v1.types_pb2 import Source, Span
from askwhy_server.attack.perturbations import ATTACKS
from askwhy_server.attack.scoring import STABILITY, select_example_trial
from askwhy_server.audit.answers import AuditedAnswer
from askwhy_server.audit.diagnosis import Diagnosis
from askwhy_server.audit.summary import Summary
from askwhy_server.context.image import read_image
from askwhy_server.datasets.metrics import get_metric_title
from askwhy_server.reporting import advice, attack_findings, chart, findings, gate_findings
from askwhy_server.reporting.page import encode_data_url, templates

_MAX_DETAILED_ENTRIES = 500
_THUMBNAIL_SIZE = 200
_EXCERPT_MARGIN = 600  # In characters.


class _Entry(NamedTuple):
    """What the page shows of every question."""

    sort_key: tuple[int, int, int]
    id: str
    question: str
    answer: str
    gold_answer: str | None
    """Set if `answer` is wrong."""
    refusal: str
    cause: str
    tags: list[str]
    """The values of the page's filter that select this entry."""


def render_audit_page(
    summary: Summary, answers: Iterable[tuple[AuditedAnswer, Diagnosis | None]]
) -> str:
    """Return the HTML page for `summary`. It lists all `answers`, and details the 500 worst."""
    entries: list[_Entry] = []

    def add_entry(pair: tuple[AuditedAnswer, Diagnosis | None]) -> tuple[int, int, int]:
        entries.append(_create_entry(*pair, index=len(entries)))
        return entries[-1].sort_key

    # Both orders use the same unique keys, so `details[i]` belongs to `sorted(entries)[i]`.
    details = heapq.nsmallest(_MAX_DETAILED_ENTRIES, answers, key=add_entry)
    script = (files("askwhy_server.reporting") / "templates/search.js").read_text(encoding="utf-8")
    return templates.get_template("audit.html").render(
        summary=summary,
        metric=get_metric_title(summary.metric),
        entries=sorted(entries),
        details=details,
        used_tags={tag for entry in entries for tag in entry.tags},
        attacks=ATTACKS,
        advice=advice,
        attack_findings=attack_findings,
        findings=findings,
        gate_findings=gate_findings,
        chart=chart,
        select_example_trial=select_example_trial,
        split_excerpt=_split_excerpt,
        load_thumbnail=cache(_load_thumbnail),
        EXPECTATION_CHANGE=EXPECTATION_CHANGE,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _create_entry(answer: AuditedAnswer, diagnosis: Diagnosis | None, index: int) -> _Entry:
    example, record, tags = answer.example, answer.record, answer.broken_by
    is_broken = any(r.broke and r.expectation != EXPECTATION_CHANGE for r in record.report.results)
    priority = [answer.is_wrong, is_broken, bool(record.refusal), bool(tags), True].index(True)
    if record.refusal or record.report.metric != STABILITY:
        tags.append("unanswered" if record.refusal else "wrong" if answer.is_wrong else "right")
    return _Entry(
        (priority, zlib.crc32(example.id.encode()), index),  # The hash interleaves contexts.
        example.id,
        example.question,
        record.report.explanation.answer,
        next(iter(example.answers or ()), "") if answer.is_wrong else None,
        record.refusal,
        advice.CAUSES[diagnosis.cause].problem if diagnosis else "",
        [*tags, diagnosis.cause] if diagnosis else tags,
    )


def _split_excerpt(passage: str, span: Span | Source | None) -> tuple[str, str, str]:
    """Return the truncated text of `passage` before `span`, within it, and after it."""
    span = span or Span()
    start, end = max(0, span.start - _EXCERPT_MARGIN), span.end + _EXCERPT_MARGIN
    before = ("… " if start else "") + passage[start : span.start]
    after = passage[span.end : end] + (" …" if end < len(passage) else "")
    return before, passage[span.start : span.end], after


def _load_thumbnail(image_path: Path) -> str | None:
    """Return a data URL, or None if `image_path` has become unreadable since it was audited."""
    with suppress(InvalidInput):
        return encode_data_url(read_image(read_file(image_path)), _THUMBNAIL_SIZE)
    return None
