"""Reductions, contractions and top-k."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import ORIGIN, greatest, same
from fusewright.core.index import unflatten
from fusewright.core.scalar import Op, identity
from fusewright.errors import ModelError
from fusewright.graph.builder.functions import exp, log1p
from fusewright.graph.builder.gathers import gather_elements
from fusewright.graph.builder.shapes import common_shape, extents_of, resolve_axes
from fusewright.graph.builder.tensor import (
    Proxy,
    apply,
    arrange,
    empty,
    full,
    indices_of,
    read,
    refined,
    where,
)
from fusewright.graph.builder.views import move_axis, reshape, unsqueeze
from fusewright.graph.nodes import Reduce, TopK

Axes = int | Sequence[int]


def _resolve(axes: Axes, rank: int) -> list[int]:
    return sorted(resolve_axes([axes] if isinstance(axes, int) else axes, rank))


def reduce(op: Op, x: Proxy, axes: Axes, keep: bool = False) -> Proxy:
    """Folds axes away by ADD, MUL, MAX or MIN; `keep` leaves them with extent 1."""
    if x.dtype is DType.BOOL:
        return reduce(op, x.cast(DType.U8), axes, keep).cast(DType.BOOL)
    folded = _resolve(axes, x.rank)
    if not folded:
        return x
    kept = [axis for axis in range(x.rank) if axis not in folded]
    shape, inner = [x.shape[axis] for axis in kept], [x.shape[axis] for axis in folded]
    if x.size:
        rows = (*shape, math.prod(inner))
        *outer, last = indices_of(rows)
        by_axis = dict(zip(kept + folded, (*outer, *unflatten(last, inner)), strict=True))
        source = read(x, rows, [by_axis[axis] for axis in range(x.rank)])
        result = Proxy(Reduce(x.dtype, extents_of(shape), ORIGIN.get(), op, source.node))
    else:
        result = full(shape, identity(op, x.dtype), x.dtype)
    return unsqueeze(result, *folded) if keep else result


def mean(x: Proxy, axes: Axes, keep: bool = False) -> Proxy:
    """Sums in a wide type, because the sum may overflow where the mean does not."""
    count = math.prod(x.shape[axis] for axis in _resolve(axes, x.rank))
    count = 1 if x.dtype.is_integer and not x.size else count  # no integer stands for 0 / 0
    wide = x.cast(DType.I64) if x.dtype.is_integer and x.dtype.bits < 64 else x.widened()
    return (reduce(Op.ADD, wide, axes, keep) / count).cast(x.dtype)


def softmax(x: Proxy, axes: Axes) -> Proxy:
    count = math.prod(x.shape[axis] for axis in _resolve(axes, x.rank))
    if x.dtype is DType.F16 and greatest(count) > float(np.finfo(np.float16).max):
        return softmax(x.widened(), axes).cast(x.dtype)  # the sum can reach the count
    powers = exp(x - reduce(Op.MAX, x, axes, keep=True))
    return powers / reduce(Op.ADD, powers, axes, keep=True)


def log_sum_exp(x: Proxy, axes: Axes, keep: bool = False) -> Proxy:
    peak = reduce(Op.MAX, x, axes, keep=True)
    shift = where(abs(peak) < math.inf, peak, 0)
    total = apply(Op.LOG, reduce(Op.ADD, exp(x - shift), axes, keep))
    return total + reshape(shift, total.shape)


def log_sum_of_powers(shifted: Proxy, is_peak: Proxy, axes: Axes) -> Proxy:
    """Of values less their maximum. Its own 1 is left out, as it would swallow small terms."""
    ties = reduce(Op.ADD, is_peak.cast(shifted.dtype), axes, keep=True) - 1
    return log1p(ties + reduce(Op.ADD, where(is_peak, 0, exp(shifted)), axes, keep=True))


def log_softmax(x: Proxy, axes: Axes) -> Proxy:
    shifted = (x - reduce(Op.MAX, x, axes, keep=True)).widened()
    precise = log_sum_of_powers(shifted, shifted.equals(0), axes)
    plain = apply(Op.LOG, reduce(Op.ADD, exp(shifted), axes, keep=True))
    return (shifted - refined(precise, plain)).cast(x.dtype)


def top_k(x: Proxy, count: int, axis: int = -1, largest: bool = True) -> tuple[Proxy, Proxy]:
    """The best values along an axis and their positions, best first."""
    rows = move_axis(x, axis, -1)
    if x.dtype is DType.BOOL or not 0 <= count <= rows.shape[-1]:
        raise ModelError(f"cannot take the top {count} along axis {axis} of {x}")
    shape = (*rows.shape[:-1], count)
    if 0 in shape:
        chosen = empty(shape, DType.I64)
    else:
        chosen = Proxy(TopK(DType.I64, extents_of(shape), ORIGIN.get(), rows.node, largest))
    return move_axis(gather_elements(rows, chosen, -1), -1, axis), move_axis(chosen, -1, axis)


def order_keys(x: Proxy) -> Proxy:
    """Signed integers of 32 or 64 bits that compare as `top_k` ranks the values."""
    dtype = DType.I64 if x.dtype.bits == 64 else DType.I32
    if x.dtype.is_float:
        bits = x.bitcast(DType(f"int{x.dtype.bits}"))
        magnitude = bits & bits.dtype.limits[1]
        signed = where(bits < 0, -magnitude, magnitude).cast(dtype)
        return where(x.equals(x), signed, dtype.limits[1])
    if x.dtype in (DType.U32, DType.U64):
        return x.bitcast(dtype) ^ dtype.limits[0]
    return x.cast(dtype)


def matmul_factors(a: Proxy, b: Proxy) -> tuple[Proxy, Proxy]:
    """Both operands, laid over the axes of their product and then the summed axis."""
    if not a.rank or not b.rank or not same(a.shape[-1], b.shape[max(b.rank - 2, 0)]):
        raise ModelError(f"cannot multiply the matrices {list(a.shape)} and {list(b.shape)}")
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:], a.shape[-1])
    row, column, inner = len(batch), len(shape) - 2, len(shape) - 1
    left = [*range(row - a.rank + 2, row), row, inner] if a.rank > 1 else [inner]
    right = [*range(row - b.rank + 2, row), inner, column] if b.rank > 1 else [inner]
    return arrange(a, shape, left), arrange(b, shape, right)


def matmul(a: Proxy, b: Proxy) -> Proxy:
    """NumPy's: a vector is a row on the left and a column on the right, and batches broadcast."""
    left, right = matmul_factors(a, b)
    return reduce(Op.ADD, left * right, -1)


