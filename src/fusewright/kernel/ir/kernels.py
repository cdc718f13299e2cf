"""A whole kernel, and the values that its statements hold."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from fusewright.kernel.ir.copies import RangeTransfer, TmaTransfer
from fusewright.kernel.ir.memory import SWIZZLE_ROW, SWIZZLE_ROWS, Parameter, Shared
from fusewright.kernel.ir.values import Body, Scalar, Statement
from fusewright.kernel.ir.warps import MatrixDescriptor, Wgmma


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str  # a C identifier
    parameters: tuple[Parameter, ...]
    shared: tuple[Shared, ...]
    body: Body
    blocks: int  # a launch may have fewer
    threads: int
    lanes: int
    resident_blocks: int = 1  # how many should fit one SM or CU at a time, which caps registers
    scalars: tuple[Scalar, ...] = ()  # passed after the parameters, each aligned to its size
    most_registers: int = 0  # a cap for each thread, or 0 for none
    overlays: tuple[int, ...] = ()  # where `shared` starts again: one such run is in use at a time

    @property
    def shared_offsets(self) -> dict[Shared, int]:
        """Where each shared array starts in the block's memory, in bytes."""
        offsets = {}
        for first, last in itertools.pairwise((0, *self.overlays, len(self.shared))):
            end = 0
            for array in sorted(self.shared[first:last], key=lambda each: not each.swizzled):
                offsets[array] = end
                end += _footprint(array)
        return offsets

    @property
    def shared_bytes(self) -> int:
        ends = (offset + _footprint(array) for array, offset in self.shared_offsets.items())
        return max(ends, default=0)


def _footprint(array: Shared) -> int:
    unit = SWIZZLE_ROW * SWIZZLE_ROWS if array.swizzled else 128
    return -(-array.size * array.dtype.bytes // unit) * unit


Part = RangeTransfer | TmaTransfer | Wgmma | MatrixDescriptor
_Held = TypeVar("_Held")


def held_in(holder: Statement | Part, kind: type[_Held]) -> Iterator[_Held]:
    """The values, say, that it uses or defines, apart from in its bodies."""
    for held in vars(holder).values():
        for part in held if isinstance(held, tuple) else (held,):
            if isinstance(part, kind):
                yield part
            elif isinstance(part, Part):
                yield from held_in(part, kind)
