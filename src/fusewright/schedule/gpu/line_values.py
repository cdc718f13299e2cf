"""The parts of an epilogue that all of a tile's lines share, such as a batch norm's factors."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import TRANSCENDENTALS, Op
from fusewright.core.strides import clamped
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.fusion.held import held_in
from fusewright.fusion.rewrite import rewrite
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Own
from fusewright.schedule.loops import evaluate, hoist

_MOST_PARTS = 6
_COSTLY = {*TRANSCENDENTALS, Op.DIV, Op.SQRT}


def shared_parts(value: e.Expr, axes: Sequence[Axis], along: Axis, always: bool) -> list[e.Expr]:
    """The largest that vary along one of the axes alone, `always` or if any is costly."""

    def is_shared(node: e.Expr) -> bool:
        return node.free & {*axes} == {along} and node.dtype is DType.F32 and not held_in(node)

    nodes = e.walk(value, enter=lambda n: isinstance(n, e.Apply | e.Several) and not is_shared(n))
    parts = [node for node in nodes if is_shared(node)]
    inside = [*e.walk(*parts)]
    is_costly = any(isinstance(node, e.Apply) and node.op in _COSTLY for node in inside)
    is_plain = not any(isinstance(node, e.Loop) for node in inside) and not e.lookups(*parts)
    return parts if (always or is_costly) and is_plain and len(parts) <= _MOST_PARTS else []


class LineValues:
    """A block works each out once for a tile, and keeps it in shared memory."""

    def __init__(
        self,
        emitter: Emitter,
        value: e.Expr,
        axes: Sequence[Axis],
        along: Axis,
        first: Index,
        length: int,
        always: bool,
    ) -> None:
        self._emitter, self._value, self._along, self._length = emitter, value, along, length
        self._first, self.parts = first, shared_parts(value, axes, along, always)
        self._own = own = Own(Role.TEMPORARY, "lines", DType.F32, length * len(self.parts))
        if self.parts and not emitter.frame.has(own):
            emitter.frame.provide(own, lang.shared(own.name, own.dtype, own.size, disjoint=True))

    def load(self) -> None:
        """Only the loads start now, so that nothing waits for them."""
        emitter, length = self._emitter, self._length
        self._work: list[tuple[Index, list[e.Expr]]] = []
        for done in range(0, length if self.parts else 0, lang.threads_per_block()):
            place = emitter.thread + done
            point = {self._along: clamped(self._first + place % length, self._along.extent)}
            self._work.append((place, values := [e.substitute(x, point) for x in self.parts]))
            hoist(emitter, [node for node in e.walk(*values) if isinstance(node, e.Element)])

    def write(self) -> None:
        if not self.parts:
            return
        emitter, length = self._emitter, self._length
        array = emitter.frame.array(self._own)
        lang.barrier()  # the last tile's are still being read
        for place, values in self._work:
            with emitter.when(emitter.below(place, length)):
                for number, value in enumerate(values):
                    array.store(emitter.index(number * length + place), evaluate(emitter, value))
        lang.barrier()

    def at(self, place: Index) -> e.Expr:
        """The epilogue, with these parts read at a place along the tile."""
        loads = (e.load(self._own, n * self._length + place) for n in range(len(self.parts)))
        return rewrite(self._value, replaced=dict(zip(self.parts, loads, strict=True)))
