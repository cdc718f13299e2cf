"""Quantises weights as they are loaded, with generated kernels and a slab at a time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.core.system import forking
from fusewright.graph import builder as b
from fusewright.graph.nodes import Graph
from fusewright.llm import arguments
from fusewright.llm.blocks.linear import Linear
from fusewright.llm.blocks.model import LanguageModel
from fusewright.llm.blocks.records import replaced
from fusewright.llm.checkpoint.matrices import Dense, WeightMatrix
from fusewright.ops import quantized
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

GROUP = 32  # columns that share a scale
SCALE_TYPE = DType.BF16

_BITS = {"int4": 4, "int8": 8}
_SLAB = 1 << 13  # groups
# How many steps past the last code a group's extreme may lie. Clipping it makes the steps finer.
_OVERSHOOTS = np.linspace(-1, 0.875, 16, dtype=np.float32)

_compiling = forking.lock()  # several threads load a checkpoint


def weight_bits(weights: str | None) -> int | None:
    if weights is None:
        return None
    if not isinstance(weights, str) or weights not in _BITS:
        arguments.refuse("weights", " or ".join(_BITS), weights)
    return _BITS[weights]


@dataclass(frozen=True, eq=False)
class Quantized(WeightMatrix):
    """Unsigned codes around half their range, times a scale for each group."""

    floats: WeightMatrix
    bits: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.floats.shape

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // GROUP * (GROUP * self.bits // 8 + SCALE_TYPE.bytes)

    @property
    def form(self) -> Hashable:
        return type(self), self.bits

    def read(self) -> Sequence[Array]:
        (values,) = self.floats.read()
        parts = quantize_groups(values.reshape(-1, GROUP), self.bits)
        return [each.reshape(*values.shape[:-1], -1) for each in parts]

    def decode(self, arrays: Sequence[b.Proxy], dtype: DType) -> b.Proxy:
        codes, scales = quantized.unpack(arrays[0], self.bits), arrays[1].cast(dtype)
        return quantized.dequantize_blocks(codes, scales, 2 ** (self.bits - 1), GROUP)


def quantized_model(model: LanguageModel, bits: int | None) -> LanguageModel:
    def change(matrix: WeightMatrix, role: str) -> WeightMatrix:
        if bits is None or role == "exact" or matrix.form is not Dense or matrix.shape[-1] % GROUP:
            return matrix
        return made.setdefault(matrix, Quantized(matrix, bits))

    made: dict[WeightMatrix, WeightMatrix] = {}
    changed: LanguageModel = replaced(
        model, Linear, lambda each: replace(each, matrix=change(each.matrix, each.role))
    )
    return changed


def quantize_groups(groups: Array, bits: int) -> tuple[Array, Array]:
    """The packed codes and the scales of [groups, GROUP] values."""
    codes = np.empty((len(groups), GROUP * bits // 8), np.uint8)
    scales = np.empty(len(groups), SCALE_TYPE.numpy)
    with _compiling:
        loaded = _program(bits, DType.of(groups.dtype)).loaded
    for start in range(0, len(groups), _SLAB):
        part = slice(start, start + _SLAB)
        slab = groups[part]
        count = len(slab)
        made = loaded.run({"x": slab if count == _SLAB else np.resize(slab, (_SLAB, GROUP))})
        codes[part], scales[part] = (np.asarray(made[n])[:count] for n in ("codes", "scales"))
    return codes, scales


@cache
def _program(bits: int, dtype: DType) -> Executable:
    return Executable.from_graph(_graph(bits, dtype), find_target("cpu"))


def _graph(bits: int, dtype: DType) -> Graph:
    """Each group takes the scale with the least squared error, of a few near its extreme's."""
    half, source = 2 ** (bits - 1), b.placeholder("x", dtype, (_SLAB, GROUP))

    def steps(values: b.Proxy, scale: b.Proxy) -> b.Proxy:
        ratio = values * b.where(scale.equals(0), 0, 1 / scale)
        return b.clip(b.apply(Op.ROUND, ratio), -half, half - 1)

    x = source.cast(DType.F32)
    low, high = (b.reduce(op, x, -1, keep=True) for op in (Op.MIN, Op.MAX))
    # The scale takes the sign that puts the extreme on the side with one more code.
    extreme = b.where(high > -low, high, low)
    candidates = (extreme / b.constant(-half - _OVERSHOOTS)).cast(SCALE_TYPE)
    tried, each = b.unsqueeze(candidates.cast(DType.F32), -1), b.unsqueeze(x, 1)
    misses = each - steps(each, tried) * tried
    _, best = b.top_k(b.reduce(Op.ADD, misses * misses, -1), 1, largest=False)
    scales = b.gather_elements(candidates, best, -1)
    codes = (steps(x, scales.cast(DType.F32)) + half).cast(DType.U8)
    if bits == 4:
        codes = b.slice_axis(codes, -1, 0, None, 2) + b.slice_axis(codes, -1, 1, None, 2) * 16
    return b.finish([source], {"codes": codes, "scales": b.squeeze(scales, -1)})
