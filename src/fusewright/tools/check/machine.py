"""What a report says about the software and the device."""

from __future__ import annotations

import platform
from contextlib import suppress
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import llvmlite.binding as llvm

from fusewright.core.system.build import this_build
from fusewright.errors import FusewrightError
from fusewright.runtime.cuda import versions
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.runtime.gpu.driver import Gpu
from fusewright.runtime.targets import GPU_TARGETS, Target, find_gpu, find_target
from fusewright.target.chip import Family
from fusewright.target.chips import host_cpu
from fusewright.tools.check.case import Facts
from fusewright.tools.check.report import anonymous

_PACKAGES = "fusewright llvmlite numpy ml_dtypes onnx cuda-bindings rocm-bindings-hip"


def examined(name: str, simulate: bool) -> tuple[Target, Facts] | str:
    """The target and the facts about it, or why there is none. "auto" is never the CPU."""
    try:
        if name in GPU_TARGETS and not simulate:
            find_gpu(name)
        target = find_target(name, simulate=simulate)
        device, chip = target.open(), target.chip
        facts: Facts = {"device": device.name.removeprefix("the "), "simulated": simulate}
        if chip.family is not Family.CPU and not simulate:
            target.gpu.check_runs(chip, (), "check")
            facts |= _driver(target.gpu) | {"free_bytes": device.free_bytes()}
    except FusewrightError as error:
        return str(error)
    row = {each.name: getattr(chip, each.name) for each in fields(chip)}
    facts["chip"] = {key: each for key, each in row.items() if isinstance(each, int | str)}
    return target, facts | {"versions": _versions()}


def _driver(gpu: Gpu) -> Facts:
    if isinstance(gpu, CudaGpu):
        module, facts = "nvidia", {"driver": versions.named(gpu.version)}
        facts["capability"] = f"sm_{gpu.capability}"
    else:
        module, facts = "amdgpu", {"driver": f"HIP {gpu.call(gpu.api.hipRuntimeGetVersion)}"}
    with suppress(OSError):  # a module that came with the kernel has no version of its own
        facts["kernel_module"] = Path("/sys/module", module, "version").read_text().strip()
    return facts


def _versions() -> Facts:
    found = {"build": this_build()[:16]}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found | {
        "llvm": ".".join(map(str, llvm.llvm_version_info)),
        "python": platform.python_version(),
        "system": anonymous(f"{platform.system()} {platform.release()} {platform.machine()}"),
        "cpu": host_cpu().name,
    }
