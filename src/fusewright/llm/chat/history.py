"""Rewrites a history so that a template, which may know only some of it, loses none of it."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from fusewright.llm.chat.abilities import TemplateAbilities
from fusewright.llm.chat.calls import CallSyntax
from fusewright.llm.chat.messages import REASONING_KEYS, Message, with_reasoning

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")  # the only kind that Mistral's templates take
_INSTRUCTIONS = "system", "developer"
_HOW_TO_CALL = """You can call these functions:
<tools>
{}
</tools>
To call one, write its name and arguments as JSON, in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_tools(
    messages: list[Message], tools: list[dict[str, Any]], template: TemplateAbilities
) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The messages, and the tools if the template itself tells of them."""
    if template.takes_tools:
        if not template.takes_bare_tools:
            tools = [each | {"function": _in_full(each["function"])} for each in tools]
        return messages, tools
    if messages[0]["role"] not in _INSTRUCTIONS:
        messages = [{"role": "system", "content": ""}, *messages]
    first, functions = messages[0], [each["function"] for each in tools]
    if template.takes_tools_in_system:
        return [first | {"role": "system", "tools": _json(functions)}, *messages[1:]], None
    how = _HOW_TO_CALL.format("\n".join(map(_json, functions)))
    return [first | {"content": _joined(first["content"], how)}, *messages[1:]], None


def with_instructions(messages: list[Message], template: TemplateAbilities) -> list[Message]:
    """System messages are joined and put first, or before the user's words, where they must be."""
    places = [n for n, each in enumerate(messages) if each["role"] in _INSTRUCTIONS]
    if not places:
        return messages
    is_shown = template.takes_system
    if messages[-1]["role"] == "tool" and template.takes_calls:
        is_shown = template.takes_system_before_results
    if is_shown and (places == [0] or template.takes_later_system):
        return messages
    text = _joined(*(messages[place]["content"] for place in places))
    others = [each for each in messages if each["role"] not in _INSTRUCTIONS]
    if is_shown:
        return [messages[places[0]] | {"content": text}, *others]
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": _joined(text, others[0]["content"])}, *others[1:]]
    return [{"role": "user", "content": text}, *others]


def with_calls(
    messages: list[Message], template: TemplateAbilities, syntax: CallSyntax
) -> list[Message]:
    turns = list[tuple[Message, list[Message]]]()  # a message, and the results of its calls
    for each in messages:
        if each["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(each)
        else:
            turns.append((each, []))
    found = list[Message]()
    for place, (message, results) in enumerate(turns):
        if "tool_calls" not in message:
            found.append(message)
        elif template.takes_calls:
            found += _fitted(*_paired(message, results, place, template), template)
        else:
            found += _written_out(message, results, template, syntax)
    return found


def _paired(
    message: Message, results: list[Message], place: int, template: TemplateAbilities
) -> tuple[Message, list[Message]]:
    """Each call has an id, and each result the id and the name of its call."""

    def fit(identity: str) -> str:
        is_fit = _SHORT_ID.fullmatch(identity) or template.takes_any_id
        return identity if is_fit else hashlib.sha256(ascii(identity).encode()).hexdigest()[:9]

    calls = [
        each | {"id": fit(each["id"] or f"call_{place}_{number}")}
        for number, each in enumerate(message["tool_calls"])
    ]
    by_id, paired = {each["id"]: each for each in calls}, []
    for number, result in enumerate(results):
        in_order = calls[min(number, len(calls) - 1)]
        call = by_id.get(fit(result.get("tool_call_id", ""))) if len(by_id) == len(calls) else None
        call = call or in_order
        paired.append({"name": call["function"]["name"], **result, "tool_call_id": call["id"]})
    return message | {"tool_calls": calls}, paired


def _fitted(message: Message, results: list[Message], template: TemplateAbilities) -> list[Message]:
    reasoning, calls = message.get(REASONING_KEYS[0]), message["tool_calls"]
    if reasoning and message["content"] and not template.takes_reasoning_and_content:
        message = with_reasoning(message | {"content": ""}, _joined(reasoning, message["content"]))
    if len(calls) == 1 or template.takes_parallel_calls:
        return [message, *results]
    found = list[Message]()
    for call in calls:
        own = [each for each in results if each["tool_call_id"] == call["id"]]
        found += [message | {"tool_calls": [call]}, *own]
        message = {"role": message["role"], "content": ""}
    return found


def _written_out(
    message: Message, results: list[Message], template: TemplateAbilities, syntax: CallSyntax
) -> list[Message]:
    """The calls are text, as the model wrote them. A model with no tools hears from the user."""
    message = dict(message)
    calls = syntax.written([each["function"] for each in message.pop("tool_calls")])
    message["content"] = _joined(message["content"], calls, between="\n")
    has_tools = template.takes_tools or template.takes_tools_in_system
    if not results or (has_tools and template.takes_results):
        return [message, *results]
    told = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)
    return [message, {"role": "user", "content": "\n".join(told)}]


def _in_full(function: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | function.get("parameters", {})
    return function | {"description": function.get("description", ""), "parameters": parameters}


def _joined(*texts: str, between: str = "\n\n") -> str:
    return between.join(filter(None, texts))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
