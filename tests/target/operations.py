"""Kernels that apply many operations to the same operands, and what they should give."""

import functools
import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np

from fusewright import lang
from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.core.scalar import COMPARISONS, TRANSCENDENTALS, Op, evaluate
from fusewright.language.tracer import tracing
from tests.target.machines import random_bits, sink, source

COUNT = 3072  # a multiple of a warp times each width that is tried

_ANY = [Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.ABS, Op.LT, Op.LE, Op.EQ, Op.NE, Op.SELECT]
_NUMERIC = [Op.SUB, Op.NEG, Op.DIV, Op.REM]
_BITWISE = [Op.AND, Op.OR, Op.XOR, Op.NOT]
_ROUNDED = [Op.SQRT, Op.FLOOR, Op.CEIL, Op.ROUND]
FUNCTIONS = [op for op in Op if op in TRANSCENDENTALS]
_UNARY = {Op.ABS, Op.NEG, Op.NOT, Op.CAST, Op.BITCAST, Op.EXP2, *_ROUNDED, *FUNCTIONS} - {Op.POW}

# The bounds that the docstrings state, in units in the last place.
_ULPS = {Op.EXP: 1.5, Op.LOG: 1.5, Op.TANH: 2, Op.ERF: 2, Op.SIN: 2, Op.COS: 2, Op.POW: 1}
_ULPS[Op.EXP2] = 1.5
_F64_ULPS = _ULPS | {Op.SIN: 3, Op.COS: 3, Op.POW: 45}  # 45 ulp are 1e-14 at most
_NVIDIA_F32_ULPS = _ULPS | {
    Op.EXP: 5,
    Op.TANH: 5,
    Op.LOG: 3,
    Op.ERF: 3,
    Op.EXP2: 2.5,
}  # 2 from the nearest


def cases(dtype, *, functions=True):
    """Every operation on the type, with its result's type."""
    if dtype.is_float:
        ops = [*_ANY, *_NUMERIC, *_ROUNDED, Op.FMA, *(FUNCTIONS if functions else ())]
        ops += [Op.EXP2] if dtype is DType.F32 else []
    else:
        ops = [*_ANY, *_BITWISE, *([*_NUMERIC, Op.SHL, Op.SHR] if dtype.is_integer else ())]
    return [
        *((op, DType.BOOL if op in COMPARISONS else dtype) for op in ops),
        *((Op.CAST, other) for other in ARITHMETIC_TYPES if other is not dtype),
        *((Op.BITCAST, to) for to in (DType.U8, DType.F16) if to.bits <= dtype.bits),
    ]


def _arity(op):
    return 1 if op in _UNARY else 3 if op is Op.FMA else 2


