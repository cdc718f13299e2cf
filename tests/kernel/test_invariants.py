"""What leaves a producer's loop, and what must stay."""

import pytest

from fusewright import language as lang
from fusewright.kernel import ir
from fusewright.kernel.invariants import hoisted
from fusewright.target.chips import named_chip
from tests.kernel.support import ints, tracing


def guarded(x, step, kept):
    found = lang.Variable(lang.literal(0, x.dtype))
    with lang.when(lang.thread() < 3):
        found.set(x.load(lang.thread()))
    return x.load(found.get())


def carried(x, step, kept):
    kept.set(kept.get() + 1)
    return x.load(kept.get())


def overwritten(x, step, kept):
    kept.set(0)
    with lang.when(step > 1):
        kept.set(1)
    return x.load(kept.get())


@pytest.mark.parametrize(
    ("value", "before", "inside"),
    [
        (lambda x, step, kept: x.load(x.load(lang.thread())), 2, 0),
        (lambda x, step, kept: x.load(x.load(lang.thread()) + step), 1, 1),
        (guarded, 2, 0),
        (carried, 0, 1),
        (overwritten, 0, 1),
    ],
)
def test_only_loads_that_no_trip_changes_leave(value, before, inside):
    with tracing(named_chip("sm_90"), warps=1) as trace:
        x, y = ints("x", 64, ir.Access.READ), ints("y", 64)
        kept = lang.Variable(lang.literal(0, x.dtype))
        with lang.loop(0, 4) as step:
            y.store(lang.thread(), value(x, step, kept))
    *ahead, loop = hoisted(trace.kernel.body[-1])
    loads = [sum(isinstance(s, ir.Load) for s in ir.walk(body)) for body in (ahead, loop.body)]
    assert loads == [before, inside]
    assert isinstance(loop.body[-1], ir.Store)
