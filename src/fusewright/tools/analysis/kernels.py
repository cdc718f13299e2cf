"""What is known about each launch of a run, without timing it."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass

from fusewright.fusion.buffer import Buffer, Role
from fusewright.fusion.groups import Group, OpaqueGroup
from fusewright.plan.launches import Launch
from fusewright.runtime.device import CompiledPlan
from fusewright.target.compile import Code
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.operations import Unit, flops, unit_of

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
    is_exact: bool  # or else its bytes and FLOPs are those of a capacity, which it may not fill

    @property
    def name(self) -> str:
        return self.launch.kernel.name

    @property
    def code(self) -> Code:
        return self.compiled.code[self.launch.kernel]

    @property
    def reason(self) -> str:
        if isinstance(self.group, Group):
            return self.group.reason
        return "nothing is fused with this kernel"

    @property
    def results(self) -> list[Buffer]:
        return list(results_of(self.launch, self.group))

    @property
    def operands(self) -> list[Buffer]:
        """Constants aside. Among them may be its working memory, which no other launch has."""
        others = set(self.launch.arguments) - set(self.results)
        return [b for b in dict.fromkeys(self.launch.arguments) if b in others and b.role in _DATA]


def results_of(launch: Launch, group: Group | OpaqueGroup) -> dict[Buffer, Buffer]:
    """The group's buffer for each that the launch fills. A saved plan has equal ones of its own."""
    filled = {(buffer.name, buffer.role): buffer for buffer in group.contents}
    return {b: filled[b.name, b.role] for b in launch.arguments if (b.name, b.role) in filled}


def kernels_of(compilation: Compilation) -> list[KernelFacts]:
    """Each launch of the latest run, once however often it came."""
    counts, found = Counter(compilation.plans), dict[Launch, KernelFacts]()
    stages = {compiled: stage for stage, compiled in enumerate(counts)}
    flops_of, unit_for, number = functools.cache(flops), functools.cache(unit_of), 0
    for compiled in compilation.plans:
        graph, fused = compilation.derivation(compiled)
        for launch, group in zip(compiled.plan.launches, fused.groups, strict=True):
            if launch not in found:
                work = flops_of(group.algorithm) if isinstance(group, Group) else 0
                place = number, counts[compiled], stages[compiled], compiled, launch, group
                found[launch] = KernelFacts(*place, work, unit_for(launch.kernel), not graph.live)
            number += 1
    return list(found.values())
