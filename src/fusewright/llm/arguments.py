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
Prompt = str | Messages | Sequence[int]


class ContextError(InputError):
    """A prompt leaves no room for a reply."""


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
    """One prompt is a sequence too, of characters, messages or tokens."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
    if (
        not isinstance(value, Sequence)
        or not is_list
        or any(isinstance(x, Mapping | Integral) for x in value)
    ):
        refuse("prompts", "a list of prompts, each a string or a list of messages or ids", value)
    return value


def token_ids(prompt: object) -> list[int] | None:
    """None if the prompt is a string or a list of messages."""
    if isinstance(prompt, np.ndarray) and prompt.ndim == 1:
        prompt = prompt.tolist()
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        refuse("the prompt", "a string or a list of messages or of token ids", prompt)
    if isinstance(prompt, str) or (prompt and not isinstance(prompt[0], Integral)):
        return None
    if all(type(token) is int and token >= 0 for token in prompt):
        return list(prompt)
    return [whole(f"prompt[{place}]", token, 0) for place, token in enumerate(prompt)]
