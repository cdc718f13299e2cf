"""Branches, as statements and as expressions. What the two arms leave is merged in variables."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any, Self

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.language.control import Variable
from fusewright.language.syntax.names import LEFT, RESULT, Uses
from fusewright.language.syntax.state import (
    Absence,
    MismatchError,
    State,
    StateSlot,
    describe,
    is_number,
    is_same,
    map_leaves,
    natural_type,
)
from fusewright.language.tracer import TracedBody, current, error, source_line
from fusewright.language.values import Value, select, spread

_HARMLESS = ir.Literal | ir.Compute | ir.Permute | ir.Position
_MOST_FLATTENED = 16  # statements; a longer branch may be there to save work


def truth(thing: Any) -> Value | bool:
    if not isinstance(thing, Value):
        return bool(thing)
    if thing.width > 1:
        raise error(f"a condition is one value, not {thing.ir.type}: use `select` on vectors")
    return thing if thing.dtype is DType.BOOL else thing != 0


class Control:
    """A statement of control flow, which is Python's own until `begin` is called."""

    def __init__(self, uses: tuple[tuple[str, ...], ...]) -> None:
        self.is_traced = False
        self._uses, self._open = Uses(*uses), ExitStack()

    def __enter__(self) -> Self:
        self._frame = sys._getframe(1)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._open.close()
        del self._frame  # which holds this object

    def _begin(self) -> dict[StateSlot, Any]:
        if self._uses.shared:
            raise error(f"the global `{self._uses.shared[0]}` cannot depend on a run-time value")
        self.is_traced = True
        self._state = State(self._frame, self._uses.assigned, self._uses.mentioned)
        self.names = self._state.names
        return self._read()

    def _read(self) -> dict[StateSlot, Any]:
        return self._state.read(self._frame.f_locals)

    def _give_up(self, slot: StateSlot, reason: str) -> None:
        """A name that has no one meaning afterwards is an error only if it is used."""
        if slot.key == RESULT:
            raise error(f"what this function returns {reason}")
        if slot.holder is not self.names:
            raise error(f"`{slot.label}` {reason}")
        current().lost_names[slot.key] = f"`{slot.key}` {reason}, at {source_line()}"
        slot.set(Absence.UNBOUND)


class Branch(Control):
    def __init__(self, test: object, uses: tuple[tuple[str, ...], ...]) -> None:
        super().__init__(uses)
        self._test = truth(test)
        self._arms: list[TracedBody] = []
        self._ends: list[dict[StateSlot, Any]] = []
        self._changed: set[StateSlot] = set()

    def enters_then(self) -> bool:
        if isinstance(self._test, bool):
            return self._test
        self._before = self._begin()
        return self._enter_arm()

    def enters_else(self) -> bool:
        if isinstance(self._test, bool):
            return not self._test
        self._leave_arm()
        return self._enter_arm()

    def __exit__(self, kind: object, *rest: object) -> None:
        try:
            if kind is None and isinstance(self._test, Value):
                self._leave_arm()
                self._merge(_Fork(self._test, *self._arms))
        finally:
            super().__exit__(kind, *rest)

    def _enter_arm(self) -> bool:
        self._arms.append(self._open.enter_context(current().nested()))
        return True

    def _leave_arm(self) -> None:
        end = self._read()
        self._open.close()
        changed = {slot for slot in end if not is_same(end[slot], self._before[slot])}
        has_left = any(slot.label.startswith(LEFT) and end[slot] is True for slot in changed)
        missing = Absence.UNSET if has_left else Absence.UNBOUND
        kept = partial(map_leaves, lambda leaf: missing if leaf is Absence.UNBOUND else leaf)
        self._ends.append({slot: kept(thing) for slot, thing in end.items()})
        self._changed |= changed
        for slot, thing in self._before.items():
            slot.set(thing)

    def _merge(self, fork: _Fork) -> None:
        merged = {}
        for slot in (slot for slot in self._before if slot in self._changed):
            try:
                merged[slot] = map_leaves(fork.merge, *(end[slot] for end in self._ends))
            except MismatchError as mismatch:
                self._give_up(slot, f"differs between the arms of a run-time branch: {mismatch}")
        fork.close()
        for slot, tree in merged.items():
            slot.set(map_leaves(_contents, tree))


