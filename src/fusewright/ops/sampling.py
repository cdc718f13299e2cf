"""Reading images at coordinates that are data: grids, and deformable convolution."""

import math
from collections.abc import Sequence
from enum import Enum

from fusewright.core.dtypes import DType
from fusewright.core.extents import identical, larger
from fusewright.core.index import unflatten
from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.resampling import LINEAR, Filter, clamped, neighbours
from fusewright.ops.windows import Window


class Outside(Enum):
    """What lies beyond an image's edge."""

    ZEROS = "zeros"
    BORDER = "border"
    REFLECTION = "reflection"


def _reflected(at: Proxy, extent: int, align_corners: bool) -> Proxy:
    """The mirrors stand in the middle of the outer elements, or else at their far sides."""
    low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
    if identical(span, 0):
        return at * 0
    turn = b.apply(Op.REM, abs(at - low), larger(2 * span, 1))  # one element is read wherever
    return b.where(turn > span, 2 * span - turn, turn) + low


def sample(
    x: Proxy,
    coordinates: Sequence[Proxy],
    filter_: Filter | None,
    outside: Outside = Outside.ZEROS,
    align_corners: bool = False,
) -> Proxy:
    """[batch, channels, *points], from each spatial axis's coordinates, [batch, *points].

    No filter means the nearest element, or the even one of two. Otherwise `x` must be floats.
    """
    batch, *points = coordinates[0].shape
    width = 2 * filter_.radius if filter_ else 1
    shape = (batch, x.shape[1], *points, *[width] * len(coordinates))
    first_tap = 2 + len(points)
    chosen, masks, factors = [], [], []
    for axis, (at, extent) in enumerate(zip(coordinates, x.shape[2:], strict=True)):
        along = [0, *range(2, first_tap), first_tap + axis]
        if width == 2 and outside is Outside.REFLECTION:  # the others reflect each tap
            at = _reflected(at, extent, align_corners)
        if outside is not Outside.REFLECTION:  # further out nothing changes, and inf has no taps
            at = b.clip(at, -width, extent - 1 + width)
        if filter_:
            places, weights = neighbours(at, filter_)
            factors.append(b.arrange(weights.cast(x.dtype), shape, along))
        else:
            places = b.unsqueeze(b.apply(Op.ROUND, at), -1)
        if outside is Outside.ZEROS:
            masks.append(b.arrange((places >= 0) & (places < extent), shape, along))
        elif outside is Outside.REFLECTION and width != 2:
            places = _reflected(places, extent, align_corners)
        chosen.append(b.arrange(clamped(places, extent), shape, along))
    values = b.read(x, shape, [*b.indices_of(shape)[:2], *chosen])
    for mask in masks:
        values = b.where(mask, values, 0)
    if not filter_:
        return b.reshape(values, shape[:first_tap])
    return b.reduce(
        Op.ADD, values * math.prod(factors[1:], start=factors[0]), range(first_tap, len(shape))
    )


def grid_sample(
    x: Proxy, grid: Proxy, filter_: Filter | None, outside: Outside, align_corners: bool
) -> Proxy:
    """The grid's last axis holds coordinates from -1 to 1, the innermost axis's first."""
    rank = x.rank - 2
    fits = rank > 0 and grid.rank == x.rank and grid.shape[-1] == rank
    if not (fits and grid.shape[0] == x.shape[0] and grid.dtype.is_float):
        raise ModelError(f"the grid {grid} does not fit {x}")
    if filter_ and x.dtype is DType.BOOL:
        raise ModelError("bool cannot be interpolated; use the nearest element")
    coordinates = []
    for axis, extent in enumerate(x.shape[2:]):
        at = b.gather(grid, b.constant(rank - 1 - axis), -1).widened() + 1
        coordinates.append(at / 2 * (extent - 1) if align_corners else (at * extent - 1) / 2)
    values = x
    if filter_:
        values = x.widened() if x.dtype.is_float else x.cast(DType.F64)
    return sample(values, coordinates, filter_, outside, align_corners).cast(x.dtype)


def convolve_deformed(
    x: Proxy,
    weights: Proxy,
    offsets: Proxy,
    mask: Proxy | None,
    windows: Sequence[Window],
    groups: int,
    offset_groups: int,
) -> Proxy:
    """A convolution whose every tap is moved by its own offset, and scaled by its own mask."""
    batch, channels, *space = x.shape
    filters, kernel, counts = weights.shape[0], weights.shape[2:], [w.count for w in windows]
    if groups < 1 or filters % groups or weights.shape[1] * groups != channels:
        raise ModelError(f"the weights {weights} do not fit {x} in {groups} groups")
    if offset_groups < 1 or channels % offset_groups:
        raise ModelError(f"the channels of {x} do not form {offset_groups} offset groups")
    taps, rank = math.prod(kernel), len(space)
    for name, given, each in (("offsets", offsets, rank), ("mask", mask, 1)):
        wanted = (batch, offset_groups * taps * each, *counts)
        if given is not None and given.shape != wanted:
            raise ModelError(f"the {name} must have shape {list(wanted)}, not {given}")
    shape = (batch * offset_groups, taps, *counts)
    offsets = b.reshape(offsets, (*shape[:2], rank, *counts)).widened()
    _, tap, *results = b.indices_of(shape)
    coordinates = [
        b.iota(shape, result * window.stride + step * window.dilation - window.before).cast(
            offsets.dtype
        )
        + b.gather(offsets, b.constant(axis), 2)
        for axis, (window, result, step) in enumerate(
            zip(windows, results, unflatten(tap, kernel), strict=True)
        )
    ]
    images = b.reshape(x, (shape[0], channels // offset_groups, *space)).widened()
    columns = sample(images, coordinates, LINEAR)
    if mask is not None:
        columns *= b.reshape(mask, (shape[0], 1, *shape[1:])).widened()
    depth = weights.shape[1] * taps
    columns = b.reshape(columns.cast(x.dtype), (batch, groups, depth, math.prod(counts)))
    product = b.matmul(b.reshape(weights, (groups, filters // groups, depth)), columns)
    return b.reshape(product, (batch, filters, *counts))
