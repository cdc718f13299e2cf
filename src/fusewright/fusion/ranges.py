"""Which integers an expression can be, however its bits are taken apart."""

from __future__ import annotations

import math

import numpy as np

from fusewright.dtypes import Array, DType
from fusewright.fusion.expr import Apply, Const, Expr, IndexValue, walk
from fusewright.scalar import Op, evaluate

_MOST_CASES = 1 << 18


def integer_range(value: Expr) -> tuple[int, int] | None:
    """The least and greatest value, if all are integers and there are few enough to try."""

    def computed(node: Expr) -> bool:
        return isinstance(node, Apply) and _domain(node) is None

    nodes = list(walk(value, enter=computed))
    leaves = {n: _domain(n) for n in nodes if not computed(n) and not isinstance(n, Const)}
    domains = [domain for domain in leaves.values() if domain is not None]
    if len(domains) < len(leaves) or math.prod(map(len, domains)) > _MOST_CASES:
        return None
    cases: dict[Expr, Array] = {
        leaf: grid.astype(leaf.dtype.numpy)
        for leaf, grid in zip(leaves, np.meshgrid(*domains, sparse=True), strict=True)
    }
    for node in nodes:
        if isinstance(node, Const):
            cases[node] = node.array
        elif isinstance(node, Apply) and node not in cases:
            cases[node] = evaluate(node.op, [cases[each] for each in node.operands], node.dtype)
    outcomes = cases[value].astype(np.float64)
    if not (np.isfinite(outcomes).all() and (outcomes == np.floor(outcomes)).all()):
        return None
    return int(outcomes.min()), int(outcomes.max())


def is_exact(value: Expr, dtype: DType) -> bool:
    """Whether every value is an integer that a float type holds without rounding."""
    found = integer_range(value)
    return found is not None and max(map(abs, found)) <= 2 << dtype.mantissa_bits


def _domain(node: Expr) -> range | None:
    """The values of a node that needs no looking into."""
    match node:
        case IndexValue(_, index):
            low, high = index.bounds
            return range(low, high + 1, index.alignment) if high - low < _MOST_CASES else None
        case Apply(_, Op.AND, (_, Const() as mask) | (Const() as mask, _)):
            return range(int(mask.number) + 1) if 0 <= mask.number < 256 else None
        case Apply() | Const():
            return None
    least, most = node.dtype.limits
    return range(int(least), int(most) + 1) if node.dtype.bytes == 1 else None
