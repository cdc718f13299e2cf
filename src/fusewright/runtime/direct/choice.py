"""Chooses the chip and the runner for a launch, from its target and where its arrays lie."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.errors import DeviceError, InputError
from fusewright.kernel.arguments import Traced
from fusewright.runtime import dlpack
from fusewright.runtime.cuda.driver import Gpu
from fusewright.runtime.direct.arrays import Description
from fusewright.runtime.direct.cuda import CudaRunner, gpu_numbered
from fusewright.runtime.direct.host import CpuRunner, SimulatedRunner
from fusewright.runtime.direct.runner import Runner
from fusewright.runtime.targets import Target, find_target
from fusewright.target.chip import Family
from fusewright.target.nvidia.chips import GENERATIONS
from fusewright.target.nvidia.group import uses_groups

_WITHOUT_A_GPU = 'to run it anyway, use `.on("cpu")` or `.on("sm_90", simulate=True)`'


def target_for(name: str, tensors: Sequence[Description], *, simulate: bool) -> Target:
    """A kernel is written for a GPU, so unlike a model it never falls back on the CPU."""
    if name not in ("auto", "cuda") or simulate:
        return find_target(name, simulate=simulate)
    return Target(_gpu(tensors).chip)


def runner_for(traced: Traced, tensors: Sequence[Description], target: Target) -> Runner:
    chip = target.chip
    if target.simulate or chip.family is Family.CPU:
        runner = SimulatedRunner if target.simulate else CpuRunner
        if away := [tensor.place for tensor in tensors if not tensor.is_on_host]:
            raise InputError(f"an array is on {away[0]}, but the kernel runs on {runner.name}")
        return runner(traced, tensors, chip)
    if chip.family is not Family.NVIDIA:
        raise DeviceError(
            f"a kernel for {chip.name} can be compiled, simulated or run as an operator of a "
            "model, but not launched by itself"
        )
    gpu = _gpu(tensors)
    lacks_groups = uses_groups(traced.kernel) and chip.group_atoms != gpu.chip.group_atoms
    if GENERATIONS[chip.name].capability > gpu.capability or lacks_groups:
        raise DeviceError(
            f"the kernel is for {chip.name}, but the {gpu.name} is sm_{gpu.capability}"
        )
    return CudaRunner(traced, tensors, chip, gpu)


def _gpu(tensors: Sequence[Description]) -> Gpu:
    places = {"the host" if tensor.is_on_host else str(tensor.place) for tensor in tensors}
    if len(places) > 1:
        raise InputError(
            f"a kernel's arrays lie in one place, not on {' and '.join(sorted(places))}"
        )
    if tensors and not tensors[0].is_on_host:
        if tensors[0].place.kind != dlpack.CUDA:
            raise DeviceError(f"a kernel cannot be launched on {tensors[0].place}")
        return gpu_numbered(tensors[0].place.ordinal)
    try:
        return gpu_numbered(0)
    except DeviceError as error:
        raise DeviceError(f"{error}; {_WITHOUT_A_GPU}") from None
