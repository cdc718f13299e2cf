"""Notices when a global, a closure's variable or a helper that a kernel uses is bound anew."""

from __future__ import annotations

import dis
import functools
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

_MISSING = object()


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: held for name, cell in cells if (held := _contents(cell)) is not _MISSING}


def _contents(cell: CellType) -> object:
    with suppress(ValueError):
        return cell.cell_contents
    return _MISSING


class Captures:
    """Follows functions into their helpers, and names into the attributes that they use."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._entries: dict[tuple[int, str], tuple[Any, str, object]] = {}
        self._cells: list[tuple[CellType, object]] = []
        self._followed: dict[object, object] = {}  # kept, so that no id is used again
        for root in roots:
            self._follow(root, frozenset())
        self._names = list(self._entries.values())
        self._followed.clear()

    def are_current(self) -> bool:
        for space, name, held in self._names:
            if space.get(name, _MISSING) is not held:
                return False
        try:
            for cell, held in self._cells:
                if cell.cell_contents is not held:
                    return False
        except ValueError:
            return False
        return True

    def _follow(self, thing: object, attributes: frozenset[str]) -> None:
        """`attributes` are all that the function which mentions `thing` uses, of anything."""
        key = id(thing), None if isinstance(thing, FunctionType) else attributes
        if key in self._followed:
            return
        self._followed[key] = thing
        if isinstance(thing, FunctionType):
            self._follow_function(thing)
        for part in _parts(thing):
            self._follow(part, attributes)
        if _has_users_attributes(thing):
            for name in attributes & vars(thing).keys():
                self._watch(thing, vars(thing), name, attributes)

    def _follow_function(self, function: FunctionType) -> None:
        if not _is_users(function.__module__):
            return
        codes = list(_codes(function.__code__))
        attributes = frozenset(name for code in codes for name in code.co_names)
        space = function.__globals__
        for instruction in (each for code in codes for each in dis.get_instructions(code)):
            if instruction.opname == "LOAD_GLOBAL":
                self._watch(space, space, instruction.argval, attributes)
        for cell in function.__closure__ or ():
            if (held := _contents(cell)) is not _MISSING:
                self._cells.append((cell, held))
                self._follow(held, attributes)

    def _watch(self, owner: object, space: Any, name: str, attributes: frozenset[str]) -> None:
        held = space.get(name, _MISSING)
        self._entries[id(owner), name] = space, name, held
        self._follow(held, attributes)


def _parts(thing: object) -> Iterable[object]:
    """Where a helper may be found."""
    if isinstance(thing, tuple | list | dict):
        return thing.values() if isinstance(thing, dict) else thing
    if isinstance(thing, functools.partial):
        return thing.func, *thing.args, *thing.keywords.values()
    if isinstance(thing, MethodType | staticmethod | classmethod):
        return thing.__func__, getattr(thing, "__self__", None)
    kinds = thing.__mro__[1:] if isinstance(thing, type) else type(thing).__mro__
    return [kind for kind in kinds if _is_users(kind.__module__)]


def _has_users_attributes(thing: object) -> bool:
    if isinstance(thing, ModuleType | type):
        return _is_users(thing.__name__ if isinstance(thing, ModuleType) else thing.__module__)
    is_users = _is_users(type(thing).__module__) or isinstance(thing, SimpleNamespace | Namespace)
    return is_users and hasattr(thing, "__dict__")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in (
        "fusewright",
        "numpy",
        "torch",
    )
