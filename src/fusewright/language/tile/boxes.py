"""A kernel's tensor as TMA sees it."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.kernel import ir
from fusewright.language.copies import TileTransfer, tensor_map
from fusewright.language.memory import Array
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import current, error, expect
from fusewright.language.values import Value

_MOST_DIMENSIONS = 5


class TileSource:
    """Cuts a whole tensor argument into boxes, for `Signals.copy`.

    `box` and corners are in the tensor's own order. Along its contiguous dimension, a box is 128
    bytes long.
    """

    def __init__(self, tensor: Tensor, box: Sequence[int]) -> None:
        trace, view = current(), expect(tensor, Tensor).view
        if not trace.chip.bulk_copy:
            raise error(f"{trace.chip.name} has no bulk copies")
        if not tensor.is_global or view.root != view.layout or view.limits:
            raise error("a tile source is a whole tensor argument, with fixed extents")
        leaves, memory = view.layout.leaves, tensor.place.array.memory
        if len(box) != len(leaves) or len(box) > _MOST_DIMENSIONS or min(box) < 1:
            raise error(f"a box of {tuple(box)} does not fit {tensor}, or has over five extents")
        # TMA counts innermost first. An extent of one may have any stride.
        self._order = sorted(range(len(box)), key=lambda n: (leaves[n][0] == 1, leaves[n][1]))
        extents, strides = zip(*(leaves[n] for n in self._order), strict=True)
        unit = ir.SWIZZLE_UNIT // tensor.dtype.bytes
        self._source = tensor_map(
            memory.name,
            memory.dtype,
            memory.size,
            ir.Access.READ,
            extents=extents,
            strides=[s if n > 1 else unit for n, s in zip(extents, strides, strict=True)],
            box=[box[n] for n in self._order],
        )

    def transfer(self, corner: Sequence[Value | int], into: Tensor | Array) -> TileTransfer:
        """The box at `corner`, to swizzled shared memory from the first element of `into`."""
        if len(corner) != len(self._order):
            raise error(f"this corner has {len(self._order)} coordinates, not {len(corner)}")
        ordered = [corner[n] for n in self._order]
        if isinstance(into, Array):
            return TileTransfer(into, 0, self._source, ordered)
        place = expect(into, Tensor).place
        return TileTransfer(
            place.array, place.address(place.view.offset.start), self._source, ordered
        )
