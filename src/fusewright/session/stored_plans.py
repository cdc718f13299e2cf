"""Keeps whole plans on disk, with their machine code and without their weights."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.core.extents import Assumption, assumed
from fusewright.core.interning import Interned
from fusewright.core.system import cache
from fusewright.fusion.buffer import Buffer
from fusewright.graph.nodes import Graph
from fusewright.kernel.ir import Kernel
from fusewright.kernel.outline import outline
from fusewright.runtime.device import CompiledPlan
from fusewright.session.plan_keys import PlanIdentity, identify
from fusewright.target.chip import Chip
from fusewright.target.compile import Code

_KIND = "plans"


def recalled(
    graph: Graph | PlanIdentity, chip: Chip, make: Callable[[], CompiledPlan]
) -> CompiledPlan:
    """What `make` gives for a prepared or a described graph, or once gave for one like it.

    A plan that is read back has this graph's constants, and only outlines of its kernels' IR.
    What its planning assumed is assumed again.
    """
    if (identity := identify(graph, chip) if isinstance(graph, Graph) else graph) is None:
        return make()
    path, lent = cache.path(_KIND, identity.text), identity.lent
    if (entry := cache.read_sealed(path)) is not None:
        found: tuple[CompiledPlan, dict[Assumption, str]] = _Reader(entry, lent).load()
        compiled, assumptions = found
        assumed().update(assumptions)
        return compiled
    compiled = make()
    _Writer(file := io.BytesIO(), identity).dump((compiled, assumed()))
    cache.write_sealed(path, file.getvalue())
    return compiled


class _Writer(pickle.Pickler):
    """Writes the places of the `lent` objects, which a reader has its own of."""

    def __init__(self, file: io.BytesIO, identity: PlanIdentity) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = {id(each): place for place, each in enumerate(identity.lent)}
        self._has_all_constants = identity.has_all_constants

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Buffer) and value.data is not None and self._has_all_constants:
            assert id(value.data) in self._places, "a plan's constants are its graph's"
        if isinstance(value, Kernel):
            value = outline(value)
        elif isinstance(value, Code):
            value = dataclasses.replace(value, llvm_ir="")
        elif not isinstance(value, Interned):
            return NotImplemented
        return type(value), tuple(getattr(value, each.name) for each in dataclasses.fields(value))


class _Reader(pickle.Unpickler):
    def __init__(self, entry: bytes, lent: Sequence[object]) -> None:
        super().__init__(io.BytesIO(entry))
        self._lent = lent

    def persistent_load(self, place: int) -> object:
        return self._lent[place]
