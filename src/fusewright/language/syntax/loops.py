"""Loops. A traced body runs once, with a variable for each number that it may change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import IOBase
from typing import Any

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.language.control import Trips, Variable, loop, repeat
from fusewright.language.syntax.branches import Control, both, negate, truth
from fusewright.language.syntax.state import (
    Absence,
    MismatchError,
    as_value,
    describe,
    is_number,
    is_same,
    map_leaves,
)
from fusewright.language.tracer import current, error
from fusewright.language.values import Value, select


@dataclass(frozen=True)
class TracedRange:
    """Counts at run time."""

    start: Value | int
    stop: Value | int
    step: Value | int
    unroll: int = 1

    @staticmethod
    def of(*bounds: Any, unroll: int = 1) -> TracedRange:
        ends = [as_value(bound) if isinstance(bound, float) else bound for bound in bounds]
        if any(isinstance(e, Value) and (e.width > 1 or not e.dtype.is_integer) for e in ends):
            raise error("a loop's bounds are integers")
        fixed = range(*(1 if isinstance(end, Value) else end for end in ends))
        given = [0, *ends] if len(ends) == 1 else ends
        pairs = zip([*given, 1], (fixed.start, fixed.stop, fixed.step), strict=False)
        start, stop, step = (end if isinstance(end, Value) else number for end, number in pairs)
        return TracedRange(start, stop, step, unroll)

    def __iter__(self) -> Iterator[Value]:
        raise error("this counts at run time, which takes a `for` in a kernel or an `fl.function`")


def unrolled(*bounds: Value | int, by: int | None = None) -> Iterable[Any]:
    """Like `range`, but the body is traced once for each trip, with a Python integer.

    With `by`, it stays a run-time loop, which holds that many copies of the body.
    """
    if by is not None:
        if by < 1:
            raise error(f"a loop is unrolled by a positive number, not {by}")
        return TracedRange.of(*bounds, unroll=by)
    if any(isinstance(bound, Value) for bound in bounds):
        raise error("a loop with run-time bounds can only be unrolled `by` some number")
    return range(*bounds)


class _Carried:
    def __init__(self, variable: Variable, before: object) -> None:
        self.variable, self.before, self.has_changed = variable, before, False

    def enter(self) -> Value:
        self.inside = self.variable.get()
        return self.inside


class _Loop(Control):
    def __init__(self, uses: tuple[tuple[str, ...], ...], ended: str | None) -> None:
        super().__init__(uses)
        self._ended = ended

    def _has_ended(self) -> Any:
        return self._frame.f_locals[self._ended] if self._ended else False

    def _make_variables(self) -> None:
        self._before = self._begin()
        for name, thing in self._state.roots.items():
            if name in self._uses.carried and _is_used_up(thing):
                raise error(f"`{name}` is an iterator, which a run-time loop cannot advance")
        self._starts = {slot: self._before[slot] for slot in self._state.inner}
        stored = tuple(path for path in self._uses.stored if path.endswith("["))
        for slot, thing in self._before.items():
            is_item = slot.label.startswith(stored) and not isinstance(thing, list)
            if slot.holder is self.names or slot.label in self._uses.stored or is_item:
                self._starts[slot] = map_leaves(_carry, thing)

    def _enter_body(self) -> None:
        for slot, start in self._starts.items():
            if start is not self._before[slot]:
                slot.set(map_leaves(_inside, start))
        if self._ended:
            self.names[self._ended] = False

    def _leave_body(self) -> None:
        """Sets the variables, closes the loop, and binds what comes out of it."""
        after, lost = {}, {}
        for slot, end in self._read().items():
            start = self._starts[slot]
            if start is end and start is self._before[slot]:
                continue
            try:
                after[slot] = map_leaves(self._pass_on, start, end)
            except MismatchError as mismatch:
                lost[slot] = str(mismatch)
                if end is Absence.UNBOUND and slot.key in self._uses.carried:
                    raise KernelError(current().lost_names.get(slot.key, lost[slot])) from None
        self._open.close()
        for slot, tree in after.items():
            is_kept = is_same(result := map_leaves(_outside, tree), self._before[slot])
            slot.set(self._before[slot] if is_kept else result)
        for slot, reason in lost.items():
            if slot.key in self._uses.carried and self._before[slot] is not Absence.UNBOUND:
                raise error(f"`{slot.label}` {reason}")
            self._give_up(slot, reason)

    def _pass_on(self, start: Any, end: Any) -> Any:
        if start is Absence.UNSET:
            if not isinstance(end, Value):
                return end
            # A function's result, whose type was not known when the loop began.
            start = _Carried(Variable.unset(end.dtype, end.width), start)
            current().zero_at_start(start.variable.ir)
            start.enter()
        if start is Absence.UNBOUND:
            raise MismatchError("is first assigned in a run-time loop, which may have no trips")
        if not isinstance(start, _Carried):
            if is_same(start, end):
                return start
            raise MismatchError(
                "changes in a run-time loop, which carries only the numbers and values that its "
                "own body assigns; keep others in an `fl.Variable`"
            )
        if not (is_same(start.inside, end) or is_same(start.before, end)):
            try:
                start.variable.set(end)
            except KernelError:
                types = f"{start.variable.ir.type} before a run-time loop, and {describe(end)}"
                raise MismatchError(f"is {types} after a trip") from None
            start.has_changed = True
        return start


def _is_used_up(thing: object) -> bool:
    return isinstance(thing, Iterator) and not isinstance(thing, IOBase)


def _carry(leaf: object) -> object:
    is_live = isinstance(leaf, Value) and current().sees(leaf.ir)
    return _Carried(Variable(as_value(leaf)), leaf) if is_live or is_number(leaf) else leaf


def _inside(leaf: object) -> object:
    return leaf.enter() if isinstance(leaf, _Carried) else leaf


def _outside(leaf: object) -> object:
    if not isinstance(leaf, _Carried):
        return leaf
    return leaf.variable.get() if leaf.has_changed else leaf.before


class ForLoop(_Loop):
    def __init__(
        self, items: Iterable[Any], uses: tuple[tuple[str, ...], ...], ended: str | None
    ) -> None:
        super().__init__(uses, ended)
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        counts = self._items
        if isinstance(counts, Trips):
            if self._ended:
                raise error("a loop over tiles cannot be left early")
            yield from self._traced(counts)
        elif not isinstance(counts, TracedRange):
            for item in counts:
                yield item
                if self._has_ended() is True:
                    return
        elif self._ended or isinstance(counts.step, Value) or counts.step < 0:
            yield from self._stepped(counts)
        else:
            yield from self._traced(
                loop(counts.start, counts.stop, counts.step, unroll=counts.unroll)
            )

    def _traced(self, trips: AbstractContextManager[Any]) -> Iterator[Any]:
        self._make_variables()
        item = self._open.enter_context(trips)
        self._enter_body()
        yield item
        self._leave_body()

    def _stepped(self, counts: TracedRange) -> Iterator[Value]:
        """It counts in 64 bits, so that a step past the end cannot wrap around."""
        if counts.unroll > 1:
            raise error("only a loop with a fixed positive step and no early exit is unrolled `by`")
        ends = [as_value(each) for each in (counts.start, counts.stop, counts.step)]
        dtype = DType.I64 if any(end.dtype.bits == 64 for end in ends) else DType.I32
        start, stop, step = (end.to(DType.I64) for end in ends)

        def is_inside(count: Value) -> Value:
            return select(step > 0, count < stop, (step < 0) & (count > stop))

        self._make_variables()
        counter, going = Variable(start), Variable(is_inside(start))
        self._open.enter_context(repeat(going))
        self._enter_body()
        count = counter.get()
        current().counters[count.ir] = start.ir, stop.ir, step.ir
        yield count.to(dtype)
        counter.set(count + step)
        going.set(both(negate(self._has_ended()), lambda: is_inside(count + step)))
        self._leave_body()


class WhileLoop(_Loop):
    """Its trips are unrolled for as long as the condition is known."""

    def goes_on(self, test: object) -> bool:
        test = truth(test)
        if self.is_traced:
            self._going.set(test)
            self._leave_body()
            return False
        if isinstance(test, bool):
            return test
        self._make_variables()
        self._going: Variable = Variable(test)
        self._open.enter_context(repeat(self._going))
        self._enter_body()
        return True
