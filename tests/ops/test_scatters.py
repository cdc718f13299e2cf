"""Writes at positions that are data: known ones, a few, and enough to be sorted."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import InputError, ModelError
from fusewright.fusion import expr
from fusewright.fusion.cost import work
from fusewright.fusion.groups import Group
from fusewright.graph import builder as b
from fusewright.ops.scatters import scatter_elements
from fusewright.session.program import executable_of
from tests.models.building import model_of
from tests.support import oracle
from tests.support.graph_runner import Sketch, groups
from tests.support.onnx_runner import import_graph, one_node

# The places, the values, and how many of the three inputs arrive at run time.
WAYS = {"known": (9, 40, 1), "compared": (9, 40, 3), "sorted": (1500, 200, 3)}


def check(model, feeds, target):
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


def small(random, *shape):
    return random.integers(-2, 3, shape).astype(np.float32)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_repeated_and_negative_places(way, reduction, target):
    (room, count, fed), random = WAYS[way], np.random.default_rng(0)
    tuples = np.stack([random.integers(-9, 9, count), random.integers(-2, 2, count)], -1)
    inputs = small(random, room, 2, 3), tuples, small(random, count, 3)
    check(*one_node("ScatterND", *inputs, reduction=reduction, fed=fed), target)


@pytest.mark.parametrize(
    ("way", "reduction"), [("known", "min"), ("compared", "mul"), ("sorted", "max")]
)
def test_elements_that_cover_a_corner(way, reduction, target):
    (room, count, fed), random = WAYS[way], np.random.default_rng(1)
    inputs = small(random, room, 3), random.integers(-9, 9, (count, 2)), small(random, count, 2)
    check(*one_node("ScatterElements", *inputs, reduction=reduction, fed=fed), target)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("beyond", [0, -1])
def test_an_index_out_of_range_raises(way, beyond, target):
    room, count, fed = WAYS[way]
    chosen = np.zeros(count, np.int64)
    chosen[3] = ~room if beyond else room
    inputs = np.zeros(room, np.float32), chosen, np.ones(count, np.float32)
    model, feeds = one_node("ScatterElements", *inputs, fed=fed)
    with pytest.raises(InputError if fed > 1 else ModelError, match="out of range"):
        fw.compile(model, **target).run(feeds)


def test_each_part_of_a_tuple_is_checked_alone():
    inputs = np.zeros((4, 1), np.float32), np.array([[0, 1]]), np.ones(1, np.float32)
    model, feeds = one_node("ScatterND", *inputs, fed=3)
    with pytest.raises(InputError, match="out of range in the node"):
        fw.compile(model, "cpu").run(feeds)


def test_a_mean_of_integers_rounds_down_and_cannot_overflow():
    most = np.iinfo(np.int64).max
    inputs = np.array([most, -3, 7]), np.array([0, 0, 1]), np.array([most, most - 1, 0])
    model, feeds = one_node("ScatterElements", *inputs, reduction="mean", opset=29, fed=3)
    assert fw.compile(model, "cpu").run(feeds)["y0"].tolist() == [most - 1, -2, 7]


def test_assigning_to_a_slice_is_one_kernel_that_loads_no_index():
    rows, columns = np.meshgrid(np.arange(1, 300), np.arange(2, 400, 3), indexing="ij")
    random = np.random.default_rng(0)
    body = "t = Exp (v)  u = ScatterND (x, at, t)  y = Relu (u)"
    signature = "(float[300, 400] x, float[299, 133] v) => (float[300, 400] y)"
    model = model_of(signature, body, at=np.stack([rows, columns], -1))
    feeds = {"x": small(random, 300, 400), "v": small(random, 299, 133)}
    (group,) = groups(import_graph(model, feeds))
    assert {tensor.name for tensor in expr.tensors(group.nest.value)} == {"x", "v"}
    check(model, feeds, {"target": "cpu"})


def test_many_values_are_sorted_once_for_all_columns():
    s, count = Sketch(), 100_000
    chosen = b.broadcast_to(s.unfed(count, 1, dtype=DType.I64), (count, 8))
    found = groups(
        s.graph(scatter_elements(s.unfed(count, 8), chosen, s.unfed(count, 8), 0, Op.ADD))
    )
    nests = [each.nest for each in found if isinstance(each, Group)]
    assert sum(work(nest).total() for nest in nests) < 50 * 8 * count
    sizes = {each.results[0].size for each in found if not isinstance(each, Group)}
    assert sizes == {count, -(-count // 4096) * 4096}  # the runs that are merged are whole


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 3]), ("circular", [4, 13])])
def test_a_cache_takes_each_sample_at_its_own_place(mode, starts, target):
    random = np.random.default_rng(0)
    past, values = small(random, 2, 3, 5, 4), small(random, 2, 3, 2, 4)
    model, feeds = one_node("TensorScatter", past, values, starts, mode=mode, opset=24, fed=3)
    want = past.copy()
    for sample, step in np.ndindex(2, 2):
        want[sample, :, (starts[sample] + step) % 5] = values[sample, :, step]
    np.testing.assert_array_equal(fw.compile(model, **target).run(feeds)["y0"], want)


@pytest.mark.parametrize("start", [-1, 4])
def test_a_linear_cache_does_not_wrap(start):
    inputs = np.zeros((1, 5, 2), np.float32), np.ones((1, 2, 2), np.float32), [start]
    model, feeds = one_node("TensorScatter", *inputs, opset=24, fed=3)
    with pytest.raises(InputError, match="out of range"):
        fw.compile(model, "cpu").run(feeds)


def test_run_time_extents_need_no_compiling():
    signature = "(float[a, b] x, int64[a, c] at, float[a, c] v) => (float[a, b] y)"
    model = model_of(signature, "y = ScatterElements <axis = 1> (x, at, v)")
    program, expected, plans = fw.compile(model, "cpu"), oracle.loaded(model), set()
    for rows, room, count in [(1, 5, 3), (2, 40, 50), (3, 1, 1), (1, 300, 17)]:
        random = np.random.default_rng(room)
        feeds = {"x": small(random, rows, room), "v": small(random, rows, count)}
        feeds["at"] = random.integers(-room, room, (rows, count))
        assert oracle.mismatch(program.run(feeds), expected(feeds)) is None
        plans.add(id(executable_of(program).plan))
    assert len(plans) == 2
