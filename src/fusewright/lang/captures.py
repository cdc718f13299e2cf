"""Notices when a global, a closure's variable or a helper that a kernel uses is bound anew."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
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
    """Follows functions into their helpers, and names into the modules and classes that they dot."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._entries: dict[tuple[int, str], tuple[Any, str, object]] = {}
        self._cells: list[tuple[CellType, object]] = []
        self._followed: set[FunctionType] = set()
        for root in roots:
            self._follow(root, frozenset())
        self._names = list(self._entries.values())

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
        if isinstance(thing, tuple | list):
            for part in thing:
                self._follow(part, attributes)
        elif isinstance(thing, functools.partial):
            self._follow((thing.func, thing.args, *thing.keywords.values()), attributes)
        elif isinstance(thing, MethodType | staticmethod | classmethod):
            self._follow(thing.__func__, attributes)
        elif isinstance(thing, FunctionType):
            self._follow_function(thing)
        elif isinstance(space := getattr(thing, "__dict__", None), dict | type(vars(type))):
            home = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
            for name in attributes & space.keys() if _is_users(home) else ():
                self._watch(thing, space, name, attributes)

    def _follow_function(self, function: FunctionType) -> None:
        if function in self._followed or not _is_users(function.__module__):
            return
        self._followed.add(function)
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
        held, key = space.get(name, _MISSING), (id(owner), name)
        # Another function may dot the same global in other ways.
        if key not in self._entries or owner is space:
            self._entries[key] = space, name, held
            self._follow(held, attributes)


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
