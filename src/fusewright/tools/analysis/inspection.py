"""All that is found out about a compiled model's kernels, and its text after each pass."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property

from fusewright.errors import InputError
from fusewright.kernel.printer import show
from fusewright.target.chip import Family
from fusewright.tools.analysis.cliffs import Outlook, outlook
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import KernelFacts, kernels_of
from fusewright.tools.analysis.registers import Registers, count_registers
from fusewright.tools.analysis.roofline import Roofline, measure


class Inspection:
    def __init__(self, compilation: Compilation, repeats: int = 0) -> None:
        """With `repeats`, the kernels are timed."""
        self.compilation, self.kernels = compilation, kernels_of(compilation, repeats)
        self.codes = {each.launch.kernel: each.code for each in self.kernels}
        self.launches = sum(each.count for each in self.kernels)
        self.traffic = sum(each.launch.traffic * each.count for each in self.kernels)
        self.flops = sum(each.flops * each.count for each in self.kernels)
        self.roofline: Roofline | None = None

    def measure_roofline(self, *, again: bool = False) -> None:
        device, chip = self.compilation.device, self.compilation.executable.compiler.chip
        self.roofline = measure(device, chip, (each.unit for each in self.kernels), again=again)

    @cached_property
    def registers(self) -> Registers:
        return count_registers(self.codes, self.compilation.target.chip)

    @cached_property
    def outlooks(self) -> dict[KernelFacts, Outlook]:
        """A CPU's kernels have none."""
        chip = self.compilation.target.chip
        if chip.family is Family.CPU:
            return {}
        alike = {(each.launch.kernel, each.launch.traffic): each for each in self.kernels}
        found = {key: outlook(each.launch, each.group, chip) for key, each in alike.items()}
        return {each: found[each.launch.kernel, each.launch.traffic] for each in self.kernels}

    @cached_property
    def cliffs(self) -> dict[KernelFacts, Outlook]:
        return {kernel: each for kernel, each in self.outlooks.items() if each.is_cliff}

    @property
    def estimated_seconds(self) -> float:
        return sum(each.estimate.seconds * kernel.count for kernel, each in self.outlooks.items())

    def select(self, wanted: str | None) -> list[KernelFacts]:
        """All, or by a kernel's number or name, or else by a node that it computes."""
        if not wanted:
            return self.kernels
        found = [each for each in self.kernels if wanted in (str(each.number), each.name)]
        if found := found or [each for each in self.kernels if wanted in each.launch.origins]:
            return found
        raise InputError(
            f"no kernel has the number or name {wanted!r}, or computes such a node; "
            "run `inspect` without --kernel to list them"
        )


class Level(StrEnum):
    GRAPH = "graph"
    FUSED = "fused"
    SCHEDULE = "schedule"
    PLAN = "plan"
    KERNEL = "kernel"
    LLVM = "llvm"
    ASSEMBLY = "assembly"


def kernel_listing(kernel: KernelFacts, level: Level) -> str:
    launch = kernel.launch
    match level:
        case Level.FUSED:
            return str(kernel.group)
        case Level.SCHEDULE:
            return launch.config or "a kernel that is written out, with no config"
        case Level.PLAN:
            return f"launch {kernel.name}({', '.join(map(repr, launch.arguments))})"
        case Level.KERNEL:
            return show(launch.kernel)
        case Level.LLVM:
            return kernel.code.llvm_ir
        case Level.ASSEMBLY:
            return kernel.code.assembly
    raise InputError("the graph comes before there are kernels; use --ir fused with --kernel")


def listings(inspection: Inspection, wanted: str | None, level: Level) -> Iterator[tuple[str, str]]:
    """Titles and texts: for each stage if the level has that, or else for each distinct kernel."""
    compilation = inspection.compilation
    if not wanted and level in (Level.GRAPH, Level.FUSED, Level.PLAN):
        for stage, compiled in enumerate(dict.fromkeys(compilation.plans)):
            graph, fused = compilation.derivation(compiled)
            shown = {Level.GRAPH: graph, Level.FUSED: fused, Level.PLAN: compiled.plan}[level]
            yield f"stage {stage}", str(shown)
        return
    is_shared = level not in (Level.FUSED, Level.PLAN)
    alike: dict[object, list[KernelFacts]] = {}
    for each in inspection.select(wanted):
        alike.setdefault(each.launch.kernel if is_shared else each, []).append(each)
    for same in alike.values():
        numbers = ", ".join(str(each.number) for each in same)
        yield f"kernel {numbers}: {same[0].name}", kernel_listing(same[0], level)
