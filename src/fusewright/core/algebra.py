"""The algebra of layouts, with CuTe's names and meanings.

A *tiler* is a layout, a number `n` that stands for `n:1`, or a tuple of tilers that applies mode by
mode, in which `None` leaves a mode alone. What is not defined raises, and never gives a wrong map.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol, Self, TypeAlias, TypeVar, overload

from fusewright.core.layout import Layout, Nested, make_layout
from fusewright.core.swizzle import Swizzle, SwizzledLayout
from fusewright.errors import KernelError

Tiler: TypeAlias = "Layout | int | tuple[Tiler | None, ...]"
_Leaf = tuple[int, int]  # an extent and a stride


class Arranged(Protocol):
    """A layout, or something that is seen through one: a swizzled layout or a tensor."""

    @property
    def shape(self) -> Nested: ...

    def rearranged(self, change: Callable[[Layout], Layout]) -> Self: ...


A = TypeVar("A", bound=Arranged)


def size(whole: Arranged | Nested) -> int:
    """The number of coordinates of a shape, a layout or a tensor."""
    return Layout(whole if isinstance(whole, int | tuple) else whole.shape).size


def cosize(layout: Layout | SwizzledLayout) -> int:
    """How many elements an array needs to be seen through the layout."""
    return layout.cosize


def coalesce(whole: A, profile: Nested = 1) -> A:
    """The same function of an index, in the fewest modes. A tuple `profile` keeps its modes."""
    return whole.rearranged(
        lambda layout: _by_mode(lambda mode, _: _from_leaves(_merged(mode.leaves)), layout, profile)
    )


@overload
def composition(outer: Swizzle, inner: Layout) -> SwizzledLayout: ...
@overload
def composition(outer: A, inner: Tiler) -> A: ...
def composition(outer: Swizzle | Arranged, inner: Tiler) -> Arranged:
    """`outer(inner(coordinate))`, on the coordinates of `inner`."""
    if not isinstance(outer, Swizzle):
        return outer.rearranged(lambda layout: _by_mode(_compose, layout, inner))
    if not isinstance(inner, Layout):
        raise KernelError(f"a swizzle is composed with a layout, not with {inner}")
    return SwizzledLayout(outer, inner)


def complement(layout: Layout, bound: int = 1) -> Layout:
    """The increasing offsets at which disjoint copies of a layout reach as far as `bound`."""
    gaps, span = [], 1
    for extent, stride in sorted(_moving(layout), key=lambda leaf: leaf[1]):
        if stride < span:
            raise KernelError(f"{layout} has no complement: its modes overlap or run backwards")
        gaps.append((stride // span, span))
        span = extent * stride
    return _from_leaves(_merged([*gaps, (-(-bound // span), span)]))


def right_inverse(layout: Layout) -> Layout:
    """The longest `r` for which `layout(r(i)) == i`."""
    found, reached = [], 1
    for stride, extent, place in _by_stride(layout):
        if stride == reached:
            found.append((extent, place))
            reached *= extent
    return _from_leaves(_merged(found))


def left_inverse(layout: Layout) -> Layout:
    """An `l` for which `l(layout(i)) == i`."""
    digits, (unit, least, weight) = [], (1, 1, 0)
    for stride, extent, place in _by_stride(layout):
        if stride < unit * least or stride % unit:
            raise KernelError(
                f"{layout} has no left inverse: each stride must be a multiple of the one below, "
                "and no two coordinates may share an offset"
            )
        digits.append((stride // unit, weight))
        unit, least, weight = stride, extent, place
    return _from_leaves(_merged([*digits, (least, weight)]))


def logical_divide(whole: A, tiler: Tiler) -> A:
    """Splits each tiled mode into `(tile, rest)`. The last tile may reach past the end."""
    return whole.rearranged(lambda layout: _by_mode(_divide, layout, tiler))


def zipped_divide(whole: A, tiler: Tiler) -> A:
    """`((tile modes), (rest modes))`."""
    return whole.rearranged(lambda layout: make_layout(*_tile_and_rest(layout, tiler)))


def tiled_divide(whole: A, tiler: Tiler) -> A:
    """`((tile modes), rest mode, ...)`."""

    def divide(layout: Layout) -> Layout:
        tile, rest = _tile_and_rest(layout, tiler)
        return make_layout(tile, *rest.modes)

    return whole.rearranged(divide)


def flat_divide(whole: A, tiler: Tiler) -> A:
    """`(tile mode, ..., rest mode, ...)`."""

    def divide(layout: Layout) -> Layout:
        tile, rest = _tile_and_rest(layout, tiler)
        return make_layout(*tile.modes, *rest.modes)

    return whole.rearranged(divide)


def logical_product(block: A, tiler: Tiler) -> A:
    """`(block, copies)`: the block, repeated as the tiler says."""
    return block.rearranged(
        lambda layout: _by_mode(lambda a, b: make_layout(a, _copies(a, b)), layout, tiler)
    )


def blocked_product(block: A, tiler: Layout) -> A:
    """Repeats a block mode by mode, with each copy's elements together."""
    return block.rearranged(
        lambda layout: make_layout(*(make_layout(a, b) for a, b in _with_copies(layout, tiler)))
    )


