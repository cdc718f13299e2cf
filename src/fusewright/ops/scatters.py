"""Writes at positions that are data, and that may repeat.

Each is a gather in the end: an element of the result looks up the last value that goes to it, or
the total of all that do. So nothing races, and a sum has one order.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import greatest, identical, is_dynamic, same
from fusewright.core.index import Index
from fusewright.core.scalar import Op, identity
from fusewright.core.strides import clamped
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Node, Read, axes_of
from fusewright.ops.elementary import floor_divide
from fusewright.ops.known import known_value, sparse_table
from fusewright.ops.progressions import element_of, keeps_below, stays_within
from fusewright.ops.scans import segmented

# Up to these, comparing every place with every position is quicker than sorting.
_FEW_VALUES, _FEW_PAIRS = 16, 1 << 18


def scatter_elements(
    x: Proxy, chosen: Proxy, values: Proxy, axis: int, op: Op | None = None
) -> Proxy:
    """The inverse of `gather_elements`.

    `op` is ADD, MUL, MAX or MIN, and takes in the old element. Without one the last value wins.
    """
    axis = b.resolve_axis(axis, x.rank)
    others = [place for place in range(x.rank) if place != axis]
    fits = chosen.rank == x.rank and all(chosen.shape[at] <= x.shape[at] for at in others)
    if not (fits and b.same_shape(chosen.shape, values.shape) and values.dtype is x.dtype):
        raise ModelError(f"the indices {chosen} and the updates {values} do not fit the data {x}")
    if not values.size:
        return x
    for at in others:
        if not same(covered := chosen.shape[at], x.shape[at]):
            head = scatter_elements(b.slice_axis(x, at, 0, covered), chosen, values, axis, op)
            return b.concat([head, b.slice_axis(x, at, covered)], at)
    for at in set(others) - _varying(chosen.node):
        chosen = b.slice_axis(chosen, at, 0, 1)
    places = _checked(chosen, x.shape[axis])
    return _scatter(x, places, values, axis, op, b.with_extent(places.shape, axis, x.shape[axis]))


def scatter_nd(x: Proxy, tuples: Proxy, values: Proxy, op: Op | None = None) -> Proxy:
    """The inverse of `gather_nd`, with `op` as for `scatter_elements`."""
    depth = int(tuples.shape[-1]) if tuples.rank else x.rank + 1
    outer, grid, inner = tuples.shape[:-1], x.shape[:depth], x.shape[depth:]
    if (
        depth > x.rank
        or not b.same_shape(values.shape, outer + inner)
        or values.dtype is not x.dtype
    ):
        raise ModelError(f"the indices {tuples} and the updates {values} do not fit the data {x}")
    if not values.size:
        return x
    if is_dynamic(*grid, *outer) and (runs := _runs(tuples, grid)):
        return _into_box(x, tuples, values, op, runs)
    places = b.full(outer, 0, DType.I64)
    for at, extent in enumerate(grid):
        places = places * extent + _checked(b.component(tuples, at), extent)
    count = math.prod(outer)
    places = b.reshape(places, (count, *[1] * len(inner)))
    rows, values = b.reshape(x, (math.prod(grid), *inner)), b.reshape(values, (count, *inner))
    return b.reshape(_scatter(rows, places, values, 0, op, grid), x.shape)


class _Run(NamedTuple):
    """Evenly spaced places along an axis of the data, one for each along an axis of the values."""

    first: int
    step: int
    length: int
    along: int | None


def _runs(tuples: Proxy, grid: Sequence[int]) -> dict[int, _Run]:
    """The axes that are written as a slice is. With fixed sizes, a table shows that."""
    axes = axes_of(tuples.shape[:-1])
    at = [axis.index for axis in axes]
    parts = [element_of(tuples.node, [*at, Index.of(place)]) for place in range(len(grid))]
    runs = {}
    for place, ((index, used), extent) in enumerate(zip(parts, grid, strict=True)):
        if index is None or sum(not used.isdisjoint(each.axes) for each in parts) > 1:
            continue
        if not used:
            index += extent if index.number < 0 else 0
            run = _Run(index.number, 1, 1, None)
        else:
            axis, *others = used
            first, rest = index.separate(axis)
            if others or [atom for atom, _ in rest.terms] != [axis]:
                continue
            run = _Run(first.number, rest.terms[0][1], axis.size, axes.index(axis))
        if stays_within(index, 0, extent):
            runs[place] = run
    return runs


def _into_box(
    x: Proxy, tuples: Proxy, values: Proxy, op: Op | None, runs: Mapping[int, _Run]
) -> Proxy:
    """Takes out the box that the runs span, scatters along its other axes, and puts it back."""
    *outer, depth = tuples.shape
    left = [axis for axis in range(depth) if axis not in runs]
    taken = [run.along for run in runs.values()]
    spare = [axis for axis in range(len(outer)) if axis not in taken]
    tail = (*(run.length for run in runs.values()), *x.shape[depth:])

    shape = (*(outer[axis] for axis in spare), *tail)
    own = dict(
        zip([*spare, *taken, *range(len(outer), values.rank)], b.indices_of(shape), strict=True)
    )
    new = b.read(values, shape, [own[axis] for axis in range(values.rank)])
    order = [*left, *runs, *range(depth, x.rank)]
    if left or op or not identical(math.prod(shape[: len(spare)]), 1):
        rows = (*shape[: len(spare)], 1)
        own = dict(zip(spare, b.indices_of(rows), strict=False))
        row = [own.get(axis, Index.of(0)) for axis in range(len(outer))]
        parts = [b.read(tuples, rows, [*row, Index.of(axis)]) for axis in left]
        others = b.concat(parts, -1) if left else b.empty((*rows[:-1], 0), DType.I64)
        old = x
        for axis, run in runs.items():
            at = b.indices_of(box := b.with_extent(old.shape, axis, run.length))
            at[axis] = at[axis] * run.step + run.first
            old = b.read(old, box, at)
        new = scatter_nd(b.transpose(old, order), others, new, op)
    else:
        new = b.reshape(new, tail)

    at, tests = b.indices_of(x.shape), list[Proxy]()
    for axis, run in runs.items():
        past, step = (at[axis] - run.first) * (1 if run.step > 0 else -1), abs(run.step)
        at[axis] = clamped(past // step, run.length)
        if not identical(run.length, x.shape[axis]):
            tests += b.iota(x.shape, past) >= 0, b.iota(x.shape, past) < run.length * step
            tests += [b.iota(x.shape, past % step) < 1] * (step > 1)
    new = b.read(new, x.shape, [at[axis] for axis in order])
    return b.where(functools.reduce(operator.and_, tests), new, x) if tests else new


def scatter_mean(
    add: Callable[[Proxy, Proxy], Proxy],
    fetch: Callable[[Proxy], Proxy],
    x: Proxy,
    values: Proxy,
    include_own: bool = True,
) -> Proxy:
    """The mean of all that go to each element, and of itself if included. Integers round down.

    `add` scatters values into a tensor by ADD, and `fetch` gathers from the same places.
    """
    if x.dtype is DType.BOOL or values.dtype is not x.dtype:
        raise ModelError(f"cannot take the mean of {x} and {values}")
    counts = add(b.full(x.shape, include_own, DType.I64), b.full(values.shape, 1, DType.I64))
    if not include_own:
        x, counts = b.where(counts > 0, 0, x), b.maximum(counts, 1)
    if x.dtype.is_float and x.dtype is not DType.F64:  # in which no sum of these overflows
        total = add(x.cast(DType.F64), values.cast(DType.F64))
        return (total / counts.cast(DType.F64)).cast(x.dtype)
    if x.dtype.is_float:
        total, sizes = add(x, values), counts.cast(x.dtype)
        return b.where(abs(total) < math.inf, total / sizes, add(x / sizes, values / fetch(sizes)))
    # Each is divided first, since the sum may not fit where the mean does.
    wide = DType.I64 if x.dtype.is_signed else DType.U64
    counts = counts.cast(wide)
    parts = (x.cast(wide), counts), (values.cast(wide), fetch(counts))
    wholes, rests = (add(*(part(*each) for each in parts)) for part in (floor_divide, b.modulo))
    return (wholes + rests / counts).cast(x.dtype)


def _checked(chosen: Proxy, extent: int) -> Proxy:
    if not chosen.dtype.is_integer:
        raise ModelError(f"indices must be integers, not {chosen.dtype}")
    if not extent:
        raise ModelError("every index is out of range for an axis of extent 0")
    return b.position(chosen, extent)


def _varying(node: Node) -> set[int]:
    """The axes along which a node is not just a broadcast."""
    if not isinstance(node, Read) or len(node.operands) > 1:
        return set(range(node.rank))
    used = (node.coordinates[axis] for axis in _varying(node.source))
    free = {axis for each in used if isinstance(each, Index) for axis in each.free}
    return {place for place, axis in enumerate(node.axes) if axis in free}


def _scatter(
    x: Proxy, places: Proxy, values: Proxy, axis: int, op: Op | None, grid: Sequence[int]
) -> Proxy:
    """`places` are in range, and broadcast along the other axes.

    `grid` is the shape in which the places that are written are most likely to form a box.
    """
    if op is not None and x.dtype is DType.BOOL:
        op = {Op.ADD: Op.MAX, Op.MUL: Op.MIN}.get(op, op)
        return _scatter(x.cast(DType.U8), places, values.cast(DType.U8), axis, op, grid).cast(
            x.dtype
        )
    extent, count = x.shape[axis], values.shape[axis]
    values = values if op is None else values.widened()
    pairs = (places if op is None else values).size * extent
    if not is_dynamic(extent) and (known := known_value(places)) is not None:
        is_written, arriving = _from_known(known, values, axis, extent, op, grid)
    elif (
        greatest(count) <= _FEW_VALUES
        or keeps_below(pairs, _FEW_PAIRS + 1)
        or keeps_below(count, _FEW_VALUES + 1)
    ):
        is_written, arriving = _by_comparing(places, values, axis, extent, op)
    else:
        is_written, arriving = _by_sorting(places, values, axis, extent, op)
    result = arriving if op is None else b.apply(op, x.widened(), arriving).cast(x.dtype)
    return b.where(is_written, result, x)


def _from_known(
    places: Array, values: Proxy, axis: int, extent: int, op: Op | None, grid: Sequence[int]
) -> tuple[Proxy, Proxy]:
    order = np.argsort(places, axis, kind="stable")
    keys = np.take_along_axis(places, order, axis)
    is_last = np.diff(keys, axis=axis, append=extent) != 0
    if op is not None and not is_last.all():
        values = segmented(
            op, b.take_along(values, b.constant(order), axis), b.constant(keys), axis
        )
        order = np.indices(order.shape)[axis]
    table = np.full(b.with_extent(places.shape, axis, extent), -1)
    at = list(np.nonzero(is_last))
    at[axis] = keys[is_last]
    table[tuple(at)] = order[is_last]
    is_written, source = (
        b.reshape(each, table.shape) for each in sparse_table(table.reshape(grid))
    )
    return is_written, b.take_along(values, source, axis)


def _by_comparing(
    places: Proxy, values: Proxy, axis: int, extent: int, op: Op | None
) -> tuple[Proxy, Proxy]:
    def laid_out(each: Proxy) -> Proxy:
        shape = (*b.with_extent(each.shape, axis, extent), each.shape[axis])
        return b.arrange(each, shape, [each.rank if at == axis else at for at in range(each.rank)])

    wanted = laid_out(places)
    hits = wanted.equals(b.positions(wanted.shape, axis))
    last = b.reduce(Op.MAX, b.where(hits, b.positions(hits.shape, -1).cast(DType.I32), -1), -1)
    if op is None:
        return last >= 0, b.take_along(values, last, axis)
    return last >= 0, b.reduce(op, b.where(hits, laid_out(values), identity(op, values.dtype)), -1)


def _by_sorting(
    places: Proxy, values: Proxy, axis: int, extent: int, op: Op | None
) -> tuple[Proxy, Proxy]:
    count, steps = places.shape[axis], b.positions(places.shape, axis)
    keys, order = b.top_k(
        places.cast(DType.I32) if keeps_below(extent, 2**31) else places, count, axis, False
    )
    if op is not None:
        values, order = segmented(op, b.take_along(values, order, axis), keys, axis), steps
    is_last = keys < b.pad(keys, axis, -1, 1, fill=extent)
    # Each of the others gets a place of its own past the end.
    spread = b.where(is_last, keys.cast(DType.I64), steps + extent)
    blank = b.full(b.with_extent(places.shape, axis, extent + count), -1, DType.I32)
    last = b.slice_axis(b.scatter(blank, order.cast(DType.I32), axis, spread), axis, 0, extent)
    return last >= 0, b.take_along(values, last, axis)
