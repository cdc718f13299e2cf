"""Control flow on run-time values, and the state that crosses it."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Generic, TypeVar

from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.language.ranges import range_of
from fusewright.language.tracer import current, error
from fusewright.language.values import Operand, Value, spread

_Item = TypeVar("_Item")


class Variable:
    """A thread's own register, which keeps what is assigned inside `when` and `loop`."""

    def __init__(self, initial: Value) -> None:
        self.ir = ir.Register(initial.ir.type)
        self.set(initial)

    @classmethod
    def unset(cls, dtype: DType, width: int = 1) -> Variable:
        """One that is written before it is read."""
        variable = cls.__new__(cls)
        variable.ir = ir.Register(ir.Type(dtype, width))
        return variable

    def get(self) -> Value:
        return Value(current().define(ir.Get, self.ir.type, self.ir))

    def set(self, value: Operand) -> None:
        type_ = self.ir.type
        current().add(ir.Set, self.ir, spread(value, type_.dtype, type_.width).ir)


def all_of(*conditions: Value | bool) -> Value | bool:
    """A Python bool, if those among them decide it."""
    if any(each is False for each in conditions):
        return False
    unknown = [each for each in conditions if each is not True]
    return reduce(operator.and_, unknown) if unknown else True


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    if condition is True:
        yield
        return
    trace, test = current(), spread(condition, DType.BOOL)
    with trace.nested() as body:
        yield
    trace.add(ir.If, test.ir, tuple(body), ())


@contextmanager
def otherwise() -> Iterator[None]:
    """The other branch of the `when` just before."""
    trace = current()
    branch = trace.statements[-1] if trace.statements else None
    if not isinstance(branch, ir.If) or branch.otherwise:
        raise error("`otherwise` must directly follow a `when` on a run-time value")
    with trace.nested() as body:
        yield
    trace.statements[-1] = replace(branch, otherwise=tuple(body))


@contextmanager
def loop(
    start: Value | int, stop: Value | int, step: int = 1, *, unroll: int = 1
) -> Iterator[Value]:
    """Counts as `range` does. The counter is an int32 unless a bound needs more."""
    if step < 1:
        raise error(f"a loop's step is positive, not {step}")
    if any(isinstance(bound, Value) and not bound.dtype.is_integer for bound in (start, stop)):
        raise error("a loop's bounds are integers")
    wide = any(
        bound.dtype.bits == 64 if isinstance(bound, Value) else bound + step >= 2**31
        for bound in (start, stop)
    )
    # A uint32 may lie past every int32, so its trips are counted in 64 bits.
    is_far = any(isinstance(b, Value) and range_of(b.ir)[1] >= 2**31 for b in (start, stop))
    dtype = DType.I64 if wide or is_far else DType.I32
    first, last = (spread(b.to(dtype) if isinstance(b, Value) else b, dtype) for b in (start, stop))
    trace = current()
    with trace.nested() as body:
        counter = trace.new_value(ir.Type(dtype))
        trace.definitions[counter] = ir.For(counter, first.ir, last.ir, step, unroll, ())
        yield Value(counter).to(DType.I64 if wide else DType.I32)
    trace.add(partial(ir.For, counter), first.ir, last.ir, step, unroll, tuple(body))


@contextmanager
def repeat(going: Variable) -> Iterator[None]:
    """Runs its body for as long as a bool variable, which the body sets, is true."""
    if going.ir.type != ir.Type(DType.BOOL):
        raise error(f"a loop's condition is one bool, not {going.ir.type}")
    trace = current()
    with trace.nested() as body:
        yield
    trace.add(ir.While, going.ir, tuple(body))


class Trips(Generic[_Item]):
    """A run-time loop of the library's. It takes a `with`, or in rewritten source a `for`."""

    def __init__(self, body: AbstractContextManager[_Item]) -> None:
        self._body = body

    def __enter__(self) -> _Item:
        return self._body.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._body.__exit__(*failure)

    def __iter__(self) -> Iterator[_Item]:
        raise error("this loop takes a `with`, or a `for` in a kernel or an `fl.function`")
