"""The syntaxes in which models call tools: how each is read, and the grammar that forces it."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright.llm.chat.lark import SPACE, LarkWriter
from fusewright.llm.chat.scanning import CallScanner
from fusewright.llm.chat.tools import (
    NAME,
    Schema,
    Toolbox,
    of_plain_text,
    parameters_of,
    type_of,
    types_of,
    values_of,
)

Functions = Mapping[str, Schema]


class FunctionCall(NamedTuple):
    name: str
    arguments: str  # the JSON of an object


def checked_call(name: object, given: object, functions: Functions) -> FunctionCall:
    """Raises ValueError unless a client could run it. With no `functions`, any name will do."""
    if isinstance(given, str):
        given = json.loads(given)
    is_known = isinstance(name, str) and (not functions or name in functions)
    if not is_known or not isinstance(given, dict):
        raise ValueError(name)
    text = json.dumps(given, ensure_ascii=False, allow_nan=False)
    text.encode()  # half of a surrogate pair could be written nowhere
    return FunctionCall(str(name), text)


@dataclass(frozen=True)
class CallSyntax(ABC):
    """One call or several stand between an opener and the closer."""

    openers: tuple[str, ...]  # the first is the one that is written
    closer: str = ""
    bare: tuple[str, ...] = ()  # a reply that starts with one of these may be a call too

    def find(
        self, text: str, functions: Functions, is_bare: bool
    ) -> tuple[str, list[FunctionCall]]:
        """The text that is left, and the calls. What is no whole call of a function is text."""
        starts = [*map(re.escape, self.openers), *[r"\A"] * is_bare]
        kept, calls, done = [], list[FunctionCall](), 0
        for start in re.finditer("|".join(starts), text):
            if start.start() >= done:
                with suppress(ValueError, RecursionError):
                    found, end = self._block(text, start.end(), functions)
                    kept.append(text[done : start.start()].rstrip())
                    calls, done = calls + found, end
        rest = text[done:]
        return "".join(kept) + ("" if calls and rest.isspace() else rest), calls

    def grammar(self, lark: LarkWriter, tools: Toolbox) -> str:
        call = lark.either(self._rule(lark, *each) for each in tools.functions.items())
        return self._calls_rule(lark, call, tools)

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """For a template that leaves the calls in a history out. Such models write JSON."""
        return "\n".join(f"{self.openers[0]}\n{_json(each)}\n{self.closer}" for each in calls)

    def _block(self, text: str, at: int, functions: Functions) -> tuple[list[FunctionCall], int]:
        scanner = self._scanner(text, at)
        calls = [checked_call(*each, functions) for each in self._read(scanner, functions)]
        if not calls:
            raise ValueError(text)
        if self.closer and not scanner.is_at_end:
            scanner.expect(self.closer)
        return calls, scanner.at

    def _scanner(self, text: str, at: int) -> CallScanner:
        return CallScanner(text, at)

    def _calls_rule(self, lark: LarkWriter, call: str, tools: Toolbox) -> str:
        block = lark.rule(f"{lark.words(self.openers[0])} {call} {lark.words(self.closer)}")
        return f'{block} ("\\n"? {block})*' if tools.is_parallel else block

    @abstractmethod
    def _read(self, scanner: CallScanner, functions: Functions) -> list[tuple[object, object]]:
        """Names and arguments."""

    @abstractmethod
    def _rule(self, lark: LarkWriter, name: str, function: Schema) -> str: ...


@dataclass(frozen=True)
class _Objects(CallSyntax):
    """`{"name": "f", "arguments": {"x": 1}}`"""

    key: str = "arguments"

    def _read(self, scanner: CallScanner, functions: Functions) -> list[tuple[object, object]]:
        given = [scanner.json()]
        while scanner.takes(";"):
            given.append(scanner.json())
        calls = [call for each in given for call in (each if isinstance(each, list) else [each])]
        known = {"name", "arguments", "parameters", "id", "type"}
        if not all(isinstance(each, dict) and each.keys() <= known for each in calls):
            raise ValueError(calls)
        return [(x.get("name"), x.get("arguments", x.get("parameters", {}))) for x in calls]

    def _rule(self, lark: LarkWriter, name: str, function: Schema) -> str:
        head = lark.words(f'{{"name": "{name}", "{self.key}": ')
        return f'{head} {lark.arguments(function)} "}}"'

    def _calls_rule(self, lark: LarkWriter, call: str, tools: Toolbox) -> str:
        if self.closer:
            return super()._calls_rule(lark, f"{SPACE} {call} {SPACE}", tools)
        # Llama writes one call at a time. With no opener, it would be all that "{" could start.
        return f"{lark.words(self.openers[0])}{'?' * tools.is_required} {call}"


@dataclass(frozen=True)
class _Lists(_Objects):
    """`[{"name": "f", "arguments": {"x": 1}}]`"""

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        return f"{self.openers[0]}{_json(calls)}{self.closer}"

    def _calls_rule(self, lark: LarkWriter, call: str, tools: Toolbox) -> str:
        calls = f'{call} (", " {call})*' if tools.is_parallel else call
        return f'{lark.words(self.openers[0])} " "? "[" {calls} "]" {lark.words(self.closer)}'


@dataclass(frozen=True)
class _Named(CallSyntax):
    """`f[ARGS]{"x": 1}`, perhaps with an id after the name."""

    has_id: bool = False

    def _read(self, scanner: CallScanner, functions: Functions) -> list[tuple[object, object]]:
        name = scanner.match(NAME)
        if scanner.takes("[CALL_ID]"):
            scanner.match(r"\w+")
        scanner.takes("[ARGS]")
        return [(name, scanner.json())]

    def _rule(self, lark: LarkWriter, name: str, function: Schema) -> str:
        number = f"{lark.words('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/" if self.has_id else ""
        return f"{lark.words(name)} {number} {lark.words('[ARGS]')} {lark.arguments(function)}"


@dataclass(frozen=True)
class _Elements(CallSyntax):
    """`<function=f><parameter=x>1</parameter></function>`. Only the schema tells 1 from "1"."""

    def _read(self, scanner: CallScanner, functions: Functions) -> list[tuple[object, object]]:
        scanner.expect("<function=")
        name, given = scanner.until(">"), {}
        schema = parameters_of(functions.get(name, {}))
        while scanner.takes("<parameter="):
            key = scanner.until(">")
            text = scanner.until("</parameter>").removeprefix("\n").removesuffix("\n")
            given[key] = _typed(text, schema.get("properties", {}).get(key), schema)
        scanner.expect("</function>")
        return [(name, given)]

    def _rule(self, lark: LarkWriter, name: str, function: Schema) -> str:
        end = "\n</parameter>\n"

        def parameter(key: str, schema: object) -> str:
            value = _string(lark, function, schema, end)
            value = value or f"{lark.arguments(function, schema)} {lark.words(end)}"
            return lark.words(f"<parameter={key}>\n") + f" {value}"

        head, tail = lark.words(f"\n<function={name}>\n"), lark.words("</function>\n")
        return f"{head} {_parameters(lark, function, parameter)} {tail}"


@dataclass(frozen=True)
class _Braces(CallSyntax):
    """`call:f{x:1}`, with a token of its own for quotes."""

    quote: str = ""

    def _scanner(self, text: str, at: int) -> CallScanner:
        return CallScanner(text, at, self.quote)

    def _read(self, scanner: CallScanner, functions: Functions) -> list[tuple[object, object]]:
        scanner.expect("call:")
        name = scanner.match(NAME)
        scanner.expect("{")
        return [(name, scanner.pairs(":", "}"))]

    def _rule(self, lark: LarkWriter, name: str, function: Schema) -> str:
        def parameter(key: str, schema: object) -> str:
            if value := _string(lark, function, schema, self.quote):
                return f"{lark.words(f'{key}:', self.quote)} {value}"
            return f"{lark.words(f'{key}:')} {lark.arguments(function, schema)}"

        given = _parameters(lark, function, parameter, ",")
        return f"{lark.words(f'call:{name}{{')} {given} {lark.words('}')}"


@dataclass(frozen=True)
class _Python(CallSyntax):
    """`f(x=1)`, one on each line."""

    def _read(self, scanner: CallScanner, functions: Functions) -> list[tuple[object, object]]:
        calls = list[tuple[object, object]]()
        while not scanner.is_at_end and not scanner.sees(self.closer):
            name = scanner.match(NAME)
            scanner.expect("(")
            calls.append((name, scanner.pairs("=", ")")))
        return calls

    def _rule(self, lark: LarkWriter, name: str, function: Schema) -> str:
        def parameter(key: str, schema: object) -> str:
            return f"{lark.words(f'{key}=')} {lark.arguments(function, schema)}"

        return f'{lark.words(f"{name}(")} {_parameters(lark, function, parameter, ", ")} ")"'

    def _calls_rule(self, lark: LarkWriter, call: str, tools: Toolbox) -> str:
        calls = f'{call} ("\\n" {call})*' if tools.is_parallel else call
        return f"{lark.words(self.openers[0])} {calls} {lark.words(self.closer)}"


HERMES = _Objects(("<tool_call>",), "</tool_call>")

# Each by the words that a template of its models holds. The first that fits is taken.
_SYNTAXES: list[tuple[tuple[str, ...], CallSyntax]] = [
    (("<|tool_call>",), _Braces(("<|tool_call>",), "<tool_call|>", quote='<|"|>')),  # Gemma 4
    (
        ("<start_function_call>",),  # FunctionGemma
        _Braces(("<start_function_call>",), "<end_function_call>", quote="<escape>"),
    ),
    (("<tool_call>", "<parameter="), _Elements(("<tool_call>",), "</tool_call>")),  # Qwen3.5
    (("<tool_call>",), HERMES),  # Qwen, SmolLM3, Granite 4
    (("[TOOL_CALLS]", "[CALL_ID]"), _Named(("[TOOL_CALLS]",), has_id=True)),  # Mistral
    (("[TOOL_CALLS]", "[ARGS]"), _Named(("[TOOL_CALLS]",))),
    (("[TOOL_CALLS]",), _Lists(("[TOOL_CALLS]",), bare=("[",))),
    (("<|tool|>",), _Lists(("<|tool_call|>", "functools"), "<|/tool_call|>", ("[",))),  # Phi-4-mini
    (("<|tool_call|>",), _Lists(("<|tool_call|>", "<tool_call>"))),  # Granite 3
    (("<function_calls>",), _Python(("<function_calls>",), "</function_calls>")),  # OLMo 3
    (("ipython",), _Objects(("<|python_tag|>",), bare=("{",), key="parameters")),  # Llama 3
]


def syntax_of(template: str) -> CallSyntax:
    fitting = (syntax for words, syntax in _SYNTAXES if all(each in template for each in words))
    return next(fitting, HERMES)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _typed(text: str, schema: object, root: Schema) -> Any:
    with suppress(ValueError):
        value, types = (scanner := CallScanner(text)).value(), types_of(schema, root)
        kind = "number" if type(value) is int and "number" in types else type_of(value)
        is_quotation = kind == "string" and of_plain_text(schema, root)
        if scanner.is_at_end and (kind in types or "string" not in types) and not is_quotation:
            return value
    return text


def _parameters(
    lark: LarkWriter, function: Schema, rule: Callable[[str, object], str], between: str = ""
) -> str:
    schema = parameters_of(function)
    required = schema.get("required", ())
    listed = dict.fromkeys(map(str, required), True) | schema.get("properties", {})
    items = [(rule(key, each), key in required) for key, each in listed.items()]
    return lark.in_order(items, lark.words(between))


def _string(lark: LarkWriter, function: Schema, schema: object, end: str) -> str | None:
    """A string with no quotes or escapes, and then `end`. None if the value may be another."""
    if not (schema := of_plain_text(schema, parameters_of(function))):
        return None
    if values := values_of(schema):
        return lark.either(lark.words(each, end) for each in values if isinstance(each, str))
    least, most = (schema.get(key) for key in ("minLength", "maxLength"))
    span = ",".join(str(each) if isinstance(each, int) else "" for each in (least or 0, most))
    return lark.until(end, f".{{{span}}}")
