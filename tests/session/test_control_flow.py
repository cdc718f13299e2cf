"""Branches, loops, functions, and sizes that depend on data."""

import traceback

import numpy as np
import pytest
from onnx import numpy_helper, parser

import fusewright as fw
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph import reference
from fusewright.session import stages
from fusewright.session.program import executable_of
from tests.support import oracle

RNG = np.random.default_rng(0)


def parsed(text, opset=21, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>'
    model = parser.parse_model(f"{header} {text}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def check(model, target, *runs, **options):
    program, expected = fw.compile(model, **target, **options), oracle.loaded(model)
    for feeds in runs:
        got, right = program.run(feeds), expected(feeds)
        assert list(got) == list(right)
        assert all(isinstance(each, np.ndarray) for each in got.values())
        assert oracle.mismatch(got, right) is None
    return program


BRANCHES = """If <
    then_branch = t () => (float[n,m] a) { scaled = Mul(h, w)  a = Relu(scaled) },
    else_branch = e () => (float[n,m] b) { b = Concat<axis=0>(h, x) }
>"""


def branch_on_data():
    text = f"""g (float[n,4] x) => (float[k,4] y, float[n,4] h) {{
        h = Tanh(x)
        total = ReduceSum<keepdims=0>(x)
        positive = Greater(total, zero)
        chosen = {BRANCHES} (positive)
        y = Neg(chosen)
    }}"""
    return parsed(text, w=normal(4), zero=np.float32(0))


def test_a_branch_on_data(target):
    x = np.abs(normal(3, 4))
    check(branch_on_data(), target, {"x": x}, {"x": -x}, {"x": 2 * x})


def test_a_branch_compiles_each_side_once_for_all_data_and_sizes(plans):
    runs = [{"x": sign * np.abs(normal(n, 4))} for n in range(2, 12) for sign in (1, -1)]
    check(branch_on_data(), {"target": "cpu"}, *runs[:8])
    early = len(plans)
    plans.clear()
    check(branch_on_data(), {"target": "cpu"}, *runs)
    assert len(plans) == early <= 8


@pytest.mark.parametrize("condition", ["c = Not(flag)", "s = Size(x)  c = Greater(s, four)"])
def test_a_branch_on_a_flag_or_a_shape_leaves_one_fused_graph(condition):
    text = f"""g (float[3,4] x, bool flag) => (float[k,4] y) {{
        h = Tanh(x)  {condition}  chosen = {BRANCHES} (c)  y = Neg(chosen)
    }}"""
    model = parsed(text, w=normal(4), four=np.int64(4))
    runs = ({"x": normal(3, 4), "flag": np.array(flag)} for flag in (True, False))
    assert len(check(model, {"target": "cpu"}, *runs).kernels) == 1


def test_the_branch_not_taken_need_not_fit_the_shapes():
    text = """g (float[2,3] x) => (float[2,3] y) {
        y = If <then_branch = t () => (float[2,3] a) { a = MatMul(x, x) },
                else_branch = e () => (float[2,3] b) { b = Identity(x) }> (no)
    }"""
    x = normal(2, 3)
    got = fw.compile(parsed(text, no=np.array(False)), "cpu").run({"x": x})
    np.testing.assert_array_equal(got["y"], x)


def halving_loop():
    text = """g (float[5] x, int64 most, bool start)
        => (float[5] y, float[n] sizes, float[m] seen) {
        offset = Abs(x)
        y, seen, sizes = Loop <body = b (int64 i, bool on, float[5] v, float[k] old)
                                        => (bool more, float[5] next, float[j] all, float size) {
            half = Mul(v, factor)
            step = Gather(offset, i)
            next = Add(half, step)
            size = ReduceMax<keepdims=0>(half)
            more = Greater(size, limit)
            all = Concat<axis=0>(old, next)
        }> (most, start, x, x)
    }"""
    return parsed(text, factor=np.float32(0.25), limit=np.float32(9))


def loop_feeds(most, start=True):
    x = np.array([0.5, -1, 2, 0.25, 400], np.float32)
    return {"x": x, "most": np.array(most), "start": np.array(start)}


def test_a_loop_stops_by_count_or_by_condition(target):
    check(halving_loop(), target, loop_feeds(2), loop_feeds(2**63 - 1))


@pytest.mark.parametrize("feeds", [loop_feeds(0), loop_feeds(-3), loop_feeds(4, start=False)])
def test_a_loop_of_no_trips(feeds):
    got = fw.compile(halving_loop(), "cpu").run(feeds)
    assert got["sizes"].shape == (0,)
    np.testing.assert_array_equal(got["y"], feeds["x"])
    assert not np.shares_memory(got["y"], feeds["x"])


def test_a_fault_in_a_loop_raises_and_the_program_still_works(target):
    program = fw.compile(halving_loop(), **target)
    endless = loop_feeds(7) | {"x": np.full(5, 400, np.float32)}
    with pytest.raises(fw.FusewrightError, match="out of range"):
        program.run(endless)
    assert program.run(loop_feeds(2))["sizes"].tolist() == [100, 25.125]


def test_the_reference_and_the_timers_cover_every_stage():
    model, feeds = halving_loop(), loop_feeds(3)
    got = stages.evaluate(OnnxModel(model).graph, feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None
    program = fw.compile(model, "cpu")
    loaded, tensors = executable_of(program).prepare(feeds)
    assert len(loaded.time_launches(tensors, 1)) == len(program.kernels) > 6


def test_nested_loops_and_branches_see_the_right_names(target):
    text = """g (float[3] x) => (float[3] y, float[n,m,3] all) {
        y, all = Loop <body = outer (int64 i, bool c, float[3] v)
                                     => (bool d, float[3] last, float[m,3] rows) {
            d = Identity(c)
            last, rows = Loop <body = inner (int64 i, bool c, float[3] v)
                                             => (bool e, float[3] next, float[3] row) {
                e = Identity(c)
                first = Equal(i, none)
                next = If <then_branch = t () => (float[3] r) { r = Add(v, x) },
                           else_branch = f () => (float[3] r) { r = Mul(v, x) }> (first)
                row = Neg(next)
            }> (three, yes, v)
        }> (two, "", x)
    }"""
    counts = {"none": np.int64(0), "two": np.int64(2), "three": np.int64(3)}
    x = normal(3)
    got = fw.compile(parsed(text, yes=np.array(True), **counts), **target).run({"x": x})
    np.testing.assert_allclose(got["y"], (2 * x**3 + x) * x**2, 1e-5)
    np.testing.assert_allclose(got["all"][0], [-2 * x, -2 * x**2, -2 * x**3], 1e-5)


def test_scan_along_other_axes_and_backwards(target):
    text = """g (float[2] s, float[2,n] a, float[n,2] b) => (float[2] total, float[2,n] y) {
        total, y = Scan <num_scan_inputs=2, scan_input_axes=[-1,0], scan_input_directions=[1,0],
                         scan_output_axes=[1], scan_output_directions=[1],
                         body = b (float[2] v, float[2] p, float[2] q) => (float[2] n, float[2] o) {
            t = Mul(v, p)  n = Add(t, q)  o = Mul(n, w)
        }> (s, a, b)
    }"""
    runs = ({"s": normal(2), "a": normal(2, n), "b": normal(n, 2)} for n in (3, 5, 1))
    check(parsed(text, w=normal(2)), target, *runs)


def test_precision_reaches_every_stage():
    text = """g (float[4,32] x) => (float[4,32] y) {
        y = Loop <body = b (int64 i, bool c, float[4,32] v) => (bool d, float[4,32] next) {
            d = Identity(c)  next = MatMul(v, w)
        }> (two, "", x)
    }"""
    w, x = normal(32, 32) / 6, normal(4, 32)
    model = parsed(text, w=w, two=np.int64(2))
    got = fw.compile(model, "cpu", precision="bf16").run({"x": x})["y"]
    assert 1e-4 < np.abs(got - x @ w @ w).max() < 0.1


def test_a_shape_from_data_is_computed_by_kernels(target, plans):
    text = """g (float[6] x) => (float[n] y) {
        rounded = Ceil(x)
        total = ReduceSum<keepdims=0>(rounded)
        steps = Range(zero, total, one)
        y = Sin(steps)
    }"""
    model = parsed(text, zero=np.float32(0), one=np.float32(1))
    runs = ({"x": np.full(6, each, np.float32)} for each in (0.3, 0.7, 1.5, 0.2))
    check(model, target, *runs)
    assert len(plans) == 3


def test_counts_that_vary_compile_nothing_new(target, plans):
    text = """g (float[4,5] x) => (float[n] y, int64[2,n] places) {
        positive = Greater(x, zero)
        places = NonZero(positive)
        rows = Transpose(places)
        picked = GatherND(x, rows)
        y = Sqrt(picked)
    }"""
    x = np.arange(20, dtype=np.float32).reshape(4, 5)
    check(parsed(text, zero=np.float32(0)), target, *({"x": x - k} for k in (3, 9, 5, 14, 18, 30)))
    assert len(plans) <= 4


def test_many_stages_do_not_deepen_the_stack():
    lines = (f"m{n} = Greater(v{n}, zero)  v{n + 1} = Compress(v{n}, m{n})" for n in range(20))
    text = f"g (float[3] v0) => (float[n] v20) {{ {' '.join(lines)} }}"
    model, depths = OnnxModel(parsed(text, zero=np.float32(0))), []

    def run(graph, feeds):
        depths.append(len(traceback.extract_stack()))
        return reference.evaluate(graph, feeds)

    got = stages.evaluate(model.graph, {"v0": np.array([1, -2, 3], np.float32)}, run)
    assert got["v20"].tolist() == [1, 3]
    assert depths[1:] == [depths[1]] * 20


FUNCTIONS = """
    <domain: "own", opset_import: ["" : 21, "own" : 1]>
    Block <slope: float = 0.5, axis> (x, low) => (y, z) {
        h = own.Leak <alpha: float = @slope> (x)
        y = Clip(h, low)
        z = Softmax <axis: int = @axis> (h)
    }
    <domain: "own", opset_import: ["" : 21]>
    Leak <alpha> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }
"""


def test_functions_take_attributes_defaults_and_omitted_inputs(target):
    text = """g (float[3,4] x) => (float[3,4] a, float[3,4] b, float[3,4] c, float[3,4] d) {
        a, b = own.Block <slope = 0.25, axis = 0> (x, low)
        c, d = own.Block (a)
    }"""
    check(parsed(text + FUNCTIONS, low=np.float32(-0.1)), target, {"x": normal(3, 4)})


def test_unsupported_operators_are_found_in_bodies_and_functions():
    text = """g (float[2] x, bool c) => (float[2] y) {
        y = If <then_branch = t () => (float[2] a) { [first] a = own.Strange(x) },
                else_branch = e () => (float[2] b) { b = own.Wrapper(x) }> (c)
    }
    <domain: "own", opset_import: ["own" : 1]> Wrapper (x) => (y) { [second] y = own.Odd(x) }"""
    with pytest.raises(fw.FusewrightError, match=r"own.Odd: 'second'\n  own.Strange: 'first'"):
        fw.compile(parsed(text), "cpu")


@pytest.mark.parametrize(
    ("inputs", "row", "message"),
    [
        ('"", "", x', "Identity(x)", "never ends"),
        ('two, ""', "Identity(x)", "its body has 3 inputs"),
        ('two, "", x', "Identity(absent)", "reads 'absent', which nothing defines"),
        ('two, "", x', "Identity(w)", r"shape changes, from \[4\] to \[8\]"),
    ],
)
def test_a_bad_loop_is_explained(inputs, row, message):
    text = f"""g (float[2] x) => (float[n] y, float[n,m] z) {{
        y, z = Loop <body = b (int64 i, bool c, float[n] v) => (bool c, float[m] w, float[k] r) {{
            w = Concat<axis=0>(v, v)  r = {row}
        }}> ({inputs})
    }}"""
    with pytest.raises(fw.FusewrightError, match=message):
        fw.compile(parsed(text, two=np.int64(2)), "cpu").run({"x": normal(2)})
