"""With nothing declared, a model gets a few plans as its sizes vary, and says why it makes each."""

import logging

import numpy as np
import pytest

import fusewright as fw
from fusewright.session.program import executable_of
from tests.models.building import model_of, parsed
from tests.support import oracle

RNG = np.random.default_rng(0)
MATRIX = RNG.standard_normal((512, 512), np.float32) / 16
LAYER = model_of("(float[n, 512] x) => (float[n, 512] y)", "y = MatMul (x, w)", w=MATRIX)
IMAGE = model_of("(float[b, 2, h, w] x) => (float[b, 2, h, w] y)", "y = Neg (x)")
SINES = "c = Cast <to = 1> (r)  y = Sin (c)"


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def check(model, calls, **target):
    program, expected = fw.compile(model, **(target or {"target": "cpu"})), oracle.loaded(model)
    for feeds in calls:
        assert oracle.mismatch(program.run(feeds), expected(feeds)) is None
    return executable_of(program)


def test_dimensions_that_have_not_varied_yet_cost_no_compile_of_their_own(plans):
    shapes = [(2, 2, 8, 8), (2, 2, 8, 9), (2, 2, 11, 9), (3, 2, 7, 7)]
    check(IMAGE, ({"x": normal(*shape)} for shape in shapes))
    assert len(plans) == 2


def test_a_width_that_a_weight_decides_is_a_number():
    model = model_of("(float[n, k] x) => (float[n, 512] y)", "y = MatMul (x, w)", w=MATRIX)
    assert check(model, [{"x": normal(n, 512)} for n in (20, 30)]).latest.coverage.free == ["n"]


def test_a_batch_of_two_gets_a_plan_for_few_rows(plans):
    made = check(LAYER, [{"x": normal(n, 512)} for n in (64, 40, 50, 2, 3, 100)])
    assert [each.coverage.likely["n"] for each in made.plans] == [40, 2]
    assert len(plans) == 3 and made.plan is plans[1]


def test_sizes_that_are_far_apart_stop_compiling_on_a_cpu(plans):
    sides = [30, 31, 400, 5, 1000, 90, 6]
    check(IMAGE, ({"x": normal(1, 2, n, n + 1)} for n in sides))
    assert len(plans) == 3


def test_an_exact_plan_is_kept_only_if_the_general_one_is_far_from_it():
    near, far = (check(LAYER, [{"x": normal(n, 512)} for n in (m, 40)]) for m in (30, 2))
    assert (len(near.plans), len(far.plans)) == (1, 2)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("int64[5] d", f"t = ReduceSum <keepdims = 0> (d)  r = Range ($0, t, $1)  {SINES}"),
        ("float[5] d", f"t = ReduceSum <keepdims = 0> (d)  r = Range ($0.0, t, $1.0)  {SINES}"),
        ("int64[5] d", "s = CumSum (d, $0)  t = Gather (s, $[4])  y = Expand ($1.5, t)"),
        ("int64[40] d", "t = ReduceSum (d)  y = ConstantOfShape (t)"),
    ],
    ids=["of an input", "whole float", "scan", "of many"],
)
def test_a_sum_of_durations_is_a_dimension(inputs, body, plans):
    model = model_of(f"({inputs}) => (float[?] y)", body)
    count, dtype = 40 if "40" in inputs else 5, "f4" if "float" in inputs else "i8"
    check(model, ({"d": RNG.integers(4, 12, count).astype(dtype)} for _ in range(12)))
    assert len(plans) <= 4


def test_durations_may_be_zero(plans):
    body = f"t = ReduceSum <keepdims = 0> (d)  r = Range ($0, t, $1)  {SINES}"
    model = model_of("(int64[5] d) => (float[?] y)", body)
    rows = [
        *(9 * RNG.integers(0, 2, (16, 5)) + [0, 0, 2, 0, 0]),
        np.zeros(5, int),
        -np.ones(5, int),
    ]
    check(model, ({"d": row} for row in rows))
    assert len(plans) <= 5


def test_the_stages_of_a_general_plan_are_general_at_once(target, plans):
    body = """keep = Greater (x, $0.0)  kept = Compress (x, keep)  d = Ceil (kept)
        total = ReduceSum <keepdims = 0> (d)  t = Cast <to = 7> (total)
        n = Size (x)  end = Add (t, n)  r = Range (n, end, $1)"""
    model = model_of("(float[n] x) => (float[?] y)", f"{body}  {SINES}")
    calls = [{"x": np.linspace(-1, 3, n, dtype="f4")} for n in (20, 31, 9, 150, 40)]
    check(model, calls[:2], **target)
    assert len(plans) == 6
    if target["target"] == "cpu":
        check(model, calls, **target)
        assert len(plans) == 12


def test_a_loop_s_counter_is_a_dimension(plans):
    text = """(float[20] x) => (float[?] y) {
        y = Loop <body = b (int64 i, bool c) => (bool d, float total) {
            d = Identity (c)  end = Add (i, $[2])  front = Slice (x, $[0], end)
            total = ReduceSum <keepdims = 0> (front)
        }> ($15, "")
    }"""
    check(parsed(text), [{"x": normal(20)}])
    assert len(plans) <= 6


def reasons(caplog, model, calls):
    with caplog.at_level(logging.INFO, "fusewright"):
        check(model, calls)
    return [each.getMessage() for each in caplog.records if each.name == "fusewright"]


def test_the_log_names_the_dimension(caplog):
    first, second, third = reasons(caplog, LAYER, [{"x": normal(n, 512)} for n in (30, 40, 50, 2)])
    assert first == "compiling an exact plan because it has no plan yet and dimension 'n' is 30"
    assert "run-time n because dimension 'n' is 40, and the plan so far takes only 30" in second
    assert "dimension 'n' is 2" in third


def test_the_log_names_the_node_that_needs_a_number(caplog):
    model = parsed("(float[1, n, 1] x) => (float[1, n, 2] y) { [fourier] y = DFT (x) }", opset=17)
    *_, last = reasons(caplog, model, [{"x": normal(1, n, 1)} for n in (3, 4, 5)])
    assert "dimension 'n' is 5, not 4, and node 'fourier' needs it as a number" in last


def test_the_log_names_the_node_that_compared(caplog):
    model = model_of("(float[n] a, float[m] b) => (float[?] y)", "[minus] y = Sub (a, b)")
    calls = [{"a": normal(n), "b": normal(m)} for n, m in [(2, 2), (3, 3), (4, 1)]]
    *_, last = reasons(caplog, model, calls)
    assert "dimension 'm' is 1" in last and "node 'minus' is compiled for" in last
