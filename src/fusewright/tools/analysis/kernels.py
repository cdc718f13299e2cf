"""What is known about each launch of a run."""

from __future__ import annotations

import functools
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import likely
from fusewright.core.scalar import TRANSCENDENTALS, Op
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.attention import Attention
from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Group, OpaqueGroup
from fusewright.fusion.orders import AxisOrder
from fusewright.fusion.splitting import size_of
from fusewright.graph.nodes import Node
from fusewright.kernel import ir
from fusewright.plan.launches import Launch
from fusewright.runtime.device import CompiledPlan
from fusewright.target.compile import Code
from fusewright.tools.analysis.compilation import Compilation, label

_DATA = Role.INPUT, Role.STATE, Role.TEMPORARY, Role.OUTPUT


@dataclass(frozen=True, eq=False)
class KernelFacts:
    number: int  # the place of its first launch in `Program.kernels`
    count: int  # of its launches in the run, which a loop repeats
    stage: int
    compiled: CompiledPlan
    launch: Launch
    group: Group | OpaqueGroup
    flops: int
    unit: Unit
    is_exact: bool  # or else its bytes and FLOPs are those of its plan's likely sizes
    seconds: float = 0.0  # the median of one launch, if it was timed

    @property
    def name(self) -> str:
        return self.launch.kernel.name

    @property
    def blocks(self) -> int:
        return blocks_of(self.launch)

    @property
    def code(self) -> Code:
        return self.compiled.code[self.launch.kernel]

    @property
    def stores(self) -> list[StoreFacts]:
        return stores_of(self.launch, self.group)

    @property
    def results(self) -> list[Buffer]:
        return [each.buffer for each in self.stores]

    @property
    def operands(self) -> list[Buffer]:
        """Constants aside. Among them may be its working memory, which no other launch has."""
        others = set(self.launch.arguments) - set(self.results)
        return [b for b in dict.fromkeys(self.launch.arguments) if b in others and b.role in _DATA]


def blocks_of(launch: Launch) -> int:
    grid = launch.blocks
    return likely(grid.extent) if grid and grid.extent else launch.kernel.blocks


class StoreFacts(NamedTuple):
    """One of the buffers that a launch fills."""

    buffer: Buffer
    node: Node | None  # what it holds afterwards
    reason: str
    origins: tuple[str, ...]  # of its own loop nest, and not of those beside that
    order: AxisOrder | None = None  # in which it holds the node, unless row-major


def stores_of(launch: Launch, group: Group | OpaqueGroup) -> list[StoreFacts]:
    if isinstance(group, Group):
        parts = ((s, nest) for nest in (group, *group.beside) for s in (nest, *nest.siblings))
        stores = [StoreFacts(s.buffer, s.holds, s.reason, n.origins, s.order) for s, n in parts]
    else:
        reason = "nothing is fused with this kernel"
        stores = [StoreFacts(*each, reason, group.origins) for each in group.contents.items()]
    own = {label(buffer): buffer for buffer in launch.arguments}
    return [s._replace(buffer=own[label(s.buffer)]) for s in stores if label(s.buffer) in own]


def kernels_of(compilation: Compilation, repeats: int = 0) -> list[KernelFacts]:
    """Each launch of a run, once however often it came. With `repeats` it is timed."""
    times = defaultdict[Launch, list[float]](list)
    if repeats:
        seconds = compilation.sized.time_launches(compilation.tensors, repeats)
        launches = (launch for each in compilation.plans for launch in each.plan.launches)
        for launch, each in zip(launches, seconds, strict=True):
            times[launch].append(each)
    elif compilation.has_stages:  # only a run shows those after the first
        compilation.run()
    counts, found = Counter(compilation.plans), dict[Launch, KernelFacts]()
    stages = {compiled: stage for stage, compiled in enumerate(counts)}
    unit_for, number = functools.cache(unit_of), 0
    counted: dict[ir.Kernel, int] = {}
    for compiled in compilation.plans:
        fused = compilation.derivation(compiled).fused
        for launch, group in zip(compiled.plan.launches, fused.groups, strict=True):
            if launch not in found:
                work = counted[launch.kernel] = counted.get(launch.kernel) or flops_in(group)
                place = number, counts[compiled], stages[compiled], compiled, launch, group
                mean = statistics.fmean(times.get(launch, [0]))
                found[launch] = KernelFacts(
                    *place, work, unit_for(launch.kernel), not compiled.plan.has_extents, mean
                )
            number += 1
    return list(found.values())


_COUNTS = dict.fromkeys(
    (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM, Op.MAX, Op.MIN, Op.SQRT, Op.EXP2, *TRANSCENDENTALS), 1
) | {Op.FMA: 2}


class Unit(NamedTuple):
    """A kind of arithmetic that has a peak rate of its own."""

    dtype: DType
    is_matrix: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} {'matrix' if self.is_matrix else 'FMA'}"


def flops_in(group: Group | OpaqueGroup) -> int:
    nests = (group, *group.beside) if isinstance(group, Group) else ()
    return sum(flops(each.algorithm) for each in nests)


def flops(algorithm: Algorithm) -> int:
    """An operation counts once for each point of the axes that it depends on.

    So a product is 2MNK, and work that a schedule repeats or pads does not count.
    """
    total = 0
    for node in e.walk(*algorithm.nest.roots):
        if isinstance(node, e.Apply):
            total += _COUNTS.get(node.op, 0) * likely(size_of(node.free))
        elif isinstance(node, e.Loop):
            total += likely(size_of(node.free) * node.axis.size)
    attention = algorithm.attention
    return round(total * _unmasked_share(attention)) if attention else total


def _unmasked_share(attention: Attention) -> float:
    rows, keys = np.arange(likely(attention.row.size)), likely(attention.key.size)
    first, last = np.zeros_like(rows), np.full_like(rows, keys - 1)
    for edge in attention.band.firsts:
        first = np.maximum(first, edge.base.bounds[0] + edge.slope * rows)
    for edge in attention.band.lasts:
        last = np.minimum(last, edge.base.bounds[1] + edge.slope * rows)
    return float(np.clip(last - first + 1, 0, attention.band.most_keys(1, keys)).mean()) / keys


def unit_of(kernel: ir.Kernel) -> Unit:
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Mma):
            return Unit(statement.atom.operand, is_matrix=True)
        if isinstance(statement, ir.WgmmaBatch):
            return Unit(statement.atom.warp.operand, is_matrix=True)
    is_double = any(parameter.dtype is DType.F64 for parameter in kernel.parameters)
    return Unit(DType.F64 if is_double else DType.F32)
