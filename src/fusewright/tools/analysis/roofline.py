"""A device's bandwidth and peak arithmetic, as generated kernels measure them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.system import cache
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import Kernel, Parameter
from fusewright.kernel.printer import show
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import CompiledPlan, Device
from fusewright.target.cards import card_of
from fusewright.target.chip import Chip, Family
from fusewright.tools.analysis import probes
from fusewright.tools.analysis.kernels import KernelFacts, Unit

STREAMED_BYTES = 1 << 29  # several times any last cache
LEAST_SECONDS = 5e-3  # of an arithmetic probe, against which a launch is nothing
ROUNDS = 4  # the best one counts, since other work only ever slows a probe
_STEPS = (16, 128, 1024, 8192, 65536)


@dataclass(frozen=True)
class Roofline:
    bandwidth: float  # bytes a second
    peaks: Mapping[Unit, float]  # operations a second
    nominal_for: str | None = None  # the card, if these are its maker's figures and not measured

    def least_seconds(self, kernel: KernelFacts) -> float:
        return max(kernel.launch.traffic / self.bandwidth, kernel.flops / self.peaks[kernel.unit])

    def bound(self, kernel: KernelFacts) -> str:
        is_compute = self.least_seconds(kernel) > kernel.launch.traffic / self.bandwidth
        return "compute" if is_compute else "memory"

    def share(self, kernel: KernelFacts) -> float | None:
        is_known = kernel.is_exact and kernel.seconds > 0
        return self.least_seconds(kernel) / kernel.seconds if is_known else None

    def share_of_run(self, kernels: Sequence[KernelFacts], seconds: float) -> float | None:
        """The least time of each launch, added up, over that of the whole run."""
        is_known = kernels and seconds > 0 and all(each.is_exact for each in kernels)
        least = sum(self.least_seconds(each) * each.count for each in kernels)
        return least / seconds if is_known else None


def measure(device: Device, chip: Chip, units: Iterable[Unit], *, again: bool = False) -> Roofline:
    """Each figure is kept in the cache, for this device and this text of its kernels."""

    def remembered(kernels: Sequence[Kernel], rate: Callable[[], float]) -> float:
        text = hashlib.sha256("".join(map(show, kernels)).encode()).hexdigest()
        entry = cache.path("roofline", f"{device.name} {chip.name} {chip.processors} {text}")
        with suppress(ValueError):
            if not again and 0 < (known := float(cache.read(entry) or 0)) < math.inf:
                return known
        cache.write(entry, repr(found := rate()).encode())
        return found

    modes = (False, True), (True, False), (True, True)
    streams = [probes.streaming(chip, STREAMED_BYTES, reads=r, writes=w) for r, w in modes]
    peaks = {}
    for unit in dict.fromkeys(units):
        probe = probes.arithmetic(chip, unit)
        peaks[unit] = remembered([probe.kernel], partial(_peak, device, chip, probe))
    return Roofline(remembered(streams, partial(_bandwidth, device, chip, *streams)), peaks)


def _buffer(parameter: Parameter, role: Role) -> Buffer:
    return Buffer(parameter.name, role, parameter.dtype, (parameter.size,))


def _bandwidth(device: Device, chip: Chip, fill: Kernel, read: Kernel, copy: Kernel) -> float:
    """The fill comes first, as memory that was never written may all be one page of zeros."""
    ones, sums, twin = (_buffer(k.parameters[-1], Role.TEMPORARY) for k in (fill, read, copy))
    launches = Launch(fill, (ones,)), Launch(read, (ones, sums)), Launch(copy, (ones, twin))
    loaded = device.load(CompiledPlan(Plan((), (), (), launches), chip))
    return max(
        sum(buffer.bytes for buffer in launch.arguments) / seconds
        for _ in range(ROUNDS)
        for launch, seconds in zip(launches, loaded.time_launches({}, 1), strict=True)
    )


def _peak(device: Device, chip: Chip, probe: probes.ArithmeticProbe) -> float:
    roles = Role.INPUT, Role.INPUT, Role.TEMPORARY
    buffers = tuple(map(_buffer, probe.kernel.parameters, roles))
    plan = Plan(buffers[:2], (), (), (Launch(probe.kernel, buffers),))
    loaded = device.load(CompiledPlan(plan, chip))
    ones = np.ones(probes.OPERANDS, buffers[1].dtype.numpy)

    def seconds(steps: int) -> float:
        return loaded.time_run({"steps": np.array([steps], np.int32), "operands": ones}, 1)

    steps = next((each for each in _STEPS if seconds(each) >= LEAST_SECONDS), _STEPS[-1])
    return steps * probe.flops_per_step / min(seconds(steps) for _ in range(ROUNDS))


def nominal_roofline(chip: Chip, units: Iterable[Unit]) -> Roofline:
    card = card_of(chip)

    def peak(unit: Unit) -> float:
        if unit.is_matrix and unit.dtype.bits < 32:
            return card.matrix8 if unit.dtype.bits == 8 else card.matrix16
        if unit.is_matrix and unit.dtype is DType.F32 and chip.family is Family.NVIDIA:
            return card.matrix16 / 2  # TF32
        return card.f64 if unit.dtype is DType.F64 else card.f32

    return Roofline(card.terabytes * 1e12, {unit: peak(unit) * 1e12 for unit in units}, card.name)
