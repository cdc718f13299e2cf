"""Refuses what a device has no memory for, before any of it is allocated.

A host lends memory that it does not have, and kills the process that then uses it.
"""

from __future__ import annotations

from fusewright.errors import DeviceError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.runtime.device import CompiledPlan


def check_room(compiled: CompiledPlan, device: str, free_bytes: int) -> None:
    """Counts what a run writes. Inputs and weights may be on the device already."""
    plan = compiled.plan
    needed = compiled.arena.bytes + sum(output.bytes for output in plan.outputs)
    if needed <= free_bytes:
        return
    largest = max([*plan.outputs, *compiled.arena.offsets], key=lambda buffer: buffer.bytes)
    raise DeviceError(
        f"a run needs {needed:,} bytes of memory, but {device} has {free_bytes:,} free: "
        f"{_named(largest, compiled)} is {largest.dtype}{list(largest.shape)}; "
        "use smaller shapes, or a device with more memory"
    )


def _named(buffer: Buffer, compiled: CompiledPlan) -> str:
    if buffer.role is Role.OUTPUT:
        return f"the output {buffer.name!r}"
    writer = next(each for each in compiled.plan.launches if buffer in each.arguments)
    return f"a result of node {writer.origins[-1]!r}" if writer.origins else "a temporary"
