"""The Python state that a traced body may change: names, and what lies in lists and objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fusewright.dtypes import DType
from fusewright.lang.tracer import current, error
from fusewright.lang.values import Value, literal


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
class Slot:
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


class State:
    """`names` are the assigned ones. `inner` are the slots that the mentioned ones lead to."""

    def __init__(
        self, scope: Mapping[str, Any], assigned: tuple[str, ...], mentioned: tuple[str, ...]
    ) -> None:
        self.names = {name: scope[name] for name in assigned if name in scope}
        self.named = [Slot(self.names, name, name) for name in assigned]
        self._lengths: list[tuple[str, list[Any], int]] = []
        self._seen: set[int] = set()
        roots = ((name, scope[name]) for name in mentioned if name in scope)
        self.inner = [slot for root in roots for slot in self._slots(*root)]

    @property
    def slots(self) -> list[Slot]:
        return [*self.named, *self.inner]

    def read(self, scope: Mapping[str, Any]) -> dict[Slot, Any]:
        for label, items, length in self._lengths:
            if len(items) != length:
                raise error(f"the length of `{label}` cannot depend on a run-time value")
        for slot in self.named:
            slot.set(scope.get(slot.key, Absence.UNBOUND))
        return {slot: slot.get() for slot in self.slots}

    def _slots(self, label: str, thing: Any) -> Iterator[Slot]:
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        if isinstance(thing, list):
            self._lengths.append((label, thing, len(thing)))
        if isinstance(thing, list | tuple | dict):
            keys = list(thing) if isinstance(thing, dict) else range(len(thing))
            found = [Slot(thing, key, f"{label}[{key!r}]") for key in keys]
        elif _is_users_object(thing):
            found = [Slot(vars(thing), key, f"{label}.{key}") for key in vars(thing)]
        else:
            return
        for slot in found:
            if not isinstance(thing, tuple):
                yield slot
            yield from self._slots(slot.label, slot.get())


def _is_users_object(thing: object) -> bool:
    if isinstance(thing, type | ModuleType | FunctionType | Enum):
        return False
    return hasattr(thing, "__dict__") and not type(thing).__module__.startswith("fusewright.")