class _Fork:
    """Two traced arms that have yet to become an `If`."""

    def __init__(self, test: Value, then: TracedBody, otherwise: TracedBody) -> None:
        self._test, self._arms, trace = test, (then, otherwise), current()
        # Arithmetic cannot fault, and the analyses see further through a `select`.
        cheap = [s for s in (*then, *otherwise) if isinstance(s, _HARMLESS) and _is_scalar(s)]
        self._is_flat = len(cheap) == len(then) + len(otherwise) <= _MOST_FLATTENED
        for arm in self._arms if self._is_flat else ():
            trace.inline(arm)

    def merge(self, *ends: Any) -> Any:
        present = [end for end in ends if end is not Absence.UNSET] or [Absence.UNSET]
        values = [end for end in present if isinstance(end, Value)]
        if is_same(present[0], present[-1]) and (len(present) == 2 or not values):
            return present[0]
        if any(end is Absence.UNBOUND for end in present):
            raise MismatchError("only one of them assigns it")
        mismatch = MismatchError(" and ".join(map(self._describe, self._arms, ends)))
        if not all(isinstance(end, Value) or is_number(end) for end in present):
            raise mismatch
        dtype = values[0].dtype if values else natural_type(*present)
        width = max((value.width for value in values), default=1)
        given = [0 if end is Absence.UNSET else end for end in ends]
        try:
            if self._is_flat:
                return select(self._test, *(spread(end, dtype, width) for end in given))
            variable = Variable.unset(dtype, width)
            for arm, end in zip(self._arms, given, strict=True):
                with current().nested(arm):
                    variable.set(end)
        except KernelError:
            raise mismatch from None
        return _Merged(variable)

    def close(self) -> None:
        if not self._is_flat:
            current().add(ir.If, self._test.ir, *map(tuple, self._arms))

    def _describe(self, arm: TracedBody, end: object) -> str:
        if self._is_flat:
            return describe(end)
        with current().nested(arm):
            return describe(end)


def _is_scalar(definition: ir.Producer) -> bool:
    return definition.result.type.width == 1


class _Merged:
    """Tells the variables made here from the user's own."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


def _contents(leaf: object) -> object:
    return leaf.variable.get() if isinstance(leaf, _Merged) else leaf


def choose(test: object, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    if isinstance(test := truth(test), bool):
        return if_true() if test else if_false()
    with current().nested() as then:
        first = if_true()
    with current().nested() as otherwise:
        second = if_false()
    fork = _Fork(test, then, otherwise)
    try:
        merged = map_leaves(fork.merge, first, second)
    except MismatchError as mismatch:
        raise error(f"a run-time condition cannot choose between {mismatch}") from None
    fork.close()
    return map_leaves(_contents, merged)


def both(first: object, *rest: Callable[[], Any]) -> Any:
    if not rest:
        return first
    if isinstance(first, Value):  # whose false is a zero, of any type
        return choose(first, lambda: both(rest[0](), *rest[1:]), lambda: False)
    return first and both(rest[0](), *rest[1:])


def either(first: object, *rest: Callable[[], Any]) -> Any:
    if not rest:
        return first
    if not isinstance(first, Value):
        return first or either(rest[0](), *rest[1:])

    def other() -> Any:
        found = either(rest[0](), *rest[1:])
        is_bool = isinstance(found, Value) and found.dtype is DType.BOOL
        return found.to(first.dtype) if is_bool else found

    return choose(first, lambda: first.dtype is DType.BOOL or first, other)


def contains(item: object, items: Any) -> Any:
    """`item in items`, which a set or a dict would answer for a run-time value by its identity."""
    is_listed = isinstance(items, Value | tuple | list | set | frozenset | dict | range)
    if not (is_listed and any(isinstance(each, Value) for each in _suspects(item, items))):
        return item in items
    return reduce(operator.or_, (item == each for each in items), False)


def _suspects(item: object, items: Any) -> Iterable[object]:
    return [item] if isinstance(items, range) else [item, *items]


def negate(thing: object) -> Value | bool:
    test = truth(thing)
    return not test if isinstance(test, bool) else ~test


def chain(comparisons: str, left: object, *rest: Callable[[], Any]) -> Any:
    """`a < b <= c`, in which `b` is evaluated once."""
    name, _, later = comparisons.partition(" ")
    right = rest[0]()
    holds = getattr(operator, name)(left, right)
    return both(holds, lambda: chain(later, right, *rest[1:])) if later else holds
