"""Hints, which change how fast a kernel is and never what it computes."""

from __future__ import annotations

from enum import Enum
from typing import Any

from fusewright.kernel import ir
from fusewright.kernel.invariants import hoisted
from fusewright.kernel.ir import CacheLevel, Crossing
from fusewright.language.memory import Array
from fusewright.language.roles import LEAST_REGISTERS
from fusewright.language.tile.tensor import Tensor, locate
from fusewright.language.tracer import current, error, expect
from fusewright.target.chip import Family


class Occupancy(Enum):
    BLOCKS = "blocks"  # that should fit one SM or CU at a time
    WAVES_PER_EU = "waves per execution unit"  # or warps for each of an SM's schedulers
    REGISTERS = "registers"  # the most for one thread


def occupancy(kind: Occupancy, count: int) -> None:
    """Makes the compiler keep to few enough registers. A CPU has no use for it."""
    trace = current()
    chip, warps = trace.chip, trace.threads // trace.chip.lanes
    expect(kind, Occupancy)
    expect(count, int)
    if chip.family is Family.CPU:
        return
    resident = chip.resident_warps
    least, most = {
        Occupancy.BLOCKS: (1, resident // warps),
        Occupancy.WAVES_PER_EU: (1, resident // warps * warps // chip.execution_units),
        Occupancy.REGISTERS: (
            LEAST_REGISTERS,
            min(chip.thread_registers, chip.registers // trace.threads),
        ),
    }[kind]
    if not least <= count <= most:
        raise error(
            f"with {trace.threads} threads in a block, {chip.name} allows {least} to {most} "
            f"{kind.value}, not {count}"
        )
    if kind is Occupancy.REGISTERS:
        trace.most_registers = count
    elif kind is Occupancy.BLOCKS:
        trace.resident_blocks = count
    else:
        trace.resident_blocks = -(-count * chip.execution_units // warps)


def prefetch(target: Tensor | Array, index: Any, level: CacheLevel = CacheLevel.L2) -> None:
    """Starts to bring an element's line of global memory into a cache. It need not exist."""
    array, offset = locate(target, index)
    array.prefetch(offset, level)


def hoist_from_loop() -> None:
    """Moves what all its trips repeat, such as look-ups, before the loop that has just ended.

    That loop has a trip at least, and nothing changes what it loads from global memory.
    """
    trace = current()
    trace.statements += hoisted(expect(trace.statements.pop(), ir.For))


def scheduling_barrier(crossing: Crossing = Crossing.NOTHING) -> None:
    """The compiler moves no instruction past this point, but those of `crossing`."""
    current().add(ir.SchedulingBarrier, expect(crossing, Crossing))