def _labels(term: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are numbered from its end."""
    head, ellipsis, tail = term.partition("...")
    spare = rank - len(head) - len(tail)
    if spare < 0 or (spare and not ellipsis):
        raise ModelError(f"the term {term!r} does not fit rank {rank}")
    return [*head, *map(str, range(-spare, 0)), *tail]


def _parse_einsum(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = left.split(",")
    well_formed = all(re.fullmatch(r"[a-zA-Z]*(\.{3})?[a-zA-Z]*", t) for t in (*written, right))
    if not well_formed or len(written) != len(ranks):
        raise ModelError(f"{equation!r} is not an equation for {len(ranks)} operands")
    terms = [_labels(term, rank) for term, rank in zip(written, ranks, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    spare = sum(not label.isalpha() for label in counts) if "..." in right else 0
    result = _labels(right, len(right.replace("...", "")) + spare)
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ModelError(f"the result of {equation!r} has a repeated or unknown label")
    return terms, result


def _contract(factors: Sequence[tuple[Proxy, list[str]]], result: list[str]) -> Proxy:
    extents: dict[str, int] = {}
    for x, term in factors:
        for label, extent in zip(term, x.shape, strict=True):
            (extents[label],) = common_shape((extents.get(label, 1),), (extent,))
    order = [*result, *(label for label in extents if label not in result)]
    shape = [extents[label] for label in order]
    first, *rest = (arrange(x, shape, [*map(order.index, term)]) for x, term in factors)
    product = first * rest[0] if rest else first
    return reduce(Op.ADD, product, range(len(result), len(order)))


def einsum(equation: str, *operands: Proxy) -> Proxy:
    """Contracts two operands at a time, from the left."""
    terms, result = _parse_einsum(equation, [x.rank for x in operands])
    factors = list(zip(operands, terms, strict=True))
    # An operand that is not summed over waits, if it would only enlarge the first pair's product.
    for place, other in ((0, 1), (1, 0)) if len(factors) > 2 else ():
        labels = set(terms[place])
        if labels <= set(result) and not labels <= set(terms[other]):
            factors.append(factors.pop(place))
            break
    while len(factors) > 2:
        pair, rest = factors[:2], factors[2:]
        needed = set(result).union(*(term for _, term in rest))
        kept = [label for label in dict.fromkeys(pair[0][1] + pair[1][1]) if label in needed]
        factors = [(_contract(pair, kept), kept), *rest]
    return _contract(factors, result)
