"""Traces a function of tensors as one block's work, and simulates it on NumPy arrays."""

from dataclasses import dataclass

import numpy as np

from fusewright import lang as fl
from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language.definition import Definition
from fusewright.language.memory import parameter
from fusewright.language.specialise import at_users_line
from fusewright.language.tracer import tracing
from fusewright.simulator import simulate
from fusewright.target.chips import named_chip

CHIPS = ["sm_90", "sm_80", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"]


@dataclass(frozen=True)
class Outcome:
    kernel: ir.Kernel
    report: object

    def all(self, kind):
        return [each for each in ir.walk(self.kernel.body) if isinstance(each, kind)]

    def widths(self, kind, name):
        """Of each load or store of the array with that name."""
        accesses = (each for each in self.all(kind) if each.memory.name == name)
        return [(a.result if kind is ir.Load else a.value).type.width for a in accesses]


def run(body, chip="sm_90", threads=64, blocks=1, **arrays):
    """An array may be a strided view that starts where its base does."""
    flat = {
        name: (array if array.base is None else array.base).ravel("K")
        for name, array in arrays.items()
    }
    with tracing("probe", named_chip(chip), blocks=blocks, threads=threads) as trace:
        tensors = {
            name: fl.Tensor(
                parameter(name, DType.of(array.dtype), flat[name].size, Access.WRITE),
                fl.Layout(array.shape, tuple(step // array.itemsize for step in array.strides)),
            )
            for name, array in arrays.items()
        }
        with at_users_line(Definition("probe", body, (), True), trace):
            body(**tensors)
    arguments = [flat[each.name] for each in trace.kernel.parameters]
    report = simulate(trace.kernel, arguments, banks=trace.chip.banks)
    return Outcome(trace.kernel, report)


def counting(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def small_integers(*shape, dtype=np.float16):
    """Their products and sums are exact."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)
