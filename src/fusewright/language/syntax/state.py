"""The Python state that a traced body may change: names, and what lies in lists and objects."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.language import reach
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, literal


class Absence(Enum):
    UNBOUND = "unbound"
    UNSET = "unset"  # on a path that will never read it


class MismatchError(Exception):
    """Two paths leave things in one place that no run-time value can stand for."""


def is_number(thing: object) -> bool:
    return isinstance(thing, int | float | np.number | np.bool_) and not isinstance(thing, Enum)


def is_same(a: object, b: object) -> bool:
    if isinstance(a, Value) or isinstance(b, Value):
        return isinstance(a, Value) and isinstance(b, Value) and a.ir is b.ir
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (type(a) is type(b) and (is_number(a) or type(a) is str) and str(a) == str(b))


def natural_type(*numbers: Any) -> DType:
    """What Python's numbers become when nothing else gives them a type."""
    if all(isinstance(number, bool | np.bool_) for number in numbers):
        return DType.BOOL
    if any(isinstance(number, float | np.floating) for number in numbers):
        return DType.F32
    return DType.I32 if all(-(2**31) <= number < 2**31 for number in numbers) else DType.I64


def as_value(thing: Any) -> Value:
    return thing if isinstance(thing, Value) else literal(thing, natural_type(thing))


def describe(thing: object) -> str:
    if isinstance(thing, list | tuple):
        return f"a {type(thing).__name__} of {len(thing)}"
    if isinstance(thing, Value):
        return str(thing.ir.type) if current().sees(thing.ir) else "a value from an ended body"
    return repr(thing) if is_number(thing) or thing is None else f"a {type(thing).__name__}"


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Goes through tuples and lists. An absence stands for a tree of any shape."""
    present = [tree for tree in trees if not isinstance(tree, Absence)]
    if not any(isinstance(tree, list | tuple) for tree in present):
        return function(*trees)
    model = present[0]
    if any(type(tree) is not type(model) or len(tree) != len(model) for tree in present):
        raise MismatchError(" and ".join(map(describe, present)))
    rows = (tree if not isinstance(tree, Absence) else [tree] * len(model) for tree in trees)
    parts = [map_leaves(function, *column) for column in zip(*rows, strict=True)]
    return type(model)(*parts) if hasattr(model, "_fields") else type(model)(parts)


@dataclass(frozen=True, eq=False)
class StateSlot:
    holder: Any  # a dict or a list
    key: Any
    label: str  # as the source would spell it

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, Absence.UNBOUND)
        return self.holder[self.key]

    def set(self, thing: object) -> None:
        if thing is Absence.UNBOUND:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = thing


class _Attribute(StateSlot):
    """One that no dict of its holder's has: a cell's contents, or one among `__slots__`."""

    def get(self) -> Any:
        try:
            return getattr(self.holder, self.key, Absence.UNBOUND)
        except ValueError:  # an empty cell
            return Absence.UNBOUND

    def set(self, thing: object) -> None:
        if thing is self.get():
            return
        if thing is Absence.UNBOUND:
            delattr(self.holder, self.key)
        else:
            setattr(self.holder, self.key, thing)


def _is_data(array: object) -> bool:
    """A model's weights may be within reach too, and are too many to compare at every branch."""
    return getattr(array, "nbytes", 0) > 2**16


