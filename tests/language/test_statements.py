"""Atomics, shuffles, barriers, predicates and printing, wherever a kernel runs."""

import ctypes
import inspect

import ml_dtypes
import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.printer import show
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip

SIMULATOR = {"target": "sm_90", "simulate": True}
RANDOM = np.random.default_rng(0)
UPDATES = {
    fl.atomic_add: np.add,
    fl.atomic_min: np.minimum,
    fl.atomic_max: np.maximum,
    fl.atomic_and: np.bitwise_and,
    fl.atomic_or: np.bitwise_or,
    fl.atomic_xor: np.bitwise_xor,
}


@fl.kernel
def combine(x: fl.Tensor, direct: fl.Tensor, staged: fl.Tensor):
    """Row n takes the nth update: straight away, and through shared memory."""
    t, count = fl.thread(), direct.shape[0]
    value, partial = x[fl.block(), t], fl.shared_tensor(x.dtype, (count, 4))
    for n, update in enumerate(list(UPDATES)[:count]):
        update(direct, (n, t % 4), value)
        if t < 4:
            partial[n, t] = value
        if t >= 4:
            update(partial, (n, t % 4), value)
        if t < 4:
            update(staged, (n, t), partial[n, t])


@pytest.mark.parametrize(
    "dtype",
    [np.int32, np.uint32, np.int64, np.float32, np.float64, np.float16, ml_dtypes.bfloat16],
)
def test_atomics_combine_every_threads_value(dtype, target):
    x = RANDOM.integers(-3, 4, (3, 64)).astype(dtype)
    functions = list(UPDATES.values())[: 6 if np.issubdtype(dtype, np.integer) else 3]
    direct, staged = np.ones((2, len(functions), 4), dtype)
    combine.on(**target)[3, 64](x, direct, staged)
    columns = np.vstack([x.reshape(-1, 4), np.ones((1, 4), dtype)])
    want = [function.reduce(columns, dtype=dtype) for function in functions]
    assert np.array_equal(direct, want) and np.array_equal(staged, want)


def test_atomics_give_what_was_there(target):
    @fl.kernel
    def draw(counter: fl.Tensor, last: fl.Tensor, tickets: fl.Tensor, before: fl.Tensor):
        i = fl.block() * 32 + fl.thread()
        tickets[i] = fl.atomic_add(counter, 0, 1)
        before[i] = fl.atomic_exchange(last, 0, i.to(fl.float32))

    counter, last = np.zeros(1, np.int32), np.full(1, -1, np.float32)
    tickets, before = np.zeros(96, np.int32), np.zeros(96, np.float32)
    draw.on(**target)[3, 32](counter, last, tickets, before)
    assert sorted(tickets) == list(range(96))
    assert sorted([*before, *last]) == list(range(-1, 96))


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_compare_exchange_builds_any_update(dtype, target):
    @fl.kernel
    def double(cell: fl.Tensor):
        guess = fl.literal(0, cell.dtype)
        while (seen := fl.atomic_compare_exchange(cell, 0, guess, guess * 2)) != guess:
            guess = seen

    cell = np.ones(1, dtype)
    double.on(**target)[1, 32](cell)
    assert cell[0] == 2**32


@fl.kernel
def mix(x: fl.Tensor, out: fl.Tensor, first: fl.Const[str], second: fl.Const[str]):
    for block, use in enumerate((first, second)):
        if fl.block() == block and fl.thread() == 0:
            if use == "update":
                fl.atomic_add(x, 0, 1)
            elif use == "read":
                out[0] = x[0]
            else:
                x[0] = 5


