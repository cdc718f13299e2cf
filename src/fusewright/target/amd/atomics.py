"""Atomic updates, at the scope of a work-group for LDS and of the device otherwise."""

from __future__ import annotations

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import AtomicOp
from fusewright.target.amd import gcn
from fusewright.target.llvm import atomics
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import LlvmValue, Raw


def update(
    arithmetic: Arithmetic, op: AtomicOp, address: Raw, value: LlvmValue, expected: LlvmValue | None
) -> LlvmValue:
    if address.spelling == gcn.SHARED:
        return atomics.update(arithmetic, op, address, value, expected, gcn.WORK_GROUP)
    notes = gcn.IN_DEVICE_MEMORY + gcn.MAY_LOSE_SUBNORMALS * value.dtype.is_float
    return atomics.update(arithmetic, op, address, value, expected, gcn.DEVICE, notes)


def count_in(counter: Raw, last: LlvmValue) -> LlvmValue:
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
