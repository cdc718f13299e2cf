"""Atomic updates. LLVM makes a loop of compare-and-swap of those that a chip lacks."""

from __future__ import annotations

from fusewright.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import AtomicOp
from fusewright.target.amd import gcn
from fusewright.target.llvm import conversions
from fusewright.target.llvm.builder import Operand, Raw

_ON_FLOATS = {AtomicOp.ADD: "fadd", AtomicOp.MIN: "fminimum", AtomicOp.MAX: "fmaximum"}


def update(op: AtomicOp, address: Raw, value: Operand, expected: Operand | None) -> Operand:
    builder, is_shared = value.builder, address.spelling == gcn.SHARED
    order = f"{gcn.WORK_GROUP if is_shared else gcn.DEVICE} monotonic"
    if expected is not None:
        operands = f"{address.typed}, {expected.typed}, {value.typed}"
        pair = builder.raw(f"{{i{value.dtype.bits}, i1}}", f"cmpxchg {operands} {order} monotonic")
        return builder.fields(pair, value.dtype, 1)[0]
    is_narrow = value.dtype.wide is not value.dtype
    operand = conversions.to_native(value) if is_narrow else value
    text = f"atomicrmw {_name(op, value.dtype)} {address.typed}, {operand.typed} {order}"
    text += (
        "" if is_shared else gcn.IN_DEVICE_MEMORY + gcn.MAY_LOSE_SUBNORMALS * value.dtype.is_float
    )
    if is_narrow:
        return conversions.from_native(value, value.dtype, text)
    return builder.define(value.type, text)


def count_in(counter: Raw, last: Operand) -> Operand:
    """At the device's scope, the release writes a chiplet's L2 back and the acquire empties it."""
    text = f"atomicrmw uinc_wrap {counter.typed}, {last.typed} {gcn.DEVICE} acq_rel"
    return last.builder.define(last.type, text + gcn.IN_DEVICE_MEMORY)


def buffer_operation(atomic: ir.Atomic) -> str | None:
    """Its name, if every chip has it as a buffer instruction."""
    op, dtype = atomic.op, atomic.result.type.dtype
    if dtype.is_float:
        return "fadd" if (op, dtype) == (AtomicOp.ADD, DType.F32) else None
    if op in (AtomicOp.MIN, AtomicOp.MAX):
        return f"{'s' if dtype.is_signed else 'u'}{op.value}"
    return {AtomicOp.EXCHANGE: "swap", AtomicOp.COMPARE_EXCHANGE: "cmpswap"}.get(op, op.value)


def _name(op: AtomicOp, dtype: DType) -> str:
    if dtype.is_float:
        return _ON_FLOATS[op]
    if op in (AtomicOp.MIN, AtomicOp.MAX) and not dtype.is_signed:
        return f"u{op.value}"
    return "xchg" if op is AtomicOp.EXCHANGE else op.value
