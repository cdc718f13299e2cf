"""The compiled part of a file: plans and their machine code, for the build that wrote them."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.core import extents, index
from fusewright.core.dtypes import Array, DType
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op
from fusewright.frontend.onnx.model import InputSpec
from fusewright.fusion.buffer import Buffer, Role
from fusewright.graph.nodes import Limit, LiveShapes
from fusewright.kernel import atom, ir
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.cpu import pool
from fusewright.runtime.device import CompiledPlan
from fusewright.session import executable as executables
from fusewright.session.capacities import Coverage, History
from fusewright.session.executable import Executable, Snapshot
from fusewright.session.saved import records
from fusewright.session.saved.blocks import Blocks, restored
from fusewright.target.chip import Chip, Family
from fusewright.target.compile import Code


@dataclass(frozen=True)
class SavedPlan:
    key: Any
    plan: Plan
    code: dict[ir.Kernel, Code]
    coverage: Coverage | None


@dataclass(frozen=True)
class Compiled:
    """All that a run needs besides weights, so that loading reads no model and starts no LLVM."""

    chip: Chip
    inputs: tuple[InputSpec, ...]
    history: History
    used_as_shapes: tuple[str, ...]
    plans: tuple[SavedPlan, ...]
    thread_pool: bytes | None

    @property
    def kernels(self) -> list[ir.Kernel]:
        return [kernel for each in self.plans for kernel in each.code]

    def restore(self, executable: Executable) -> None:
        if self.thread_pool:
            pool.adopt_object(self.thread_pool)
        plans = []
        for each in self.plans:
            compiled = CompiledPlan(each.plan, executable.target.chip)
            compiled.code = each.code
            plans.append((each.key, compiled, each.coverage))
        executable.restore(Snapshot(self.history, self.used_as_shapes, tuple(plans)))


_TYPES = records.table(
    (ir, atom, index, extents, executables),
    *(Compiled, SavedPlan, Chip, Family, Code, InputSpec, DType, Op, Layout),
    *(Plan, Launch, Buffer, Role, Limit, History, Coverage, LiveShapes),
)


def compiled_part(executable: Executable, inputs: Sequence[InputSpec]) -> Compiled | None:
    """None if there is no machine code to keep."""
    snapshot, chip = executable.snapshot(), executable.target.chip
    if executable.target.simulate or not snapshot.plans:
        return None
    plans = tuple(_saved_plan(*each) for each in snapshot.plans)
    threads = pool.pool_object() if chip.family is Family.CPU else None
    return Compiled(chip, tuple(inputs), snapshot.history, snapshot.used_as_shapes, plans, threads)


def encode(compiled: Compiled, blocks: Blocks) -> bytes:
    encoder = records.Encoder(_TYPES, blocks.describe)
    encoder.encode(compiled)
    return zlib.compress(json.dumps(encoder.entries, separators=(",", ":")).encode())


def decode(data: Array, blocks: Sequence[Array]) -> Compiled:
    entries = json.loads(zlib.decompress(data.data))
    compiled: Compiled = records.decode(entries, _TYPES, lambda each: restored(each, blocks))
    return compiled


def _saved_plan(key: Any, compiled: CompiledPlan, coverage: Coverage | None) -> SavedPlan:
    outlines = {kernel: _outline(kernel) for kernel in compiled.code}

    def outlined(launches: Sequence[Launch]) -> tuple[Launch, ...]:
        return tuple(replace(each, kernel=outlines[each.kernel]) for each in launches)

    plan = compiled.plan
    plan = replace(plan, setup=outlined(plan.setup), launches=outlined(plan.launches))
    code = {outlines[kernel]: replace(each, llvm_ir="") for kernel, each in compiled.code.items()}
    return SavedPlan(key, plan, code, coverage)


def _outline(kernel: ir.Kernel) -> ir.Kernel:
    """Keeps the first statement of each kind, as a device asks only which kinds a kernel uses."""
    first: dict[type, ir.Statement] = {}
    for statement in ir.walk(kernel.body):
        if not isinstance(statement, ir.If | ir.Loop):
            first.setdefault(type(statement), statement)
    return replace(kernel, body=tuple(replace(each, line="") for each in first.values()))
