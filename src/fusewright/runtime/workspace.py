"""The memory that a loaded plan owns, and where the caller's buffers go in its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Buffer, Role
from fusewright.plan.arena import ALIGNMENT
from fusewright.runtime.constants import Block, Resident
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.faults import Faults


class Workspace:
    """`arguments[i]` holds the addresses that launch i is given, and never moves."""

    def __init__(
        self,
        compiled: CompiledPlan,
        constants: Mapping[Buffer, Resident],
        faults: Faults,
        zeroed: Callable[[int], Block],
    ) -> None:
        launches = compiled.plan.launches
        offsets, size = dict(compiled.arena.offsets), compiled.arena.bytes
        for counter in compiled.buffers(Role.COUNTER):
            offsets[counter] = size
            size += -(-counter.bytes // ALIGNMENT) * ALIGNMENT
        self._constants, self._scratch = constants, zeroed(size)
        own = {buffer: self._scratch.address + offset for buffer, offset in offsets.items()}
        own |= {buffer: resident.block.address for buffer, resident in constants.items()}
        own |= faults.addresses
        self.arguments = [address_table(own.get(b, 0) for b in each.arguments) for each in launches]
        self._uses: dict[Buffer, list[tuple[int, int]]] = {}
        for place, launch in enumerate(launches):
            for position, buffer in enumerate(launch.arguments):
                if buffer not in own:
                    self._uses.setdefault(buffer, []).append((place, position))
        self._bound: dict[Buffer, int] = {}
        self.inputs = [buffer for buffer in compiled.plan.inputs if buffer in self._uses]

    def launches_with(self, buffer: Buffer) -> set[int]:
        return {place for place, _ in self._uses.get(buffer, ())}

    def bind(self, buffer: Buffer, address: int) -> None:
        """Points every use of an input or an output at `address`."""
        if self._bound.get(buffer) != address:
            for place, position in self._uses.get(buffer, ()):
                self.arguments[place][position] = address
            self._bound[buffer] = address


def address_table(addresses: Iterable[int]) -> Array:
    return np.array(list(addresses), np.uintp)
