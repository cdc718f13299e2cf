"""Staging by analysis: how an operand's tile gets into shared memory.

A product marks each operand with the kind of copy that it wants. The mark is carried backwards
through the operand's arithmetic to its loads; views, transposes, broadcasts and gathers are
already in their offsets. Each load that can be copied is staged as it lies, so packed weights stay
packed, and the arithmetic is done on the way out of shared memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index, Quotient, Remainder
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.fusion import expr as e
from fusewright.fusion.contraction import is_constant
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import position_of
from fusewright.kernel.ir import SWIZZLE_UNIT
from fusewright.schedule.frame import Packed
from fusewright.schedule.gpu.swizzle import TileShape, flipped
from fusewright.schedule.vectors import pattern
from fusewright.target.chip import Chip

_MOST_SHARING, _LONGEST_BOX = 8, 256
_MOST_GROWTH = 1.5


class Copy(Enum):
    THREADS = "threads"  # loads, any arithmetic, and stores
    ASYNC = "async"  # each thread's own asynchronous copies
    BULK = "bulk"  # boxes, by the copy engine
    TENSOR = "tensor"  # padded boxes, by an engine that each warp instructs

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Operand:
    """A matrix over `outer` and `depth`. Any other axis of the value chooses among matrices."""

    value: e.Expr
    outer: Axis
    depth: Axis


@dataclass(frozen=True)
class Box:
    """A load as the copy engine sees it: `corner` has an index for each of its dimensions."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    corner: tuple[Index, ...]


@dataclass(frozen=True)
class Leaf:
    load: e.Element
    shape: TileShape
    sharing: int  # operand elements along a line that use the same loaded element
    width: int  # loaded elements in one thread's copy
    guard: e.Expr | None  # where it does not hold, the operand is zero
    box: Box | None  # if the copy engine brings it

    @property
    def copy(self) -> Copy:
        return Copy.ASYNC if not self.box else Copy.TENSOR if self.shape.padding else Copy.BULK


@dataclass(frozen=True)
class Staging:
    operand: Operand
    shape: TileShape  # of the operand itself
    leaves: tuple[Leaf, ...]
    is_direct: bool  # the one leaf is the operand

    @property
    def copy(self) -> Copy:
        copies = {leaf.copy for leaf in self.leaves}
        return Copy.ASYNC if Copy.ASYNC in copies else next(iter(copies), Copy.THREADS)

    @property
    def stage_bytes(self) -> int:
        return sum(leaf.shape.bytes for leaf in self.leaves)

    @property
    def sources(self) -> list[e.Source]:
        """What the copies read."""
        needed = (part for leaf in self.leaves for part in (leaf.load, leaf.guard) if part)
        return list(e.tensors(*needed))


class _Unfit(Exception):
    """Says why a load cannot be copied in some way."""


def stage(
    operand: Operand,
    shape: TileShape,
    chip: Chip,
    copy: Copy | None = None,
    *,
    transposes: bool = True,
) -> Staging:
    """Honours `copy` or refuses it with a reason; without one, takes the best that works.

    `transposes` says whether the consumer can read a tile whose lines run along `outer`.
    """
    if copy is Copy.THREADS:
        return Staging(operand, shape, (), False)
    value, guard = _unguarded(operand.value)
    reasons = []
    if isinstance(value, e.Element) and value.dtype is shape.dtype:
        try:
            leaf = _leaf(value, guard, operand, shape, chip, copy, transposes, 1)
            return Staging(operand, leaf.shape, (leaf,), True)
        except _Unfit as unfit:
            reasons.append(f"{value}: {unfit}")
    leaves = []
    for load in e.walk(operand.value, enter=lambda node: not isinstance(node, e.Loop)):
        if isinstance(load, e.Element) and {operand.outer, operand.depth} <= load.free:
            try:
                leaves.append(_leaf(load, None, operand, shape, chip, copy, True, _MOST_SHARING))
            except _Unfit as unfit:
                reasons.append(f"{load}: {unfit}")
    if copy and not leaves:
        why = "; ".join(dict.fromkeys(reasons)) or "it loads nothing that varies along both axes"
        raise KernelError(f"this operand cannot be staged by {copy.value} copies: {why}")
    return Staging(operand, shape, tuple(leaves), False)


