"""Looks through a tree of blocks, so that no block has to list its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.llm.checkpoint.matrices import WeightMatrix

T = TypeVar("T")


class WeightRecord:
    """A frozen dataclass of records, matrices, arrays, tuples and plain values."""


def parts_of(tree: object, kind: type[T]) -> Iterator[T]:
    """Each comes before those within it."""
    if isinstance(tree, kind):
        yield tree
    if isinstance(tree, WeightRecord | tuple):
        for each in vars(tree).values() if isinstance(tree, WeightRecord) else tree:
            yield from parts_of(each, kind)


def replaced(tree: Any, kind: type[T], change: Callable[[T], T]) -> Any:
    """A part that stands in several places, as tied weights do, still does so afterwards."""
    made: dict[int, T] = {}

    def walk(part: Any) -> Any:
        if isinstance(part, kind):
            if id(part) not in made:
                made[id(part)] = change(part)
            return made[id(part)]
        if isinstance(part, WeightRecord):
            record: Any = part
            return dataclasses.replace(record, **{n: walk(each) for n, each in vars(part).items()})
        return tuple(map(walk, part)) if type(part) is tuple else part

    return walk(tree)


def contents(tree: object) -> tuple[Hashable, list[Array]]:
    """All that a tree's graph depends on but its weights' values, and those."""
    arrays: list[Array] = []
    places: dict[int, int] = {}

    def form(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            arrays.append(part)
            return DType.of(part.dtype), part.shape, places.setdefault(id(part), len(places))
        if isinstance(part, WeightMatrix):
            return part.form, *map(form, part.arrays)
        if isinstance(part, WeightRecord):
            record: Any = part
            fields = (each.name for each in dataclasses.fields(record) if each.compare)
            return type(part), *(form(getattr(part, name)) for name in fields)
        return tuple(map(form, part)) if type(part) is tuple else part

    return form(tree), arrays
