"""The parts of a mixture-of-experts layer. Only the chosen experts are ever read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph.builder.functions import clip
from fusewright.graph.builder.gathers import gather
from fusewright.graph.builder.reductions import matmul, reduce
from fusewright.graph.builder.tensor import Proxy
from fusewright.graph.builder.views import repeat, squeeze, unsqueeze
from fusewright.ops.activations import swish
from fusewright.ops.codes import decoded
from fusewright.ops.packed import times_gains
from fusewright.ops.quantized import dequantize, dequantize_blocks, e2m1, unpack


@dataclass(frozen=True)
class PackedExperts:
    """Unsigned fields, whose zero point is half their range unless it is given."""

    packed: Proxy  # [experts, rows, bytes]
    bits: int
    columns: int
    block: int | None  # columns that share a scale; None for the whole row
    scales: Proxy  # [experts, rows, blocks], or [experts, rows]
    zero_points: Proxy | None  # like the scales, but packed along the last axis

    def select(self, chosen: Proxy) -> Proxy:
        codes = unpack(gather(self.packed, chosen), self.bits, self.columns)
        scales = gather(self.scales, chosen)
        zero: Proxy | int = 2 ** (self.bits - 1)
        if self.zero_points is not None:
            zero = unpack(gather(self.zero_points, chosen), self.bits, scales.shape[-1])
        if self.block is not None:
            return dequantize_blocks(codes, scales, zero, self.block)
        zero = unsqueeze(zero, -1) if isinstance(zero, Proxy) else zero
        return dequantize(codes, unsqueeze(scales, -1), zero)


@dataclass(frozen=True)
class FloatExperts:
    """Small floats, with a scale for each block of rows and columns, or with none."""

    codes: Proxy  # [experts, rows, columns]: fp8, or the bits of E2M1 as uint8
    scales: Proxy | None  # [experts, blocks down, blocks across]
    block: tuple[int, int]
    dtype: DType

    def select(self, chosen: Proxy) -> Proxy:
        codes = gather(self.codes, chosen)
        values = e2m1(codes, self.dtype) if codes.dtype is DType.U8 else codes.cast(self.dtype)
        if self.scales is None:
            return values
        scales = gather(self.scales, chosen)
        # A scale of 8 bits or fewer loses none of them in 16.
        scales = decoded(scales).cast(self.dtype) if scales.dtype.bits == 8 else scales
        for axis, size in zip((-2, -1), self.block, strict=True):
            scales = repeat(scales, axis, size, codes.shape[axis])
        if scales.dtype is self.dtype:
            return values * scales
        return (values.widened() * scales.widened()).cast(self.dtype)


@dataclass(frozen=True)
class Projection:
    weights: Proxy | PackedExperts | FloatExperts  # [experts, rows, columns]
    bias: Proxy | None  # [experts, rows]
    gains: Proxy | None = None  # [experts], in float32

    def __call__(self, x: Proxy, chosen: Proxy) -> Proxy:
        """Takes [a, b, columns] through the experts [a, b] to [a, b, rows]. Either b may be 1."""
        if isinstance(self.weights, Proxy):
            matrices = gather(self.weights, chosen)
        else:
            matrices = self.weights.select(chosen)
        product = squeeze(matmul(matrices, unsqueeze(x, -1)), -1)
        if self.gains is not None:
            product = times_gains(product, unsqueeze(gather(self.gains, chosen), -1))
        return product if self.bias is None else product + gather(self.bias, chosen).cast(x.dtype)


def swiglu(
    gate: Proxy,
    up: Proxy,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    limit_after_activation: bool = False,
) -> Proxy:
    if limit_after_activation:
        activated = clip(swish(gate, alpha), None, limit)
    else:
        activated = swish(clip(gate, None, limit), alpha)
    linear = up if limit is None else clip(up, -limit, limit)
    return activated * (linear + beta if beta else linear)


def through_experts(
    x: Proxy,
    chosen: Proxy,
    shares: Proxy,
    first: Sequence[Callable[[Proxy, Proxy], Proxy]],
    activate: Callable[..., Proxy],
    down: Callable[[Proxy, Proxy], Proxy],
) -> Proxy:
    """Sums `down(activate(*first(x)))` over the [tokens, top] chosen experts, by their shares."""
    outputs = down(activate(*(each(unsqueeze(x, 1), chosen) for each in first)), chosen)
    return reduce(Op.ADD, outputs * unsqueeze(shares, -1), 1)
