"""Run-time values mean what Python's numbers do, and state is carried or refused."""

import itertools
import math
import operator
import random
import re
from collections import defaultdict, deque

import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.language.ranges import range_of
from tests.support.graph_runner import SM_90

SIMULATOR = {"target": "sm_90", "simulate": True}
CONSTANTS = [1, 3, 32, 0, -1, -4, -7]


def constants_for(is_signed):
    return CONSTANTS if is_signed else [n for n in CONSTANTS if n >= 0]


@fl.kernel
def divide(a: fl.Tensor, b: fl.Tensor, out: fl.Tensor):
    if fl.thread() == 0:
        row = fl.block()
        x, y = a[row, :].load(), b[row, :].load()
        pairs = [(x, y), (100, y), *((x, n) for n in constants_for(x.dtype.is_signed))]
        for n, pair in enumerate(pairs):
            for m, result in enumerate([*divmod(*pair), fl.cdiv(*pair)]):
                out[n, m, row, :].store(result)


def in_python(a, b):
    return (*divmod(a, b), -(-a // b)) if b else (0, 0, 0)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u4", "u8"])
def test_integers_round_down(dtype, target):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [0, 1, 7, 96, most, *([-1, -7, least] if least else [2, 3, most - 1])]
    a, b = (n.reshape(-1, 2) for n in np.meshgrid(*[np.array(numbers, dtype)] * 2))
    constants = constants_for(least)
    out = np.zeros((2 + len(constants), 3, *a.shape), dtype)
    divide.on(**target)[len(a), 64](a, b, out)
    want = [
        [in_python(*pair) for pair in [(x, y), (100, y), *((x, n) for n in constants)]]
        for x, y in zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
    ]
    wrapped = (np.array(want, object) % 2**64).astype(np.uint64).astype(dtype)
    assert np.array_equal(out.reshape(len(out), 3, -1), wrapped.transpose(1, 2, 0))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_floats_round_down(dtype, target):
    @fl.kernel
    def divide(a: fl.Tensor, b: fl.Tensor, out: fl.Tensor):
        t = fl.thread()
        out[0, t], out[1, t] = divmod(a[t], b[t])

    numbers = [0.0, -0.0, 0.1, 1, -1, 7.5, -2.5, math.inf]
    a, b = (each.ravel() for each in np.meshgrid(*[np.array(numbers, dtype)] * 2))
    out = np.zeros((2, 64), dtype)
    divide.on(**target)[1, 64](a, b, out)
    with np.errstate(all="ignore"):
        assert repr(out.tolist()) == repr(np.array(divmod(a, b)).tolist())


def test_cdiv_takes_python_s_integers_outside_a_kernel():
    pairs = (100, 32), (96, 32), (0, 5), (-7, 2), (7, -2), (np.uint32(9), np.uint8(4))
    assert [fl.cdiv(*pair) for pair in pairs] == [4, 3, 0, -3, -3, 3]


def test_counts_are_divided_with_no_correction():
    @fl.kernel
    def counts(x: fl.DynamicTensor, n: fl.Int32, u: fl.UInt32):
        i, rows = fl.block() * 256 + fl.thread(), x.shape[0]
        found = [i // 3, i % rows, (fl.block(1) * rows + fl.lane()) % 7, fl.warp() // fl.blocks()]
        found += [(rows + 6) // 7, (u % 3).to(fl.int32), n // 32, n % 32]
        for k in range(n):
            x[k] = sum(found) + k // 3
        for k in range(i, n, fl.blocks() * 256):
            x[k] = k % 5

    launcher, x = counts.on("sm_90").launcher, fl.Placeholder((9,), fl.int32)
    counts.on("sm_90")[(4, 2), 256].compile(x, 1, 1)
    ((traced, _),) = launcher._traced.values()
    computed = [each for each in ir.walk(traced.kernel.body) if isinstance(each, ir.Compute)]
    assert not [e for e in computed if e.op is Op.SELECT and e.result.type.dtype is fl.int32]


def test_a_count_that_wraps_in_a_large_grid_still_rounds_down():
    @fl.kernel
    def last(out: fl.Tensor):
        if fl.block() == fl.blocks() - 1:
            out[0] = fl.block() * 2**17 % 7

    out = np.zeros(1, np.int32)
    for blocks in (3, 2**14, 2**14 + 2, 5):
        last.on("cpu")[blocks, 1](out)
        assert out[0] == np.array((blocks - 1) * 2**17).astype(np.int32) % 7


def test_ranges_hold():
    dice, found = random.Random(0), []
    names = "add sub mul and_ or_ xor floordiv mod lshift rshift"
    operations = [*(getattr(operator, name) for name in names.split()), fl.minimum, fl.maximum]

    @fl.kernel
    def compute(x: fl.Tensor, out: fl.Tensor):
        values = [fl.thread(), fl.thread() - 9, x[fl.thread()].to(fl.int32)]
        for n in fl.unrolled(len(out_)):
            other = dice.choice([dice.choice(values), dice.choice([0, 1, 3, 8, 30, 2**30])])
            values.append(value := dice.choice(operations)(dice.choice(values), other))
            out[n, fl.thread()] = value
            found.append(range_of(value.ir))

    out_ = np.zeros((400, SM_90.lanes), np.int32)
    compute.on(**SIMULATOR)[1, 32](np.arange(-128, 128, 8, dtype=np.int8), out_)
    for (low, high), values in zip(found, out_, strict=True):
        assert low <= values.min() and values.max() <= high


@fl.kernel
def apply(out: fl.Tensor, function: fl.Const):
    out[fl.thread()] = function(fl.thread())


def results(function):
    out = np.zeros(32, np.int32)
    apply.on(**SIMULATOR)[1, 32](out, function)
    return out.tolist()


def updates_in_place(t):
    a = b = t - 20
    a //= 3
    b %= -6
    return a * 10 + b + -(-t // 5)


def counts_conditions(t):
    return sum(t > n for n in (3, 9, 20)) * 10 + (t > 3) * 7 - (t < 9) + -(t == 5)


def keeps_operands(t):
    return (t % 4 or 9) + (t % 3 and t) * 10 + (t > 5 or t) + (t % 2 or t > 9) + (t > 3 and 5)


def membership(t):
    return (t in {1, 5}) + (t not in (2, 3)) * 2 + (t in range(4, 9, 2)) * 4 + (7 in [t, t + 1])


def counts_down(t):
    total = 0
    for i in range(5, -t, -3):
        total += i // 4 + i % 3
    return total


def counter():
    count = 0

    def step(by):
        nonlocal count
        count += by
        return count

    return step


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0


def branches_round_a_helper(t):
    step, state = counter(), Slotted()
    if t > 4:
        step(3)
        state.total = 5
    for i in range(t):
        state.total += i
    return step(1) + state.total


PROGRAMS = [updates_in_place, counts_conditions, keeps_operands, membership, counts_down]


@pytest.mark.parametrize("program", [*PROGRAMS, branches_round_a_helper])
def test_it_means_what_it_does_in_python(program):
    assert results(fl.function(program)) == [program(t) for t in range(32)]


def test_a_condition_s_operands_may_have_any_types():
    @fl.function
    def program(t):
        return 1 if t % 2 or (t - 4).to(fl.float32) and t > 1 else 0  # noqa: RUF021

    assert results(program) == [int(t not in (0, 4)) for t in range(32)]


def test_a_loop_reaches_an_unsigned_bound_past_int32():
    @fl.function
    def program(t):
        trips = 0
        for _ in range(t, t.to(fl.uint32) + 3 * 2**30, 2**30):
            trips += 1
        return trips

    assert results(program) == [3] * 32


CALLS, TOTALS = 0, [0]


class Tally:
    count = 0

    def add(self):
        Tally.count += 1


def add_to_a_global():
    global CALLS
    CALLS += 1


def add_to_a_global_list():
    TOTALS[0] += 1


def add_to_a_default(totals=[0]):  # noqa: B006
    totals[0] += 1


def holding(thing, change):
    return lambda: change(thing)


CHANGES = {
    "`count` changes": holding(counter(), lambda step: step(1)),
    "the global `CALLS`": add_to_a_global,
    "`TOTALS[0]` changes": add_to_a_global_list,
    "[0]` changes": add_to_a_default,
    "the global `Tally.count`": Tally().add,
    "`thing.total` changes": holding(Slotted(), lambda x: setattr(x, "total", 1)),
    "the keys of `thing`": holding(defaultdict(int), lambda x: x["new"]),
    "the length of `thing`": holding(deque(), lambda x: x.append(1)),
    "the contents of `thing`": holding(np.zeros(2), lambda x: x.fill(1)),
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_a_helper_changes_in_a_loop_is_refused(message):
    change = CHANGES[message]

    @fl.function
    def program(t):
        for _ in range(t):
            change()
        return t

    with pytest.raises(KernelError, match=re.escape(message)):
        results(program)


def advances_an_iterator(t):
    numbers = itertools.count()
    for _ in range(t):
        t += next(numbers)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (advances_an_iterator, "`numbers` is an iterator"),
        (lambda t: t.to(fl.float16) * 1e5, "100000.0 overflows f16"),
        (lambda t: t >> -1, "a shift's count"),
    ],
)
def test_what_would_differ_from_python_is_refused(program, message):
    with pytest.raises(KernelError, match=message):
        results(fl.function(program))


class Settings:
    scale = 1


def scale_of(settings):
    return settings.scale


def test_what_changes_in_place_is_traced_again():
    taps, table, array, chosen = [1, [2]], {"a": 3}, np.array([4]), {5}
    slotted, settings, traces = Slotted(), Settings(), []

    def total():
        numbers = [taps[0], *taps[1], *table.values(), int(array[0]), *chosen]
        return sum(numbers) + slotted.total + scale_of(settings)

    @fl.function
    def program(t):
        traces.append(1)
        return total()

    changes = [
        lambda: None,
        lambda: operator.setitem(taps, 0, 10),
        lambda: taps[1].append(20),
        lambda: table.update(a=30),
        lambda: table.update(b=40),
        lambda: array.fill(50),
        lambda: chosen.add(60),
        lambda: setattr(slotted, "total", 70),
        lambda: setattr(settings, "scale", 80),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert results(program) == results(program) == [total()] * 32
        assert len(traces) == count


def test_a_constant_s_attribute_is_watched_and_an_array_s_shape_alone_is_not_its_contents():
    out, settings, traces = np.zeros(32, np.int32), Settings(), []

    @fl.kernel
    def add(x: fl.Tensor, given: fl.Const):
        traces.append(1)
        x[fl.thread()] += given.scale * out.shape[0]

    for scale in (1, 1, 2):
        settings.scale = scale
        add.on(**SIMULATOR)[1, 32](out, settings)
    assert out[0] == 4 * 32 and len(traces) == 2
