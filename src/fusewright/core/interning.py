"""Immutable nodes that exist once, so that equality is identity."""

from __future__ import annotations

import zlib
from enum import EnumType
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


def _digest(parts: tuple[Any, ...]) -> int:
    digests = []
    for part in parts:
        metaclass = type(type(part))  # `isinstance` is slow for classes that have one
        if metaclass is _Interning:
            digests.append(part.digest)
        elif isinstance(part, int):
            digests.append(part)
        elif isinstance(part, tuple):
            digests.append(_digest(part))
        elif isinstance(part, bytes):
            digests.append(zlib.crc32(part))
        else:
            text = part._name_ if metaclass is EnumType else str(part)
            digests.append(zlib.crc32(text.encode()))
    return hash(tuple(digests))


_nodes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class _Interning(type):
    def __call__(cls: type[T], *fields: Any) -> T:
        key = (cls, *fields)
        node = _nodes.get(key)
        if node is None:
            node = type.__call__(cls, *fields)
            object.__setattr__(node, "digest", _digest((cls.__name__, *fields)))
            node = _nodes.setdefault(key, node)
        return node  # type: ignore[no-any-return]


class Interned(metaclass=_Interning):
    """A base for frozen dataclasses with `eq=False`, built from positional arguments.

    `digest` depends on structure alone, so sorting by it gives the same code in every process.
    """

    digest: int
