"""Feeds matrix instructions from shared memory, where a tile's layout allows more than loads."""

from __future__ import annotations

from fusewright.core.index import Axis, Index
from fusewright.kernel.ir import SWIZZLE_ROW, SWIZZLE_ROWS, SWIZZLE_UNIT
from fusewright.language.indices import thread_axis, to_value
from fusewright.language.matrices import SharedOperand, load_matrices
from fusewright.language.tile.staging import standard_swizzle
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import current
from fusewright.language.values import Value, join

_ROWS, _QUAD, _REGISTER_BYTES = 8, 4, 4  # of a matrix load: each quad of lanes gets a row


def load_together(part: Tensor) -> Value:
    """`part.load()` by a whole warp, which uses matrix loads if its lanes' parts make matrices."""
    place, chip = part.place, current().chip
    run, unit = _REGISTER_BYTES // part.dtype.bytes, SWIZZLE_UNIT // part.dtype.bytes
    suits = chip.matrix_loads and part.is_shared and run and part.size % run == 0
    if not suits or part.view.bounds or (part.swizzle and 1 << part.swizzle.base < unit):
        return part.load()
    steps, thread = part.view.offset.steps, thread_axis().index
    firsts = steps[::run]
    gap = steps[1] - steps[0] if run > 1 else 1
    is_regular = steps == [first + n * gap for first in firsts for n in range(run)]

    def start(warp: Index, row: Index | int, place_in_row: Index | int) -> Index:
        other = warp * chip.lanes + row * _QUAD + place_in_row
        return part.view.offset.start.substitute({thread_axis(): other})

    warp = Axis.of("warp", current().threads // chip.lanes).index
    row, column = Axis.of("row", _ROWS).index, Axis.of("column", _QUAD).index
    line, whole = thread % _ROWS, start(warp, row, column)
    if transposed := gap != 1:
        fits = run == 2 and whole is start(warp, 0, column) + row
        address = start(thread // chip.lanes, 0, line // 2) + line % 2 * gap
    else:
        fits = whole is start(warp, row, 0) + column * run
        address = start(thread // chip.lanes, line, 0)
    if not (is_regular and fits) or any(n % unit for n in (address.alignment, *firsts)):
        return part.load()

    loaded, matrix = [], thread // _ROWS
    while firsts:
        a, *more = firsts[:4]
        if len(more) == 3 and more[2] - more[1] == more[0] - a:
            count, moved = 4, matrix % 2 * (more[0] - a) + matrix // 2 % 2 * (more[1] - a)
        else:
            count, moved = (2, matrix % 2 * (more[0] - a)) if more else (1, Index.of(0))
        at = place.address(address + moved + a)
        loaded.append(load_matrices(place.array, at, count, transposed=transposed))
        firsts = firsts[count:]
    return join(loaded)


def shared_operand(
    tile: Tensor, first: Index, start: int, depth: int, *, transposes: bool
) -> SharedOperand | None:
    """`tile[first:, start:start + depth]` for a group product, if it can read that."""
    if not tile.is_shared or tile.swizzle != standard_swizzle(tile.dtype) or tile.view.bounds:
        return None
    row, (outer, along) = SWIZZLE_ROW // tile.dtype.bytes, tile.layout.modes
    offset = tile.view.offset.start + outer(first) + along(start)
    period, array = row * SWIZZLE_ROWS, tile.place.array
    if (offset - offset.constant).alignment % period:
        return None
    within, steps = (
        offset.constant % period,
        [along(start + k) - along(start) for k in range(depth)],
    )
    lies = [outer(n) for n in range(outer.size)]
    if steps == list(range(depth)) and lies == list(range(0, outer.size * row, row)):
        fits = within % depth == 0 and within < row
        return SharedOperand(array, to_value(offset)) if fits else None
    panel = lies[row] if outer.size > row else period
    is_transposed = steps == list(range(0, depth * row, row)) and all(
        at == n // row * panel + n % row for n, at in enumerate(lies)
    )
    if transposes and is_transposed and not within and panel % period == 0:
        return SharedOperand(array, to_value(offset), True, panel)
    return None
