"""The error function in f32, where one instruction looks a vector up in a table of eight.

Short polynomials on pieces of the range take half the instructions of an exponential.
"""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.target.elementary.primitives import Primitives
from fusewright.target.llvm.builder import LlvmValue

PIECES, STEP = 8, 17 / 32  # piece n lies around n * STEP
_IS_ONE_FROM = 3.98
_NO_FRACTION = 1.5 * 2**23
_LOOK_UPS = {8: "llvm.x86.avx2.permps", 16: "llvm.x86.avx512.permvar.sf.512"}

# In the distance from a piece's middle, as `tests/target/fit_erf_pieces.py` finds them, lowest
# power first. The first piece's is of erf(x) - x.
_POLYNOMIALS = (
    (0.0, 0.12837917, -7.610075e-07, -0.3760838, -0.0007513187, 0.11860693, -0.020225657),
    (0.54752845, 0.8509142, -0.452048, -0.12356981, 0.18347111, -0.0009996202, -0.047580354),
    (0.8670583, 0.36490336, -0.38771054, 0.1529394, 0.0480137, -0.06474764, 0.009740748),
    (0.9757977, 0.08898751, -0.14182338, 0.1210508, -0.049186543, -0.005684806, 0.015809543),
    (0.997346, 0.012340748, -0.026225666, 0.03304568, -0.026325652, 0.012261665, -0.001981613),
    (
        0.9998277,
        0.0009732637,
        -0.0025835712,
        0.004250568,
        -0.0048325784,
        0.0038936608,
        -0.0017317007,
    ),
    (
        0.99999344,
        4.365547e-05,
        -0.00013841041,
        0.00028014326,
        -0.00042151017,
        0.00045451685,
        -0.00019501537,
    ),
    (
        0.9999999,
        1.113925e-06,
        -7.036677e-06,
        9.803777e-06,
        6.5148844e-05,
        2.4798052e-05,
        -0.00068966683,
    ),
)


def erf(unit: Primitives, x: LlvmValue) -> LlvmValue:
    """Within 2 ulp, for one whole register."""
    size = abs(x).at_most(_IS_ONE_FROM)
    shifted = unit.multiply_add(size, 1 / STEP, _NO_FRACTION)
    t = unit.multiply_add(shifted - _NO_FRACTION, -STEP, size)

    def looked_up(row: tuple[float, ...]) -> LlvmValue:
        table = x.builder.constant(x.type, row * (x.width // PIECES))
        return x.builder.call(x.type, _LOOK_UPS[x.width], table, shifted.view(DType.I32))

    first, *middle, total = map(looked_up, zip(*_POLYNOMIALS, strict=True))
    for coefficient in reversed(middle):
        total = unit.multiply_add(total, t, coefficient)
    # Only in the first piece is the distance the larger.
    return unit.multiply_add(total, t, first.at_least(t)).intrinsic("copysign", x)
