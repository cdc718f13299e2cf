"""Which integers an expression can be, however its bits are taken apart."""

from __future__ import annotations

import math

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op, evaluate
from fusewright.fusion.expr import Apply, Const, Expr, IndexValue, walk

_MOST_CASES = 1 << 18


def integer_range(value: Expr) -> tuple[int, int] | None:
    """Bounds on a value, if it is always an integer and there are few enough cases to try."""
    domains = ((node, _domain(node)) for node in walk(value, enter=_is_computed))
    cases = {node: np.array(domain).astype(node.dtype.numpy) for node, domain in domains if domain}
    if (found := outcomes(value, cases)) is None:
        return None
    found = found.astype(np.float64)
    if not (np.isfinite(found).all() and (found == np.floor(found)).all()):
        return None
    return int(found.min()), int(found.max())


def outcomes(value: Expr, known: dict[Expr, Array]) -> Array | None:
    """The value for each case of the known parts, if it needs nothing else."""
    nodes = list(walk(value, enter=lambda node: node not in known and isinstance(node, Apply)))
    known = known | {node: node.array.reshape(1) for node in nodes if isinstance(node, Const)}
    if not all(node in known or isinstance(node, Apply) for node in nodes):
        return None
    return _outcomes(value, known)


def is_exact(value: Expr, dtype: DType) -> bool:
    """Whether every value is an integer that a float type holds without rounding."""
    found = integer_range(value)
    return found is not None and max(map(abs, found)) <= 2 << dtype.mantissa_bits


def _is_computed(node: Expr) -> bool:
    return isinstance(node, Apply) and _domain(node) is None


def _outcomes(value: Expr, known: dict[Expr, Array]) -> Array | None:
    """Tries every case of the known parts. If those are too many, it first narrows the operands."""
    nodes = list(walk(value, enter=lambda node: node not in known))
    if _count(known, nodes) > _MOST_CASES:
        for operand in value.children:
            if (found := _outcomes(operand, known)) is None:
                return None
            known[operand] = np.unique(found.view(f"u{found.itemsize}")).view(found.dtype)
        nodes = [*dict.fromkeys(value.children), value]
        if _count(known, nodes) > _MOST_CASES:
            return None
    varying = [node for node in nodes if node in known and known[node].size > 1]
    cases = {node: known[node] for node in nodes if node in known}
    cases |= zip(varying, np.meshgrid(*map(known.__getitem__, varying), sparse=True), strict=True)
    for node in nodes:
        if isinstance(node, Apply) and node not in cases:
            cases[node] = evaluate(node.op, [cases[each] for each in node.operands], node.dtype)
    return cases[value].reshape(-1)


def _count(known: dict[Expr, Array], nodes: list[Expr]) -> int:
    return math.prod(known[node].size for node in nodes if node in known)


def _domain(node: Expr) -> range | None:
    """The values of a node that needs no looking into."""
    match node:
        case IndexValue(_, index):
            low, high = index.bounds
            return range(low, high + 1, index.alignment) if high - low < _MOST_CASES else None
        case Apply(_, Op.AND, (_, Const() as mask) | (Const() as mask, _)):
            return range(int(mask.number) + 1) if 0 <= mask.number < 256 else None
        case Apply(DType.I8 | DType.U8, Op.CAST, (source,)) if source.dtype.is_float:
            pass  # quantised
        case Apply() | Const():
            return None
    least, most = node.dtype.limits
    is_small = node.dtype.bytes == 1 and not node.dtype.is_float
    return range(int(least), int(most) + 1) if is_small else None
