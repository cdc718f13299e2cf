"""With ranges, `compile` makes every plan, and neither `load` nor `run` makes any."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import InputError, ModelError
from fusewright.session import policy
from fusewright.session.program import executable_of
from tests.models.building import model_of, parsed
from tests.models.dynamic_models import decoder
from tests.support import oracle

pytestmark = pytest.mark.filterwarnings("error:.*may still compile")

RNG = np.random.default_rng(0)
NEGATION = model_of("(float[n, m] x) => (float[n, m] y)", "y = Neg (x)")
SUM = model_of("(float[n, 3] a, float[n, 3] b) => (float[n, 3] y)", "y = Add (a, b)")
MATRIX = RNG.standard_normal((64, 64), np.float32)
LAYER = model_of("(float[n, 64] x) => (float[n, 64] y)", "y = MatMul (x, w)", w=MATRIX)
BRANCH = """(float[n, 4] x) => (float[k, 4] y) {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater (total, $0.0)
    chosen = If <then_branch = t () => (float[n, 4] a) { a = Relu (x) },
                 else_branch = e () => (float[k, 4] b) { b = Concat <axis = 0> (x, x) }> (positive)
    y = Neg (chosen)
}"""


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


@pytest.fixture
def check(plans, tmp_path):
    """Compiles, saves and loads, and compares each call. Gives the number of plans."""

    def checked(model, shapes, calls, target="cpu"):
        program = fw.compile(model, target, shapes=shapes)
        count, expected = len(plans), oracle.loaded(model)
        program.save(tmp_path / "m.fw")
        loaded = fw.load(tmp_path / "m.fw")
        for feeds, each in itertools.product(calls, (program, loaded)):
            assert oracle.mismatch(each.run(feeds), expected(feeds)) is None
        assert len(plans) == count
        return count

    return checked


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_size_runs_from_a_few_plans(check, target):
    calls = [{"x": normal(n, 64)} for n in (0, 1, 2, 16, 17, 100)]
    assert 2 < check(LAYER, {"x": ((0, 100), None)}, calls, target) <= 6


def test_a_chip_that_is_absent_gets_a_plan_for_each_band_of_work():
    made = executable_of(fw.compile(LAYER, "sm_90", shapes={"x": ((1, 200), 64)})).plans
    by_rows = {each.coverage.likely["n"]: each.compiled.plan.launches[0] for each in made}
    assert sorted(by_rows) == policy.policy_for(made[0].compiled.chip).bands(200)
    assert not by_rows[1].kernel.name.startswith("matmul")
    assert by_rows[200].kernel.name.startswith("matmul")


def test_a_name_carries_a_range_and_other_dimensions_stay_open(check):
    check(SUM, {"a": ((1, 9), 3)}, [{"a": normal(n, 3), "b": normal(n, 3)} for n in (1, 5, 9)])
    check(NEGATION, {"x": (None, (2, 5))}, [{"x": normal(*s)} for s in [(1, 2), (3000, 5)]])


def test_each_way_to_broadcast_has_its_plan(check):
    model = model_of("(float[n] a, float[m] b) => (float[?] y)", "y = Sub (a, b)")
    calls = [{"a": normal(n), "b": normal(m)} for n, m in [(1, 1), (1, 7), (7, 1), (8, 8)]]
    check(model, {"a": [(1, 8)], "b": [(1, 8)]}, calls)


def test_sizes_that_the_model_refuses_get_its_own_error(plans):
    model = model_of("(float[n] x) => (float[?, 4] y)", "y = Reshape (x, $[-1,4])")
    program = fw.compile(model, "cpu", shapes={"x": [(1, 14)]})
    count = len(plans)
    assert [program.run({"x": normal(n)})["y"].shape for n in (4, 12)] == [(1, 4), (3, 4)]
    with pytest.raises(ModelError, match="Reshape"):
        program.run({"x": normal(7)})
    assert len(plans) == count
    with pytest.raises(ModelError, match="Reshape"):
        fw.compile(model, "cpu", shapes={"x": [(5, 7)]})


def test_a_size_outside_its_range_is_refused_with_both():
    program = fw.compile(NEGATION, "cpu", shapes={"x": ((2, 4), 3)})
    for rows in (1, 5):
        with pytest.raises(InputError, match=rf"'x' has size {rows} on axis 0, .* range 2\.\.4"):
            program.run({"x": normal(rows, 3)})


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (((4, 2), 3), r"range 4\.\.2 on axis 0 of 'a' ends before it starts"),
        (((1, 2**40), 3), "passes 2,147,483,647"),
        (((-1, 2), 3), "a number from 0 up"),
        (((1, 2, 3), 3), r"a pair \(least, most\)"),
        (((1, None), 3), r"a pair \(least, most\)"),
        (((1, 2.5), 3), r"a pair \(least, most\)"),
        (((1, 2), (1, 3)), r"not \[1\.\.2, 1\.\.3\]: the size of axis 1 differs"),
        (((1, 2),), "its rank is 2, not 1"),
    ],
)
def test_a_bad_range_is_explained(shape, message):
    with pytest.raises(InputError, match=message):
        fw.compile(SUM, "cpu", shapes={"a": shape})


def test_a_dimension_that_must_be_a_number_has_a_plan_for_each_size_or_an_error(check):
    text = "(float[1, n, 1] x) => (float[1, n, 2] y) { [fourier] y = DFT (x) }"
    model = parsed(text, opset=17)
    assert check(model, {"x": (1, (3, 5), 1)}, [{"x": normal(1, n, 1)} for n in (3, 4, 5)]) == 3
    with pytest.raises(InputError, match=r"more than 64 plans: dimension 'n'.*'fourier'"):
        fw.compile(model, "cpu", shapes={"x": (1, (1, 500), 1)})


def test_both_arms_of_a_branch_on_data(check):
    calls = [{"x": sign * np.abs(normal(n, 4))} for n in (1, 2, 9) for sign in (1, -1)]
    check(parsed(BRANCH), {"x": ((1, 9), 4)}, calls)


def test_branches_in_a_row_share_the_stages_between_them(check):
    branch = """s{0} = ReduceSum <keepdims = 0> (v{0})  c{0} = Greater (s{0}, $0.0)
        v{1} = If <then_branch = t () => (float[n] a) {{ a = LeakyRelu <alpha = 0.5> (v{0}) }},
                   else_branch = e () => (float[n] a) {{ a = Cos (v{0}) }}> (c{0})"""
    body = " ".join(branch.format(n, n + 1) for n in range(5))
    model = model_of("(float[n] v0) => (float[n] v5)", body)
    assert check(model, {"v0": [(2, 9)]}, [{"v0": 3 * normal(n)} for n in range(2, 10)]) == 11


def test_a_flag_among_the_inputs(check):
    text = """(float[n] x, bool go) => (float[n] y) { y = If (go) <
        then_branch = yes () => (float[n] a) { a = Neg (x) },
        else_branch = no () => (float[n] b) { b = Add (x, x) }> }"""
    calls = [{"x": normal(n), "go": np.array(go)} for n in (2, 7) for go in (True, False)]
    assert check(parsed(text), {"x": [(2, 7)]}, calls) == 2


def test_a_loop_whose_state_grows(check):
    text = """(float[n] x, int64 trips) => (float[?] all, float[?, ?] rows) {
        last, rows = Loop <body = b (int64 i, bool c, float[k] old)
                                    => (bool d, float[j] next, float[n] row) {
            d = Identity (c)  next = Concat <axis = 0> (old, x)  row = Neg (x)
        }> (trips, "", x)
        all = Abs (last)
    }"""
    calls = [{"x": normal(n), "trips": np.array(t)} for n, t in [(2, 1), (5, 4), (3, 30)]]
    check(parsed(text), {"x": [(2, 5)]}, calls)


def test_a_scan_over_a_range_of_steps(check):
    text = """(float[2] s, float[n, 2] x) => (float[n, 2] y) {
        total, sums = Scan <num_scan_inputs = 1, body = b (float[2] v, float[2] p)
            => (float[2] next, float[2] row) { next = Add (v, p)  row = Neg (next) }> (s, x)
        y = Mul (sums, x)
    }"""
    calls = [{"s": normal(2), "x": normal(n, 2)} for n in (2, 3, 12)]
    assert check(parsed(text), {"x": ((2, 12), 2)}, calls) == 3


def test_every_count_after_a_selection(check):
    body = "keep = Greater (x, $0.0)  kept = Compress (x, keep)  y = Sqrt (kept)"
    model = model_of("(float[n] x) => (float[?] y)", body)
    calls = [{"x": np.arange(n, dtype="f4") - k} for n in (2, 9) for k in (-1, 0, 7, 9)]
    check(model, {"x": [(2, 9)]}, calls)


def test_selections_by_one_mask_have_one_count(check):
    body = """keep = Greater (x, $0.0)  a = NonZero (keep)  b = NonZero (keep)
        shape = Shape (x)  again = Expand (keep, shape)  c = NonZero (again)
        both = Add (a, b)  y = Add (both, c)"""
    model = model_of("(float[n] x) => (int64[1, ?] y)", body)
    calls = [{"x": np.arange(n, dtype="f4") - k} for n in (2, 9) for k in (-1, 0, 7, 9)]
    assert check(model, {"x": [(2, 9)]}, calls) == 5


def test_a_length_that_is_computed_from_data(check):
    body = """t = ReduceSum <keepdims = 0> (d)  r = Range ($0, t, $1)
        c = Cast <to = 1> (r)  y = Sin (c)"""
    model = model_of("(int64[n] d) => (float[?] y)", body)
    calls = [{"d": np.full(n, each)} for n in (2, 6) for each in (0, 1, 50, -1)]
    check(model, {"d": [(2, 6)]}, calls)


def test_what_cannot_be_bounded_is_left_to_run_with_a_warning(tmp_path):
    body = '[grow] y = Resize <mode = "nearest"> (x, "", scales)'
    model = model_of("(float[n] x, float[1] scales) => (float[?] y)", body)
    with pytest.warns(UserWarning, match="may still compile.*'grow'"):
        program = fw.compile(model, "cpu", shapes={"x": [(2, 6)]})
    assert program.run({"x": normal(4), "scales": np.array([1.5], "f4")})["y"].shape == (6,)


def test_a_recurrent_layer(check):
    weights = {"w": normal(1, 16, 8), "r": normal(1, 16, 4)}
    body = "z = LSTM <hidden_size = 4> (x, w, r)  y = Relu (z)"
    model = model_of("(float[t, b, 8] x) => (float[?, ?, ?, ?] y)", body, **weights)
    calls = [{"x": normal(t, b, 8)} for t, b in [(1, 1), (3, 2), (5, 1), (5, 3)]]
    assert check(model, {"x": ((1, 5), (1, 3), 8)}, calls) == 3


def test_a_decoder_s_prompts_and_steps(check):
    def feeds(length, past):
        caches = {name: normal(1, 2, past, 32) for name in ("past_keys", "past_values")}
        return {"ids": RNG.integers(0, 64, (1, length)), **caches}

    shapes = {"ids": (1, (1, 16)), "past_keys": (1, 2, (0, 30), 32)}
    assert check(decoder(), shapes, [feeds(5, 0), feeds(1, 5), feeds(3, 30)]) == 2


def test_an_input_that_is_used_as_a_shape(check):
    model = model_of("(float[n] x, int64[2] s) => (float[?, ?] y)", "y = Reshape (x, s)")
    calls = [{"x": normal(12), "s": np.array(s)} for s in [(3, 4), (-1, 6), (2, -1), (0, 1)]]
    check(model, {"x": [(1, 16)]}, calls)


def test_open_dimensions_cost_no_plan_for_sizes_that_no_device_holds(check):
    model = model_of("(float[b, h, w] x) => (float[b, h, w] y)", "y = Softmax (x)")
    calls = [{"x": normal(*shape)} for shape in [(1, 1, 1), (4, 300, 20), (2, 3, 5000)]]
    assert check(model, {"x": ((1, 4), None, None)}, calls) <= 2


def test_stages_load_and_run_without_onnx(tmp_path, child_environment):
    fw.compile(parsed(BRANCH), "cpu", shapes={"x": ((2, 9), 4)}).save(tmp_path / "m.fw")
    script = """
import sys
import numpy as np
from fusewright import load
program, x = load(sys.argv[1]), np.ones((3, 4), np.float32)
assert [len(program.run({"x": each})["y"]) for each in (x, -x)] == [3, 6]
assert "onnx" not in sys.modules
"""
    command = [sys.executable, "-c", script, tmp_path / "m.fw"]
    subprocess.run(command, env=child_environment, check=True)
