"""Operations that only move elements, to places that are known at compile time."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from fusewright.core.extents import identical, is_dynamic, larger, same
from fusewright.core.index import Index, flatten, unflatten
from fusewright.core.strides import clamped
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.builder.shapes import resolve_axes, resolve_axis, same_shape, with_extent
from fusewright.graph.builder.tensor import (
    Operand,
    Proxy,
    arrange,
    broadcast_to,
    empty,
    has_shape,
    indices_of,
    of_one_type,
    positions,
    read,
    where,
)

# Each subtree of a join has the whole result's shape, so a tree must be too small to be cut.
_MOST_JOINED = 32


def reshape(x: Proxy, shape: Sequence[int]) -> Proxy:
    """One extent may be -1, and is then whatever is left."""
    target = list(shape)
    left = [place for place, extent in enumerate(shape) if same(extent, -1)]
    known = math.prod(extent for place, extent in enumerate(shape) if place not in left)
    if len(left) == 1 and known > 0:
        target[left[0]] = x.size // known
    if not same(math.prod(target), x.size) or any(extent < 0 for extent in target):
        raise ModelError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    if has_shape(x, target):
        return x
    if is_dynamic(*target, *x.shape) and x.size:
        return read(x, target, _regrouped(indices_of(target), target, x.shape))
    return read(x, target, unflatten(flatten(indices_of(target), target), x.shape))


def _regrouped(at: Sequence[Index], shape: Sequence[int], other: Sequence[int]) -> list[Index]:
    """The same place in another shape. Runs of axes that match are kept from sharing strides."""
    for cut in range(len(shape) + 1):
        for split in range(len(other) + 1):
            is_proper = 0 < cut + split < len(shape) + len(other)
            if is_proper and identical(math.prod(shape[:cut]), math.prod(other[:split])):
                outer = _regrouped(at[:cut], shape[:cut], other[:split])
                return outer + _regrouped(at[cut:], shape[cut:], other[split:])
    return list(unflatten(flatten(at, shape), other))


def transpose(x: Proxy, order: Sequence[int]) -> Proxy:
    """Axis `i` of the result is axis `order[i]` of `x`."""
    axes = resolve_axes(order, x.rank)
    if len(axes) != x.rank:
        raise ModelError(f"{list(order)} is not a permutation of {x.rank} axes")
    return arrange(x, [x.shape[axis] for axis in axes], [*map(axes.index, range(x.rank))])


def move_axis(x: Proxy, source: int, destination: int) -> Proxy:
    order = list(range(x.rank))
    moved = order.pop(resolve_axis(source, x.rank))
    order.insert(resolve_axis(destination, x.rank), moved)
    return transpose(x, order)


def unsqueeze(x: Proxy, *axes: int) -> Proxy:
    shape = list(x.shape)
    for axis in sorted(resolve_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Proxy, *axes: int) -> Proxy:
    dropped = resolve_axes(axes, x.rank)
    if not all(same(x.shape[axis], 1) for axis in dropped):
        raise ModelError(f"the axes {list(axes)} of {list(x.shape)} do not all have extent 1")
    return reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def _along(x: Proxy, axis: int, extent: int) -> tuple[Sequence[int], list[Index]]:
    """The shape of `x` with one extent changed, and a coordinate in that shape."""
    shape = with_extent(x.shape, axis, extent)
    return shape, indices_of(shape)


def slice_axis(
    x: Proxy, axis: int, start: int | None = None, stop: int | None = None, step: int = 1
) -> Proxy:
    """Python's `start:stop:step` along one axis."""
    if not step:
        raise ModelError("a slice's step cannot be 0")
    axis = resolve_axis(axis, x.rank)
    first = _slice_edge(start, x.shape[axis], step, at_end=step < 0)
    last = _slice_edge(stop, x.shape[axis], step, at_end=step > 0)
    shape, indices = _along(x, axis, steps_between(first, last, step))
    indices[axis] = indices[axis] * step + first
    return read(x, shape, indices)


