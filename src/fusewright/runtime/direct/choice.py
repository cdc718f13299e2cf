"""Chooses the chip and the runner for a launch, from its target and where its arrays lie."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import DeviceError, InputError
from fusewright.kernel.arguments import Traced
from fusewright.runtime.direct.arrays import Description
from fusewright.runtime.direct.gpu import GpuRunner
from fusewright.runtime.direct.host import CpuRunner, SimulatedRunner
from fusewright.runtime.direct.runner import Runner
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.gpus import GPU_TARGETS, TARGETS_BY_FAMILY, TARGETS_BY_PLACE, find_gpu
from fusewright.runtime.targets import Target, find_target
from fusewright.target.chip import Family

_WITHOUT_A_GPU = 'to run it anyway, use `.on("cpu")` or `.on("sm_90", simulate=True)`'


def target_for(name: str, tensors: Sequence[Description], *, simulate: bool) -> Target:
    """A kernel is written for a GPU, so unlike a model it never falls back on the CPU."""
    if name not in GPU_TARGETS or simulate:
        return find_target(name, simulate=simulate)
    return Target(_gpu(name, tensors).chip)


def runner_for(traced: Traced, tensors: Sequence[Description], target: Target) -> Runner:
    chip = target.chip
    if not all(tensor.exists for tensor in tensors):
        raise InputError("a placeholder has no elements: it is for `compile`, or for an operator")
    if target.simulate or chip.family is Family.CPU:
        runner = SimulatedRunner if target.simulate else CpuRunner
        if away := [tensor.place for tensor in tensors if not tensor.is_on_host]:
            raise InputError(f"an array is on {away[0]}, but the kernel runs on {runner.name}")
        return runner(traced, tensors, chip)
    gpu = _gpu(TARGETS_BY_FAMILY[chip.family], tensors)
    gpu.check_runs(chip, [traced.kernel], "kernel")
    return GpuRunner(traced, tensors, chip, gpu)


def _gpu(name: str, tensors: Sequence[Description]) -> Gpu:
    places = {"the host" if tensor.is_on_host else str(tensor.place) for tensor in tensors}
    if len(places) > 1:
        raise InputError(
            f"a kernel's arrays lie in one place, not on {' and '.join(sorted(places))}"
        )
    if tensors and not tensors[0].is_on_host:
        place = tensors[0].place
        if place.kind not in TARGETS_BY_PLACE or name not in ("auto", TARGETS_BY_PLACE[place.kind]):
            raise DeviceError(f'a kernel for "{name}" cannot be launched on {place}')
        return find_gpu(TARGETS_BY_PLACE[place.kind], place.ordinal)
    try:
        return find_gpu(name)
    except DeviceError as error:
        raise DeviceError(f"{error}; {_WITHOUT_A_GPU}") from None
