import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import rankings
from fusewright.ops.routines import merge_sort
from fusewright.schedule.generic.selection import Selection
from fusewright.target.chips import named_chip
from tests.models.building import model_of
from tests.support.graph_runner import (
    SM_90,
    WIDE_WARPS,
    Sketch,
    access_bytes,
    configs,
    loads_from,
    statements,
)
from tests.support.one_plan import OnePlan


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
    merges = {each.kernel for each in launches if each.kernel.name == "merge_runs"}
    assert len(merges) in (1, 2) if target["target"] == "cpu" else len(launches) == 1


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_long_sort(name):
    s = Sketch()
    s.check({"target": name}, *b.top_k(s.input(100_003), 100_003))


def ranked(values, count, chip, largest=True):
    s = Sketch()
    y = b.top_k(s.fed(values), count, largest=largest)[1]
    return [each.config or each.kernel.name for each in s.check(chip, y).plan.launches]


ROWS = {
    "random": lambda rng, n: rng.standard_normal(n),
    "rising": lambda rng, n: np.arange(n),
    "equal": lambda rng, n: np.zeros(n),
    "ties": lambda rng, n: rng.choice([np.nan, -np.inf, np.inf, -0.0, 0.0, 1.0], n),
    "lowest": lambda rng, n: np.where(np.arange(n) % 997 == 5, np.nan, -np.inf),
}


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "gfx1100"])
def test_a_block_sifts_any_row(chip):
    rng = np.random.default_rng(0)
    values = np.array([make(rng, 1100) for make in ROWS.values()], np.float32)
    (config,) = ranked(values, 20, named_chip(chip), largest=chip != "gfx942")
    assert "slots=32" in config


@pytest.mark.parametrize(
    ("chip", "length", "count"), [("sm_90", 1000, 1000), ("gfx942", 2100, 300)]
)
def test_a_block_sorts_many_winners(chip, length, count):
    rng = np.random.default_rng(0)
    values = np.array([ROWS[name](rng, length) for name in ("random", "ties")], np.float32)
    (config,) = ranked(values, count, named_chip(chip))
    assert config.startswith("Selection")


@pytest.mark.parametrize(("largest", "dtype"), [(True, np.float32), (False, np.float16)])
def test_a_long_row_is_ranked_by_many_blocks(largest, dtype, monkeypatch):
    monkeypatch.setattr(rankings, "_CHUNK", 256)
    rng = np.random.default_rng(0)
    values = np.array([ROWS[name](rng, 701) for name in ("random", "ties", "lowest")], dtype)
    launches = ranked(values, 17, SM_90, largest)
    assert sum(each.startswith("Selection") for each in launches) == 2


@pytest.mark.parametrize("count", [1, 5, 50, 1000])
def test_few_long_rows_fill_the_chip(count):
    s = Sketch()
    first = passes.plan(s.graph(b.top_k(s.unfed(32, 150_000), count)[0]), SM_90).launches[0]
    assert first.kernel.blocks >= 2 * SM_90.processors
    assert {access_bytes(load) for load in loads_from(first, "x0")} == {16}


def test_only_a_ranking_that_leaves_room_lets_the_next_launch_start_early():
    s = Sketch()
    plan = passes.plan(s.graph(b.top_k(s.unfed(32, 150_000), 50)[1]), SM_90)
    early = [bool(statements(x.kernel.body, ir.LaunchDependents)) for x in plan.launches[:2]]
    assert early == [False, True]


def test_rows_of_any_length_share_a_plan(monkeypatch):
    monkeypatch.setattr(rankings, "_CHUNK", 256)
    model = model_of(
        "(float[n] x) => (float[20] v, int64[20] y)", "v, y = TopK (x, k)", k=np.array([20])
    )
    plan = OnePlan(model, {"n": 600}, "sm_90", simulate=True)
    for n in (20, 257, 900):
        x = np.random.default_rng(n).integers(0, 99, n).astype(np.float32)
        want = np.argsort(-x, kind="stable")[:20]
        np.testing.assert_array_equal(plan.run({"x": x}, {"n": n})["y"], want)


def test_a_gpu_merges_runs_that_its_blocks_have_sorted(monkeypatch):
    for module, name in [(merge_sort, "SORTED_IN_A_BLOCK"), (rankings, "SORTED_IN_A_BLOCK")]:
        monkeypatch.setattr(module, name, 64)
    monkeypatch.setattr(rankings, "_MOST_WINNERS", 64)
    values = np.random.default_rng(0).integers(0, 50, (2, 200)).astype(np.float32)
    launches = ranked(values, 150, SM_90)
    assert launches[0].startswith("Selection") and launches.count("merge_runs") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 5, 50, 1000, 3000])
def test_at_real_sizes(count):
    rng = np.random.default_rng(0)
    values = np.array([make(rng, 150_001) for make in ROWS.values()], np.float32)
    ranked(values, count, {"target": "cuda"})
