"""Evaluates a patch into shared memory, once for each element, with its padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.index import Axis, Index, unflatten
from fusewright.core.strides import is_below
from fusewright.fusion import expr as e
from fusewright.fusion.sums import unwidened
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.sliding.patches import Patch, PatchSide
from fusewright.schedule.loops import Test, evaluate, evaluate_narrow
from fusewright.schedule.spans import ceiling
from fusewright.schedule.vectors import pattern, vector_axis, vector_index

_IN_FLIGHT = 8  # vectors that a thread loads before it stores the first


@dataclass(frozen=True)
class _Vector:
    value: e.Expr
    offset: Index  # in shared memory
    is_inside: Test  # or else it is padding
    exists: Test


class PatchStaging:
    """`start` asks for the memory, and `finish` waits for it, so other loads can go between."""

    def __init__(self, emitter: Emitter, patch: Patch, name: str) -> None:
        self.emitter, self.patch = emitter, patch
        self.array = lang.shared(name, patch.dtype, patch.size, disjoint=True)
        self.is_async = self._can_copy()
        self._loaded: list[tuple[_Vector, lang.Value | None]] = []

    def start(self) -> None:
        emitter, stagers = self.emitter, self.patch.stagers
        rounds, is_used = (
            ceiling(self.patch.vectors, stagers),
            emitter.below(emitter.thread, stagers),
        )
        own = emitter.bind("stager", emitter.least(emitter.thread, stagers - 1), stagers)
        batches = emitter.axis("batch", ceiling(rounds, _IN_FLIGHT * (1 + self.is_async)))
        count = ceiling(rounds, batches.size)
        with emitter.loop(batches):
            for each in range(count):
                vector = self._vector((batches.index * count + each) * stagers + own, is_used)
                (self._copy if self.is_async else self._load)(vector)
            if batches.size > 1:
                self.finish()

    def finish(self) -> None:
        emitter, patch = self.emitter, self.patch
        for vector, loaded in self._loaded:
            value = evaluate(emitter, vector.value) if loaded is None else loaded
            value = lang.spread(value.to(patch.dtype), patch.dtype, patch.width)
            if patch.operand.fill and vector.is_inside is not True:
                value = lang.select(vector.is_inside, value, patch.operand.fill.number)
            with emitter.when(vector.exists):
                self._store(vector.offset, value)
        self._loaded = []

    def _store(self, offset: Index, value: lang.Value) -> None:
        emitter = self.emitter
        if _is_run(offset):
            start = _first(offset)
            self.array.store(emitter.index(start), value, alignment=emitter.alignment(start))
        else:
            self.array.store(emitter.index(offset), value)

    def _load(self, vector: _Vector) -> None:
        if isinstance(vector.value, e.Element):
            self._loaded.append((vector, evaluate_narrow(self.emitter, vector.value)))
            return
        for load in loads_ready(self.emitter, [vector.value]):
            self.emitter.value(load)
        self._loaded.append((vector, None))

    def _copy(self, vector: _Vector) -> None:
        emitter, patch, load, fill = self.emitter, self.patch, vector.value, self.patch.operand.fill
        assert isinstance(load, e.Element)
        source = emitter.frame.array(load.tensor)
        to, start = (emitter.index(_first(each)) for each in (vector.offset, load.offset))
        with emitter.when(vector.exists):
            if not (fill and any(fill.bits)) or vector.is_inside is True:
                start = lang.select(vector.is_inside, start, 0)
                transfer = lang.Transfer(self.array, to, source, start, patch.width)
                lang.copy_async(transfer, vector.is_inside)
                return
            with emitter.when(vector.is_inside):  # a copy pads only with zeros
                lang.copy_async(lang.Transfer(self.array, to, source, start, patch.width))
            with lang.otherwise():
                self._store(vector.offset, lang.spread(fill.number, patch.dtype, patch.width))

    def _vector(self, number: Index, is_used: Test) -> _Vector:
        patch = self.patch
        point: dict[Axis, Index] = {}
        places, tests = [], []
        for side, start, element in zip(
            patch.sides, patch.starts(number), _elements(patch), strict=True
        ):
            at, is_inside = self._position(side, start)
            point[side.axis] = at + element
            places.append(start + element)
            tests.append(is_inside)
        value = e.substitute(unwidened(patch.operand.value), point)
        exists = lang.all_of(is_used, self.emitter.below(number, patch.vectors))
        return _Vector(value, patch.offset(places), lang.all_of(*tests), exists)

    def _position(self, side: PatchSide, start: Index) -> tuple[Index, Test]:
        """A position that is safe to read, and whether it is the one that was asked for."""
        at, size = (side.origin + start * side.step) // side.unit, side.axis.extent // side.unit
        if is_below(at, size):
            return at * side.unit, True
        emitter, value = self.emitter, self.emitter.index(at)
        is_inside = lang.all_of(emitter.below(-at, 1), emitter.below(at, size))
        if not self.is_async:  # a copy has one select for all its sides
            value = lang.select(is_inside, value, 0)
        return emitter.bind("position", value, size.number) * side.unit, is_inside

    def _can_copy(self) -> bool:
        """Whether `cp.async` serves, which takes no registers."""
        patch, chip = self.patch, self.emitter.chip
        load = unwidened(patch.operand.value)
        if not chip.async_copy or chip.async_copy_in_order:
            return False
        if not isinstance(load, e.Element) or load.dtype is not patch.dtype or e.lookups(load):
            return False
        pairs = list(zip(patch.sides, _elements(patch), strict=True))
        places = [
            Axis.of(f"vector_{x.axis}", x.axis.extent // x.unit).index * x.unit + element
            for x, element in pairs
        ]
        source = load.offset.substitute(
            {x.axis: at for x, at in zip(patch.sides, places, strict=True)}
        )
        return patch.width * load.dtype.bytes in chip.async_copy_bytes and all(
            _is_run(each) and not _first(each).alignment % patch.width
            for each in (source, patch.offset(places))
        )


def loads_ready(emitter: Emitter, values: Sequence[e.Expr]) -> list[e.Element]:
    """The loads in these that need nothing but indices that are known by now."""
    nodes = e.walk(*values, enter=lambda node: not isinstance(node, e.Loop))
    return [
        node
        for node in nodes
        if isinstance(node, e.Element) and not node.children and emitter.is_bound(node.free)
        if emitter.frame.may_read(node.tensor)
    ]


def _elements(patch: Patch) -> tuple[Index, ...]:
    """Where a vector's elements lie along each side."""
    return unflatten(vector_index(patch.width), [side.unit for side in patch.sides])


def _first(offset: Index) -> Index:
    axis = vector_axis(offset.free)
    return offset.substitute({axis: 0}) if axis else offset


def _is_run(offset: Index) -> bool:
    if (axis := vector_axis(offset.free)) is None:
        return True
    found = pattern(offset, axis)
    return found is not None and found[1] == list(range(axis.size))
