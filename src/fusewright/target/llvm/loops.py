"""Counted loops. They are unrolled here, because LLVM leaves no remainder after a warp's work."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.target.llvm.builder import LlvmValue
from fusewright.target.llvm.offsets import CounterTerm, Offsets, OffsetTerms


class CountedLoop:
    """Calls `body` to emit each copy of an iteration. The counter never overflows."""

    def __init__(self, offsets: Offsets, step: int, body: Callable[[LlvmValue], None]) -> None:
        self._offsets = offsets
        self._step = step
        self._body = body

    def emit(self, start: LlvmValue, stop: LlvmValue, unroll: int) -> None:
        if 2 * unroll * self._step > start.dtype.limits[1]:
            unroll = 1
        first, end = self._offsets.constant(start), self._offsets.constant(stop)
        if first is None or end is None:
            resume = self._rounds(start, stop, unroll)
            if unroll > 1:
                self._rounds(resume, stop, 1)
            return
        counts = range(first, end, self._step)
        looped = len(counts) // unroll * unroll if len(counts) >= 2 * unroll else 0
        if looped:
            self._rounds(start, stop, unroll)
        for count in counts[looped:]:
            counter = start.like(count)
            self._offsets.note(counter, OffsetTerms(constant=count))
            self._body(counter)

    def _rounds(self, start: LlvmValue, stop: LlvmValue, copies: int) -> LlvmValue:
        """Runs whole rounds of `copies` iterations, and gives the count that comes next."""
        builder, sign = start.builder, "s" if start.dtype.is_signed else "u"
        add, stride = f"add n{sign}w", copies * self._step
        limit = stop.intrinsic(f"{sign}sub.sat", stride - self._step)
        last_to_repeat = limit.intrinsic(f"{sign}sub.sat", stride)
        current, resume = builder.slot_holding(start), builder.slot_holding(start)
        with builder.when(start < limit):
            top = builder.begin_loop()
            base = current.get()
            parts = self._parts(base, start, stop)
            for ahead in range(0, stride, self._step):
                counter = base.binary(add, ahead)
                self._offsets.note(counter, parts.plus(OffsetTerms(constant=ahead)))
                self._body(counter)
            current.set(base.binary(add, stride))
            builder.repeat_if(base < last_to_repeat, top)
            resume.set(base.intrinsic(f"{sign}add.sat", stride))
        return resume.get()

    def _parts(self, counter: LlvmValue, start: LlvmValue, stop: LlvmValue) -> OffsetTerms:
        first, end = self._offsets.constant(start), self._offsets.constant(stop)
        if first is None or end is None or first < 0:
            return OffsetTerms(counter)
        return OffsetTerms(strides=(CounterTerm(counter, end - 1, 1),))