@pytest.mark.parametrize("plain", ["read", "write"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_atomic_races_with_a_plain_access_and_both_lines_are_named(plain, order):
    lines, first = inspect.getsourcelines(mix)
    marks = "atomic_add", {"read": "= x[0]", "write": "= 5"}[plain]
    numbers = [first + n for mark in marks for n, text in enumerate(lines) if mark in text]
    with pytest.raises(KernelError, match=r"race on x.0.: .*updated atomically") as race:
        mix.on(**SIMULATOR)[2, 32](*np.zeros((2, 1), np.int32), *("update", plain)[::order])
    assert all(f"{__file__}:{number}" in str(race.value) for number in numbers)


def test_barriers_surround_atomics_but_do_not_part_them():
    with tracing("count", named_chip("sm_90"), blocks=1, threads=64) as trace:
        bins, going = fl.shared("bins", fl.int32, 64), fl.Variable(fl.literal(True, fl.bool_))
        with fl.repeat(going):
            bins.store(fl.thread(), 0)
            fl.atomic_add(bins, 0, 1)
            fl.atomic_max(bins, 1, 1)
            going.set(bins.load(0) < 0)
    kinds = (ir.Barrier, ir.Store, ir.Atomic, ir.Load)
    order = [type(s).__name__[0] for s in ir.walk(trace.kernel.body) if isinstance(s, kinds)]
    assert "".join(order) == "BSBAABL"
    assert "while $0:" in show(trace.kernel)
    assert "Atomic(op=max, memory=bins, offset=1, value=1)" in show(trace.kernel)


@fl.kernel
def tree_sum(x: fl.Tensor, out: fl.Tensor, span: fl.Int32, barriers: fl.Const[bool] = True):
    fl.manual_barriers()
    t, sums = fl.thread(), fl.shared_tensor(fl.int32, 128)
    sums[t] = own = x[fl.block(), t]
    while span > 0:
        if barriers:
            fl.barrier()
        if t < span:
            sums[t] += sums[t + span]
        span //= 2
    fl.barrier()
    out[fl.block(), t] = sums[0] - own


def test_barriers_can_be_placed_by_hand(target):
    x = RANDOM.integers(0, 99, (3, 128), np.int32)
    out = np.zeros_like(x)
    tree_sum.on(**target)[3, 128](x, out, 64)
    assert np.array_equal(out, x.sum(1, keepdims=True) - x)
    with pytest.raises(KernelError, match="race on shared0"):
        tree_sum.on(**SIMULATOR)[3, 128](x, out, 64, barriers=False)


def test_state_outlives_derived_barriers_in_branches_and_loops(target):
    @fl.kernel
    def rotate(x: fl.Tensor, turns: fl.Int32):
        t, ring, total = fl.thread(), fl.shared_tensor(fl.int32, 64), 0
        held = x[fl.block(), t]
        if fl.block() > 0:
            for _ in range(turns):
                ring[t] = held
                held = ring[(t + 1) % 64]
                total += held
        x[fl.block(), t] = total

    x = RANDOM.integers(0, 99, (2, 64), np.int32)
    want = sum(np.roll(x, -n, 1) for n in (1, 2, 3)) * [[0], [1]]
    rotate.on(**target)[2, 64](x, 3)
    assert np.array_equal(x, want)


def test_a_loop_that_never_ends_stops_the_simulator(monkeypatch):
    @fl.kernel
    def spin(flag: fl.Tensor):
        while fl.atomic_add(flag, 0, 0) == 0:
            pass

    monkeypatch.setattr("fusewright.simulator.warp._MOST_TRIPS", 10)
    with pytest.raises(KernelError, match="has not ended after 10 trips"):
        spin.on(**SIMULATOR)[1, 32](np.zeros(1, np.int32))


@fl.kernel
def shuffles(out: fl.Tensor, lanes: fl.Tensor):
    t = fl.thread()
    out[0, t], out[1, t] = fl.shuffle_xor(fl.join([t, -t]), 5)
    out[2, t], out[3, t] = fl.shuffle_up(t, 3), fl.shuffle_down(t, t % 2 + 1)
    lanes[t] = fl.chip().lanes


def check_shuffles(target):
    out, lanes, t = np.zeros((4, 128), np.int32), np.zeros(128, np.int32), np.arange(128)
    shuffles.on(**target)[1, 128](out, lanes)
    sources = t ^ 5, t ^ 5, t - 3, t + t % 2 + 1
    want = [np.where(source // lanes == t // lanes, source, t) for source in sources]
    assert np.array_equal(out * [[1], [-1], [1], [1]], want)
    return lanes[0]


def test_shuffles_stay_within_a_warp(target):
    check_shuffles(target)


def test_one_source_runs_on_64_lanes():
    assert check_shuffles({"target": "gfx942", "simulate": True}) == 64


def test_a_predicate_skips_the_access(target):
    @fl.kernel
    def pad(x: fl.Tensor, out: fl.Tensor, n: fl.Int32):
        t = fl.thread()
        row = x[t, :].load(where=t < n, fill=-1)
        out[t, :].store(row, where=row != 6, cache=fl.Cache.STREAM)

    x, out = np.arange(20, dtype=np.int32).reshape(5, 4), np.zeros((32, 4), np.int32)
    pad.on(**target)[1, 32](x, out, 3)
    assert out.ravel().tolist() == [n * (n != 6) for n in range(12)] + [-1] * 116


def test_print_shows_each_threads_values(target, capfd):
    @fl.kernel
    def report(x: fl.Tensor, scale: fl.Float32):
        t = fl.thread()
        if t < 2:
            fl.print(t - 1, "100%lld", x[t, :].load() * scale, t == 0, x.shape)

    report.on(**target)[1, 32](np.array([[1, 2], [3, 4]], np.float32), 0.5)
    if target["target"] == "cuda":  # the driver prints through C's buffer
        ctypes.CDLL(None).fflush(None)
    lines = capfd.readouterr().out.splitlines()
    assert sorted(lines) == ["-1 100%lld [0.5, 1] 1 (2, 2)", "0 100%lld [1.5, 2] 0 (2, 2)"]


FUNCTIONS = {fl.exp: np.exp, fl.exp2: np.exp2, fl.log: np.log, fl.sqrt: np.sqrt, fl.sin: np.sin}
FUNCTIONS |= {fl.cos: np.cos, fl.tanh: np.tanh, fl.floor: np.floor, fl.ceil: np.ceil}
FUNCTIONS |= {fl.rint: np.rint, fl.rsqrt: lambda x: x**-0.5}
FUNCTIONS |= {same: same for same in (lambda x: abs(-x) ** 1.5, lambda x: (x * x + 1) / x - x)}


@pytest.mark.parametrize(("fast", "tolerance"), [(False, 2e-6), (True, 2e-3)])
def test_functions_are_numpys(fast, tolerance, target):
    @fl.kernel
    def tabulate(x: fl.Tensor, out: fl.Tensor):
        with fl.fast_math(fast):
            for n, function in enumerate(FUNCTIONS):
                out[n, fl.thread()] = function(x[fl.thread()])

    x, out = np.linspace(0.1, 3, 32, dtype=np.float32), np.zeros((len(FUNCTIONS), 32), np.float32)
    tabulate.on(**target)[1, 32](x, out)
    want = [function(x.astype(np.float64)) for function in FUNCTIONS.values()]
    np.testing.assert_allclose(out, want, rtol=tolerance, atol=tolerance)
