"""Running totals."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.cost import work
from fusewright.ops.scans import cumulative, cumulative_log_sum_exp
from fusewright.session.program import executable_of
from fusewright.target.chips import host_cpu, named_chip
from tests.models.building import model_of
from tests.support import oracle
from tests.support.graph_runner import (
    SM_90,
    SMALL_GPU,
    Sketch,
    access_bytes,
    groups,
    loads_from,
    only_launch,
    run,
)
from tests.support.one_plan import OnePlan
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
    found = groups(s.graph(cumulative(Op.ADD, s.unfed(1 << 20), 0)), host_cpu())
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


WALKS = {  # a shape, its axis, and how many launches it takes
    "rows": ((70, 200), 1, 1),
    "odd_rows": ((5, 1031), 1, 1),
    "short_rows": ((40, 36), 1, 1),
    "columns": ((2, 300, 24), 1, 1),
    "odd_columns": ((131, 7), 0, 1),
    "long_columns": ((4500, 4), 0, 3),
    "long_row": ((70_001,), 0, 3),
}


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "gfx1100"])
@pytest.mark.parametrize("name", WALKS)
def test_a_gpu_walks_along_any_axis(name, chip):
    shape, axis, launches = WALKS[name]
    s = Sketch()
    x = s.fed(s.rng.integers(-99, 99, shape, np.int32))
    y = cumulative(Op.ADD, x, axis, exclusive=chip == "gfx1100", reverse=chip != "sm_90")
    assert len(s.check(named_chip(chip), y).plan.launches) <= launches


@pytest.mark.parametrize(
    ("op", "given", "dtype"),
    [
        (Op.ADD, DType.BOOL, DType.I64),
        (Op.ADD, DType.BF16, DType.BF16),
        (Op.MUL, DType.F16, DType.F64),
        (Op.MIN, DType.I8, DType.I8),
    ],
)
def test_the_kernel_converts_what_it_loads(op, given, dtype):
    s = Sketch()
    x = s.fed((s.rng.integers(0, 9, (9, 272)) / 4).astype(given.numpy))
    assert len(s.check(SMALL_GPU, cumulative(op, x.cast(dtype), 1)).plan.launches) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_scan_is_one_pass_in_whole_vectors(axis):
    s = Sketch()
    launch = only_launch(s.graph(cumulative(Op.ADD, s.unfed(4096, 8192), axis)))
    assert launch.kernel.blocks >= SM_90.processors
    assert {access_bytes(load) for load in loads_from(launch, "x0")} == {16}


@pytest.mark.parametrize(("axis", "likely"), [(0, (9000, 3)), (1, (300, 90)), (1, (1, 90_000))])
def test_one_plan_scans_any_size(axis, likely):
    model = model_of("(int32[a, b] x) => (int32[a, b] y)", f"y = CumSum (x, ${axis})")
    plan = OnePlan(
        model,
        dict(zip("ab", np.minimum(likely, 65536).tolist(), strict=True)),
        "sm_90",
        simulate=True,
    )
    for shape in [(1, 1), (3, 9001), (600, 5)]:
        x = np.random.default_rng(shape).integers(0, 9, shape, np.int32)
        got = plan.run({"x": x}, dict(zip("ab", shape, strict=True)))["y"]
        np.testing.assert_array_equal(got, x.cumsum(axis))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis"), [((1000, 4100), 0), ((1000, 4100), 1), ((2, 3_000_001), 1)]
)
def test_at_real_sizes(shape, axis):
    s = Sketch()
    s.check({"target": "cuda"}, cumulative(Op.ADD, abs(s.input(*shape)), axis))


@pytest.mark.parametrize(
    ("flags", "shape"), [("", (3, 5)), ("<reverse = 1, exclusive = 1>", (2, 0))]
)
def test_a_running_total_of_extents_is_a_shape(flags, shape):
    body = f"s = Shape (x)  t = CumSum {flags} (s, $0)  y = ConstantOfShape (t)"
    plan = OnePlan(model_of("(float[a, b] x) => (float[?, ?] y)", body), {"a": 7, "b": 9})
    assert plan.run({"x": np.ones((3, 2), np.float32)}, {"a": 3, "b": 2})["y"].shape == shape
