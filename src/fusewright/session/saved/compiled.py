"""The compiled part of a file: plans and their machine code, for the build that wrote them."""

from __future__ import annotations

import copy
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.core import extents, index
from fusewright.core.dtypes import Array, DType
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op
from fusewright.frontend.inputs import InputSpec
from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph.nodes import Limit, LiveShapes
from fusewright.kernel import atom, ir
from fusewright.plan.arena import Arena
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.cpu import pool
from fusewright.runtime.device import CompiledPlan
from fusewright.session.capacities import Coverage, History
from fusewright.session.executable import Executable, PlanKey, Snapshot
from fusewright.session.saved import records
from fusewright.session.saved.blocks import Blocks, restored
from fusewright.target.chip import Chip, Family
from fusewright.target.compile import Code


@dataclass(frozen=True)
class Compiled:
    """All that a run needs besides weights, so that loading reads no model and starts no LLVM."""

    chip: Chip
    inputs: tuple[InputSpec, ...]
    snapshot: Snapshot
    thread_pool: bytes | None

    @property
    def kernels(self) -> list[ir.Kernel]:
        return [kernel for each in self.snapshot.plans.values() for kernel in each.code]

    def restore(self, executable: Executable) -> None:
        if self.thread_pool:
            pool.adopt_object(self.thread_pool)
        for each in self.snapshot.plans.values():
            each.chip = executable.compiler.target.chip
        executable.restore(self.snapshot)


_TYPES = records.table(
    (ir, atom, index, extents),
    *(
        Compiled,
        Snapshot,
        PlanKey,
        CompiledPlan,
        Arena,
        Chip,
        Family,
        Code,
        InputSpec,
        DType,
        Op,
        Layout,
    ),
    *(Plan, Launch, Buffer, Role, Limit, History, Coverage, LiveShapes),
)


def compiled_part(executable: Executable, inputs: Sequence[InputSpec]) -> Compiled | None:
    """None if there is no machine code to keep."""
    snapshot, target = executable.snapshot(), executable.compiler.target
    if target.simulate or not snapshot.plans:
        return None
    plans = {key: _outlined(each) for key, each in snapshot.plans.items()}
    threads = pool.pool_object() if target.chip.family is Family.CPU else None
    return Compiled(target.chip, tuple(inputs), replace(snapshot, plans=plans), threads)


def encode(compiled: Compiled, blocks: Blocks) -> bytes:
    encoder = records.Encoder(_TYPES, blocks.describe)
    encoder.encode(compiled)
    return zlib.compress(json.dumps(encoder.entries, separators=(",", ":")).encode())


def decode(data: Array, blocks: Sequence[Array]) -> Compiled:
    entries = json.loads(zlib.decompress(data.data))
    compiled: Compiled = records.decode(entries, _TYPES, lambda each: restored(each, blocks))
    return compiled


def _outlined(compiled: CompiledPlan) -> CompiledPlan:
    outlines = {kernel: _outline(kernel) for kernel in compiled.code}

    def outlined(launches: Sequence[Launch]) -> tuple[Launch, ...]:
        return tuple(replace(each, kernel=outlines[each.kernel]) for each in launches)

    saved, plan = copy.copy(compiled), compiled.plan
    saved.plan = replace(plan, setup=outlined(plan.setup), launches=outlined(plan.launches))
    saved.code = {
        outlines[kernel]: replace(each, llvm_ir="") for kernel, each in compiled.code.items()
    }
    return saved


def _outline(kernel: ir.Kernel) -> ir.Kernel:
    """Keeps the first statement of each kind, as a device asks only which kinds a kernel uses."""
    first: dict[type, ir.Statement] = {}
    for statement in ir.walk(kernel.body):
        if not isinstance(statement, ir.If | ir.Loop):
            first.setdefault(type(statement), statement)
    return replace(kernel, body=tuple(replace(each, line="") for each in first.values()))
