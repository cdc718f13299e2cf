"""Notices when anything that a kernel captures is bound anew, or changes in place."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FunctionType
from typing import Any

from fusewright.language import reach
from fusewright.language.reach import MISSING


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = reach.cells_of(function).items()
    return {name: held for name, cell in cells if (held := reach.contents(cell)) is not MISSING}


class Captures:
    """Follows functions into their helpers, and objects into the attributes that they use."""

    def __init__(self, roots: Iterable[object]) -> None:
        roots = list(roots)
        self._attributes: set[str] = set()
        self._read: set[str] = set()
        known = None
        # An object may be met before the helper that uses it.
        while known != (known := (len(self._attributes), len(self._read))):
            self._entries: dict[tuple[int, str], tuple[Any, str, object]] = {}
            self._cells: list[tuple[CellType, object]] = []
            self._checks: list[Callable[[], bool]] = []
            self._followed: dict[object, object] = {}  # kept, so that no id is used again
            for root in roots:
                self._follow(root, is_read=True)
        self._names = list(self._entries.values())
        self._followed.clear()

    def are_current(self) -> bool:
        for space, name, held in self._names:
            if space.get(name, MISSING) is not held:
                return False
        try:
            for cell, held in self._cells:
                if cell.cell_contents is not held:
                    return False
        except ValueError:
            return False
        return not self._checks or all(check() for check in self._checks)

    def _follow(self, thing: object, *, is_read: bool) -> None:
        """A container's contents count only if it `is_read`: a log of traces, say, is not."""
        if (id(thing), is_read) in self._followed:
            return
        self._followed[id(thing), is_read] = thing
        if isinstance(thing, FunctionType):
            self._follow_function(thing)
        for part in reach.parts_of(thing):
            self._follow(part, is_read=True)
        if is_read:
            self._follow_contents(thing)
        if reach.has_users_attributes(thing):
            self._follow_attributes(thing)

    def _follow_contents(self, thing: Any) -> None:
        if isinstance(thing, set) or reach.is_buffer(thing):
            before = reach.fingerprint(thing)
            self._checks.append(lambda: reach.fingerprint(thing) == before)
        elif isinstance(thing, tuple | list | deque | dict):
            for view in (thing, thing.values()) if isinstance(thing, dict) else (thing,):
                if not isinstance(thing, tuple):
                    self._checks.append(partial(_holds, view, tuple(view)))
                for item in view:
                    if not isinstance(item, int | float | str):
                        self._follow(item, is_read=True)

    def _follow_attributes(self, thing: object) -> None:
        space = getattr(thing, "__dict__", {})
        # Python calls special methods unnamed, and an instance may come to hide its class's names.
        names = {n for n in space if n.startswith("__") and isinstance(space[n], FunctionType)}
        names |= {n for kind in type(thing).__mro__ for n in self._attributes & vars(kind).keys()}
        for name in names | self._attributes & space.keys() if hasattr(thing, "__dict__") else ():
            self._watch(thing, space, name)
        for name in self._attributes.intersection(reach.slots_of(thing)):
            held = getattr(thing, name, MISSING)
            self._checks.append(partial(_has, thing, name, held))
            self._follow(held, is_read=name in self._read)

    def _follow_function(self, function: FunctionType) -> None:
        if not reach.is_users(function.__module__):
            return
        names, space = reach.names_in(function.__code__), function.__globals__
        if reach.is_users(space.get("__name__")):  # and not the wrapper that `fl.function` makes
            self._attributes |= names.attributes
            self._read |= names.read
            for name in names.globals:
                self._watch(space, space, name)
        for name, cell in reach.cells_of(function).items():
            if (held := reach.contents(cell)) is not MISSING:
                self._cells.append((cell, held))
                self._follow(held, is_read=name in names.read)

    def _watch(self, owner: object, space: Any, name: str) -> None:
        held = space.get(name, MISSING)
        self._entries[id(owner), name] = space, name, held
        self._follow(held, is_read=name in self._read)


def _holds(items: Any, before: tuple[object, ...]) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _has(thing: object, name: str, held: object) -> bool:
    return getattr(thing, name, MISSING) is held
