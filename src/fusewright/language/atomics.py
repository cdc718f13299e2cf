"""Atomic updates of one element. Each gives the element as it was, and orders nothing else."""

from __future__ import annotations

from typing import Any, Protocol

from fusewright.kernel import ir
from fusewright.kernel.ir import AtomicOp, Cache
from fusewright.language.memory import Array, as_offset, checked_cache
from fusewright.language.tile.tensor import Tensor
from fusewright.language.tracer import current, error
from fusewright.language.values import Operand, Value, spread

_ON_FLOATS = AtomicOp.ADD, AtomicOp.MIN, AtomicOp.MAX
_ON_BITS = AtomicOp.EXCHANGE, AtomicOp.COMPARE_EXCHANGE


def element(target: Tensor | Array, index: Any) -> tuple[Array, Value]:
    """The array and the offset of a tensor's element, or of an array's."""
    if isinstance(target, Array):
        return target, as_offset(index)
    if not isinstance(target, Tensor):
        raise error(f"expected a tensor and an index, got a {type(target).__name__}")
    place = target.element(index).place
    return place.array, place.address(place.view.offset.start)


def _update(
    op: AtomicOp,
    target: Tensor | Array,
    index: Any,
    value: Operand,
    expected: Operand | None = None,
    cache: Cache = Cache.DEFAULT,
) -> Value:
    trace, (array, offset) = current(), element(target, index)
    dtype = array.dtype
    is_float = dtype.is_float and dtype.bits >= 16 and op in _ON_FLOATS
    if not (is_float or (dtype.bits >= 32 and (dtype.is_integer or op in _ON_BITS))):
        raise error(f"there is no atomic {op.value} on {dtype}")
    if checked_cache(cache, array) is Cache.STREAM and not trace.chip.streams_atomics:
        raise error(f"{trace.chip.name} has no {cache} for atomics")
    given = spread(value, dtype).ir, None if expected is None else spread(expected, dtype).ir
    at, type_ = spread(offset, offset.dtype), ir.Type(dtype)
    fields = op, array.memory, at.ir, *given, checked_cache(cache, array)
    return array.guarded(at, type_, lambda: Value(trace.define(ir.Atomic, type_, *fields)))


class _Update(Protocol):
    def __call__(
        self, target: Tensor | Array, index: Any, value: Operand, *, cache: Cache = ...
    ) -> Value: ...


def _atomic(op: AtomicOp) -> _Update:
    def update(
        target: Tensor | Array, index: Any, value: Operand, *, cache: Cache = Cache.DEFAULT
    ) -> Value:
        return _update(op, target, index, value, cache=cache)

    return update


atomic_add, atomic_min, atomic_max = map(_atomic, _ON_FLOATS)
atomic_and, atomic_or, atomic_xor = map(_atomic, (AtomicOp.AND, AtomicOp.OR, AtomicOp.XOR))
atomic_exchange = _atomic(AtomicOp.EXCHANGE)


def atomic_compare_exchange(
    target: Tensor | Array, index: Any, expected: Operand, value: Operand
) -> Value:
    """Stores `value` if the element has the bits of `expected`."""
    return _update(AtomicOp.COMPARE_EXCHANGE, target, index, value, expected)
