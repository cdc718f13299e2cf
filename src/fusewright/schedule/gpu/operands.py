"""A fused expression as the source of a product's tiles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.scalar import Op
from fusewright.core.strides import clamped, is_symbolic
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import position_of
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Own, Packed
from fusewright.schedule.gpu.padding import padding_of
from fusewright.schedule.loops import evaluate, evaluate_narrow
from fusewright.schedule.vectors import contiguous_bytes, vector_index

Point = Mapping[Axis, Index]

_MOST_GROWTH, _ALIGNMENT, _LINE_BYTES = 1.5, 16, 128


class ElementFetch(lang.Fetch):
    """A load, and zero where `guard` does not hold."""

    def __init__(self, load: e.Element, guard: e.Expr | None = None) -> None:
        self.load, self.guard, self.is_guarded = load, guard, guard is not None
        self.dtype, self.offset = load.dtype, load.offset
        self.padding = padding_of(load.offset, guard)

    def __str__(self) -> str:
        return str(self.load)

    def array(self) -> lang.Array:
        return Emitter.current().frame.array(self.load.tensor)

    def tensor_map(self, box: Any, sizes: tuple[int, ...]) -> lang.Array:
        geometry = {"extents": box.extents, "strides": box.strides, "windows": box.windows}
        return Emitter.current().frame.array(self.load.tensor, box=sizes, **geometry)

    def index(self, index: Index) -> lang.Value:
        return evaluate(Emitter.current(), e.index_value(index))

    def start(self, point: Point) -> tuple[lang.Value, lang.Value | bool]:
        if self.guard is None:
            return self.index(self.offset.substitute(point)), True
        holds = evaluate(Emitter.current(), e.substitute(self.guard, point))
        if self.padding is None:
            return self.index(self.offset.substitute(point)), holds
        # One select is cheaper than wrapping each coordinate.
        offset = sum((index * stride for index, _, stride in self.padding[1]), self.padding[0])
        return lang.select(holds, self.index(offset.substitute(point)), 0), holds

    def guard_varies(self, point: Point, axis: Axis) -> bool:
        return self.guard is not None and axis in e.substitute(self.guard, point).free


@dataclass(unsafe_hash=True)
class Operand(lang.TileFunction):
    value: e.Expr
    outer: Axis
    depth: Axis
    is_swizzled = True

    def __post_init__(self) -> None:
        self.dtype = self.value.dtype
        nodes = e.walk(self.value, enter=lambda node: not isinstance(node, e.Loop))
        self.fetches = [ElementFetch(node) for node in nodes if isinstance(node, e.Element)]
        # Padding with zeros becomes a plain load's guard.
        value, zero, guard = self.value, e.const(0, self.dtype), None
        while isinstance(value, e.Apply) and value.op is Op.SELECT and zero in value.operands[1:]:
            test, if_true, if_false = value.operands
            test, value = (test, if_true) if if_false is zero else (e.apply(Op.NOT, test), if_false)
            guard = e.apply(Op.AND, guard, test) if guard else test
        self.plain = ElementFetch(value, guard) if isinstance(value, e.Element) else None

    @property
    def parts(self) -> list[Operand]:
        """What is staged for it."""
        return [self]

    def scaled(self, outer: Any, depth: Any) -> tuple[Any, Any]:
        """A corner or the extents of a product's tile, along its own axes."""
        return outer, depth

    def prefetch(self, point: Point, axis: Axis, first: Index, count: int) -> None:
        """The block hints at some lines along one axis, if it can already tell where they are."""
        emitter, other = Emitter.current(), self.depth if axis is self.outer else self.outer
        for fetch in self.fetches:
            run = _LINE_BYTES // fetch.dtype.bytes
            pointers = e.tensors(e.index_value(fetch.offset))
            if not (fetch.has_runs(other, 2) and all(map(emitter.frame.may_read, pointers))):
                continue
            across = -(-other.size // run)
            for done in range(0, count * across, lang.threads_per_block()):
                number = emitter.thread + done
                at = {axis: clamped(first + number // across % count, axis.extent)}
                start, _ = fetch.start({**point, **at, other: number % across * run})
                lang.prefetch(fetch.array(), start)

    def jumps(self, axis: Axis) -> int:
        return sum(step is None for step in contiguous_bytes(self.value, axis).values())

    def read(
        self, corner: Point, staged: Mapping[Any, Any], outer: Index, depth: Index, width: int
    ) -> lang.Value:
        return self._vector(corner, staged, outer, depth + vector_index(width), width)

    def read_down(self, corner: Point, outer: Index, depth: Index, width: int) -> lang.Value:
        return self._vector(corner, {}, outer + vector_index(width), depth, width)

    def _vector(
        self, corner: Point, staged: Mapping[Any, Any], outer: Index, depth: Index, width: int
    ) -> lang.Value:
        emitter, reads = Emitter.current(), dict[e.Expr, e.Expr]()
        for fetch, tile in staged.items():
            stages = Own(Role.TEMPORARY, tile.array.memory.name, tile.dtype, tile.array.memory.size)
            emitter.frame.provide(stages, tile.array)
            reads[fetch.load] = e.load(stages, tile.offset(outer, depth))
        value = e.substitute(rewrite(self.value, replaced=reads), self.moved(corner, outer, depth))
        is_before_end = e.negative(corner[self.depth] + depth - self.depth.size)
        value = e.apply(Op.SELECT, is_before_end, value, e.const(0, self.dtype))
        return lang.spread(evaluate_narrow(emitter, value), self.dtype, width)


def copied_from(staging: lang.Staging) -> list[e.Source]:
    """The tensors that its copies read."""
    fetches = (leaf.fetch for leaf in staging.leaves if isinstance(leaf.fetch, ElementFetch))
    return e.tensors(*(part for each in fetches for part in (each.load, each.guard) if part))


def repacked(operand: Operand, dtype: DType) -> Operand:
    """A constant operand as aligned lines along depth, unless it is that already or would grow."""
    value, unit = operand.value, _ALIGNMENT // dtype.bytes
    if isinstance(value, e.Element) and ElementFetch(value).has_runs(operand.depth, unit):
        return operand
    return packed(operand, dtype) or operand


def packed(operand: Operand, dtype: DType) -> Operand | None:
    value, unit = operand.value, _ALIGNMENT // dtype.bytes
    if not is_constant(value) or e.lookups(value) or any(map(is_symbolic, e.indices(value))):
        return None
    depth = Axis.of(operand.depth.name, -(-operand.depth.size // unit) * unit)
    wrapped = e.substitute(e.cast(value, dtype), {operand.depth: depth.index % operand.depth.size})
    inside = e.negative(depth.index - operand.depth.size)
    axes = [*sorted(value.free - {operand.outer, operand.depth}, key=str), operand.outer, depth]
    copy = Packed(Nest.over(axes, e.apply(Op.SELECT, inside, wrapped, e.const(0, dtype))))
    before = sum(tensor.size * tensor.dtype.bytes for tensor in e.tensors(value))
    if copy.size * dtype.bytes > _MOST_GROWTH * before:
        return None
    return Operand(e.load(copy, position_of(axes)), operand.outer, depth)
