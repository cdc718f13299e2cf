"""Checks a history in OpenAI's form, and brings it to one spelling."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from fusewright.errors import InputError
from fusewright.llm import arguments

Message = dict[str, Any]

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"  # each template reads one of them


def checked_messages(prompt: Sequence[object], between: str) -> list[Message]:
    """A template would write what is missing as nothing, and anything else as Python prints it.

    Content is then a string, whose parts have `between` them. Arguments are a dictionary.
    """
    return [_message(f"prompt[{place}]", each, between) for place, each in enumerate(prompt)]


def with_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def tool_call(name: str, given: Mapping[str, Any], identity: str | None = None) -> Message:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": given}}


def _message(name: str, given: object, between: str) -> Message:
    if not isinstance(given, Mapping):
        arguments.refuse(name, 'a message such as {"role": "user", "content": "Hello"}', given)
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(role := message.get("role"), str):
        arguments.refuse(f'the "role" of {name}', "a string", role)
    for key in (*REASONING_KEYS, "tool_call_id", "name"):
        if not isinstance(message.get(key, ""), str):
            arguments.refuse(f'the "{key}" of {name}', "a string", message[key])
    reasoning = next(filter(None, [message.pop(key, "") for key in REASONING_KEYS]), "")
    if not isinstance(calls := message.pop("tool_calls", []), list | tuple):
        arguments.refuse(f'the "tool_calls" of {name}', "a list", calls)
    if calls:
        message["tool_calls"] = [_call(f"tool call {n} of {name}", x) for n, x in enumerate(calls)]
    may_be_null = calls or reasoning or (role in ("assistant", "tool") and "content" in given)
    content = message.get("content", "" if may_be_null else None)
    if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
        thoughts = [_text(name, part) for part in content if part.get("type") == "thinking"]
        texts = [_text(name, part) for part in content if part.get("type") != "thinking"]
        content, reasoning = between.join(texts), reasoning or "\n".join(thoughts)
    if not isinstance(content, str):
        arguments.refuse(f'the "content" of {name}', "a string or a list of parts", content)
    return with_reasoning(message | {"content": content}, reasoning)


def _text(name: str, part: Mapping[str, Any]) -> str:
    kind = part.get("type", "text" if "text" in part else next(iter(part), None))
    if kind not in ("text", "input_text", "output_text", "refusal", "thinking"):
        raise InputError(f"{name} has a part of the type {str(kind)[:40]!r}; only text is read")
    key = kind if kind in ("refusal", "thinking") else "text"
    if not isinstance(text := part.get(key), str):
        arguments.refuse(f'the "{key}" of a part of {name}', "a string", text)
    return text


def _call(name: str, given: object) -> Message:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(function, Mapping):
        arguments.refuse(name, 'such as {"function": {"name": "f", "arguments": "{}"}}', given)
    if not isinstance(called := function.get("name"), str):
        arguments.refuse(f'the "name" of {name}', "a string", called)
    if not isinstance(identity := given.get("id"), str | None):
        arguments.refuse(f'the "id" of {name}', "a string", identity)
    values = function.get("arguments") or {}
    if isinstance(values, str):
        with suppress(ValueError, RecursionError):
            values = json.loads(values, strict=False) or {}
    if not isinstance(values, Mapping):
        arguments.refuse(f'the "arguments" of {name}', "an object, or the JSON of one", values)
    return tool_call(called, dict(values), identity)
