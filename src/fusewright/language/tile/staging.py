"""The layout of a staged tile, and the boxes in which the copy engine brings it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout, make_layout
from fusewright.core.swizzle import Swizzle, SwizzledLayout
from fusewright.kernel import ir
from fusewright.kernel.ir import SWIZZLE_ROW, SWIZZLE_ROWS, SWIZZLE_UNIT
from fusewright.language.copies import TileTransfer
from fusewright.language.indices import to_value
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tile.tiled_copy import contiguous_mode, extents
from fusewright.language.tracer import current

_LONGEST_BOX, _MOST_DIMENSIONS = 256, 5


def standard_swizzle(dtype: DType) -> Swizzle:
    """The one that the copy engine writes and group products read."""
    bits = SWIZZLE_ROWS.bit_length() - 1
    return Swizzle(bits, (SWIZZLE_UNIT // dtype.bytes).bit_length() - 1, bits)


def staged_layout(dtype: DType, shape: tuple[int, ...], fast: int, slots: int) -> SwizzledLayout:
    """`(rows, columns, slot)`, contiguous along mode `fast`. Long lines are cut into panels."""
    row, length, lines = SWIZZLE_ROW // dtype.bytes, shape[fast], shape[1 - fast]
    pitch, period = length if length % row else row, row * SWIZZLE_ROWS
    panels, panel = length // pitch, -(-lines * pitch // period) * period
    along = Layout((pitch, panels), (1, panel)) if panels > 1 else Layout(length, 1)
    modes = (Layout(lines, pitch), along) if fast else (along, Layout(lines, pitch))
    return SwizzledLayout(
        standard_swizzle(dtype), make_layout(*modes, Layout(slots, panels * panel))
    )


@dataclass(frozen=True)
class Boxes:
    """A tile as the copy engine sees it. `order` lists its root's modes, innermost first."""

    order: tuple[int, ...]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    def declare(self, tile: Tensor) -> ir.TensorMapped:
        memory = tile.place.array.memory
        assert isinstance(memory, ir.Parameter)
        fields = memory.name, memory.dtype, memory.size, memory.access
        source = ir.TensorMapped(*fields, self.extents, self.strides, self.box)
        current().parameters.append(source)
        return source

    def transfers(
        self, source: ir.TensorMapped, tile: Tensor, to: Tensor
    ) -> Iterator[TileTransfer]:
        fast, sizes = contiguous_mode(tile), extents(tile)
        starts = [tile.view.axes[mode].position.start for mode in self.order]
        for along in range(0, sizes[fast], self.box[0]):
            for line in range(0, sizes[1 - fast], self.box[1]):
                corner = starts[0] + along, starts[1] + line, *starts[2:]
                within = to.layout(line, along) if fast else to.layout(along, line)
                offset = to_value(to.view.offset.start + within)
                yield TileTransfer(to.place.array, offset, source, list(map(to_value, corner)))


def find_boxes(tile: Tensor) -> Boxes | str:
    """How the copy engine can bring a tile, or why it cannot."""
    chip, view, root = current().chip, tile.view, tile.view.root
    if not chip.bulk_copy:
        return f"{chip.name} has no copy engine"
    if root is None or view.limits or len(root.leaves) != len(root.modes):
        return "it is not a plain box of a tensor with flat modes"
    fast, sizes = contiguous_mode(tile), extents(tile)
    order = [_axis_along(tile, mode) for mode in (fast, 1 - fast)]
    if None in order or order[0] == order[1] or len(root.modes) > _MOST_DIMENSIONS:
        return "its modes do not step along two of at most five modes of its tensor"
    others = sorted(set(range(len(root.modes))) - set(order), key=lambda n: root.leaves[n][1])
    axes = [n for n in (*order, *others) if n is not None]
    row, unit = SWIZZLE_ROW // tile.dtype.bytes, SWIZZLE_UNIT // tile.dtype.bytes
    lengths = tuple(root.leaves[n][0] for n in axes)
    strides = (root.leaves[axes[0]][1], *(_stride(*root.leaves[n], unit) for n in axes[1:]))
    if strides[0] != 1 or any(stride <= 0 or stride % unit for stride in strides[1:]):
        return f"its tensor's strides are not 1 and multiples of {SWIZZLE_UNIT} bytes"
    if sizes[fast] % row or view.axes[axes[0]].position.start.alignment % unit or not root.size:
        return f"its lines are not aligned multiples of {SWIZZLE_ROW} bytes"
    lines = sizes[1 - fast]
    heights = (n for n in range(_LONGEST_BOX, 0, -SWIZZLE_ROWS) if lines % n == 0)
    height = lines if lines <= _LONGEST_BOX else next(heights, None)
    if height is None:
        return f"it has over {_LONGEST_BOX} lines, which are not a multiple of {SWIZZLE_ROWS}"
    return Boxes(tuple(axes), lengths, strides, (row, height, *[1] * (len(axes) - 2)))


def _stride(extent: int, stride: int, unit: int) -> int:
    """No step is taken along a mode of one element, so any stride will do."""
    return unit if extent == 1 else stride


def _axis_along(tile: Tensor, mode: int) -> int | None:
    """The mode of its root along which a tile's mode takes single steps."""
    steps = [axis.position.layout.modes[mode] for axis in tile.view.axes]
    moving = [n for n, each in enumerate(steps) if each.cosize > 1]
    if len(moving) == 1 and steps[moving[0]] == Layout(steps[moving[0]].shape):
        return moving[0]
    return None
