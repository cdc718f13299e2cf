"""Remembers specialisations by their compile-time arguments."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fusewright.core.dtypes import DType

_MOST_REMEMBERED = 4096
_SIMPLE = frozenset({int, str, DType, type(None)})


def exactly(constant: Any) -> Any:
    """A key that tells apart what Python holds equal: 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(constant)
    if kind in _SIMPLE:
        return constant
    if isinstance(constant, tuple):
        return kind, *map(exactly, constant)
    return kind, constant.hex() if kind is float else constant


def remember(memo: dict[Hashable, Any], key: Hashable, entry: object) -> None:
    if len(memo) >= _MOST_REMEMBERED:
        memo.clear()
    memo[key] = entry
