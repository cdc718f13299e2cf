"""Long sums are made in blocks. Like terms round alike, so one chain of them drifts by percents."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder.reductions import mean
from fusewright.plan import second_opinion
from tests.support.graph_runner import SMALL_GPU, Sketch, configs, run

ROWS = 2_000_003
DEVICES = [{"target": "cpu"}, pytest.param({"target": "cuda"}, marks=pytest.mark.gpu)]


def tenths(s, *shape):
    return s.fed(np.full(shape, 0.1, s.dtype.numpy))


def assert_all(s, y, target, value, tolerance=2e-5):
    got = run(s.graph(y), s.feeds, target)["y0"]
    np.testing.assert_allclose(got.astype(np.float64), value, rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES, ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((ROWS, 3), 0),
        ((ROWS // 4, 16), 0),
        ((3, ROWS), 1),
        ((4 * ROWS,), 0),
        ((60_000, 130), 0),
        ((ROWS // 16, 3, 17), (0, 2)),
        ((3000, 2, 1100), (0, 2)),
    ],
    ids=str,
)
def test_a_mean_along_any_axes(shape, axes, device):
    s = Sketch()
    assert_all(s, mean(tenths(s, *shape), axes), device, 0.1)


@pytest.mark.parametrize("device", DEVICES, ids=["cpu", "gpu"])
def test_centred_columns(device):
    s = Sketch()
    x = tenths(s, ROWS, 2)
    assert_all(s, x / mean(x, 0, keep=True), device, 1)


@pytest.mark.parametrize("device", DEVICES, ids=["cpu", "gpu"])
@pytest.mark.parametrize(("rows", "columns"), [(1, 4), (4, 4), (20, 20)])
def test_a_deep_product(rows, columns, device):
    s, depth = Sketch(), 500_009
    y = b.matmul(s.fed(np.ones((rows, depth), np.float32)), tenths(s, depth, columns))
    assert_all(s, y, device, depth / 10, 1e-4)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16], ids=str)
def test_a_gpu_splits_a_deep_product_however_many_tiles_it_has(dtype):
    s = Sketch(dtype)
    (config,) = configs(s.graph(b.matmul(s.unfed(2048, ROWS), s.unfed(ROWS, 2048))))
    assert config.steps * config.depth <= (8192 if dtype is DType.F32 else 65536)


@pytest.mark.each_once
@pytest.mark.parametrize("dtype", [DType.F32, DType.F16], ids=str)
def test_splits_need_not_divide_the_depth(dtype, target, monkeypatch):
    monkeypatch.setattr("fusewright.schedule.gpu.matmul_configs.LONGEST_SUM", 256 // 2**dtype.bytes)
    s = Sketch(dtype)
    s.check(target, b.matmul(s.input(40, 1000), s.weights(1000, 24)))


def test_blocks_hold_every_term_in_the_simulator(monkeypatch):
    monkeypatch.setattr(second_opinion, "rivals", lambda *_: [])  # one thread keeps each sum
    s = Sketch()
    s.check(SMALL_GPU, b.reduce(Op.ADD, s.input(1100, 2048), 0))
