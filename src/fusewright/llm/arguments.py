"""Checks a caller's arguments, so that an error names the one that is wrong."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from fusewright.errors import InputError

Messages = Sequence[Mapping[str, Any]]


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def whole(name: str, value: object, least: int, most: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        span = f"{least} up" if most == math.inf else f"{least} to {most:,}"
        refuse(name, f"a whole number from {span}", value)
    return int(value)


def real(name: str, value: object) -> float:
    with suppress(OverflowError):
        if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    refuse(name, "a finite number", value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, Integral | np.bool_):
        refuse(name, "True or False", value)
    return bool(value)


def prompts(value: object) -> Sequence[Any]:
    """One prompt is a sequence too, of characters or of messages."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
    if not isinstance(value, Sequence) or not is_list or any(isinstance(x, Mapping) for x in value):
        refuse("prompts", "a list of prompts, each a string or a list of messages", value)
    return value


def messages(prompt: object) -> list[dict[str, Any]]:
    """A template would write what is missing as nothing, and anything else as Python prints it."""
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        refuse("the prompt", "a string or a list of messages", prompt)
    if not prompt:
        raise InputError("the prompt is empty")
    for place, message in enumerate(prompt):
        name = f"prompt[{place}]"
        if not isinstance(message, Mapping):
            refuse(name, 'a message such as {"role": "user", "content": "Hello"}', message)
        if not isinstance(role := message.get("role"), str):
            refuse(f'the "role" of {name}', "a string", role)
        content = message.get("content")
        parts = isinstance(content, list | tuple) and all(isinstance(p, Mapping) for p in content)
        if not (isinstance(content, str) or parts or (content is None and "tool_calls" in message)):
            refuse(f'the "content" of {name}', "a string or a list of parts", content)
    return [dict(message) for message in prompt]
