"""What the simulator works out about a kernel once, before running it."""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

from fusewright.kernel import ir
from fusewright.kernel.arguments import written
from fusewright.kernel.uses import uses_in


class KernelSurvey:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.granules: dict[ir.Memory, int] = {}  # elements that every access moves together
        self.changed = written(kernel)
        self.dying: dict[ir.Statement, list[ir.Ssa]] = {}  # after their last use
        for memory, _, run, alignment in uses_in(kernel.body):
            # No cell straddles the edge of a tensor map.
            edge = memory.extents[0] if isinstance(memory, ir.TensorMapped) else 0
            edge = 1 if edge and 0 in dict(getattr(memory, "live", ())) else edge
            self.granules[memory] = math.gcd(self.granules.get(memory, 0), run, alignment, edge)
        statements = list(ir.walk(kernel.body))
        self.wait = next((s for s in statements if isinstance(s, ir.GridDependencyWait)), None)
        # Whether anything but block and warp barriers orders a block's threads.
        self.has_clocks = any(
            isinstance(each, ir.Roles | ir.NamedBarrier | ir.ArriveMbarrier) for each in statements
        ) or any(isinstance(each, ir.Mbarriers) and each.arrivals > 1 for each in kernel.shared)
        _, self.live_bytes = self._find_lifetimes(kernel.body)
        variables = {each.variable for each in statements if isinstance(each, ir.Set)}
        self.live_bytes += sum(map(_bytes, variables))

    def _find_lifetimes(self, body: ir.Body) -> tuple[set[ir.Ssa], int]:
        """The outer values that a body uses, and the most bytes of its own that live at once."""
        own = {each.result for each in body if isinstance(each, ir.Producer)}
        used: set[ir.Ssa] = set()
        live = peak = 0
        for statement in reversed(body):
            touched, nested_peak = set(ir.held_in(statement, ir.Ssa)), 0
            for nested in ir.bodies(statement):
                outer, nested_bytes = self._find_lifetimes(nested)
                touched |= outer
                nested_peak = max(nested_peak, nested_bytes)
            if dying := [value for value in touched if value in own and value not in used]:
                self.dying[statement] = dying
                live += sum(map(_bytes, dying))
            used |= touched
            peak = max(peak, live + nested_peak)
            if isinstance(statement, ir.Producer):
                live -= _bytes(statement.result)
        return used - own, peak


_surveys: WeakKeyDictionary[ir.Kernel, KernelSurvey] = WeakKeyDictionary()


def survey(kernel: ir.Kernel) -> KernelSurvey:
    if kernel not in _surveys:
        _surveys[kernel] = KernelSurvey(kernel)
    return _surveys[kernel]


def _bytes(value: ir.Ssa | ir.Register) -> int:
    return value.type.width * value.type.dtype.bytes
