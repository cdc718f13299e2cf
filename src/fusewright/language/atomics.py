"""Atomic updates of one element. Each gives the element as it was, and orders nothing else."""

from __future__ import annotations

from functools import partial
from typing import Any

from fusewright.kernel import ir
from fusewright.kernel.ir import AtomicOp, Cache
from fusewright.language.memory import Array, checked_cache
from fusewright.language.tile.tensor import Tensor, locate
from fusewright.language.tracer import current, error
from fusewright.language.values import Operand, Value, spread

_ON_FLOATS = AtomicOp.ADD, AtomicOp.MIN, AtomicOp.MAX
_ON_BITS = AtomicOp.EXCHANGE, AtomicOp.COMPARE_EXCHANGE


def _update(
    op: AtomicOp,
    target: Tensor | Array,
    index: Any,
    value: Operand,
    *,
    expected: Operand | None = None,
    cache: Cache = Cache.DEFAULT,
) -> Value:
    trace, (array, offset) = current(), locate(target, index)
    dtype = array.dtype
    is_float = dtype.is_float and dtype.bits >= 16 and op in _ON_FLOATS
    if not (is_float or (dtype.bits >= 32 and (dtype.is_integer or op in _ON_BITS))):
        raise error(f"there is no atomic {op.value} on {dtype}")
    if checked_cache(cache, array) is Cache.STREAM and not trace.chip.streams_atomics:
        raise error(f"{trace.chip.name} has no {cache} for atomics")
    given = spread(value, dtype).ir, None if expected is None else spread(expected, dtype).ir
    fields = op, array.memory, spread(offset, offset.dtype).ir, *given, checked_cache(cache, array)
    return array.guarded(offset, ir.Atomic, ir.Type(dtype), *fields)


atomic_add, atomic_min, atomic_max = (partial(_update, op) for op in _ON_FLOATS)
atomic_and, atomic_or = partial(_update, AtomicOp.AND), partial(_update, AtomicOp.OR)
atomic_xor, atomic_exchange = partial(_update, AtomicOp.XOR), partial(_update, AtomicOp.EXCHANGE)


def atomic_compare_exchange(
    target: Tensor | Array, index: Any, expected: Operand, value: Operand
) -> Value:
    """Stores `value` if the element has the bits of `expected`."""
    return _update(AtomicOp.COMPARE_EXCHANGE, target, index, value, expected=expected)
