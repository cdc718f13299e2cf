"""From kernels to code that a device can load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from fusewright.errors import FusewrightError
from fusewright.kernel.ir import Kernel
from fusewright.target import code_cache
from fusewright.target.amd import linker, occupancy
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.amd.lowering import AmdLowering
from fusewright.target.chip import Chip, Family
from fusewright.target.chips import host_cpu
from fusewright.target.cpu import lowering as cpu
from fusewright.target.cpu.chips import llvm_name
from fusewright.target.llvm.lowering import Lowering
from fusewright.target.nvidia.chips import needs_own_chip
from fusewright.target.nvidia.errata import with_integers_apart
from fusewright.target.nvidia.lowering import NvidiaLowering
from fusewright.target.nvidia.ptx import LLVM_OPTIONS
from fusewright.target.workers import POOL, Job

_LOWERINGS: dict[Family, Callable[[Kernel, Chip], Lowering]] = {
    Family.CPU: cpu.CpuLowering,
    Family.NVIDIA: NvidiaLowering,
    Family.AMD: AmdLowering,
}


@dataclass(frozen=True)
class Code:
    name: str  # of the entry point
    assembly: str = field(repr=False)
    binary: bytes = field(repr=False)  # PTX with a closing NUL, or an ELF object
    llvm_ir: str = field(default="", repr=False)  # before optimisation


_begun: WeakKeyDictionary[Kernel, tuple[Chip, Job]] = WeakKeyDictionary()


def head_start(chip: Chip) -> Callable[[Kernel], None]:
    """Starts LLVM, and gives what sets it to work on a kernel while others are traced.

    Any error is left for `generate` to raise.
    """

    def begin(kernel: Kernel) -> None:
        with suppress(FusewrightError):
            _begun[kernel] = chip, (job := _kernel_job(kernel, chip))
            code_cache.offer(job)

    with suppress(FusewrightError):
        POOL.expect()
    return begin


def generate(kernels: Sequence[Kernel], chip: Chip) -> list[Code]:
    """Compiles the kernels in parallel. The chip need not be present."""
    jobs = {kernel: _kernel_job(kernel, chip) for kernel in dict.fromkeys(kernels)}
    outputs = code_cache.run({job: f"kernel {k.name} for {chip.name}" for k, job in jobs.items()})
    codes = {}
    for kernel, job in jobs.items():
        assembly, binary = outputs[job]
        assembly = with_integers_apart(assembly) if chip.family is Family.NVIDIA else assembly
        binary = linker.link(binary) if chip.family is Family.AMD else binary
        codes[kernel] = Code(kernel.name, assembly, binary or assembly.encode() + b"\0", job.text)
    if chip.family is Family.AMD:
        codes |= _with_more_registers(codes, chip)
    return [codes[kernel] for kernel in kernels]


def _with_more_registers(codes: dict[Kernel, Code], chip: Chip) -> dict[Kernel, Code]:
    """Compiles again those that spill to keep blocks resident, which costs more than it gains."""
    relaxed = {
        kernel: fewer
        for kernel, code in codes.items()
        if (fewer := occupancy.relaxed(kernel, ARCHITECTURES[chip.name], code.assembly))
    }
    return dict(zip(relaxed, generate([*relaxed.values()], chip), strict=True)) if relaxed else {}


def lower(kernel: Kernel, chip: Chip) -> str:
    """The kernel as LLVM IR."""
    return _LOWERINGS[chip.family](kernel, chip).module()


def cpu_object(text: str, triple: str = "") -> bytes:
    """Optimises a module of LLVM IR, and makes a relocatable object of it.

    That runs on every CPU of the triple, which is this machine's by default.
    """
    triple = triple or host_cpu().triple
    job = _module_job(text, triple)
    return code_cache.run({job: f"a module for {triple}"})[job].object


def begin_cpu_object(text: str, triple: str) -> None:
    with suppress(FusewrightError):
        code_cache.offer(_module_job(text, triple))


def _module_job(text: str, triple: str) -> Job:
    return Job(text, triple, "", "", cpu.LLVM_OPTIONS, wants_object=True)


def _kernel_job(kernel: Kernel, chip: Chip) -> Job:
    if (begun := _begun.pop(kernel, None)) and begun[0] is chip:
        return begun[1]
    job = _job(lower(kernel, chip), chip)
    # Code for "sm_90a" runs on no later chip, so only a kernel that needs it asks for it.
    is_tied = chip.family is Family.NVIDIA and needs_own_chip(kernel)
    return job._replace(cpu=f"{chip.name}a") if is_tied else job


def _job(text: str, chip: Chip) -> Job:
    is_ptx = chip.family is Family.NVIDIA
    options = LLVM_OPTIONS if is_ptx else cpu.LLVM_OPTIONS if chip.family is Family.CPU else ()
    return Job(text, chip.triple, llvm_name(chip), chip.features, options, wants_object=not is_ptx)
