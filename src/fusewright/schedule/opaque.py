"""Binds a user's own kernel to a plan's buffers."""

from __future__ import annotations

from fusewright.dtypes import DType
from fusewright.errors import KernelError
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.opaque import OpaqueGroup
from fusewright.kernel.arguments import Traced
from fusewright.schedule.plan import Launch


def opaque_launch(group: OpaqueGroup, traced: Traced) -> Launch:
    buffers, kernel = (*group.inputs, *group.results), traced.kernel
    places = group.routine.places
    for tensor, place in enumerate(places):
        if traced.writes(tensor) and place < len(group.inputs):
            raise KernelError(
                f"node {group.origins[0]!r}: {kernel.name} writes to "
                f"`{kernel.parameters[tensor].name}`, which is an input of the operator"
            )
    arguments = [buffers[places[source]] for source in traced.sources]
    traffic = sum(buffer.bytes for buffer in set(arguments))
    if len(arguments) < len(kernel.parameters):
        arguments.append(Buffer(f"{group.results[0]}.fault", Role.FAULT, DType.U32, (1,)))
    return Launch(kernel, tuple(arguments), group.origins, traffic)
