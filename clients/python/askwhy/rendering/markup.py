"""Builds HTML in which every plain string is escaped."""

from base64 import b64encode
from collections.abc import Iterable
from html import escape

from askwhy.formatting import CONTROL_CODES

_REPLACEMENTS = {code: "�" for code in CONTROL_CODES if chr(code) not in "\t\n\r"}


class Html(str):
    """Markup, which `join_html` does not escape again."""


type Content = str | Iterable[Content] | None


def join_html(*content: Content) -> Html:
    """Concatenate `content`, flattening iterables, skipping None and escaping plain strings."""
    parts: list[str] = []
    for item in content:
        if isinstance(item, str):
            parts.append(item if isinstance(item, Html) else escape(item.translate(_REPLACEMENTS)))
        elif item is not None:
            parts.append(join_html(*item))
    return Html("".join(parts))


def create_element(name: str, /, *content: Content, **attributes: str | None) -> Html:
    """Return the element `name`. Attributes that are None are omitted, and `class_` is `class`."""
    pairs = (
        f' {key.rstrip("_")}="{join_html(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    start_tag = f"<{name}{''.join(pairs)}>"
    return Html(start_tag if name == "img" else f"{start_tag}{join_html(*content)}</{name}>")


def render_note(*content: Content) -> Html:
    return create_element("p", *content, class_="faint")


def render_table(headers: Iterable[Content], rows: Content, class_name: str | None = None) -> Html:
    """Return a table that scrolls horizontally. It has no header row if `headers` is empty."""
    cells = [create_element("th", header) for header in headers]
    header_row = create_element("tr", cells) if cells else None
    table = create_element("table", header_row, rows, class_=class_name)
    return create_element("div", table, class_="scroll")


def render_row(*cells: Content, **attributes: str | None) -> Html:
    return create_element("tr", (create_element("td", cell) for cell in cells), **attributes)


def render_details(summary: Content, *content: Content) -> Html:
    return create_element("details", create_element("summary", summary), *content)


def encode_jpeg_url(data: bytes) -> str:
    return "data:image/jpeg;base64," + b64encode(data).decode()
