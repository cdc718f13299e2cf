"""What a product of codes leaves to its epilogue: steady scales, and a zero point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.held import held_in
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.fusion.rewrite import rewrite
from fusewright.fusion.splitting import position_of
from fusewright.fusion.sums import product
from fusewright.schedule.activations import contracted
from fusewright.schedule.frame import Packed
from fusewright.schedule.gpu.matvec.packing import enumerated
from fusewright.schedule.gpu.quantized.factors import CodedFactor, times

Sides = Sequence[tuple[CodedFactor, CodedFactor]]  # of each dot


class TypedCodes(NamedTuple):
    """A factor's codes are `(value - zero) * gain`."""

    value: e.Expr
    gain: float = 1
    zero: e.Expr | None = None


TypedPair = tuple[TypedCodes, TypedCodes]


def with_gains(matmul: Matmul, sides: Sides, typed: Sequence[TypedPair]) -> Matmul:
    """Whatever does not vary along the sums joins the epilogue."""
    replaced: dict[e.Expr, e.Expr] = {}
    for load, dot in held_in(matmul.value).items():
        (left, right), (a, b) = sides[dot], typed[dot]
        if load.dtype.is_integer:
            replaced[load] = e.apply(Op.DIV, load, e.const(round(1 / a.gain), load.dtype))
            continue
        total = times(load, a.gain * b.gain)
        if b.zero:
            total = e.apply(Op.SUB, total, e.apply(Op.MUL, b.zero, _row_sums(left, matmul.depth)))
        total = e.apply(Op.MUL, total, product([*left.gains, *right.gains], DType.F32))
        if total is not e.cast(load, DType.F32):
            assert isinstance(total, e.Apply)
            replaced[load] = e.Apply(load.dtype, total.op, total.operands)  # which rounds nothing
    return replace(matmul, value=contracted(rewrite(matmul.value, replaced=replaced)))


def _row_sums(weights: CodedFactor, depth: Axis) -> e.Expr:
    terms, chosen = enumerated(product([weights.centred, *weights.scales], DType.F32))
    sums = e.reduce(Op.ADD, depth, terms, 0)
    axes = sorted(sums.free, key=str)
    return e.load(Packed(Nest.over(axes, sums)), position_of(axes).substitute(chosen))