def raked_product(block: A, tiler: Layout) -> A:
    """Repeats a block mode by mode, with the copies' elements interleaved."""
    return block.rearranged(
        lambda layout: make_layout(*(make_layout(b, a) for a, b in _with_copies(layout, tiler)))
    )


def recast_layout(new_bits: int, old_bits: int, layout: Layout) -> Layout:
    """The same memory, counted in elements of another size. The contiguous mode changes length."""
    if min(new_bits, old_bits) < 1 or max(new_bits, old_bits) % min(new_bits, old_bits):
        raise KernelError(f"elements of {old_bits} bits do not make elements of {new_bits}")
    if new_bits == old_bits:
        return layout
    leaves, reached = list(layout.leaves), 1
    refusal = KernelError(f"{layout} is not made of contiguous runs of {new_bits} bits")
    # A mode of one element can have any stride, so it is the contiguous one only as a last resort.
    order = sorted(range(len(leaves)), key=lambda n: (leaves[n][0] == 1, leaves[n][1]))
    split, join = max(old_bits // new_bits, 1), max(new_bits // old_bits, 1)
    for n in order:
        extent, stride = leaves[n]
        if stride == reached < max(split, join):
            taken = min(extent, join // reached)
            if extent % taken or join % (reached * taken):
                raise refusal
            leaves[n], reached = (extent // taken * split, 1), reached * taken * split
        elif stride % join == 0 or extent == 1:
            leaves[n] = extent, stride * split // join
        else:
            raise refusal
    if reached < max(split, join):
        raise refusal
    return _with_leaves(layout, (Layout(*leaf) for leaf in leaves))


def _as_layout(tiler: Layout | int) -> Layout:
    layout = tiler if isinstance(tiler, Layout) else Layout(tiler)
    if not layout.size:
        raise KernelError(f"the tiler {layout} is empty")
    return layout


def _pairs(layout: Layout, tiler: tuple[Tiler | None, ...]) -> list[tuple[Layout, Tiler | None]]:
    spare = len(layout.modes) - len(tiler)
    if spare < 0:
        raise KernelError(f"a tiler of {len(tiler)} modes does not fit the shape {layout.shape}")
    return list(zip(layout.modes, (*tiler, *[None] * spare), strict=True))


def _by_mode(
    operation: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Tiler | None
) -> Layout:
    if tiler is None:
        return layout
    if isinstance(tiler, tuple):
        return make_layout(*(_by_mode(operation, *pair) for pair in _pairs(layout, tiler)))
    return operation(layout, _as_layout(tiler))


def _moving(layout: Layout) -> list[_Leaf]:
    return [(extent, stride) for extent, stride in layout.leaves if extent > 1 and stride]


def _by_stride(layout: Layout) -> list[tuple[int, int, int]]:
    """The stride, the extent and the place in an index of each leaf that is longer than 1."""
    both = zip(layout.leaves, Layout(layout.shape).leaves, strict=True)
    return sorted((stride, extent, place) for (extent, stride), (_, place) in both if extent > 1)


def _merged(leaves: Iterable[_Leaf]) -> list[_Leaf]:
    merged: list[_Leaf] = []
    for extent, stride in leaves:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = merged[-1][0] * extent, merged[-1][1]
        elif extent != 1:
            merged.append((extent, stride))
    return merged


def _from_leaves(leaves: list[_Leaf]) -> Layout:
    if len(leaves) > 1:
        return Layout(*zip(*leaves, strict=True))
    return Layout(*leaves[0]) if leaves else Layout(1, 0)


def _with_leaves(layout: Layout, replacements: Iterable[Layout]) -> Layout:
    remaining = iter(replacements)
    if isinstance(layout.shape, int):
        return next(remaining)
    return make_layout(*(_with_leaves(mode, remaining) for mode in layout.modes))


def _compose(outer: Layout, inner: Layout) -> Layout:
    """Each leaf of `inner` is spelled in the digits of `outer`, whose last digit has no end."""
    *digits, (_, last_stride) = _merged(outer.leaves) or outer.leaves[-1:] or [(1, 0)]
    reach = [0] * len(digits)
    refusal = f"{outer} cannot be composed with {inner}"

    def follow(count: int, step: int) -> Layout:
        if step < 0:
            raise KernelError(f"{refusal}: a stride of the second is negative")
        pieces = []
        for n, (extent, stride) in enumerate(digits):
            if step % extent == 0 or count == 1:
                step = -(-step // extent)
                continue
            taken = count if (count - 1) * step < extent else extent // step
            if taken < count and (extent % step or count % taken):
                raise KernelError(
                    f"{refusal}: {count} steps of {step} do not divide an extent of {extent}"
                )
            reach[n] += (taken - 1) * step
            if reach[n] >= extent:
                raise KernelError(f"{refusal}: its modes together overflow an extent of {extent}")
            pieces.append((taken, step * stride))
            count, step = count // taken, 1
        rest = [(count, step * last_stride)] if count != 1 or not pieces else []
        return _from_leaves(pieces + rest)

    return _with_leaves(inner, [follow(*leaf) for leaf in inner.leaves])


def _divide(layout: Layout, tile: Layout) -> Layout:
    rest = complement(tile, layout.size)
    # Even a single tile has a stride, so that a tile number past the end lies past the end.
    both = make_layout(tile, rest if rest.size > 1 else Layout(1, tile.size))
    if right_inverse(both).size < layout.size:
        raise KernelError(f"copies of the tile {tile} cannot cover {layout}: they leave gaps")
    return _compose(layout, both)


def _tile_and_rest(layout: Layout, tiler: Tiler | None) -> tuple[Layout, ...]:
    if tiler is None:
        return Layout(1, 0), layout
    if not isinstance(tiler, tuple):
        return _divide(layout, _as_layout(tiler)).modes
    halves = [_tile_and_rest(*pair) for pair in _pairs(layout, tiler)]
    tiles = (tile for tile, _ in halves[: len(tiler)])
    return make_layout(*tiles), make_layout(*(rest for _, rest in halves))


def _copies(block: Layout, tiler: Layout) -> Layout:
    return _compose(complement(block, block.size * tiler.cosize), tiler)


def _with_copies(block: Layout, tiler: Layout) -> list[tuple[Layout, Layout]]:
    rank = max(len(block.modes), len(tiler.modes))
    block, tiler = (
        make_layout(*each.modes, *[Layout(1, 0)] * (rank - len(each.modes)))
        for each in (block, _as_layout(tiler))
    )
    return list(zip(block.modes, _copies(block, tiler).modes, strict=True))
