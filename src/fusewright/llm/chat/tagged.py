"""A reply that may start with reasoning between two tags, and may hold tool calls."""

from __future__ import annotations

from typing import Literal, NamedTuple

from fusewright.llm.chat.calls import CallSyntax
from fusewright.llm.chat.lark import SPACE, LarkWriter
from fusewright.llm.chat.splitting import (
    ReplyParts,
    ReplySplitter,
    ReplyStart,
    before_any,
    first_of,
)
from fusewright.llm.chat.tools import Schema, Toolbox


class ReasoningTags(NamedTuple):
    opener: tuple[str, ...]  # in its tokens
    closer: str
    around_answer: tuple[str, str] | None = None
    is_known: bool = True  # else nothing says that the model reasons


THINK = ReasoningTags(("<think>",), "</think>")
_TAGS = [
    ReasoningTags(("<|channel>", "thought"), "<channel|>"),  # Gemma 4
    ReasoningTags(("[THINK]",), "[/THINK]"),  # Mistral
    THINK,
]


def tags_of(template: str, added: str) -> ReasoningTags:
    """Some models write <think> as ordinary text, of which no file of theirs tells."""
    if "<think>" in template and "<response>" in template:  # Granite 3
        return THINK._replace(around_answer=("<response>", "</response>"))
    known = (tags for text in (template, added) for tags in _TAGS if tags.opener[0] in text)
    return next(known, THINK._replace(is_known=False))


class TaggedSplitter(ReplySplitter):
    """From the first sign of a call on, the text is held until the reply ends."""

    def __init__(
        self, tools: Toolbox | None, start: ReplyStart, tags: ReasoningTags, syntax: CallSyntax
    ) -> None:
        super().__init__(tools)
        self._start, self._tags, self._syntax = start, tags, syntax
        self._state: Literal["start", "reasoning", "content", "held"]
        self._state = "reasoning" if start is ReplyStart.REASONING else "start"
        self._has_reasoned, self._is_bare, self._ending = False, False, ""

    def grammar(self, lark: LarkWriter, schema: Schema | None, tokens: int) -> str:
        tools, tags = self._tools, self._tags
        answers = [self._syntax.grammar(lark, tools)] if tools else []
        if not tools or not tools.is_required:
            answers.append(lark.json(schema))
        answer = lark.either(answers)
        if self._start is ReplyStart.ANSWERING or not tags.is_known:
            return answer
        thought = f"{lark.thought(tags.closer, tokens)} {SPACE}"
        if self._start is ReplyStart.REASONING:
            return f"{thought} {answer}"
        return f"({lark.words(*tags.opener)} {thought})? {answer}"

    def _advance(self, parts: ReplyParts, last: bool) -> bool:
        if self._state == "start":
            return self._begin(last)
        if self._state == "reasoning":
            text, closer = self._take_until([self._tags.closer], last)
            self._reason(parts, text, bool(closer))
            if closer:
                self._take(len(closer))
                self._state, self._has_reasoned = "start", True
            return bool(closer)
        if last:
            self._finish(parts)
        elif self._state == "content":
            parts.content += self._content()
        return False

    def _begin(self, last: bool) -> bool:
        text, opener = self._held.lstrip(), "".join(self._tags.opener)
        before, after = (self._has_reasoned and self._tags.around_answer) or ("", "")
        if text.startswith(opener):
            self._held, self._state = text.removeprefix(opener), "reasoning"
        elif before and not self._ending and text.startswith(before):
            self._held, self._ending = text.removeprefix(before), after
        elif not last and (opener.startswith(text) or before.startswith(text)):
            return False
        else:
            self._held = text if self._has_reasoned else self._held
            self._is_bare = bool(self._tools) and text.startswith(self._syntax.bare)
            self._state = "held" if self._is_bare else "content"
        return True

    def _content(self) -> str:
        """White space before a mark is held too, since it goes with the mark."""
        marks = [*(self._syntax.openers if self._tools else ()), *filter(None, [self._ending])]
        if not marks:
            return self._take(len(self._held))
        at, mark = first_of(self._held, marks)
        if mark:
            self._state = "held"
        text = self._held[: min(at, before_any(self._held, marks))].rstrip()
        return self._take(len(text))

    def _finish(self, parts: ReplyParts) -> None:
        text = self._take(len(self._held))
        if self._ending and text.rstrip().endswith(self._ending):
            text = text.rstrip().removesuffix(self._ending).rstrip()
        if self._tools:
            text, parts.calls = self._syntax.find(text, self._tools.functions, self._is_bare)
        parts.content += text
