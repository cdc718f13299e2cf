"""Relaxed atomic updates in LLVM's own instructions, and a loop for what those do not cover."""

from __future__ import annotations

from fusewright.core.scalar import Op
from fusewright.kernel.ir import Atomic, AtomicOp
from fusewright.target.llvm.arithmetic import Arithmetic
from fusewright.target.llvm.builder import LlvmValue, Raw, spell
from fusewright.target.llvm.lowering import Lowering


def update(
    lowering: Lowering, atomic: Atomic, address: Raw, scope: str = "", notes: str = ""
) -> LlvmValue:
    """`scope` is a `syncscope`, or nothing for the whole system. `notes` are metadata."""
    op, value = atomic.op, lowering.values[atomic.value]
    builder, dtype, order = value.builder, value.dtype, f"{scope} monotonic"
    if atomic.expected is not None:
        expected = lowering.values[atomic.expected].bits()
        return _compare_exchange(address, expected, value.bits(), order).view(dtype)
    if op is AtomicOp.EXCHANGE:
        instruction, value = "xchg", value.bits()
    elif dtype.is_integer:
        instruction = "u" * (op in (AtomicOp.MIN, AtomicOp.MAX) and not dtype.is_signed) + op.value
    elif op is AtomicOp.ADD and dtype.wide is dtype:
        instruction = "fadd"
    else:
        return _retried(lowering.arithmetic, Op(op.value), address, value, order)
    text = f"atomicrmw {instruction} {address.typed}, {value.typed} {order}{notes}"
    return builder.define(value.type, text).view(dtype)


def _compare_exchange(address: Raw, expected: LlvmValue, value: LlvmValue, order: str) -> LlvmValue:
    text = f"cmpxchg {address.typed}, {expected.typed}, {value.typed} {order} monotonic"
    pair = value.builder.raw(f"{{{spell(value.type)}, i1}}", text)
    return value.builder.fields(pair, value.dtype, 1)[0]


def _retried(
    arithmetic: Arithmetic, op: Op, address: Raw, value: LlvmValue, order: str
) -> LlvmValue:
    builder, bits = value.builder, value.bits().type
    read = f"load atomic {spell(bits)}, {address.typed} {order}, align {bits.dtype.bytes}"
    seen = builder.slot_holding(builder.define(bits, read))
    top = builder.begin_loop()
    old = seen.get()
    new = arithmetic.compute(op, [old.view(value.dtype), value], value.dtype)
    found = _compare_exchange(address, old, new.bits(), order)
    seen.set(found)
    builder.repeat_if(found.differs(old), top)
    return found.view(value.dtype)
