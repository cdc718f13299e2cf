"""The sine and the cosine, in f32 and f64, for arguments of any size."""

from __future__ import annotations

import functools
import math

from fusewright.core.dtypes import DType
from fusewright.kernel.ir import Type
from fusewright.target.elementary import polynomials
from fusewright.target.elementary.constants import HALF_PI, split
from fusewright.target.elementary.primitives import Primitives, nearest_multiple, polynomial
from fusewright.target.llvm.builder import UNSIGNED, LlvmValue
from fusewright.target.llvm.vectors import join

_LARGE = 2.0**20  # below it, a count of quarter turns times 33 bits is exact in f64
_HALF_PI_PARTS = {DType.F32: split(HALF_PI, 32), DType.F64: split(HALF_PI, 32, 65)}


def sin(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 2 ulp in f32 and 3 in f64."""
    sign = x.bits() & (1 << (x.dtype.bits - 1))
    return (_shifted_sine(unit, abs(x), 0).bits() ^ sign).view(x.dtype)


def cos(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 2 ulp in f32 and 3 in f64."""
    return _shifted_sine(unit, abs(x), 1)


def _shifted_sine(unit: Primitives, x: LlvmValue, quarter_turns: int) -> LlvmValue:
    dtype = x.dtype
    quadrant, angle = _reduce(unit, x)
    quadrant, angle = quadrant.convert(UNSIGNED[dtype.bits]) + quarter_turns, angle.convert(dtype)
    square = angle * angle
    sine = unit.multiply_add(
        angle * square, polynomial(unit, square, polynomials.SIN[dtype]), angle
    )
    cosine = polynomial(unit, square, (1, *polynomials.COS[dtype]))
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def _reduce(unit: Primitives, x: LlvmValue) -> tuple[LlvmValue, LlvmValue]:
    """The nearest number of quarter turns, modulo 4, and the angle that is left, as an f64."""
    builder, wide = x.builder, x.convert(DType.F64)
    turns, count = nearest_multiple(unit, wide, 2 / math.pi)
    left = wide
    for part in _HALF_PI_PARTS[x.dtype]:
        left = unit.multiply_add(turns, -part, left)
    quadrant, angle = builder.slot_holding(count), builder.slot_holding(left)
    is_large = (x >= _LARGE) & (x < math.inf)
    with builder.when(is_large.any()):
        builder.add_global(_large_reduction(builder.rare_function))
        pairs = [
            builder.call(Type(DType.U64, 2), "reduce.large", element)
            for element in is_large.select(wide, _LARGE).elements()
        ]
        counts, angles = (join([pair.element(index) for pair in pairs]) for index in (0, 1))
        quadrant.set(is_large.select(counts, count))
        angle.set(is_large.select(angles.view(DType.F64), left))
    return quadrant.get(), angle.get()


@functools.cache
def _large_reduction(attributes: str) -> str:
    """A function that gives a large f64's quadrant, and the bits of the angle that is left.

    It multiplies the significand by the 192 bits of 2/pi that matter at its exponent: higher ones
    only add whole turns. The product counts quarter turns in fixed point, with 190 places.
    """
    digits = int(2 ** (2047 - 1075 + 190) / HALF_PI)  # aligned for the greatest exponent
    words = ", ".join(f"i64 {(digits >> 64 * index) % 2**64}" for index in range(20))
    return f"""
@two.over.pi = internal constant [20 x i64] [{words}]
define internal <2 x i64> @reduce.large(double %x) nounwind {attributes} {{
  %bits = bitcast double %x to i64
  %stored = and i64 %bits, {2**52 - 1}
  %significand = or i64 %stored, {2**52}
  %exponent = lshr i64 %bits, 52
  %skipped = sub i64 2047, %exponent
  %word = lshr i64 %skipped, 6
  %address = getelementptr i64, ptr @two.over.pi, i64 %word
  %next = getelementptr i64, ptr %address, i64 1
  %lower = load <3 x i64>, ptr %address, align 8
  %upper = load <3 x i64>, ptr %next, align 8
  %shift = insertelement <3 x i64> poison, i64 %skipped, i32 0
  %shifts = shufflevector <3 x i64> %shift, <3 x i64> poison, <3 x i32> zeroinitializer
  %words = call <3 x i64> @llvm.fshr(<3 x i64> %upper, <3 x i64> %lower, <3 x i64> %shifts)
  %window = bitcast <3 x i64> %words to i192
  %factor = zext i64 %significand to i192
  %turns = mul i192 %window, %factor
  %rounded = add i192 %turns, {2**189}
  %whole = lshr i192 %rounded, 190
  %quadrant = trunc i192 %whole to i64
  %low.wide = lshr i192 %turns, 62
  %low = trunc i192 %low.wide to i64
  %carried = add i192 %turns, {2**125} ; the low word is read as signed
  %high.wide = lshr i192 %carried, 126
  %high = trunc i192 %high.wide to i64
  %low.float = sitofp i64 %low to double
  %high.float = sitofp i64 %high to double
  %low.scaled = fmul double %low.float, {2.0**-64:.17e}
  %fraction = fadd double %high.float, %low.scaled
  %angle = fmul double %fraction, {math.pi * 2.0**-65:.17e}
  %angle.bits = bitcast double %angle to i64
  %half = insertelement <2 x i64> poison, i64 %quadrant, i32 0
  %pair = insertelement <2 x i64> %half, i64 %angle.bits, i32 1
  ret <2 x i64> %pair
}}"""
