import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.buffer import Role
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops.norms import moments
from fusewright.schedule.generic.reduction import Reduction
from fusewright.session.program import Program
from fusewright.target.chips import host_cpu, named_chip
from tests.models.building import model_of
from tests.support.graph_runner import (
    SM_90,
    WIDE_WARPS,
    Sketch,
    access_bytes,
    configs,
    loads_from,
    only_launch,
    statements,
)
from tests.support.one_plan import OnePlan

CHIPS = pytest.mark.parametrize("chip", [SM_90, host_cpu()], ids=["sm_90", "cpu"])
LENGTHS = [1, 2, 3, 15, 16, 17, 31, 33, 63, 65, 127, 257, 1021, 4099]


def loops_that_read(launch, name):
    loops = statements(launch.kernel.body, ir.For)
    innermost = (loop for loop in loops if not statements(loop.body, ir.For))
    return [loop for loop in innermost if loads_from(launch, name, loop.body)]


def check_every_length(target, axis):
    """Small integers, so that a single element dropped or counted twice shows."""
    s, outputs = Sketch(), []
    for number, length in enumerate(LENGTHS):
        shape = [[1, 3, 8][number % 3], 1]
        shape.insert(axis, length)
        x, y = (s.fed(s.rng.integers(1, 9, shape, np.int16)) for _ in range(2))
        outputs.append(b.reduce(Op.ADD, x * y, axis))
    s.check(target, *outputs)


@pytest.mark.parametrize("axis", [0, 2])
def test_unit_axes_tails_and_odd_lengths(target, axis):
    check_every_length(target, axis)


@pytest.mark.parametrize("axis", [0, 2])
def test_the_same_on_64_lanes(axis):
    check_every_length(WIDE_WARPS, axis)


@CHIPS
def test_a_dot_is_a_chain_of_fmas(chip):
    s = Sketch()
    launch = only_launch(s.graph(b.matmul(s.unfed(2048, 8192), s.unfed(8192))), chip)
    (loop,) = loops_that_read(launch, "x0")
    computed = statements(loop.body, ir.Compute)
    assert {each.op for each in computed if each.result.type.dtype.is_float} == {Op.FMA}


@CHIPS
def test_siblings_share_a_loop_and_its_loads(chip):
    s = Sketch()
    x = s.unfed(2048, 16384)
    y = b.reduce(Op.MAX, x, 1) - b.reduce(Op.ADD, x * x, 1) * b.reduce(Op.ADD, x, 1)
    launch = only_launch(s.graph(y), chip)
    (loop,) = loops_that_read(launch, "x0")
    assert len(loads_from(launch, "x0", loop.body)) == 1


def test_many_siblings_fit_in_shared_memory():
    s = Sketch()
    x = y = s.input(4, 64)
    for _ in range(40):
        y = y + b.matmul(x, s.input(64, 64))
    assert len(s.check(named_chip("sm_75"), y).plan.launches) == 1


FEW_LONG_ROWS = {
    "one": lambda s: b.reduce(Op.ADD, abs(s.input(200003)), 0),
    "three": lambda s: b.reduce(Op.MAX, s.input(3, 70001), 1) * 2,
    "columns": lambda s: b.reduce(Op.ADD, abs(s.input(40001, 8)), 0),
    "odd_columns": lambda s: b.matmul(s.input(65536), s.input(65536, 3)),
    "siblings": lambda s: b.mean(x := s.input(2, 65536), 1) + b.mean(x * x, 1),
}


@pytest.mark.parametrize("name", FEW_LONG_ROWS)
def test_few_long_rows_are_split_in_one_launch_with_the_same_bits(name, target):
    s = Sketch()
    y = FEW_LONG_ROWS[name](s)
    (config,) = configs(s.graph(y))
    assert isinstance(config, Reduction) and config.splits > 1
    compiled = s.check(target, y)
    assert len(compiled.plan.launches) == 1
    assert len({Program(compiled).run(s.feeds)["y0"].tobytes() for _ in range(3)}) == 1


def test_many_rows_are_not_split():
    s = Sketch()
    launch = only_launch(s.graph(b.reduce(Op.ADD, s.unfed(4096, 65536), 1)))
    assert {each.role for each in launch.arguments} == {Role.INPUT, Role.OUTPUT}


