"""All that `inspect` finds out about a compiled model."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.kernel.ir import Kernel
from fusewright.tools.analysis import roofline, timing
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.analysis.kernels import KernelFacts, kernels_of
from fusewright.tools.analysis.registers import RegisterUse, count_registers
from fusewright.tools.analysis.roofline import Roofline

_REPEATS = 10


@dataclass(frozen=True)
class Inspection:
    compilation: Compilation
    kernels: list[KernelFacts]
    registers: dict[Kernel, RegisterUse]
    about_registers: str
    timed: dict[KernelFacts, timing.TimedKernel]  # empty unless it ran on the device
    roofline: Roofline | None  # as measured there

    @property
    def launches(self) -> int:
        return sum(each.count for each in self.kernels)

    @property
    def traffic(self) -> int:
        return sum(each.launch.traffic * each.count for each in self.kernels)

    @property
    def flops(self) -> int:
        return sum(each.flops * each.count for each in self.kernels)


def all_kernels(compilation: Compilation) -> list[KernelFacts]:
    """Only a run shows the stages after the first."""
    if compilation.has_stages:
        compilation.run()
    return kernels_of(compilation)


def inspect_kernels(compilation: Compilation, *, is_timed: bool) -> Inspection:
    chip, timed, roofs = compilation.target.chip, {}, None
    if is_timed:
        timed = {each.facts: each for each in timing.time_kernels(compilation, _REPEATS)}
        roofs = roofline.measure(compilation.device, chip, (each.unit for each in timed))
    kernels = list(timed) if is_timed else all_kernels(compilation)
    registers = count_registers({each.launch.kernel: each.code for each in kernels}, chip)
    return Inspection(compilation, kernels, *registers, timed, roofs)
