"""The 8-bit types: their scales and zero points, and the codes of weights."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from fusewright.core.dtypes import Array, DType

_LEAST_SCALE = 2.0**-60  # so that the product of two is a normal float32


@dataclass(frozen=True)
class CodeFormat:
    activations: DType
    weights: DType
    largest: float  # of a weight's codes
    opset: (
        int  # the first whose QuantizeLinear gives them from float32, with a scale for each channel
    )

    def for_range(self, low: float, high: float, dtype: DType) -> tuple[Array, Array]:
        """An activation's scale and zero point. Zero is always exact."""
        if self.activations.is_float:
            return _scales(max(-low, high) / self.largest, dtype), np.zeros((), self.weights.numpy)
        scale = _scales((high - low) / 255, dtype)
        return scale, np.array(round(-low / float(scale)), self.activations.numpy)

    def for_weight(
        self, weight: Array, axis: int | None, least: Array | float = 0.0
    ) -> tuple[Array, Array]:
        """Its codes, and a scale of at least `least` for each slice along the axis."""
        others = tuple(each for each in range(weight.ndim) if each != axis)
        peaks = np.maximum(weight.max(others), -weight.min(others)).astype(np.float64)
        scales = _scales(np.maximum(peaks / self.largest, least), DType.of(weight.dtype))
        steps = np.divide(weight, np.expand_dims(scales, others), dtype=np.float32)
        if self.weights.is_integer:
            np.rint(steps, out=steps)
        return steps.clip(-self.largest, self.largest, out=steps).astype(self.weights.numpy), scales

    def rounding_errors(self, sizes: Array, span: Array) -> Array:
        """The mean square error of values of about these sizes, in a range of that span."""
        if self.activations.is_float:
            steps = np.maximum(sizes * 2**-3.5, span / self.largest * 2**-9)
        else:
            steps = span / 255
        return np.asarray(np.minimum(steps**2 / 12, sizes**2))


FORMATS = {
    "int8": CodeFormat(DType.U8, DType.I8, 127, 13),
    "fp8": CodeFormat(DType.F8E4M3, DType.F8E4M3, 448, 21),
}
NARROW_OPSET = 19  # the first whose QuantizeLinear takes 16-bit floats


def _scales(exact: Array | float, dtype: DType) -> Array:
    """Rounded up, so that the range still fits. Zeros alone have any scale."""
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call,unused-ignore]
    wanted = np.where(exact, np.maximum(exact, _LEAST_SCALE), float(info.eps))
    near = wanted.astype(dtype.numpy)
    above = np.nextafter(near, np.array(np.inf, dtype.numpy))
    return np.where(near.astype(np.float64) < wanted, above, near)