class State:
    """`names` are the assigned ones. `inner` are the slots that the mentioned ones lead to.

    Helpers lead on to their closures and globals, so whatever a body changes is in a slot or is
    refused.
    """

    def __init__(
        self, frame: FrameType, assigned: tuple[str, ...], mentioned: tuple[str, ...]
    ) -> None:
        scope = frame.f_locals
        self.names = {name: scope[name] for name in assigned if name in scope}
        self.named = [StateSlot(self.names, name, name) for name in assigned]
        self.roots = {
            name: space[name]
            for space in (frame.f_globals, scope)
            for name in mentioned
            if name in space
        }
        self._fixed: list[tuple[str, Callable[[], object], object]] = []
        self._attributes: list[tuple[dict[str, Any], frozenset[str]]] = []
        self._own_cells: list[tuple[str, CellType]] = []
        self._seen: dict[int, object] = {}
        self._assigned, self._used = assigned, set(reach.names_in(frame.f_code).attributes)
        self.inner = [slot for root in self.roots.items() for slot in self._slots(*root)]

    @property
    def slots(self) -> list[StateSlot]:
        return [*self.named, *self.inner]

    def read(self, scope: Mapping[str, Any]) -> dict[StateSlot, Any]:
        for what, look, before in self._fixed:
            if look() != before:
                raise error(f"{what} cannot depend on a run-time value; use an `fl.Variable`")
        for name, cell in self._own_cells:
            if reach.contents(cell) is not scope.get(name, reach.MISSING):
                raise error(f"a helper has another `{name}` than this function's: rename one")
        for space, keys in self._attributes:
            for key in space.keys() - keys:  # like a name, it ends with the body that made it
                del space[key]
        for slot in self.named:
            slot.set(scope.get(slot.key, Absence.UNBOUND))
        return {slot: slot.get() for slot in self.slots}

    def _is_new(self, thing: object) -> bool:
        count = len(self._seen)
        self._seen[id(thing)] = thing
        return len(self._seen) > count

    def _fix(self, what: str, look: Callable[[], object]) -> None:
        self._fixed.append((what, look, look()))

    def _slots(self, label: str, thing: Any) -> Iterator[StateSlot]:
        if isinstance(thing, int | float | str | Value | Enum) or not self._is_new(thing):
            return
        for slot in [*self._items(label, thing), *self._members(label, thing)]:
            if not isinstance(slot.holder, tuple):
                yield slot
            yield from self._slots(slot.label, slot.get())
        for part in reach.parts_of(thing):
            yield from self._slots(part.__name__ if isinstance(part, type) else label, part)

    def _items(self, label: str, thing: Any) -> list[StateSlot]:
        if isinstance(thing, list | deque):
            self._fix(f"the length of `{label}`", partial(len, thing))
        elif isinstance(thing, dict):
            self._fix(f"the keys of `{label}`", partial(frozenset, thing))
        elif (isinstance(thing, set) or reach.is_buffer(thing)) and not _is_data(thing):
            self._fix(f"the contents of `{label}`", partial(reach.fingerprint, thing))
        if not isinstance(thing, list | tuple | deque | dict):
            return []
        keys = list(thing) if isinstance(thing, dict) else range(len(thing))
        return [StateSlot(thing, key, f"{label}[{key!r}]") for key in keys]

    def _members(self, label: str, thing: Any) -> list[StateSlot]:
        if isinstance(thing, FunctionType):
            return self._captured(thing) if reach.is_users(thing.__module__) else []
        if not reach.has_users_attributes(thing):
            return []
        if isinstance(thing, ModuleType):
            return self._globals(vars(thing), self._used & vars(thing).keys(), f"{label}.")
        if isinstance(thing, type):
            return self._globals(vars(thing), vars(thing), f"{label}.")
        space = getattr(thing, "__dict__", {})
        self._attributes.append((space, frozenset(space)))
        found = [StateSlot(space, key, f"{label}.{key}") for key in space]
        return found + [_Attribute(thing, key, f"{label}.{key}") for key in reach.slots_of(thing)]

    def _captured(self, function: FunctionType) -> list[StateSlot]:
        names = reach.names_in(function.__code__)
        self._used |= names.attributes
        is_wrapper = not reach.is_users(function.__globals__.get("__name__"))
        found = self._globals(function.__globals__, () if is_wrapper else names.globals, "")
        for name, cell in reach.cells_of(function).items():
            if not self._is_new(cell):
                continue
            if name in self._assigned and reach.contents(cell) is self.names.get(
                name, reach.MISSING
            ):
                self._own_cells.append((name, cell))  # it is among the names already
                found.append(StateSlot((self.names.get(name),), 0, name))
            else:
                found.append(_Attribute(cell, "cell_contents", name))
        return found

    def _globals(
        self, space: Mapping[str, Any], names: Iterable[str], prefix: str
    ) -> list[StateSlot]:
        """These outlive the trace, so they are followed, but can never hold a run-time value."""
        found = []
        for name in sorted(names):
            self._fix(f"the global `{prefix}{name}`", partial(_identity, space, name))
            found.append(StateSlot((space.get(name),), 0, prefix + name))
        return found


def _identity(space: Mapping[str, Any], name: str) -> int:
    return id(space.get(name))
