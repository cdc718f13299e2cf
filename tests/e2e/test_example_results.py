"""Every example against NumPy: in the simulator for each kind of chip, and on the GPU."""

import runpy
import sys
from pathlib import Path

import flash_attention
import gemm
import gemm_w4a8
import grouped_gemm
import numpy as np
import persistent_gemm
import pytest
import rmsnorm_int8
import softmax
import transpose
import vector_add
from common import normal
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from fusewright.tools.tolerance import mismatch
from tests.language.tile.harness import CHIPS, small_integers

FOLDER = Path(gemm.__file__).parent
GPU = pytest.param({"target": "cuda"}, id="gpu", marks=pytest.mark.gpu)


def on(*chips):
    simulated = [pytest.param({"target": chip, "simulate": True}, id=chip) for chip in chips]
    return pytest.mark.parametrize("where", [*simulated, GPU])


def has_large_tiles(where):
    return where["target"] in ("sm_90", "cuda")


def unset(*shape, dtype=np.float16):
    return np.full(shape, np.nan, dtype)


def assert_close(got, want):
    assert mismatch({"out": got}, {"out": want.astype(got.dtype)}) is None


@on(*CHIPS)
@pytest.mark.parametrize(("length", "dtype"), [(2056, np.float16), (1027, np.float32)])
def test_vector_add(where, length, dtype):
    x, y = normal(length, dtype=dtype), small_integers(length, dtype=dtype)
    vector_add.add(x, y, out := unset(length, dtype=dtype), **where)
    assert_array_equal(out, x + y)


@on(*CHIPS)
@pytest.mark.parametrize("shape", [(68, 40), (5, 33)])
def test_transpose(where, shape):
    x, out = normal(*shape), unset(*shape[::-1], dtype=np.float32)
    transpose.transpose(x, out, **where)
    assert_array_equal(out, x.T)


@on(*CHIPS)
@pytest.mark.parametrize(("length", "dtype"), [(2200, np.float16), (7, np.float32)])
def test_softmax(where, length, dtype):
    x, out = normal(3, length, dtype=dtype) * 3 + 100, unset(3, length, dtype=dtype)
    softmax.softmax(x, out, **where)
    assert_close(out, softmax.reference(x))


@on(*CHIPS)
def test_rmsnorm_int8(where):
    x, gain = normal(4, 2880, dtype=np.float16), normal(2880, dtype=np.float16)
    x[3] = 0
    out, scales = np.ones(x.shape, np.int8), unset(4, dtype=np.float32)
    rmsnorm_int8.rmsnorm_int8(x, gain, out, scales, **where)
    want = rmsnorm_int8.reference(x, gain)
    assert_close(scales, abs(want).max(-1) / 127)
    assert (abs(out * scales[:, None] - want) <= 0.501 * scales[:, None]).all()
    assert not out[3].any()


@on(*CHIPS)
def test_gemm(where):
    k = 328 if has_large_tiles(where) else 136  # more steps than stages, and a ragged last one
    a, b, c = small_integers(136, k), small_integers(k, 264), unset(136, 264)
    gemm.gemm(a, b, c, **where)
    assert_array_equal(c, a.astype(np.float32) @ b)


@on("sm_90")
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(1200, 264, 8, bfloat16), (9, 13, 131, np.float16)]
)
def test_gemm_with_many_tiles_or_odd_rows(where, m, n, k, dtype):
    a, b = small_integers(m, k, dtype=dtype), small_integers(n, k, dtype=dtype).T
    gemm.gemm(a, b, c := unset(m, n, dtype=dtype), **where)
    assert_array_equal(c.astype(np.float32), a.astype(np.float32) @ b.astype(np.float32))


@on(*CHIPS, "sm_120")
def test_persistent_gemm(where):
    k = 328 if has_large_tiles(where) else 136  # the ring wraps inside a tile, and between tiles
    a, b, c = small_integers(264, k), small_integers(k, 264), unset(264, 264)
    persistent_gemm.persistent_gemm(a, b, c, blocks=4, **where)
    assert_array_equal(c, a.astype(np.float32) @ b)


@on("sm_90")
@pytest.mark.parametrize("k", [132, 131, 8], ids=["cp.async", "registers", "one step"])
def test_persistent_gemm_with_rows_that_tma_cannot_take(where, k):
    a, b, c = small_integers(700, k), small_integers(k, 40), unset(700, 40)
    persistent_gemm.persistent_gemm(a, b, c, blocks=2, **where)
    assert_array_equal(c, a.astype(np.float32) @ b)


@on(*CHIPS)
def test_gemm_w4a8(where):
    dice = np.random.default_rng(0)
    x, w = dice.integers(-128, 128, (70, 768), np.int8), dice.integers(-8, 8, (136, 768))
    x_scales, w_scales, out = normal(70) / 128, normal(136, 6, dtype=np.float16), unset(70, 136)
    gemm_w4a8.gemm_w4a8(x, x_scales, gemm_w4a8.pack(w), w_scales, out, **where)
    assert_close(out, gemm_w4a8.reference(x, x_scales, w, w_scales))


@on(*CHIPS)
def test_grouped_gemm(where):
    starts = np.array([0, 131, 131, 134], np.int32)
    x, w, out = small_integers(134, 136), small_integers(3, 40, 136), unset(134, 40)
    grouped_gemm.grouped_gemm(x, starts, w, out, **where)
    assert_array_equal(out, grouped_gemm.reference(x, starts, w))


def check_attention(where, q_shape, k_shape, dtype, causal):
    q, (k, v) = normal(*q_shape, dtype=dtype), normal(2, *k_shape, dtype=dtype)
    flash_attention.attention(q, k, v, out := unset(*q_shape, dtype=dtype), causal, **where)
    assert_close(out, flash_attention.reference(q, k, v, causal))


@on(*CHIPS)
def test_causal_attention_with_grouped_heads(where):
    length = 300 if has_large_tiles(where) else 70  # three steps
    check_attention(where, (1, 2, length, 64), (1, 1, length, 64), np.float16, causal=True)


@on("sm_90")
@pytest.mark.parametrize(("keys", "width"), [(512, 128), (5, 64)])
def test_attention(where, keys, width):
    check_attention(where, (2, 2, 40, width), (2, 2, keys, width), bfloat16, causal=False)


@pytest.mark.parametrize("name", sorted({path.stem for path in FOLDER.glob("*.py")} - {"common"}))
def test_each_runs_as_a_script(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    error = float(capsys.readouterr().out.split()[-1])
    assert error < (3e-2 if name == "rmsnorm_int8" else 1e-3)  # rounding to 8 or 16 bits


@pytest.mark.parametrize(("name", "most"), [("gemm", 150), ("flash_attention", 200)])
def test_the_fast_ones_are_short(name, most):
    assert len((FOLDER / f"{name}.py").read_text().splitlines()) <= most
