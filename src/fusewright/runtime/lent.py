"""Plans that run on memory which another library lends, inputs and outputs alike."""

from __future__ import annotations

from typing import Protocol

from fusewright.core.dtypes import Array
from fusewright.fusion.buffer import Buffer
from fusewright.graph.nodes import LIVE_EXTENTS
from fusewright.plan.launches import Plan


class LentPlan(Protocol):
    def run_at(self, addresses: list[int], extents: Array | None, stream: int) -> None:
        """Runs with `lent_buffers` at these addresses, which the caller has checked.

        `extents` is what LIVE_EXTENTS holds, and must not be changed afterwards. A GPU queues the
        run on the stream with this handle, and does not wait.
        """


def lent_buffers(plan: Plan) -> list[Buffer]:
    return [buffer for buffer in (*plan.inputs, *plan.outputs) if buffer.name != LIVE_EXTENTS]


def extents_buffer(plan: Plan) -> Buffer:
    return next(buffer for buffer in plan.inputs if buffer.name == LIVE_EXTENTS)
