"""The memory that a loaded plan owns, and the arguments of its launches."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Scalar
from fusewright.plan.arena import ALIGNMENT
from fusewright.plan.launches import Plan
from fusewright.runtime.constants import Block, Resident
from fusewright.runtime.device import CompiledPlan

_WORDS = {DType.I32: "i4x", DType.U32: "I4x", DType.F32: "f4x"}
_WORDS |= {DType.I64: "q", DType.U64: "Q", DType.F64: "d"}
_UNFIT = struct.error, OverflowError, TypeError


class Workspace:
    """`words` has 8 bytes for each buffer and each scalar, those that a run supplies first.

    It never moves. Launch i takes the words at `arguments[i]`, and `grids[i]` is the place of its
    number of blocks, if a run supplies that.
    """

    def __init__(
        self,
        compiled: CompiledPlan,
        constants: Mapping[Buffer, Resident],
        others: Mapping[Buffer, int],
        zeroed: Callable[[int], Block],
    ) -> None:
        """`others` has the addresses of the fault flags and of the extents."""
        plan = self._plan = compiled.plan
        offsets, size = dict(compiled.arena.offsets), compiled.arena.bytes
        for counter in compiled.buffers(Role.COUNTER):
            offsets[counter] = size
            size += -(-counter.bytes // ALIGNMENT) * ALIGNMENT
        own = {buffer: resident.block.address for buffer, resident in constants.items()}
        own |= others
        if offsets:
            self._scratch = zeroed(size)
            own |= {buffer: self._scratch.address + offset for buffer, offset in offsets.items()}
        self._constants, self.has_memory = constants, bool(own)
        given = *plan.inputs, *plan.outputs
        order = *given, *plan.scalars, *own
        place = {each: n for n, each in enumerate(order)}
        self.words = address_table([0] * (len(order) - len(own)) + [*own.values()])
        self.arguments = [[place[a] for a in (*e.arguments, *e.scalars)] for e in plan.launches]
        self.grids = [place[each.blocks] if each.blocks else None for each in plan.launches]
        layout = "Q" * len(given) + "".join(_WORDS[scalar.dtype] for scalar in plan.scalars)
        self._pack_into, self._bytes = struct.Struct(f"={layout}").pack_into, self.words.data
        self._count = len(plan.scalars)

    def pack(self, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        try:
            self._pack_into(self._bytes, 0, *addresses, *scalars[: self._count])
        except _UNFIT:
            converted(self._plan, scalars)
            raise


def converted(plan: Plan, scalars: Sequence[Any]) -> dict[Scalar, Any]:
    """The value that each scalar has in its own type. Raises InputError if one does not fit."""
    values = {}
    for scalar, given in zip(plan.scalars, scalars, strict=False):
        word = struct.Struct(f"={_WORDS[scalar.dtype]}")
        try:
            (values[scalar],) = word.unpack(word.pack(given))
        except _UNFIT:
            name = next(e.kernel.name for e in plan.launches if scalar in (*e.scalars, e.blocks))
            problem = f"{given!r} is not {scalar.dtype}"
            raise InputError(f"argument `{scalar.name}` of {name}: {problem}") from None
    return values


def address_table(addresses: Iterable[int]) -> Array:
    return np.array(list(addresses), np.uintp)
