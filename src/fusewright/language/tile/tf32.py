"""Rounds float32 to TF32. A matrix instruction would only drop the low bits, which biases sums."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.kernel.atom import TF32_BITS, TF32_MANTISSA_BITS
from fusewright.language.copies import RoundedBox
from fusewright.language.memory import Array
from fusewright.language.tile.sources import Box, Fetch, Point
from fusewright.language.tracer import error
from fusewright.language.values import Value, fma

_SIGN_AND_EXPONENT = 0xFF80_0000


def to_tf32(x: Value) -> Value:
    """The nearest float32 that has 10 bits of mantissa. A tie goes away from zero."""
    if x.dtype is not DType.F32:
        raise error(f"only f32 is rounded to TF32, not {x.dtype}")
    # Adding half a step to the bits themselves would turn some NaNs into zeros.
    power = (x.view(DType.U32) & _SIGN_AND_EXPONENT).view(DType.F32)
    beyond = fma(power, 0.5 ** (TF32_MANTISSA_BITS + 1), x)
    return (beyond.view(DType.U32) & TF32_BITS).view(DType.F32)


class RoundedFetch(Fetch):
    """Another load, rounded to TF32 on its way. Only TMA does that, so no thread copies it."""

    def __init__(self, exact: Fetch) -> None:
        self._exact, self.dtype = exact, exact.dtype
        self.offset, self.is_guarded, self.padding = exact.offset, exact.is_guarded, exact.padding

    def __str__(self) -> str:
        return str(self._exact)

    def array(self) -> Array:
        return self._exact.array()

    def tensor_map(self, box: Box, sizes: tuple[int, ...]) -> Array:
        return self._exact.tensor_map(box, RoundedBox(sizes))

    def index(self, index: Index) -> Value:
        return self._exact.index(index)

    def start(self, point: Point) -> tuple[Value, Value | bool]:
        return self._exact.start(point)

    def guard_varies(self, point: Point, axis: Axis) -> bool:
        return self._exact.guard_varies(point, axis)

    def has_runs(self, along: Axis, width: int, sharing: int = 1) -> bool:
        return False
