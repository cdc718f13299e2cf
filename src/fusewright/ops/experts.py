"""The parts of a mixture-of-experts layer. Only the chosen experts are ever read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.core.scalar import Op
from fusewright.graph.builder.functions import clip
from fusewright.graph.builder.gathers import gather
from fusewright.graph.builder.reductions import matmul, reduce
from fusewright.graph.builder.tensor import Proxy
from fusewright.graph.builder.views import reshape, squeeze, unsqueeze
from fusewright.graph.grouping import tiles_by_group
from fusewright.graph.nodes import Iota, in_order
from fusewright.ops.activations import swish
from fusewright.ops.quantized import dequantize, dequantize_blocks, unpack

# Grouping costs launches and padding, which only many repeated reads of the experts pay for.
_FEWEST_TOKENS, _FEWEST_USES, _FEWEST_REPEATED_BYTES = 48, 4, 256 << 20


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
class Projection:
    weights: Proxy | PackedExperts  # [experts, rows, columns]
    bias: Proxy | None  # [experts, rows]

    @property
    def stored(self) -> Proxy:
        return self.weights if isinstance(self.weights, Proxy) else self.weights.packed

    @property
    def bytes(self) -> int:
        """Of all experts as they lie in memory, which is less than they may be decoded to."""
        leaves = (node for node in in_order([self.stored.node]) if not node.operands)
        return sum(node.size * node.dtype.bytes for node in leaves if not isinstance(node, Iota))

    def __call__(self, x: Proxy, chosen: Proxy) -> Proxy:
        """Takes [a, b, columns] through the experts [a, b] to [a, b, rows]. Either b may be 1."""
        if isinstance(self.weights, Proxy):
            matrices = gather(self.weights, chosen)
        else:
            matrices = self.weights.select(chosen)
        product = squeeze(matmul(matrices, unsqueeze(x, -1)), -1)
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


def mix(outputs: Proxy, shares: Proxy) -> Proxy:
    """Sums [tokens, top, rows] over the chosen experts, weighted by [tokens, top]."""
    return reduce(Op.ADD, outputs * unsqueeze(shares, -1), 1)


@dataclass(frozen=True)
class Experts:
    """Each is `down(activate(gate(x), ...))`. The methods take [tokens, hidden] to the same."""

    first: Sequence[Projection]
    activate: Callable[..., Proxy]
    down: Projection

    @property
    def count(self) -> int:
        return self.down.stored.shape[0]

    def __call__(self, x: Proxy, chosen: Proxy, shares: Proxy) -> Proxy:
        """The sum of the [tokens, top] chosen experts, weighted by their shares."""
        uses = chosen.size // self.count  # of an average expert
        repeated = (uses - 1) * sum(each.bytes for each in (*self.first, self.down))
        is_costly = repeated > _FEWEST_REPEATED_BYTES
        if not (is_costly and x.shape[0] >= _FEWEST_TOKENS and uses >= _FEWEST_USES):
            return self.per_token(x, chosen, shares)
        return self.grouped(x, chosen, shares, 128 if uses >= 128 else 64 if uses > 24 else 32)

    def per_token(self, x: Proxy, chosen: Proxy, shares: Proxy) -> Proxy:
        return mix(self._through(unsqueeze(x, 1), chosen), shares)

    def grouped(self, x: Proxy, chosen: Proxy, shares: Proxy, height: int) -> Proxy:
        """Reads an expert once for each `height` of its tokens, as a batched matrix product."""
        tiling = tiles_by_group(chosen, self.count, height)
        outputs = self._through(gather(x, tiling.slot_row), unsqueeze(tiling.tile_group, 1))
        return mix(gather(reshape(outputs, (-1, outputs.shape[-1])), tiling.slot), shares)

    def _through(self, x: Proxy, chosen: Proxy) -> Proxy:
        return self.down(self.activate(*(each(x, chosen) for each in self.first)), chosen)
