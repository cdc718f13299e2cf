"""Cases of one small kernel, whose results are exact."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import Array, DType
from fusewright.fusion.buffer import Buffer, Role
from fusewright.kernel.ir import SWIZZLE_ROW, SWIZZLE_ROWS, SWIZZLE_UNIT, Access, Kernel
from fusewright.language.memory import parameter
from fusewright.plan.launches import Launch, Plan
from fusewright.runtime.device import CompiledPlan
from fusewright.target.chip import Chip
from fusewright.tools.check.case import Case, CaseFailure, PlanTrial


class Exercise(NamedTuple):
    """A kernel whose parameters are its inputs and then its outputs."""

    kernel: Kernel
    inputs: Sequence[Array]
    wanted: Sequence[Array]
    instruction: str = ""  # a pattern that its assembly must have

    def trial(self, chip: Chip) -> PlanTrial:
        count, declared = len(self.inputs), self.kernel.parameters
        buffers = tuple(
            Buffer(f"{x.name}{n}", Role.INPUT if n < count else Role.OUTPUT, x.dtype, (x.size,))
            for n, x in enumerate(declared)
        )
        plan = Plan(buffers[:count], buffers[count:], (), (Launch(self.kernel, buffers),))
        compiled = CompiledPlan(plan, chip)
        if not re.search(self.instruction, compiled.code[self.kernel].assembly):
            raise CaseFailure(f"its code has no instruction like {self.instruction}")
        arrays = [
            (buffer.name, np.ravel(array).astype(buffer.dtype.numpy))
            for buffer, array in zip(buffers, (*self.inputs, *self.wanted), strict=True)
        ]
        return PlanTrial(compiled, dict(arrays[:count]), dict(arrays[count:]), is_exact=True)


def kernel_case(name: str, make: Callable[..., Exercise], chip: Chip, *given: Any) -> Case:
    return Case(name, lambda: make(chip, *given).trial(chip))


def source(dtype: DType, size: int = 1 << 16, access: Access = Access.READ) -> lang.Array:
    return parameter("source", dtype, size, access)


def sink(dtype: DType, size: int = 1 << 16) -> lang.Array:
    return parameter("sink", dtype, size, Access.WRITE)


def own_part(dtype: DType, width: int) -> lang.Value:
    """A thread's run of the next parameter."""
    size = lang.threads_per_block() * width
    return source(dtype, size).load(lang.thread() * width, width, alignment=width)


def keep(value: lang.Value) -> None:
    """Stores a thread's run of the next parameter."""
    size = lang.threads_per_block() * value.width
    sink(value.dtype, size).store(lang.thread() * value.width, value)


def small_integers(dtype: DType, shape: int | Sequence[int], seed: int = 0) -> Array:
    """Sums of their products are exact. Unsigned ones use the top bit, which shows their type."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype.numpy)


def random_bits(dtype: DType, count: int, seed: int = 0) -> Array:
    """Every bit pattern is as likely as any other."""
    raw = np.random.default_rng(seed).integers(0, 256, count * dtype.bytes, np.uint8)
    return raw > 127 if dtype is DType.BOOL else raw.view(dtype.numpy)


def swizzled(array: Array, row_bytes: int = SWIZZLE_ROW) -> Array:
    """Its elements in a row, with the swizzle for lines of this length, which undoes itself."""
    units = np.ascontiguousarray(array).reshape(-1, SWIZZLE_ROWS, SWIZZLE_UNIT // array.itemsize)
    rows = np.arange(len(units))[:, None]
    return np.ravel(units[rows, np.arange(SWIZZLE_ROWS) ^ rows % (row_bytes // SWIZZLE_UNIT)])
