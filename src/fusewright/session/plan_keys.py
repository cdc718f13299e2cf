"""Spells out all that a plan depends on, in the same words in every process."""

from __future__ import annotations

import dataclasses
import hashlib
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.extents import PlanToken, assumed
from fusewright.core.system.build import this_build
from fusewright.fusion.inlining import operation
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.target.chip import Chip

# Now, since the source may change while the process lives. NumPy folds constants.
_SOFTWARE = this_build(), sys.version, np.__version__, ml_dtypes.__version__


class PlanIdentity(NamedTuple):
    """Graphs with one `text` have one plan, but for the objects that it has on loan."""

    text: str
    lent: list[object]  # constants' arrays and dimensions' scopes, in an order that the text fixes
    has_all_constants: bool = True  # if not, the text fixes the values of the others


class _Unspellable(Exception):
    """Nothing but running it could tell what it does."""


def identify(graph: g.Graph, chip: Chip) -> PlanIdentity | None:
    """For a graph that is about to be fused. It is None if the graph has a user's kernel."""
    order = g.in_order([*graph.inputs, *graph.roots])
    number = {node: place for place, node in enumerate(order)}
    operations: dict[tuple[Any, ...], int] = {}
    arrays: dict[int, tuple[int, Array]] = {}
    rows = []
    for node in order:
        kind = operations.setdefault(operation(node), len(operations))
        if isinstance(node, g.Constant):
            reads = [arrays.setdefault(id(node.value), (len(arrays), node.value))[0]]
        else:
            reads = [number[each] for each in node.operands]
        rows.append((kind, node.origin, reads))
    speller = _Speller(number)
    try:
        # What is assumed already counts, since planning need not ask it again.
        ends = graph.inputs, graph.outputs, graph.effects
        whole = speller.spell((_SOFTWARE, chip, ends, tuple(operations), assumed()))
    except _Unspellable:
        return None
    scopes = (each for each in speller.names if isinstance(each, PlanToken))
    lent = [chip, *(each for _, each in arrays.values()), *scopes]
    return PlanIdentity(f"{speller.records}{whole}{rows}", lent)


def describe(recipe: object, weights: Sequence[Array], chip: Chip) -> PlanIdentity | None:
    """For the graph that our own code builds from a recipe, without building it.

    That code may make constants of the `weights`, but may neither look at nor convert their values.
    """
    speller, places = _Speller({}), dict[int, int]()
    sharing = [places.setdefault(id(each), len(places)) for each in weights]
    seen = [operation(b.constant(each).node) for each in weights]
    try:
        whole = speller.spell((_SOFTWARE, chip, recipe, seen, sharing))
    except _Unspellable:
        return None
    text = hashlib.sha256(f"{speller.records}{whole}".encode()).hexdigest()
    return PlanIdentity(text, [chip, *weights], has_all_constants=False)


class _Speller:
    """Leaves out no field, as `repr` may, and refuses any type that it does not know."""

    def __init__(self, number: Mapping[g.Node, int]) -> None:
        self.records: list[str] = []  # those that are equal only to themselves
        self.names: dict[object, str] = {node: f"%{place}" for node, place in number.items()}

    def spell(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, str, bytes, range):
            return repr(value)
        if isinstance(value, np.generic):
            return repr(value.item())
        if isinstance(value, np.ndarray):
            return self.spell((value.dtype.name, value.shape, value.tobytes()))
        if isinstance(value, Enum):
            return f"{type(value).__name__}.{value.name}"
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.spell, value))})"
        if isinstance(value, Mapping):
            return self.spell([*value.items()])
        if isinstance(value, frozenset):
            return f"{{{','.join(sorted(map(self.spell, value)))}}}"
        if isinstance(value, type | FunctionType):
            return _own_name(value)
        if not dataclasses.is_dataclass(value):
            raise _Unspellable
        if type(value).__eq__ is not object.__eq__:
            return self._fields(value)
        if value not in self.names:
            self.records.append(self._fields(value))
            self.names[value] = f"#{len(self.records)}"
        return self.names[value]

    def _fields(self, record: Any) -> str:
        if isinstance(record, g.Routine):
            record = dataclasses.replace(record, meaning=None)  # which only the reference calls
        values = (getattr(record, each.name) for each in dataclasses.fields(record))
        return f"{_own_name(type(record))}{self.spell([*values])}"


def _own_name(code: type | FunctionType) -> str:
    """The build stands for what it does, unless it is a user's, or holds a caller's values."""
    if not code.__module__.startswith("fusewright.") or "<" in code.__qualname__:
        raise _Unspellable
    return f"{code.__module__}.{code.__qualname__}"
