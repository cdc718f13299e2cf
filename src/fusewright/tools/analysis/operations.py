"""How much arithmetic a kernel has to do, and which of a chip's units does it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import TRANSCENDENTALS, Op
from fusewright.fusion import expr as e
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.attention import Attention
from fusewright.fusion.splitting import size_of
from fusewright.kernel import ir

_COUNTS = dict.fromkeys(
    (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM, Op.MAX, Op.MIN, Op.SQRT, Op.EXP2, *TRANSCENDENTALS), 1
) | {Op.FMA: 2}


class Unit(NamedTuple):
    """A kind of arithmetic that has a peak rate of its own."""

    dtype: DType
    is_matrix: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} {'matrix' if self.is_matrix else 'FMA'}"


def flops(algorithm: Algorithm) -> int:
    """An operation counts once for each point of the axes that it depends on.

    So a product is 2MNK, and work that a schedule repeats or pads does not count.
    """
    total = 0
    for node in e.walk(*algorithm.nest.roots):
        if isinstance(node, e.Apply):
            total += _COUNTS.get(node.op, 0) * size_of(node.free)
        elif isinstance(node, e.Loop):
            total += size_of(node.free) * node.axis.size
    attention = algorithm.attention
    return round(total * _unmasked_share(attention)) if attention else total


def _unmasked_share(attention: Attention) -> float:
    rows, keys = np.arange(attention.row.size), attention.key.size
    first, last = np.zeros_like(rows), np.full_like(rows, keys - 1)
    for edge in attention.band.firsts:
        first = np.maximum(first, edge.base.bounds[0] + edge.slope * rows)
    for edge in attention.band.lasts:
        last = np.minimum(last, edge.base.bounds[1] + edge.slope * rows)
    return float(np.clip(last - first + 1, 0, attention.band.most_keys(1, keys)).mean()) / keys


def unit_of(kernel: ir.Kernel) -> Unit:
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Mma):
            return Unit(statement.atom.operand, is_matrix=True)
        if isinstance(statement, ir.WgmmaBatch):
            return Unit(statement.atom.warp.operand, is_matrix=True)
    is_double = any(parameter.dtype is DType.F64 for parameter in kernel.parameters)
    return Unit(DType.F64 if is_double else DType.F32)
