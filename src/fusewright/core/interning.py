"""Immutable nodes that exist once, so that equality is identity."""

from __future__ import annotations

import zlib
from enum import Enum
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


def _digest(part: Any) -> int:
    if isinstance(part, Interned):
        return part.digest
    if isinstance(part, int):
        return part
    if isinstance(part, tuple):
        return hash(tuple(map(_digest, part)))
    if isinstance(part, bytes):
        return zlib.crc32(part)
    return zlib.crc32((part._name_ if isinstance(part, Enum) else str(part)).encode())


class _Interning(type):
    _nodes: ClassVar[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()

    def __call__(cls: type[T], *fields: Any) -> T:
        key = (cls, *fields)
        node = _Interning._nodes.get(key)
        if node is None:
            node = type.__call__(cls, *fields)
            object.__setattr__(node, "digest", _digest((cls.__name__, *fields)))
            node = _Interning._nodes.setdefault(key, node)
        return node  # type: ignore[no-any-return]


class Interned(metaclass=_Interning):
    """A base for frozen dataclasses with `eq=False`, built from positional arguments.

    `digest` depends on structure alone, so sorting by it gives the same code in every process.
    """

    digest: int
