"""The kernel language: what it traces, and what it refuses."""

import inspect

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.simulator import simulate
from tests.support.graph_runner import SM_80, SM_90, statements


def trace(body, chip=SM_90, threads=32):
    with tracing("test", chip, blocks=1, threads=threads) as traced:
        body(parameter("out", DType.I32, threads, Access.WRITE), lang.thread())
    return traced.kernel


def results(function):
    out = np.zeros(32, np.int32)
    simulate(trace(lambda array, t: array.store(t, function(t))), [out])
    return out


@pytest.mark.parametrize(
    "function",
    [
        lambda t: 3 - t * 2 + (5 + t) // 3 - t % 4,
        lambda t: 100 // (t + 1) + 100 % (t + 1),
        lambda t: (t & 5 | 8) ^ (6 & t) ^ (1 | t) ^ (9 ^ ~t),
        lambda t: (-t >> 1) + (t << 2) + (1 << t % 8) + (256 >> t % 8),
    ],
)
def test_operators_take_a_number_on_either_side(function):
    assert np.array_equal(results(function), function(np.arange(32)))


def test_variables_carry_values_out_of_loops_and_branches():
    def triangle(t):
        total = lang.Variable(lang.literal(0, DType.I32))
        with lang.loop(1, t, 2) as n:
            with lang.when(n < 10):
                total.set(total.get() + n)
            with lang.otherwise():
                total.set(total.get() - 1)
        return total.get()

    want = [sum(n if n < 10 else -1 for n in range(1, t, 2)) for t in range(32)]
    assert results(triangle).tolist() == want


def test_vectors_are_sliced_joined_and_folded():
    def mixed(t):
        vector = lang.literal([1, 2, 3, 4, 5], DType.I32) * t
        return lang.fold(Op.ADD, lang.join([vector[::2], vector[[1, 1]]])) + vector[-1]

    assert np.array_equal(results(mixed), np.arange(32) * 18)


def test_equal_values_are_made_once_but_zeros_keep_their_signs():
    def body(out, t):
        assert (t + 1).ir is (t + 1).ir
        assert lang.literal(0.0, DType.F32).ir is not lang.literal(-0.0, DType.F32).ir
        with lang.when(t < 3):
            inner = t * 7
        assert (t * 7).ir is not inner.ir

    trace(body)


def test_statements_and_errors_name_the_callers_line():
    line = inspect.currentframe().f_lineno
    (store,) = statements(trace(lambda out, t: out.store(t, t)).body, ir.Store)
    assert store.line == f"{__file__}:{line + 1}"
    with pytest.raises(KernelError, match=f"test_language.py:{line + 4}: "):
        trace(lambda out, t: bool(t))


def escapes_a_branch(out, t):
    with lang.when(t < 3):
        inner = t * 2
    out.store(t, inner)


def escapes_a_loop(out, t):
    with lang.loop(0, 4) as counter:
        pass
    lang.join([t, counter])


def comes_from_another_kernel(out, t):
    trace(lambda other, _: other.store(0, t))


def has_a_stray_otherwise(out, t):
    with lang.otherwise():
        pass


def loops_over(*bounds):
    with lang.loop(*bounds):
        pass


def copies(destination, source, count):
    lang.Signals("arrived", 1).copy(0, [lang.Transfer(destination, 0, source, 0, count)])


def pair(t):
    return lang.join([t, t])


MISTAKES = [
    (lambda out, t: 1 if t < 3 else 0, "known only at run time"),
    (escapes_a_branch, "keep it in a `Variable`"),
    (escapes_a_loop, "keep it in a `Variable`"),
    (comes_from_another_kernel, "keep it in a `Variable`"),
    (has_a_stray_otherwise, "must directly follow"),
    (lambda out, t: lang.when(t).__enter__(), "expected bool, got i32"),
    (lambda out, t: loops_over(0, 4, 0), "step is positive"),
    (lambda out, t: loops_over(0, t.to(DType.F32)), "bounds are integers"),
    (lambda out, t: t + t.to(DType.F32), "expected i32, got f32"),
    (lambda out, t: t * 0.5, "expected i32, got 0.5"),
    (lambda out, t: t + 2**31, "expected i32, got 2147483648"),
    (lambda out, t: t + float("inf"), "expected i32, got inf"),
    (lambda out, t: lang.literal([1, 300], DType.U8), "expected u8, got 300"),
    (lambda out, t: pair(t) + lang.join([t, t, t]), "expected i32x3, got i32x2"),
    (lambda out, t: pair(t)[2], "do not lie within 2"),
    (lambda out, t: pair(t)[:0], "at least one element"),
    (lambda out, t: lang.join([t, t.to(DType.U8)]), "one type"),
    (lambda out, t: t.view(DType.I64), "not a whole number of i64"),
    (lambda out, t: lang.select(t < 3, 1, 2), "run-time operand"),
    (lambda out, t: lang.fma(1, 2, 3), "run-time operand"),
    (lambda out, t: out.load(t.to(DType.F32)), "an offset is"),
    (lambda out, t: out.load(pair(t), 4), "2 offsets"),
    (lambda out, t: out.load(t, 3, alignment=3), "power of two"),
    (lambda out, t: out.store(t, t.to(DType.U32)), "expected i32, got u32"),
    (lambda out, t: lang.shared("big", DType.F32, 1 << 20), "bytes of shared memory"),
    (lambda out, t: lang.lane_reduce(Op.ADD, t, 3), "do not divide a warp"),
    (lambda out, t: lang.mma(SM_90.atoms[0], t, t, 0), "expected"),
    (lambda out, t: copies(out, out, 4), "from global to shared"),
    (lambda out, t: copies(lang.shared("s", DType.I32, 4), out, 3), "multiple of 16 bytes"),
]


@pytest.mark.parametrize(("body", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_explained(body, message):
    with pytest.raises(KernelError, match=message):
        trace(body)


def test_a_chip_refuses_what_it_lacks():
    with pytest.raises(KernelError, match="sm_80 has no bulk copies"):
        trace(lambda out, t: lang.Signals("arrived", 1), SM_80)


@pytest.mark.parametrize("threads", [0, 48, 2048])
def test_a_block_is_whole_warps(threads):
    with pytest.raises(KernelError, match="a multiple of 32 threads"):
        trace(lambda out, t: None, threads=threads)


def test_nothing_works_outside_a_trace_even_after_a_failed_one():
    with pytest.raises(KernelError):
        trace(has_a_stray_otherwise)
    with pytest.raises(KernelError, match="only while a kernel is traced"):
        lang.thread()
