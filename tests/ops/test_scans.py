"""Running totals."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.scalar import Op
from fusewright.fusion.cost import work
from fusewright.ops.scans import cumulative, cumulative_log_sum_exp
from fusewright.session.program import executable_of
from tests.models.building import model_of
from tests.support import oracle
from tests.support.graph_runner import Sketch, groups, run
from tests.support.onnx_runner import one_node


@pytest.mark.parametrize(
    ("shape", "axis", "exclusive", "reverse"),
    [((3, 7), -1, 1, 1), ((33, 2), 0, 1, 0), ((1, 531), 1, 0, 1), ((2, 0), 1, 0, 0)],
)
def test_sums(shape, axis, exclusive, reverse, target):
    x = np.random.default_rng(0).integers(-(2**40), 2**40, shape)
    model, feeds = one_node("CumSum", x, np.int32(axis), exclusive=exclusive, reverse=reverse)
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


def test_a_nan_or_an_infinity_reaches_only_what_follows_it(target):
    s, x = Sketch(), np.ones((3, 40), np.float32)
    x[0, 20], x[1, 35], x[2, :19] = np.nan, np.inf, -np.inf
    fed = s.fed(x)
    ops = {Op.ADD: np.add, Op.MUL: np.multiply, Op.MAX: np.maximum}
    graph = s.graph(*(cumulative(op, fed, 1) for op in ops), cumulative_log_sum_exp(fed, 1))
    with np.errstate(invalid="ignore"):
        want = {f"y{n}": f.accumulate(x, 1) for n, f in enumerate([*ops.values(), np.logaddexp])}
    assert oracle.mismatch(run(graph, s.feeds, target), want) is None


def test_sixteen_bit_sums_are_carried_wide():
    model, feeds = one_node("CumSum", np.ones(5000, np.float16), np.int64(0))
    got = fw.compile(model, "cpu").run(feeds)["y0"]
    np.testing.assert_array_equal(got, np.arange(1, 5001).astype(np.float16))


def test_positions_counted_in_floats_stay_exact_at_a_lower_precision():
    body = "t = Cast <to = 1> (x)  u = CumSum (t, $0)  y = Cast <to = 7> (u)"
    program = fw.compile(model_of("(bool[999] x) => (int64[999] y)", body), "cpu", precision="bf16")
    np.testing.assert_array_equal(program.run({"x": np.ones(999, bool)})["y"], np.arange(1, 1000))


def test_the_work_is_linear():
    s = Sketch()
    found = groups(s.graph(cumulative(Op.ADD, s.unfed(1 << 20), 0)))
    assert sum(work(group.nest).total() for group in found) < 40 << 20


@pytest.mark.parametrize("reverse", [0, 1])
def test_run_time_extents_need_no_compiling(reverse, target):
    body = f"y = CumSum <reverse = {reverse}, exclusive = {reverse}> (x, $1)"
    model = model_of("(float[a, b] x) => (float[a, b] y)", body)
    program, expected, plans = fw.compile(model, **target), oracle.loaded(model), set()
    for shape in [(1, 5), (2, 40), (3, 1), (1, 16), (2, 17), (3, 70)]:
        feeds = {"x": np.random.default_rng(shape).standard_normal(shape, np.float32)}
        assert oracle.mismatch(program.run(feeds), expected(feeds)) is None
        plans.add(id(executable_of(program).plan))
    assert len(plans) == 2
