"""The processors and the GPU that tests run generated code on."""

import ctypes
import platform
from dataclasses import dataclass

import numpy as np
import pytest

from fusewright.kernel.ir import Access
from fusewright.runtime.cpu.jit import Library
from fusewright.runtime.cuda.driver import first_gpu
from fusewright.runtime.gpu import memory
from fusewright.runtime.gpu.driver import BoundFunction, Function
from fusewright.runtime.targets import find_target
from fusewright.runtime.workspace import address_table
from fusewright.simulator import simulate
from fusewright.target.chip import Chip, Family
from fusewright.target.chips import host_cpu, named_chip
from fusewright.target.compile import generate
from fusewright.target.cpu.chips import cpu_chip, has_feature
from fusewright.tools.check.atoms import operand_names
from fusewright.tools.check.kernels import random_bits, sink, small_integers, source
from tests.support import ptxas

__all__ = ["operand_names", "random_bits", "sink", "small_integers", "source"]

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
EVERY_MACHINE = ["host", "avx2", "sse2", GPU]
WARP_MACHINES = ["simulator", GPU]

_X86 = "x86_64-unknown-linux-gnu"
SSE2 = cpu_chip(_X86, "x86-64", "+sse2", 1)
AVX2 = cpu_chip(_X86, "x86-64-v3", "+sse4.1,+avx2,+fma,+f16c", 1)
AVX512 = cpu_chip(_X86, "skylake-avx512", AVX2.features + ",+avx512f,+avx512bw", 1)
AARCH64 = cpu_chip("aarch64-unknown-linux-gnu", "generic", "+neon", 1)

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_int32)


@dataclass(frozen=True)
class Machine:
    chip: Chip

    @property
    def is_gpu(self):
        return self.chip.family is Family.NVIDIA

    def run(self, kernel, *arrays):
        """Parameters beyond `arrays` start as zeros. Gives every parameter's final contents."""
        given = [
            np.array(a, p.dtype.numpy) for a, p in zip(arrays, kernel.parameters, strict=False)
        ]
        zeros = [np.zeros(p.size, p.dtype.numpy) for p in kernel.parameters[len(given) :]]
        (_run_on_gpu if self.is_gpu else run_in_place)(kernel, self.chip, given + zeros)
        return given + zeros


class AssembledAndSimulated:
    """Shows without a GPU that the PTX is valid, and that a test expects the right thing."""

    chip = named_chip("sm_90")

    def run(self, kernel, *arrays):
        assert ptxas.assemble(generate([kernel], self.chip)[0].assembly, "sm_90").spills == 0
        zeros = [np.zeros(p.size, p.dtype.numpy) for p in kernel.parameters[len(arrays) :]]
        simulate(kernel, [*arrays, *zeros])
        return [*arrays, *zeros]


def machine_named(name):
    if name == "simulator":
        return AssembledAndSimulated()
    if name == "gpu":
        return Machine(first_gpu().chip)
    if name == "host":
        return Machine(host_cpu())
    chip = {"avx2": AVX2, "sse2": SSE2}[name]
    if platform.system() != "Linux" or not has_feature(host_cpu().features, name):
        pytest.skip(f"needs Linux and {name}")
    return Machine(chip)


def assert_passes(machine, trial):
    """One of `fusewright check`'s, on either of the `WARP_MACHINES`."""
    if is_simulated := isinstance(machine, AssembledAndSimulated):
        for code in trial.compiled.code.values():
            assert ptxas.assemble(code.assembly, "sm_90").spills == 0
    trial.run(find_target("cuda", simulate=is_simulated))


def run_in_place(kernel, chip, arrays, blocks=None):
    (code,) = generate([kernel], chip)
    library = Library(code.binary, code.name)
    table = address_table(array.ctypes.data for array in arrays)
    _ENTRY(library[code.name])(table.ctypes.data, *(blocks or (0, kernel.blocks)))


def _run_on_gpu(kernel, chip, arrays):
    (code,) = generate([kernel], chip)
    with (gpu := first_gpu()):
        blocks = [memory.upload(gpu, array) for array in arrays]
        table = address_table(block.address for block in blocks)
        call = BoundFunction(gpu, Function(gpu, kernel, code.binary), table)
        call.launch(gpu.stream)
        for declared, block, array in zip(kernel.parameters, blocks, arrays, strict=True):
            if declared.access is Access.WRITE:
                memory.download(gpu, block.address, array)