def elementwise_kernel(chip, dtype, width, wanted, count=COUNT):
    """Its parameters are three operands, and then one result for each case."""
    threads, alignment = chip.lanes, width & -width
    with tracing("every", chip, blocks=count // width // threads, threads=threads) as trace:
        at = (lang.block() * threads + lang.thread()) * width
        a, b, c = (source(dtype, count).load(at, width, alignment=alignment) for _ in range(3))
        for op, to in wanted:
            if op in (Op.CAST, Op.BITCAST):
                result = a.to(to) if op is Op.CAST else a.view(to)
            elif op is Op.SELECT:
                result = lang.select(b < c, a, b)
            else:
                result = lang.compute(op, *(a, b, c)[: _arity(op)])
            ratio = result.width // width
            sink(to, count * ratio).store(at * ratio, result, alignment=alignment * ratio)
    return trace.kernel


def edges(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        lowest, highest = dtype.limits
        near_ties = [2**24 + 1, 2**30 + 2**22 + 1, 2**62 + 2**54 + 1, -(2**62) - 2**54 - 1, 65520]
        shifts = [dtype.bits - 1, dtype.bits, dtype.bits + 1, 2**32 + 1]
        numbers = [0, 1, 2, 3, 7, -1, -2, -7, lowest, lowest + 1, highest, *shifts, *near_ties]
        return np.array([n for n in numbers if lowest <= n <= highest], dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    extremes = [float(x) for x in (info.max, info.tiny, info.smallest_subnormal)]
    near_ties = [1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 2.0**-25, 65520, 2.0**info.nmant - 0.5]
    sizes = [0, 0.5, 1, 1.5, 2, 2.5, 3, 128, 256, 2.0**31, 2.0**63, 2.0**64, math.inf]
    sizes += extremes + near_ties
    return evaluate(Op.CAST, [np.array([*sizes, *(-np.array(sizes)), math.nan])], dtype)


@functools.cache
def operands(dtype):
    """Every pair of edge values, then moderate numbers and random bits."""
    pairs = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype.numpy).T
    columns = []
    for seed, start in enumerate([*pairs, np.random.default_rng(3).permutation(pairs[0])]):
        moderate = evaluate(Op.CAST, [np.random.default_rng(seed).normal(0, 9, 600)], dtype)
        columns.append(np.concatenate([start, moderate, random_bits(dtype, COUNT, seed)])[:COUNT])
    return columns


def check(machine, op, inputs, got):
    dtype, (a, b, c) = DType.of(got.dtype), inputs
    inputs = (
        [evaluate(Op.LT, [b, c], DType.BOOL), a, b] if op is Op.SELECT else inputs[: _arity(op)]
    )
    with np.errstate(all="ignore"):
        wanted = evaluate(op, inputs, dtype)
        if op in TRANSCENDENTALS or op is Op.EXP2:
            right = ulps_off(op, inputs, got) <= _bound(machine, op, dtype)
        else:
            right = _same(got, wanted)
        if op is Op.EXP2:
            right |= (got == 0) & (a < -126)
        if op in (Op.MAX, Op.MIN):
            right |= got == wanted  # either zero may win
        if op is Op.FMA:  # the reference rounds twice, and a chip without it may too
            right |= _same(got, evaluate(Op.ADD, [evaluate(Op.MUL, [a, b], dtype), c], dtype))
            for at in np.flatnonzero(~right):
                right[at] = got[at] == _fused(a[at], b[at], c[at], dtype)
    wrong = np.flatnonzero(~right)[:4]
    shown = [each[wrong * len(each) // len(got)] for each in inputs]
    assert right.all(), f"{op.value} of {shown} to {dtype}: {got[wrong]}, not {wanted[wrong]}"


def _same(got, wanted):
    bits = f"u{got.itemsize}"
    return (got.view(bits) == wanted.view(bits)) | ((got != got) & (wanted != wanted))


def _fused(a, b, c, dtype):
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    nearest = np.float64(exact)
    if dtype is not DType.F64 and exact != nearest and nearest.view(np.uint64) % 2 == 0:
        nearest = np.nextafter(nearest, math.inf if exact > nearest else -math.inf)
    return evaluate(Op.CAST, [np.array(nearest)], dtype)


def _bound(machine, op, dtype):
    if dtype.bits <= 16:
        return 0.501
    if dtype is DType.F64:
        return _F64_ULPS[op]
    return (_NVIDIA_F32_ULPS if machine.is_gpu else _ULPS)[op]


def ulps_off(op, inputs, got):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    info = ml_dtypes.finfo(got.dtype)
    doubles = [each.astype(np.float64) for each in inputs]
    exact = evaluate(op, doubles, DType.F64).astype(np.longdouble)
    if got.itemsize == 8 and op is not Op.ERF:
        function = np.power if op is Op.POW else getattr(np, op.value)
        longer = function(*(each.astype(np.longdouble) for each in doubles))
        exact = np.where(np.isfinite(doubles[0]), longer, exact)  # powl(-inf, -2**63) is wrong
    exponent = np.frexp(np.maximum(np.abs(exact), float(info.tiny)))[1]
    value = got.astype(np.float64)
    error = np.abs(value - exact) / np.ldexp(np.longdouble(1), exponent - 1 - info.nmant)
    rounded = evaluate(Op.CAST, [exact.astype(np.float64)], DType.of(got.dtype))
    is_special = (
        ~np.isfinite(rounded) | ~np.isfinite(value) | (np.signbit(value) != np.signbit(exact))
    )
    return np.where(is_special, np.where(_same(got, rounded), 0, np.inf), error)