def split(x: Proxy, axis: int, sizes: int | Sequence[int]) -> list[Proxy]:
    """Into pieces of these sizes, or so many equal ones."""
    sizes = [x.shape[axis] // sizes] * sizes if isinstance(sizes, int) else sizes
    return [slice_axis(x, axis, *edges) for edges in pairwise([0, *accumulate(sizes)])]


def _slice_edge(given: int | None, extent: int, step: int, at_end: bool) -> int:
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    if given is None:
        return high if at_end else low
    return max(given + extent, low) if given < 0 else min(given, high)


def steps_between(start: int, stop: int, step: int) -> int:
    """The length of Python's range, for run-time extents too."""
    span = stop - start if step > 0 else start - stop
    return (span - 1) // abs(step) + 1 if span > 0 else 0


def repeat(x: Proxy, axis: int, times: int, extent: int) -> Proxy:
    """`x[i // times]` along one axis, for `i` up to `extent`: the last run may be short."""
    axis = resolve_axis(axis, x.rank)
    if times < 1 or not same(x.shape[axis], -(-extent // times)):
        raise ModelError(f"{extent} elements in blocks of {times} are not {x.shape[axis]} blocks")
    shape, indices = _along(x, axis, extent)
    indices[axis] //= times
    return read(x, shape, indices)


def _cycle(x: Proxy, axis: int, start: int, extent: int) -> Proxy:
    """`x` over and over along one axis, with one copy beginning at `start`."""
    shape, indices = _along(x, axis, extent)
    indices[axis] -= start
    if not (identical(x.shape[axis], extent) and identical(start, 0)):
        indices[axis] %= max(x.shape[axis], 1)
    return read(x, shape, indices)


def tile(x: Proxy, repeats: Sequence[int]) -> Proxy:
    if len(repeats) != x.rank or any(count < 0 for count in repeats):
        raise ModelError(f"cannot tile {list(x.shape)} by {list(repeats)}")
    for axis, count in enumerate(repeats):
        x = _cycle(x, axis, 0, x.shape[axis] * count)
    return x


def concat(pieces: Sequence[Proxy], axis: int) -> Proxy:
    """A balanced tree of selects, whose every read stays within its piece."""
    first = of_one_type(*pieces)[0]
    axis = resolve_axis(axis, first.rank)
    outlines = [with_extent(piece.shape, axis, 0) for piece in pieces if piece.rank == first.rank]
    if len(outlines) < len(pieces) or not all(same_shape(outlines[0], each) for each in outlines):
        listed = ", ".join(str(list(piece.shape)) for piece in pieces)
        raise ModelError(f"cannot join {listed} along axis {axis}")
    filled = [piece for piece in pieces if piece.shape[axis]]
    starts = [0, *accumulate(piece.shape[axis] for piece in filled)]
    shape = with_extent(first.shape, axis, starts[-1])
    if 0 in shape:
        return empty(shape, first.dtype)
    if len(filled) > _MOST_JOINED:
        runs = (filled[at : at + _MOST_JOINED] for at in range(0, len(filled), _MOST_JOINED))
        return concat([concat(run, axis) for run in runs], axis)
    position = positions(shape, axis)

    def join(low: int, high: int) -> Proxy:
        if high - low == 1 and is_dynamic(*shape, *filled[low].shape):
            at = indices_of(shape)
            at[axis] = clamped(at[axis] - starts[low], filled[low].shape[axis])
            return read(filled[low], shape, at)
        if high - low == 1:
            return _cycle(filled[low], axis, starts[low], starts[-1])
        middle = (low + high) // 2
        return where(position < starts[middle], join(low, middle), join(middle, high))

    return join(0, len(filled))


def _run(x: Proxy, axis: int, count: int, first: int, step: int) -> Proxy:
    shape, at = _along(x, axis, count)
    at[axis] = at[axis] * step + first
    return read(x, shape, at)


def pad(
    x: Proxy, axis: int, before: int, after: int, mode: str = "constant", fill: Operand = 0
) -> Proxy:
    """The modes are NumPy's constant, edge, reflect and wrap. A negative amount crops."""
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise UnsupportedError(f"the padding mode {mode!r} is not supported")
    axis = resolve_axis(axis, x.rank)
    total = before + x.shape[axis] + after
    if total < 0:
        raise ModelError(f"cannot pad an extent of {x.shape[axis]} by {before} and {after}")
    if mode == "constant" and is_dynamic(before, after) and x.size:  # whatever their signs
        shape, at = _along(x, axis, total)
        position, at[axis] = positions(shape, axis), clamped(at[axis] - before, x.shape[axis])
        inside = (position >= before) & (position < before + x.shape[axis])
        return where(inside, read(x, shape, at), fill)
    x = slice_axis(x, axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
    before = min(max(before, 0), total)
    after = total - before - x.shape[axis]
    if not before and not after:
        return x
    # One copy of each end is mostly enough, and needs no remainder by a run-time extent.
    length, is_mirrored = x.shape[axis], int(mode == "reflect")
    if (
        mode in ("reflect", "wrap")
        and is_dynamic(length)
        and larger(before, after) + is_mirrored <= length
    ):
        ends = ((before, -1), (length - 2, -1)) if is_mirrored else ((length - before, 1), (0, 1))
        return concat([_run(x, axis, before, *ends[0]), x, _run(x, axis, after, *ends[1])], axis)
    if mode == "reflect":
        return _cycle(concat([x, slice_axis(x, axis, -2, 0, -1)], axis), axis, before, total)
    if mode == "wrap":
        return _cycle(x, axis, before, total)
    if mode == "edge":
        head, tail = slice_axis(x, axis, 0, 1), slice_axis(x, axis, -1)
    else:
        head = tail = of_one_type(x, fill)[1]
    head = broadcast_to(head, with_extent(x.shape, axis, before))
    return concat([head, x, broadcast_to(tail, with_extent(x.shape, axis, after))], axis)
