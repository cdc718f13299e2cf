"""HTML and SVG. A plain string is always text: only `tag` makes markup."""

from __future__ import annotations

import html
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from fusewright.tools.cli.display import printable, printable_lines

_VOID = frozenset({"meta", "link", "input"})


class Markup(str):
    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def _escaped(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, str):
        return html.escape(printable(content))
    return "".join(map(_escaped, content))


def _value(value: str | float) -> str:
    return html.escape(printable(value)) if isinstance(value, str) else f"{round(value, 9):.12g}"


def tag(name: str, /, *children: Content, **attributes: str | float | None) -> Markup:
    """`class_` is spelled `class`, and `data_kernel` is `data-kernel`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>" + ("" if name in _VOID else f"{_escaped(children)}</{name}>"))


def definitions(terms: Mapping[str, str], id: str | None = None) -> Markup:
    return tag("dl", (tag("div", tag("dt", k), tag("dd", v)) for k, v in terms.items()), id=id)


def preformatted(text: str) -> Markup:
    return Markup(html.escape(printable_lines(text), quote=False))


def shortened(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - 1]}…"
