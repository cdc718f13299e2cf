"""The compiler's plain records as JSON, and back. Objects that were one stay one.

An object is an entry in a list, after its parts. A file can name only the types of a given table.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.interning import Interned

_COLLECTIONS: dict[str, type] = {each.__name__: each for each in (tuple, list, set, frozenset)}


def table(modules: Iterable[ModuleType], *others: type) -> dict[str, type]:
    """The dataclasses, named tuples and enumerations that the modules define, and `others`."""
    types = [
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__.startswith(module.__name__)
        if dataclasses.is_dataclass(each) or issubclass(each, Enum | tuple)
    ]
    return {f"{each.__module__}.{each.__qualname__}": each for each in (*types, *others)}


class Encoder:
    def __init__(self, types: Mapping[str, type], array: Callable[[Array], Any]) -> None:
        self.entries: list[list[Any]] = []
        self._names, self._array = {each: name for name, each in types.items()}, array
        self._places: dict[int, tuple[int, object]] = {}  # holds the object, so its id is its own

    def encode(self, value: object) -> Any:
        """A number, a string or None is itself. All else is `[place]`."""
        if isinstance(value, np.generic):
            return value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._places:
            self.entries.append(self._entry(value))
            self._places[id(value)] = len(self.entries) - 1, value
        return [self._places[id(value)][0]]

    def _entry(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, np.ndarray):
            return ["array", self._array(value)]
        if kind is bytes:
            return ["bytes", value.decode("latin-1")]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self.encode(each) for each in value]]
        if isinstance(value, Mapping):
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if kind not in self._names:
            raise TypeError(f"a {kind.__qualname__} cannot be saved")
        if isinstance(value, Enum):
            return [self._names[kind], value.name]
        fields = {name: self.encode(getattr(value, name)) for name in _field_names(value)}
        return [self._names[kind], fields]


def decode(
    entries: Sequence[Sequence[Any]], types: Mapping[str, type], array: Callable[[Any], Array]
) -> Any:
    """The object of the last entry."""
    made: list[Any] = []

    def part(encoded: Any) -> Any:
        return made[encoded[0]] if type(encoded) is list else encoded

    for name, contents in entries:
        if name in _COLLECTIONS:
            made.append(_COLLECTIONS[name](map(part, contents)))
        elif name == "dict":
            made.append({part(key): part(item) for key, item in contents})
        elif name == "bytes":
            made.append(contents.encode("latin-1"))
        elif name == "array":
            made.append(array(contents))
        elif issubclass(kind := types[name], Enum):
            made.append(kind[contents])
        else:
            made.append(_record(kind, {key: part(item) for key, item in contents.items()}))
    return made[-1]


def _field_names(record: Any) -> Iterable[str]:
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record)]
    return list(getattr(record, "_fields", None) or vars(record))


def _record(kind: type, fields: dict[str, Any]) -> Any:
    if issubclass(kind, Interned | tuple):
        return kind(*fields.values())
    record: object = object.__new__(kind)
    vars(record).update(fields)
    return record
