"""What a chat template can write, found by trying it. Many drop what they do not know."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from fusewright.errors import FusewrightError
from fusewright.llm.chat.messages import Message, tool_call, with_reasoning

Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

_SOUGHT = "zq_sought"


def _said(role: str, content: object = "text") -> Message:
    return {"role": role, "content": content}


def _tool(name: str = "function") -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "a"}}}
    function = {"name": name, "description": "text", "parameters": parameters}
    return {"type": "function", "function": function}


def _calling(*values: str, identity: str = "12345678", result: str = "text") -> list[Message]:
    calls = [tool_call("function", {"key": x}, f"{identity}{n}") for n, x in enumerate(values)]
    results = [_said("tool", result) | {"tool_call_id": x["id"], "name": "function"} for x in calls]
    return [_said("user"), _said("assistant", "") | {"tool_calls": calls}, *results]


class TemplateAbilities:
    """Each is tried when a chat first needs it."""

    def __init__(self, render: Render) -> None:
        self._render = render

    @cached_property
    def takes_strings(self) -> bool:
        return self._shows([_said("user", _SOUGHT)])

    @cached_property
    def takes_parts(self) -> bool:
        text = self._text([_said("user", [{"type": "text", "text": _SOUGHT}])])
        return _SOUGHT in text and f"'{_SOUGHT}'" not in text

    @cached_property
    def takes_system(self) -> bool:
        return self._shows([_said("system", _SOUGHT), _said("user")])

    @cached_property
    def takes_later_system(self) -> bool:
        system, user = _said("system", _SOUGHT), _said("user")
        text = self._text([system, system, user, _said("assistant"), system, user])
        return text.count(_SOUGHT) >= 3

    @cached_property
    def takes_system_before_results(self) -> bool:
        """Mistral's older templates write it only into a last message of the user's."""
        return self._shows([_said("system", _SOUGHT), *_calling("text")], [_tool()])

    @cached_property
    def takes_tools(self) -> bool:
        return self._shows([_said("user")], [_tool(_SOUGHT)])

    @cached_property
    def takes_bare_tools(self) -> bool:
        """With neither a description nor parameters."""
        return self._shows([_said("user")], [{"type": "function", "function": {"name": _SOUGHT}}])

    @cached_property
    def takes_tools_in_system(self) -> bool:
        """As JSON, under a key of the system message."""
        return self._shows([_said("system") | {"tools": json.dumps(_SOUGHT)}, _said("user")])

    @cached_property
    def takes_calls(self) -> bool:
        return self._shows(_calling(_SOUGHT), [_tool()])

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._shows(_calling("text", _SOUGHT), [_tool()])

    @cached_property
    def takes_any_id(self) -> bool:
        return self._shows(_calling(_SOUGHT, identity="call_"), [_tool()])

    @cached_property
    def takes_results(self) -> bool:
        return self._shows(_calling("text", result=_SOUGHT), [_tool()])

    @cached_property
    def takes_reasoning(self) -> bool:
        return self._shows(self._reasoned(""), [_tool()])

    @cached_property
    def takes_reasoning_and_content(self) -> bool:
        """In one message with tool calls."""
        return not self.takes_reasoning or self._shows(self._reasoned("text"), [_tool()])

    @cached_property
    def after_reply(self) -> str:
        """What it writes after the text of an earlier reply."""
        text = self._text([_said("user"), _said("assistant", _SOUGHT), _said("user")])
        return text.partition(_SOUGHT)[2]

    def _reasoned(self, content: str) -> list[Message]:
        asked, call, result = _calling("text")
        return [asked, with_reasoning(call | {"content": content}, _SOUGHT), result]

    def _shows(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> bool:
        return _SOUGHT in self._text(messages, tools)

    def _text(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            return self._render(messages, tools)
        except FusewrightError:
            return ""
