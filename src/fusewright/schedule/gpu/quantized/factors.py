"""A product's operand as codes and their scales, however the model spells it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.normal import uncast
from fusewright.fusion.ranges import integer_range, outcomes
from fusewright.fusion.sums import factors
from fusewright.schedule.gpu.atoms import narrowed
from fusewright.schedule.gpu.matvec.forms import e2m1_in, shared_by

GROUPS = (16, 32, 64, 128)  # columns that share a scale


@dataclass(frozen=True)
class CodedFactor:
    """`centred * scales * gains`. The scales vary along the sum, and the gains do not.

    `centred` is a code less any zero point, and float16 holds it.
    """

    centred: e.Expr
    floats: DType | None  # the code's type, unless it is an integer
    limits: tuple[int, int]  # of integers
    scales: tuple[e.Expr, ...]
    gains: tuple[e.Expr, ...]
    group: int  # columns along which no scale changes

    @property
    def is_nibbles(self) -> bool:
        """Whether it has about as few values as four bits tell apart, with any zero points."""
        low, high = self.limits
        return self.floats is DType.F4E2M1 if self.floats else high - low < 32

    def fits(self, dtype: DType) -> bool:
        """Whether a type holds each code. Integers hold twice an E2M1."""
        if self.floats is DType.F4E2M1:
            return dtype is DType.I8 or (dtype.is_float and dtype.mantissa_bits > 2)
        if self.floats:
            return dtype in (self.floats, DType.F16)
        low, high = self.limits
        if dtype.is_float:
            return dtype.mantissa_bits > 2 and max(-low, high) <= 2 << dtype.mantissa_bits
        return dtype.limits[0] <= low and high <= dtype.limits[1]


def coded_factor(value: e.Expr, depth: Axis) -> CodedFactor | None:
    """It leaves out any rounding of the scaled codes to 16 bits."""
    if is_dynamic(depth.size):
        return None
    parts = _unrounded_factors(value, depth)
    scales = [each for each in parts if shared_by(each, depth, GROUPS[0])]
    fine = [each for each in parts if each not in scales]
    if len(fine) != 1 or not all(each.dtype.is_float for each in scales):
        return None
    centred, floats, limits = fine[0], None, (0, 0)
    numbers = [each.number for each in scales if isinstance(each, e.Const)]
    if (own := narrowed(centred).dtype).is_float and own.bits == 8:
        centred, floats = narrowed(centred), own
    elif found := e2m1_in(centred, depth):
        centred, floats = times(centred, 1 / found[1]), DType.F4E2M1
        numbers.append(found[1])
    elif (whole := integer_range(centred)) and max(map(abs, whole)) < 512:
        limits = whole
    else:
        return None
    gains = [x for x in scales if depth not in x.free and not isinstance(x, e.Const)]
    if (number := math.prod(numbers)) != 1:
        gains.append(e.const(number, DType.F32))
    scales = [uncast(x) if exponent_of(uncast(x)) else x for x in scales if depth in x.free]
    group = max(n for n in GROUPS if all(shared_by(each, depth, n) for each in scales))
    return CodedFactor(centred, floats, limits, tuple(scales), tuple(gains), group)


def exponent_of(scale: e.Expr) -> e.Expr | None:
    """The E8M0 byte that it is the value of. The least may count as 0, and NaN as infinity."""
    nodes = e.walk(
        scale, enter=lambda node: isinstance(node, e.Apply) and node.dtype is not DType.U8
    )
    byte = next((each for each in nodes if each.dtype is DType.U8 and each.free), None)
    every = np.arange(256, dtype=np.uint8)
    found = outcomes(e.cast(scale, DType.F32), {byte: every}) if byte else None
    if found is None or found.size != every.size or np.isfinite(found[-1]):
        return None
    powers = np.exp2(every[1:-1] - 127.0)
    return byte if np.array_equal(found[1:-1], powers) and 0 <= found[0] < powers[0] else None


def times(value: e.Expr, number: float) -> e.Expr:
    return e.apply(Op.MUL, e.cast(value, DType.F32), e.const(number, DType.F32))


def _unrounded_factors(value: e.Expr, depth: Axis) -> list[e.Expr]:
    found = []
    for part in factors(value, lambda each: not shared_by(each, depth, GROUPS[0])):
        inner = uncast(part)
        is_product = inner is not part and isinstance(inner, e.Apply) and inner.op is Op.MUL
        is_opened = is_product and not shared_by(part, depth, GROUPS[0])
        found += _unrounded_factors(inner, depth) if is_opened else [part]
    return found
