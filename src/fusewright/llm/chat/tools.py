"""The functions that a model may call, from OpenAI's `tools` and `tool_choice`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright.errors import InputError
from fusewright.llm import arguments

NAME = r"[\w.:/-]+"  # of a function; nothing in it can end a name in any model's syntax

Schema = Mapping[str, Any]

_COMPOSING = "$ref", "allOf", "anyOf", "oneOf"
_TYPES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
_TYPES |= {list: "array", dict: "object", type(None): "null"}


@dataclass(frozen=True)
class Toolbox:
    listed: list[dict[str, Any]]  # as a template takes them
    functions: Mapping[str, Schema]  # of those, the ones that this reply may call
    is_required: bool = False
    is_parallel: bool = True


def toolbox(tools: object, choice: object, parallel: object) -> Toolbox | None:
    """None if the reply can call nothing. The model is then not told of the tools."""
    is_parallel = arguments.flag("parallel_tool_calls", parallel)
    if not isinstance(tools, list | tuple | None):
        arguments.refuse("tools", "a list of functions", tools)
    listed = [_tool(f"tools[{place}]", each) for place, each in enumerate(tools or ())]
    if len(functions := functions_of(listed)) < len(listed):
        raise InputError("two of the tools have the same name")
    if isinstance(choice, Mapping):
        named = choice.get("function", choice)
        name = named.get("name") if isinstance(named, Mapping) else None
        if not isinstance(name, str) or name not in functions:
            arguments.refuse("the function of tool_choice", "the name of one of the tools", name)
        return Toolbox(listed, {name: functions[name]}, True, False)
    if not isinstance(choice, str) or choice not in ("auto", "none", "required"):
        named = '{"type": "function", "function": {"name": ...}}'
        arguments.refuse("tool_choice", f'"auto", "none", "required" or {named}', choice)
    if choice == "required" and not listed:
        raise InputError('tool_choice is "required", but there are no tools')
    if choice == "none" or not listed:
        return None
    return Toolbox(listed, functions, choice == "required", is_parallel)


def functions_of(listed: list[dict[str, Any]]) -> dict[str, Schema]:
    return {each["function"]["name"]: each["function"] for each in listed}


def _tool(name: str, given: object) -> dict[str, Any]:
    """A function may also stand by itself, with no "type" around it."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(function, Mapping):
        arguments.refuse(name, 'a tool such as {"type": "function", "function": {...}}', given)
    if given.get("type", "function") != "function":
        arguments.refuse(f'the "type" of {name}', '"function"', given["type"])
    function = {key: value for key, value in function.items() if value is not None}
    if not isinstance(called := function.get("name"), str) or not re.fullmatch(NAME, called):
        arguments.refuse(f'the "name" of {name}', "letters, digits and any of _-.:/", called)
    if not isinstance(function.get("description", ""), str):
        arguments.refuse(f'the "description" of {name}', "a string", function["description"])
    if not _is_of_an_object(schema := function.get("parameters", {})):
        arguments.refuse(f'the "parameters" of {name}', "the JSON schema of an object", schema)
    tool = {**given, "function": function} if "function" in given else {"function": function}
    try:
        copy: dict[str, Any] = json.loads(json.dumps(tool, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    return copy if "type" in copy else {"type": "function", **copy}


def _is_of_an_object(schema: object) -> bool:
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        return False
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return isinstance(properties, Mapping) and isinstance(required, list | tuple)


def parameters_of(function: Schema) -> dict[str, Any]:
    """The schema of its arguments. As in a signature, there are only those that it lists."""
    schema = {"type": "object", **function.get("parameters", {})}
    is_composed = any(key in schema for key in _COMPOSING)
    is_listed = all(str(key) in schema.get("properties", ()) for key in schema.get("required", ()))
    return {"additionalProperties": False, **schema} if is_listed and not is_composed else schema


def types_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that a value may have; none if the schema does not say."""
    types, left, seen = set[str](), [schema], set[int]()
    while left:
        if isinstance(each := left.pop(), Mapping) and id(each) not in seen:
            seen.add(id(each))
            types |= {*map(str, _listed(each, "type")), *map(type_of, values_of(each))}
            left += [*_listed(each, "anyOf"), *_listed(each, "oneOf"), *_listed(each, "allOf")]
            left.append(_referred(each, root))
    return types


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def values_of(schema: Schema) -> list[object]:
    """The only ones that it allows, if it lists them."""
    return [schema["const"]] if "const" in schema else _listed(schema, "enum")


def of_plain_text(schema: object, root: Schema) -> Schema | None:
    """The schema itself, if it wants a string or null, and limits only its length or values."""
    if isinstance(schema, Mapping):
        options = [each for each in _listed(schema, "anyOf") if each != {"type": "null"}]
        schema = _referred(options[0] if len(options) == 1 else schema, root)
    if not isinstance(schema, Mapping) or schema.keys() & {"pattern", "format", *_COMPOSING}:
        return None
    return schema if types_of(schema, root) - {"null"} == {"string"} else None


def _listed(schema: Schema, key: str) -> list[object]:
    return given if isinstance(given := schema.get(key, []), list) else [given]


def _referred(schema: object, root: Schema) -> object:
    """What a `$ref` points to, or else the schema itself."""
    if not isinstance(schema, Mapping) or "$ref" not in schema:
        return schema
    found: object = root
    for key in str(schema["$ref"]).split("/")[1:]:
        found = found.get(key) if isinstance(found, Mapping) else None
    return found
