"""Attention skips the keys behind a finite mask only for rows that have a better one."""

import random

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.fusion.attention import find_attention
from fusewright.graph import builder as b
from fusewright.target.chips import named_chip
from tests.support import oracle
from tests.support.graph_runner import SM_80, SM_90, Sketch, check, check_config, groups, run

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32
LOWEST = float(np.finfo(np.float32).min)


def attention(s, mask, rows=200, keys=200, width=32):
    q, k, v = (s.input(2, n, width) for n in (rows, keys, keys))
    scores = b.matmul(q, b.move_axis(k, -1, -2)) / 8
    causal = np.tri(rows, keys, keys - rows if rows > 8 else keys // 2, dtype=bool)
    return s.graph(b.matmul(b.softmax(mask(scores, causal), -1), v))


def padded(s, fill, lengths=(0, 70)):
    def mask(scores, causal):
        keep = s.fed(np.arange(causal.shape[1]) >= np.reshape(lengths, (2, 1, 1)))
        return b.where(b.constant(causal) & keep, scores, fill)

    return mask


def added(s, fill):
    return lambda scores, causal: (
        scores + b.constant(np.where(causal, 0, fill).astype(s.dtype.numpy))
    )


def band_of(graph):
    return find_attention(groups(graph)[-1].nest).band


@pytest.mark.parametrize(
    ("dtype", "fill"), [(F32, -1e9), (F32, LOWEST), (F16, -65504), (BF16, -1e9)]
)
def test_a_row_of_left_padding_weighs_all_keys_alike(dtype, fill, target):
    s = Sketch(dtype)
    graph = attention(s, padded(s, fill))
    assert band_of(graph).lasts
    y = fw.Program(check(graph, s.feeds, target)).run(s.feeds)["y0"]
    mean = s.feeds["x2"][1].astype(np.float32).mean(0)
    np.testing.assert_allclose(y[1, 5].astype(np.float32), mean, atol=2e-3)


@pytest.mark.each_once
@pytest.mark.parametrize("chip", [SM_90, SM_80, named_chip("gfx942")], ids=lambda chip: chip.name)
@pytest.mark.parametrize("seed", range(4))
def test_every_config_goes_past_the_band(seed, chip):
    s, rng = Sketch(F16), random.Random(seed)
    graph = attention(s, padded(s, -65504, (30, 300)), (4, 130)[seed % 2], 390, 64)
    check_config(graph, s.feeds, chip, rng.choice)


@pytest.mark.parametrize("spelling", ["selected", "added"])
@pytest.mark.parametrize("fill", [-6e4, -1e9])
def test_scores_may_be_as_large_as_the_mask(spelling, fill, target):
    s = Sketch(F32)
    masks = {
        "selected": lambda x, causal: b.where(b.constant(causal), x, fill),
        "added": added(s, fill),
    }
    graph = attention(s, masks[spelling])
    q, k = s.feeds["x0"], s.feeds["x1"]
    q[0], k[..., 0] = 0, 0
    q[..., 0] = 8
    k[0, :20, 0] = 4 * fill  # the first rows see only keys that are worse than the mask
    k[1, -1, 0] = -4 * fill  # and one key makes up for a mask that is added
    check(graph, s.feeds, target)


@pytest.mark.each_once
@pytest.mark.parametrize("spelling", ["padded", "added"])
def test_rows_with_a_key_still_skip_tiles(spelling, target):
    s = Sketch(F32)
    mask = padded(s, -1e9, (0, 0)) if spelling == "padded" else added(s, LOWEST)
    graph = attention(s, mask, 320, 320, 16)
    want = run(graph, s.feeds, target)["y0"]
    s.feeds["x2"][:, 256:] = np.nan
    got = run(graph, s.feeds, target)["y0"]
    assert not oracle.mismatch({"y": got[:, :128]}, {"y": want[:, :128]})


def test_a_lone_mask_of_the_lowest_number_needs_no_watching():
    s = Sketch(F16)
    band = band_of(attention(s, added(s, -65504)))
    assert band.lasts and band.least_max is None
