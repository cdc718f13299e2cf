"""All that `inspect` finds out about a compiled model, and its text after each pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fusewright.errors import InputError
from fusewright.kernel.ir import Kernel
from fusewright.kernel.printer import show
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import KernelFacts, Totals, kernels_of
from fusewright.tools.analysis.registers import RegisterUse, count_registers
from fusewright.tools.analysis.roofline import Roofline, measure

_REPEATS = 10


@dataclass(frozen=True)
class Inspection(Totals):
    compilation: Compilation
    registers: dict[Kernel, RegisterUse]
    about_registers: str
    roofline: Roofline | None  # if the kernels were timed, as measured on their device

    @property
    def launches(self) -> int:
        return sum(each.count for each in self.kernels)


def inspect_kernels(compilation: Compilation, *, is_timed: bool) -> Inspection:
    chip, kernels = compilation.target.chip, kernels_of(compilation, _REPEATS if is_timed else 0)
    roofs = measure(compilation.device, chip, (each.unit for each in kernels)) if is_timed else None
    registers = count_registers({each.launch.kernel: each.code for each in kernels}, chip)
    return Inspection(kernels, compilation, *registers, roofs)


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


def listings(
    compilation: Compilation, kernels: Sequence[KernelFacts], level: Level, *, whole: bool
) -> Iterator[tuple[str, str]]:
    """Titles and texts: for each stage if `whole` allows it, or else for each distinct kernel."""
    if whole and level in (Level.GRAPH, Level.FUSED, Level.PLAN):
        for stage, compiled in enumerate(dict.fromkeys(compilation.plans)):
            graph, fused = compilation.derivation(compiled)
            shown = {Level.GRAPH: graph, Level.FUSED: fused, Level.PLAN: compiled.plan}[level]
            yield f"stage {stage}", str(shown)
        return
    is_shared = level not in (Level.FUSED, Level.PLAN)
    alike: dict[object, list[KernelFacts]] = {}
    for each in kernels:
        alike.setdefault(each.launch.kernel if is_shared else each, []).append(each)
    for same in alike.values():
        numbers = ", ".join(str(each.number) for each in same)
        yield f"kernel {numbers}: {same[0].name}", kernel_listing(same[0], level)


def select(kernels: Sequence[KernelFacts], wanted: str) -> list[KernelFacts]:
    """By a kernel's number or name, or else by a node that it computes."""
    found = [each for each in kernels if wanted in (str(each.number), each.name)]
    if found := found or [each for each in kernels if wanted in each.launch.origins]:
        return found
    raise InputError(
        f"no kernel has the number or name {wanted!r}, or computes such a node; "
        "run `inspect` without --kernel to list them"
    )
