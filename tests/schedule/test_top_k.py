import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.schedule.generic.selection import Selection
from tests.support.graph_runner import WIDE_WARPS, Sketch, configs


@pytest.mark.parametrize(
    ("rows", "length", "count"), [(1, 2, 2), (3, 33, 4), (2, 5003, 3), (3, 1500, 40), (1, 70, 70)]
)
def test_ties_go_to_the_earlier(rows, length, count, target):
    s = Sketch()
    x = s.fed(s.rng.integers(-20, 20, (rows, length)).astype(np.float32))
    s.check(target, *b.top_k(x, count), b.top_k(x, count, largest=False)[1])


@pytest.mark.parametrize("count", [9, 18])
def test_extreme_values(count, target):
    s, outputs = Sketch(), []
    for dtype in (DType.F16, DType.F64, DType.I8, DType.I64, DType.U32, DType.U64):
        odd = [np.nan, -np.nan, -0.0] if dtype.is_float else [1, 2, 3]
        values = np.array([*dtype.limits, *odd, 0] * 3, dtype.numpy)
        outputs.append(b.top_k(s.fed(values), count, largest=len(outputs) % 2 == count % 2)[1])
    s.check(target, *outputs)


def test_a_long_ranking_is_a_loop_over_its_winners():
    s = Sketch()
    y = b.top_k(s.input(300, 2), 25, axis=0)[1]
    assert isinstance(configs(s.graph(y))[0], Selection)
    s.check(WIDE_WARPS, y)


@pytest.mark.parametrize(
    ("dtype", "length", "count"),
    [(DType.F16, 257, 257), (DType.F64, 515, 70), (DType.U32, 200, 199), (DType.I8, 192, 192)],
)
def test_many_winners_are_sorted_by_the_same_rules(dtype, length, count, target):
    s = Sketch()
    odd = [np.nan, -np.nan, -0.0] if dtype.is_float else []
    values = s.rng.choice(np.array([*dtype.limits, *odd, *range(9)], dtype.numpy), (2, length))
    values[1].sort()
    y = b.top_k(s.fed(values), count, largest=length % 2 == 1)[1]
    launches = s.check(target, y).plan.launches
    assert len({each.kernel for each in launches if each.kernel.name == "merge_runs"}) in (1, 2)


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_long_sort(name):
    s = Sketch()
    s.check({"target": name}, *b.top_k(s.input(100_003), 100_003))
