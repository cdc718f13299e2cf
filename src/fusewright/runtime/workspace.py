"""The memory that a loaded plan owns, and the arguments of its launches."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.index import Index
from fusewright.errors import InputError, KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Scalar
from fusewright.plan.arena import ALIGNMENT, Arena, plan_arena
from fusewright.plan.launches import Plan
from fusewright.runtime import host
from fusewright.runtime.constants import Block, Resident
from fusewright.runtime.device import CompiledPlan
from fusewright.schedule.frame import ZERO_DIVISOR

_WORDS = {DType.I32: "i4x", DType.U32: "I4x", DType.F32: "f4x"}
_WORDS |= {DType.I64: "q", DType.U64: "Q", DType.F64: "d"}
_UNFIT = struct.error, OverflowError, TypeError

CheckRoom = Callable[[Arena, Callable[[int], int]], None]


class Workspace:
    """`words` has 8 bytes for each buffer and each scalar, those that a run supplies first.

    It never moves. Variant i takes the words at `arguments[i]`, and `grids[i]` is the place of its
    number of blocks, if a run supplies that. With run-time extents, the arena is laid out for the
    largest buffers that have been met, and `layouts` counts how often.
    """

    def __init__(
        self,
        compiled: CompiledPlan,
        constants: Mapping[Buffer, Resident],
        zeroed: Callable[[int], Block],
        shared: Callable[[int], host.HostBlock],
        check_room: CheckRoom,
    ) -> None:
        """`shared` allocates what the host reaches too."""
        plan = self._plan = compiled.plan
        self._compiled, self._zeroed, self._check_room = compiled, zeroed, check_room
        self._constants, self.faults = constants, Faults(compiled, shared)
        own = {buffer: resident.block.address for buffer, resident in constants.items()}
        own |= self.faults.addresses
        self._counters = compiled.buffers(Role.COUNTER)
        own |= dict.fromkeys([*compiled.arena.offsets, *self._counters], 0)
        self.has_memory, self.layouts = bool(own), 0
        self.scratch: Block | None = None

        given = *plan.outputs, *plan.inputs
        order = *given, *plan.scalars, *own
        place = self._place = {each: n for n, each in enumerate(order)}
        used = {buffer for launch in plan.variants for buffer in launch.arguments}
        self.inputs = [(b, b.name if b in used else None) for b in plan.inputs]  # None if unread
        self.words = address_table([0] * (len(order) - len(own)) + [*own.values()])
        self.arguments = [[place[a] for a in (*e.arguments, *e.scalars)] for e in plan.variants]
        self.grids = [place[each.blocks] if each.blocks else None for each in plan.variants]
        layout = "Q" * len(given) + "".join(_WORDS[scalar.dtype] for scalar in plan.scalars)
        self._pack_into, self._bytes = struct.Struct(f"={layout}").pack_into, self.words.data

        written = [*plan.outputs, *compiled.arena.offsets, *self._counters]
        sizes = {Index.of(each.bytes) for each in written}
        self._room = {n: 0 for n, each in enumerate(plan.scalars) if each.extent in sizes}
        self._fitted: Sequence[Any] | None = None  # the latest scalars that were found to
        self._is_laid_out = False
        if not plan.has_extents:
            self._lay_out(compiled.arena, lambda count: count)

    def fits(self, scalars: Sequence[Any]) -> bool:
        """Whether a run needs no more memory."""
        if self._is_laid_out and (not self._room or scalars is self._fitted):
            return True
        if self._is_laid_out and all(scalars[n] <= room for n, room in self._room.items()):
            self._fitted = scalars
            return True
        return False

    def grow(self, scalars: Sequence[int]) -> None:
        room = {n: with_spare(scalars[n], old) for n, old in self._room.items()}
        size = self._compiled.bytes_in([room.get(n, each) for n, each in enumerate(scalars)])
        self.scratch, self._is_laid_out, self._room = None, False, dict.fromkeys(room, 0)
        self._lay_out(plan_arena(self._plan.launches, size), size)
        self._room = room

    def _lay_out(self, arena: Arena, size: Callable[[int], int]) -> None:
        self._check_room(arena, size)
        offsets, end = dict(arena.offsets), arena.bytes
        for counter in self._counters:
            offsets[counter] = end
            end += -(-size(counter.bytes) // ALIGNMENT) * ALIGNMENT
        if offsets:
            self.scratch = self._zeroed(end)
            for buffer, offset in offsets.items():
                self.words[self._place[buffer]] = self.scratch.address + offset
        self._is_laid_out, self.layouts = True, self.layouts + 1

    def pack(self, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        try:
            self._pack_into(self._bytes, 0, *addresses, *scalars)
        except _UNFIT:
            converted(self._plan, scalars)
            raise


def with_spare(size: int, room: int) -> int:
    """The room for a size. What grows does so by a quarter at least, so that it seldom has to."""
    return room if size <= room else max(size, room + room // 4)


def converted(plan: Plan, scalars: Sequence[Any]) -> dict[Scalar, Any]:
    """The value that each scalar has in its own type. Raises InputError if one does not fit."""
    values = {}
    for scalar, given in zip(plan.scalars, scalars, strict=True):
        word = struct.Struct(f"={_WORDS[scalar.dtype]}")
        try:
            (values[scalar],) = word.unpack(word.pack(given))
        except _UNFIT:
            name = next(e.kernel.name for e in plan.variants if scalar in (*e.scalars, e.blocks))
            problem = f"{given!r} is not {scalar.dtype}"
            raise InputError(f"argument `{scalar.name}` of {name}: {problem}") from None
    return values


def address_table(addresses: Iterable[int]) -> Array:
    return np.array(list(addresses), np.uintp)


_STRIDE = 16  # a GPU kernel's parameters are aligned to this
_MOST_NAMED = 12


class Faults:
    def __init__(self, compiled: CompiledPlan, allocate: Callable[[int], host.HostBlock]) -> None:
        buffers = compiled.buffers(Role.FAULT)
        self._launches = compiled.plan.variants
        self._block = (allocate if buffers else host.allocate)(len(buffers) * _STRIDE)
        self._words = self._block.array.view(np.uint32)[:: _STRIDE // 4]
        self._words.fill(0)
        self.flags = {b: self._words[place : place + 1] for place, b in enumerate(buffers)}
        self.addresses = {b: self._block.address + i * _STRIDE for i, b in enumerate(buffers)}

    @property
    def any_set(self) -> bool:
        return bool(self.flags and np.count_nonzero(self._words))

    def check(self, when: str = "") -> None:
        """Raises if a flag is set, and clears them all. No launch may be running."""
        if not self.any_set:
            return
        raised = {buffer: int(flag[0]) for buffer, flag in self.flags.items() if flag[0]}
        self._words.fill(0)
        # Later launches may only be passing on what the first one read in place of the element.
        launch = next(each for each in self._launches if raised.keys() & each.arguments)
        if launch.checked:
            raise KernelError(
                f"{launch.checked[raised[launch.arguments[-1]] - 1]} is out of bounds"
            )
        names = ", ".join(launch.origins[:_MOST_NAMED]) or f"kernel {launch.kernel.name}"
        more = len(launch.origins) - _MOST_NAMED
        others = f" and {more} more" if more > 0 else ""
        if all(each.name.endswith(ZERO_DIVISOR.name) for each in raised.keys() & launch.arguments):
            raise InputError(
                f"{when}an integer is divided by zero in {launch.origins[-1]}; "
                "no element of its divisor may be zero"
            )
        raise InputError(
            f"{when}an index is out of range in {names}{others}; "
            "an index must be below the size of the axis that it selects from"
        )
