"""Python's control flow on run-time values, held against Python's own on integers."""

import inspect
import linecache
from types import SimpleNamespace

import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip

SCALE = 3


def branches(t):
    if t < 5:
        r = 1
    elif t == 7 or t != t // 2 * 2:
        r = t * 2
    else:
        r = -t
    return r


def conditions(t):
    inside = 3 < t <= 20 and not t % 3
    return (100 // t if t and t != 4 else -1) + (10 if inside else 0) + max(t, 6, 2) + min([9, t])


def sums(t):
    total, last = 0, (t, 1)
    for i in range(t):
        for j in range(1, i, 3):
            total += j
        last = last[1], last[0] + i
    return total + last[0] * 1000


def steps(t):
    total = 0
    for i in range(t, -3, -2):
        total = total * 2 + i
    for i in range(2, 40, t + 1):
        total += i
    for i in range(9, t, t % 2 * 4 - 2):
        total -= i
    return total


def collatz(t):
    n, count = t + 1, 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        count += 1
    return count


def jumps(t):
    total = 0
    for i in range(20):
        if i % 3 == 0:
            continue
        if i > t:
            break
        total += i
    else:
        total = -total
    while True:
        total += 7
        if total % 5 == 0:
            break
    return total


def unrolled_jumps(t):
    for size in (1, 4, 9, 16):
        if size > t:
            break
    return size


def returns(t):
    if t < 3:
        return 77
    if t % 2:
        half = t // 2
    else:
        return -t
    for i in range(2, t):
        for j in range(2, t):
            if i * j == t:
                return i * 100 + j
    return half


def containers(t):
    sums, state = [[0, t], [2, 3]], SimpleNamespace(total=0, size=2)
    for i in range(t):
        for n in fl.unrolled(state.size):
            sums[n][1] += sums[n][0] + i
        if i % 2:
            sums[0][0] = i
            state.total = state.total + 1
    return sums[0][1] + sums[1][1] * 7 + state.total * 1000


def closures(t):
    count = 0

    def bump(by):
        nonlocal count
        if by > 2:
            count += by * SCALE

    for i in range(t):
        bump(i)
    return count


def reuses_a_name(t):
    scratch = "a string"
    if t > 3:
        scratch = t * 2
        t = scratch + 1
    for i in range(3):
        scratch = (t, i)
        t = scratch[0] + scratch[1]
    return t


PROGRAMS = [branches, conditions, sums, steps, collatz, jumps, unrolled_jumps, returns]
PROGRAMS += [containers, closures, reuses_a_name]


@fl.kernel
def apply(out: fl.Tensor, function: fl.Const):
    out[fl.thread()] = function(fl.thread())


def results(function, target=None):
    out = np.zeros(32, np.int32)
    apply.on(**target or {"target": "sm_90", "simulate": True})[1, 32](out, function)
    return out.tolist()


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_means_what_it_does_in_python(program, target):
    assert results(fl.function(program), target) == [program(t) for t in range(32)]


def statements(function):
    with tracing("test", named_chip("sm_90"), blocks=1, threads=32) as trace:
        fl.function(function)(fl.thread())
    return [type(each) for each in ir.walk(trace.kernel.body)]


def test_compile_time_control_flow_stays_python():
    seen = []

    def program(t):
        n = 0
        while n < 3:
            n += 1
        for i in fl.unrolled(10):
            if i == n:
                break
            seen.append(i if i and n else None)

    assert statements(program) == [ir.Position]
    assert seen == [None, 1, 2]


def test_range_is_a_loop_whatever_its_bounds():
    def program(t):
        for _ in range(2):
            t += 1

    assert statements(program).count(ir.For) == 1


def test_a_loop_can_be_unrolled_in_part(target):
    @fl.function
    def program(t):
        total = 0
        for i in fl.unrolled(t, by=4):
            total += i
        return total

    assert results(program, target) == [sum(range(t)) for t in range(32)]


def test_and_does_not_load_what_its_left_side_rules_out():
    @fl.kernel
    def count(x: fl.Tensor, out: fl.Tensor):
        t = fl.thread()
        out[t] = 1 if t < 5 and x[t] > 0 else 0

    out = np.zeros(32, np.int32)
    count.on("sm_90", simulate=True)[1, 32](np.array([1, -1, 2, 0, 3], np.int32), out)
    assert np.flatnonzero(out).tolist() == [0, 2, 4]


def one_arm_assigns(t):
    if t < 3:
        r = 1
    return r  # here


def arms_differ(t):
    r = t
    if t < 3:
        r = t.to(fl.float32)
    return r  # here


def changes_type(t):
    total = 0
    for _ in range(t):  # here
        total = total.to(fl.float32)


def counter_escapes(t):
    for i in range(t):
        t += i
    return i  # here


def grows_a_list(t):
    items = []
    if t < 3:  # here
        items.append(t)


def helper_changes_a_list(t):
    items = [t]
    for _ in range(t):  # here
        items.__setitem__(0, items[0] + 1)


def indexes_a_list(t):
    for i in range(2):
        t += [1, 2][i]  # here


def assigns_a_global(t):
    global SCALE
    if t < 3:  # here
        SCALE = 4


def returns_two_kinds(t):
    if t < 3:
        return t
    return t, t  # here


def has_no_mark(t):
    return 1 if t < 3 else 0  # here


def misspells(t):
    if t < 3:
        t.too(fl.float32)  # here


def divides_integers(t):
    return t / 2  # here


def takes_exp_of_an_integer(t):
    return fl.exp(t)  # here


MISTAKES = [
    (one_arm_assigns, "`r` differs .* only one of them assigns it"),
    (arms_differ, "`r` differs .* f32 and i32"),
    (changes_type, "`total` is i32 before a run-time loop, and f32 after"),
    (counter_escapes, "`i` is first assigned in a run-time loop"),
    (grows_a_list, "the length of `items`"),
    (helper_changes_a_list, r"`items\[0\]` changes in a run-time loop"),
    (indexes_a_list, "fl.unrolled"),
    (assigns_a_global, "the global `SCALE`"),
    (returns_two_kinds, "what this function returns differs"),
    (has_no_mark, "@fl.function"),
    (misspells, "AttributeError"),
    (divides_integers, "`/` divides floats"),
    (takes_exp_of_an_integer, "exp is not defined on i32"),
]


@pytest.mark.parametrize(("program", "message"), MISTAKES)
def test_a_mistake_is_explained_at_its_line(program, message):
    lines, first = inspect.getsourcelines(program)
    line = first + next(n for n, text in enumerate(lines) if "# here" in text)
    with pytest.raises(KernelError, match=f"^{__file__}:{line}: .*{message}"):
        results(program if program is has_no_mark else fl.function(program))


CELL = """
@fl.function
def clipped(t):
    if t > 9:
        t = 9
    return t
"""


def test_source_is_found_where_a_notebook_keeps_it(monkeypatch):
    name, scope = "<cell-1>", {"fl": fl}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    exec(compile(CELL, name, "exec"), scope)
    assert results(scope["clipped"]) == [min(t, 9) for t in range(32)]


def test_without_source_only_control_flow_is_refused():
    scope = {"fl": fl}
    exec(CELL + "straight = fl.function(lambda t: t * 2)", scope)
    assert results(scope["straight"]) == list(range(0, 64, 2))
    with pytest.raises(KernelError, match=r"<string>:4: .*the source of clipped cannot be read"):
        results(scope["clipped"])
