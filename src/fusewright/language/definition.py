"""Makes a Python function traceable, as a kernel or as a kernel's helper."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import ParamSpec, TypeVar

from fusewright.errors import KernelError
from fusewright.language.annotations import Formal, formals
from fusewright.language.syntax.source import rewritten
from fusewright.language.tracer import current

_P = ParamSpec("_P")
_R = TypeVar("_R")
_numbers = itertools.count()


@dataclass(frozen=True)
class Definition:
    """A kernel's function, and what its annotations say."""

    name: str
    function: FunctionType
    formals: tuple[Formal, ...]
    has_source: bool


def define(function: Callable[..., None]) -> Definition:
    plain = _plain(function)
    traceable = rewritten(plain)
    name = re.sub(r"\W", "_", plain.__name__, flags=re.ASCII)
    name = name if name.strip("_") else "kernel"
    return Definition(name, traceable or plain, formals(plain), bool(traceable))


def function(helper: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets a kernel's helper use `if`, `for` and `while` on run-time values. It is inlined."""
    plain = _plain(helper)
    traceable = rewritten(plain)

    @functools.wraps(plain)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if traceable is None:
            current().unread.append(plain.__name__)
        result: _R = (traceable or plain)(*arguments, **keywords)
        return result

    vars(call)["unique_name"] = unique_name(plain.__name__)
    return call


def _plain(function: object) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise KernelError(f"this decorates a Python function, not a {type(function).__name__}")
    return function


def unique_name(name: str) -> str:
    return f"{name}#{next(_numbers)}"
