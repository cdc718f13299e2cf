"""gpt-oss's replies: messages whose headers name a channel, and perhaps a function."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Literal

from fusewright.llm.chat.calls import checked_call
from fusewright.llm.chat.lark import LarkWriter
from fusewright.llm.chat.scanning import CallScanner
from fusewright.llm.chat.splitting import ReplyParts, ReplySplitter, ReplyStart
from fusewright.llm.chat.tools import Schema, Toolbox

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, TURN_ENDS = "<|end|>", ("<|return|>", "<|call|>")

_ENDS = END, *TURN_ENDS
_HEADS = START, CHANNEL, CONSTRAIN, MESSAGE, "to="
_MARKS = re.compile(r"<\|constrain\|>\s*\w*|<\|(?:start|channel)\|>")
_WORDS = "assistant", "analysis", "commentary", "final", "json", "code", "to="
_LONGEST_HEADER = 256  # characters; what has no end by then is text


class HarmonySplitter(ReplySplitter):
    """The analysis channel is reasoning, and the others are content, as is text with no header."""

    def __init__(self, tools: Toolbox | None, start: ReplyStart) -> None:
        super().__init__(tools)
        self._start, self._recipient = start, ""
        self._state: Literal["header", "reasoning", "content", "call"]
        self._state = "content" if start is ReplyStart.ANSWERING else "header"
        self._between: str | None = None  # the content so far and what follows, once there is some

    def grammar(self, lark: LarkWriter, schema: Schema | None, tokens: int) -> str:
        if self._start is ReplyStart.ANSWERING and not self._tools:
            return lark.json(schema)
        answers = [
            lark.words(CHANNEL, f"commentary to=functions.{name} ", CONSTRAIN, "json", MESSAGE)
            + f" {lark.arguments(function)}"
            for name, function in (self._tools.functions if self._tools else {}).items()
        ]
        if not self._tools or not self._tools.is_required:
            answers.append(f"{lark.words(CHANNEL, 'final', MESSAGE)} {lark.json(schema)}")
        thought = f"{lark.words(CHANNEL, 'analysis', MESSAGE)} {lark.thought(END, tokens)}"
        return f"({thought} {lark.words(START, 'assistant')})? {lark.either(answers)}"

    def _advance(self, parts: ReplyParts, last: bool) -> bool:
        if self._state == "header":
            return self._header(last)
        marks = *_ENDS, START, CHANNEL
        if self._state == "call" and not last and not any(each in self._held for each in marks):
            return False
        text, mark = self._take_until(marks, last)
        if self._state == "reasoning":
            self._reason(parts, text, bool(mark))
        elif self._state == "content":
            self._say(parts, text)
        elif not self._call(parts, text):
            self._say(parts, f"to={self._recipient} {text}")
        if mark:
            self._take(len(mark) if mark in _ENDS else 0)
            self._state, self._between = "header", None if self._between is None else "\n"
        return bool(mark)

    def _header(self, last: bool) -> bool:
        text = self._held.lstrip()
        if not text.startswith(_HEADS):
            if not last and any(each.startswith(text) for each in _HEADS):
                return False
            self._state = "content"
            return True
        header, mark, _ = text[:_LONGEST_HEADER].partition(MESSAGE)
        if not mark and not last and len(text) < _LONGEST_HEADER:
            return False
        self._held, words = text[len(header + mark) :], _MARKS.sub(" ", header).split()
        if mark and (named := [each for each in words if each.startswith("to=")]):
            self._state, self._recipient = "call", named[0].removeprefix("to=")
            return True
        self._state = "reasoning" if "analysis" in words else "content"
        # The end of the reply may have cut a word of the header short. Any other word is text.
        if not all(any(known.startswith(each) for known in _WORDS) for each in words):
            self._held = _MARKS.sub(" ", header).lstrip() + " " * bool(mark) + self._held
        return True

    def _call(self, parts: ReplyParts, text: str) -> bool:
        if self._tools:
            with suppress(ValueError, RecursionError):
                scanner, name = CallScanner(text), self._recipient.removeprefix("functions.")
                given = scanner.json()
                if scanner.is_at_end:
                    parts.calls.append(checked_call(name, given, self._tools.functions))
                    return True
        return False

    def _say(self, parts: ReplyParts, text: str) -> None:
        if text:
            parts.content += (self._between or "") + text
            self._between = ""
