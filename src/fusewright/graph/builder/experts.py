"""The parts of a mixture-of-experts layer. Only the chosen experts are ever read."""

from dataclasses import dataclass

from fusewright.graph.builder.functions import clip, swish
from fusewright.graph.builder.gathers import gather
from fusewright.graph.builder.quantized import dequantize, dequantize_blocks, unpack
from fusewright.graph.builder.reductions import matmul, reduce
from fusewright.graph.builder.tensor import Tensor
from fusewright.graph.builder.views import squeeze, unsqueeze
from fusewright.scalar import Op


@dataclass(frozen=True)
class PackedExperts:
    """Unsigned fields, whose zero point is half their range unless it is given."""

    packed: Tensor  # [experts, rows, bytes]
    bits: int
    columns: int
    block: int | None  # columns that share a scale; None for the whole row
    scales: Tensor  # [experts, rows, blocks], or [experts, rows]
    zero_points: Tensor | None  # like the scales, but packed along the last axis

    def select(self, chosen: Tensor) -> Tensor:
        codes = unpack(gather(self.packed, chosen), self.bits, self.columns)
        scales = gather(self.scales, chosen)
        zero: Tensor | int = 2 ** (self.bits - 1)
        if self.zero_points is not None:
            zero = unpack(gather(self.zero_points, chosen), self.bits, scales.shape[-1])
        if self.block is not None:
            return dequantize_blocks(codes, scales, zero, self.block)
        zero = unsqueeze(zero, -1) if isinstance(zero, Tensor) else zero
        return dequantize(codes, unsqueeze(scales, -1), zero)


@dataclass(frozen=True)
class Projection:
    weights: Tensor | PackedExperts  # [experts, rows, columns]
    bias: Tensor | None  # [experts, rows]

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Takes [tokens, 1 or top, columns] through [tokens, top] to [tokens, top, rows]."""
        if isinstance(self.weights, Tensor):
            matrices = gather(self.weights, chosen)
        else:
            matrices = self.weights.select(chosen)
        product = squeeze(matmul(matrices, unsqueeze(x, -1)), -1)
        return product if self.bias is None else product + gather(self.bias, chosen).cast(x.dtype)


def swiglu(
    gate: Tensor,
    up: Tensor,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    limit_after_activation: bool = False,
) -> Tensor:
    if limit_after_activation:
        activated = clip(swish(gate, alpha), None, limit)
    else:
        activated = swish(clip(gate, None, limit), alpha)
    linear = up if limit is None else clip(up, -limit, limit)
    return activated * (linear + beta if beta else linear)


def mix(outputs: Tensor, shares: Tensor) -> Tensor:
    """Sums [tokens, top, rows] over the chosen experts, weighted by [tokens, top]."""
    return reduce(Op.ADD, outputs * unsqueeze(shares, -1), 1)
