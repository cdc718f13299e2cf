"""Takes a reply's text apart as it comes. How the text is cut into pieces changes nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from fusewright.llm.chat.calls import FunctionCall
from fusewright.llm.chat.lark import LarkWriter
from fusewright.llm.chat.tools import Schema, Toolbox


class ReplyStart(Enum):
    """Where the prompt leaves a reply."""

    OPEN = auto()  # it may reason first
    REASONING = auto()
    ANSWERING = auto()


@dataclass
class ReplyParts:
    reasoning: str = ""
    content: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


class ReplySplitter:
    """This one is for text with no template, all of which is content. A copy starts afresh."""

    def __init__(self, tools: Toolbox | None = None) -> None:
        self._tools, self._held, self._has_called = tools, "", False
        self._gap: str | None = None  # white space that counts only if more reasoning follows

    def feed(self, text: str, last: bool) -> ReplyParts:
        parts = ReplyParts()
        self._held += text
        while self._advance(parts, last):
            pass
        if parts.calls and self._tools and not self._tools.is_parallel:
            parts.calls, self._has_called = parts.calls[: not self._has_called], True
        return parts

    def grammar(self, lark: LarkWriter, schema: Schema | None, tokens: int) -> str:
        """Of a reply that follows a schema or calls a tool, after at most `tokens` of reasoning."""
        return lark.json(schema)

    def _advance(self, parts: ReplyParts, last: bool) -> bool:
        """Moves what it can from the held text to `parts`, and says whether to go on."""
        parts.content += self._take(len(self._held))
        return False

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _take_until(self, marks: Collection[str], last: bool) -> tuple[str, str]:
        """The text that is surely before any mark, and the mark if it has come. That stays held."""
        at, mark = first_of(self._held, marks)
        return self._take(at if mark or last else before_any(self._held, marks)), mark

    def _reason(self, parts: ReplyParts, text: str, is_end: bool) -> None:
        """Reasoning has no white space around it, and a line break between its stretches."""
        text = text.lstrip() if self._gap is None else self._gap + text
        parts.reasoning += (kept := text.rstrip())
        if kept or self._gap is not None:
            self._gap = "\n" if is_end else text[len(kept) :]


def first_of(text: str, marks: Collection[str]) -> tuple[int, str]:
    """The earliest mark and its place; the text's length and "" if there is none."""
    found = ((at, mark) for mark in marks if (at := text.find(mark)) >= 0)
    return min(found, default=(len(text), ""))


def before_any(text: str, marks: Collection[str]) -> int:
    """The length of the text, without an end that may yet become one of the marks."""
    safe = len(text)
    for mark in marks:
        at = text.find(mark[0], max(len(text) - len(mark) + 1, 0), safe)
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1, safe)
        safe = safe if at < 0 else at
    return safe