def repacked(operand: Operand, dtype: DType) -> Operand:
    """A constant operand as aligned lines along depth, unless it is that already or would grow."""
    value, unit = operand.value, SWIZZLE_UNIT // dtype.bytes
    if not is_constant(value) or e.lookups(value):
        return operand
    if (
        isinstance(value, e.Element)
        and value.dtype is dtype
        and _is_run(value, operand.depth, 1, unit)
    ):
        return operand
    depth = Axis.of(operand.depth.name, -(-operand.depth.size // unit) * unit)
    wrapped = e.substitute(e.cast(value, dtype), {operand.depth: depth.index % operand.depth.size})
    inside = e.negative(depth.index - operand.depth.size)
    axes = [*sorted(value.free - {operand.outer, operand.depth}, key=str), operand.outer, depth]
    packed = Packed(Nest.over(axes, e.apply(Op.SELECT, inside, wrapped, e.const(0, dtype))))
    before = sum(tensor.size * tensor.dtype.bytes for tensor in e.tensors(value))
    if packed.size * dtype.bytes > _MOST_GROWTH * before:
        return operand
    return Operand(e.load(packed, position_of(axes)), operand.outer, depth)


def _unguarded(value: e.Expr) -> tuple[e.Expr, e.Expr | None]:
    """Takes padding with zeros off a value."""
    zero, guard = e.const(0, value.dtype), None
    while isinstance(value, e.Apply) and value.op is Op.SELECT and zero in value.operands[1:]:
        test, if_true, if_false = value.operands
        test, value = (test, if_true) if if_false is zero else (e.apply(Op.NOT, test), if_false)
        guard = e.apply(Op.AND, guard, test) if guard else test
    return value, guard


def _leaf(
    load: e.Element,
    guard: e.Expr | None,
    operand: Operand,
    tile: TileShape,
    chip: Chip,
    copy: Copy | None,
    transposes: bool,
    most_sharing: int,
) -> Leaf:
    engines: dict[Copy | None, bool] = {Copy.BULK: chip.bulk_copy, Copy.TENSOR: chip.tensor_copy}
    if not engines.get(copy, chip.async_copy):
        raise _Unfit(f"{chip.name} has no such copies")
    sizes = sorted(chip.async_copy_bytes, reverse=True)
    if copy is None and sizes[0] < chip.vector_bytes:
        raise _Unfit("a thread's own loads are wider than its copies")
    widths = [size // load.dtype.bytes for size in sizes if size >= load.dtype.bytes]
    for width, transposed in ((w, t) for w in widths for t in (False, True)[: 1 + transposes]):
        along, length = (operand.outer, tile.outer) if transposed else (operand.depth, tile.depth)
        sharings = (n for n in (1, 2, 4, 8) if n <= most_sharing and length % (n * width) == 0)
        sharing = next((n for n in sharings if _is_run(load, along, n, width, guard)), None)
        if sharing is None:
            continue
        extents = (length // sharing, tile.depth) if transposed else (tile.outer, length // sharing)
        shape = TileShape(load.dtype, *extents, transposed)
        box = None
        if copy in engines or (chip.bulk_copy and copy is None):
            try:
                box = _box(load, guard, operand, shape, sharing)
            except _Unfit:
                if copy:
                    raise
        if copy is Copy.TENSOR:
            shape = replace(shape, padding=SWIZZLE_UNIT // load.dtype.bytes)
        return Leaf(load, shape, sharing, width, guard, box)
    raise _Unfit(f"it has no aligned runs of {sizes[-1]} bytes along an axis that suits")


def _is_run(
    load: e.Element, along: Axis, sharing: int, width: int, guard: e.Expr | None = None
) -> bool:
    """Whether an axis is made of aligned runs of `width` elements, each used `sharing` times."""
    if along.size % (width * sharing):
        return False
    run, within = Axis.of("run", along.size // width // sharing), Axis.of("within", width * sharing)
    point = {along: run.index * within.size + within.index}
    if guard and within in e.substitute(guard, point).free:
        return False
    found = pattern(load.offset.substitute(point), within)
    steps = [n // sharing for n in range(within.size)]
    return found is not None and found[1] == steps and found[0].alignment % width == 0


def _box(
    load: e.Element, guard: e.Expr | None, operand: Operand, shape: TileShape, sharing: int
) -> Box:
    """Two dimensions for the tile, and a third for whatever else moves the offset."""
    if guard or sharing > 1 or shape.pitch != shape.row or shape.lines > _LONGEST_BOX:
        raise _Unfit("a box has no padding, whole swizzle rows, and at most 256 of them")
    along, across = flipped(shape.transposed, operand.depth, operand.outer)
    rest, dimensions = load.offset, []
    for axis, span in ((along, shape.row), (across, shape.lines)):
        digit, extent, stride = _lowest_digit(rest, axis, span)
        rest -= digit * stride
        dimensions.append((extent, stride, digit))
    if shape.transposed and shape.length % shape.row and along in rest.free:
        raise _Unfit("its tiles straddle the end of a run")
    if rest.bounds != (0, 0):
        step = rest.alignment
        dimensions.append((rest.bounds[1] // step + 1, step, rest // step))
    extents, strides, corner = zip(*dimensions, strict=True)
    unit = SWIZZLE_UNIT // load.dtype.bytes
    if strides[0] != 1 or rest.bounds[0] < 0 or any(n <= 0 or n % unit for n in strides[1:]):
        raise _Unfit("its strides are not positive multiples of 16 bytes")
    return Box(extents, strides, corner)


def _lowest_digit(offset: Index, axis: Axis, span: int) -> tuple[Index, int, int]:
    """The digit of an axis that moves within a tile: its index, its extent and its stride."""
    for atom, stride in offset.terms:
        if atom is axis or (isinstance(atom, Remainder) and atom.dividend is axis.index):
            extent = atom.bounds[1] + 1
            others = (offset - atom.index * stride).separate(axis)[1]
            higher = [each for each in others.atoms() if isinstance(each, Quotient)]
            steady = all(q.dividend is axis.index and q.divisor % extent == 0 for q in higher)
            fine = sum(each is axis for each in others.atoms()) > len(higher) or e.lookups(
                e.index_value(others)
            )
            whole = atom is axis or math.gcd(extent, axis.size) % span == 0
            if steady and whole and not fine:
                return atom.index, extent, stride
    raise _Unfit(f"it is not strided along {axis} for {span} elements at a time")