@pytest.mark.parametrize("length", [5, 37, 1030])
def test_infinity_and_nan_reach_their_own_rows_only(length, target):
    s = Sketch()
    data = 1 + s.normal(6, length, scale=0.01)
    data[0, -1], data[1, 0], data[2, length // 2] = np.nan, np.inf, -np.inf
    data[3, [0, -1]], data[4] = (np.inf, -np.inf), -np.inf
    x, turned = s.fed(data), s.fed(data.T.copy())
    folds = [b.reduce(op, x, 1) for op in (Op.ADD, Op.MUL, Op.MAX, Op.MIN)]
    s.check(target, *folds, b.softmax(x, 1), b.reduce(Op.MAX, turned, 0), b.matmul(x, turned))


def test_sums_of_halves_accumulate_in_float32(target):
    s = Sketch(DType.F16)
    s.check(target, b.reduce(Op.ADD, s.fed(np.ones((70, 20001), np.float16)), 1))


def test_a_cast_that_the_model_spells_is_honoured(target):
    s = Sketch()
    x = s.input(4, 100)
    s.check(target, b.reduce(Op.ADD, abs(x - x.cast(DType.BF16).cast(DType.F32)), 1))


def test_a_split_row_whose_epilogue_needs_the_other_rows():
    s = Sketch(DType.F64)
    dots = b.matmul(s.weights(65536), s.input(65536, 3))
    (launch,) = s.check(SM_90, dots - b.reduce(Op.MAX, dots, 0)).plan.launches
    assert Role.COUNTER in {each.role for each in launch.arguments}


@pytest.mark.parametrize("chip", [SM_90, WIDE_WARPS], ids=["sm_90", "wide_warps"])
def test_lanes_read_misaligned_rows_side_by_side(chip):
    s = Sketch(DType.F16)
    y = b.softmax(s.input(3, 1237), 1)
    assert configs(s.graph(y), chip)[0].striped
    assert not configs(s.graph(b.softmax(s.input(3, 1240), 1)), chip)[0].striped
    s.check(chip, y)


def test_a_thread_takes_several_vectors_of_many_short_rows():
    s = Sketch(DType.F16)
    (config,) = configs(s.graph(b.softmax(s.unfed(100_000, 96), 1)))
    assert (config.team, config.width) == (4, 8)


def test_interleaved_teams_read_each_partial_result_once():
    s = Sketch()
    kernel = only_launch(s.graph(b.reduce(Op.ADD, s.unfed(256, 4096), 0))).kernel
    loads = [x for x in statements(kernel.body, ir.Load) if isinstance(x.memory, ir.Shared)]
    assert sum(load.result.type.width > 1 for load in loads) == 1


def test_a_softmax_divides_once_for_each_row():
    s = Sketch()
    kernel = only_launch(s.graph(b.softmax(s.unfed(4096, 512), 1))).kernel
    quotients = [x for x in statements(kernel.body, ir.Compute) if x.op is Op.DIV]
    assert [x.result.type.width for x in quotients if x.result.type.dtype.is_float] == [1]


def test_powers_may_be_divided_by_a_sum_of_any_size():
    s = Sketch()
    powers = b.exp(s.fed(s.normal(3, 40, scale=0.1) + np.float32([[-80], [0], [84]])))
    s.check(SM_90, powers / b.reduce(Op.ADD, powers, 1, keep=True))


def test_a_second_pass_finds_its_row_in_registers():
    s = Sketch(DType.F16)
    launch = only_launch(s.graph(moments(s.unfed(4096, 8192), [1])[1]))
    assert not loops_that_read(launch, "x0")


def test_a_short_row_is_read_as_vectors():
    s = Sketch(DType.F16)
    launch = only_launch(s.graph(b.reduce(Op.ADD, s.unfed(1 << 20, 16), 1)))
    assert {access_bytes(load) for load in loads_from(launch, "x0")} == {16}


def test_one_striped_plan_serves_rows_shorter_than_a_vector():
    model = model_of("(float[3, n] x) => (float[3, n] y)", "y = Softmax (x)")
    plan = OnePlan(model, {"n": 1000}, "sm_90", simulate=True)
    assert "striped=True" in plan.compiled.plan.launches[0].config
    for n in (1, 3, 4, 301):
        x = np.random.default_rng(n).standard_normal((3, n), np.float32)
        want = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        np.testing.assert_allclose(plan.run({"x": x}, {"n": n})["y"], want, rtol=1e-5)
