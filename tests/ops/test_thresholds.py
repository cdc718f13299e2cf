"""The radix select finds the thresholds that sorting does, on every chip."""

import numpy as np
import pytest

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.language import Tensor
from fusewright.ops.routines.launch import launch
from fusewright.ops.routines.logit_rows import GROUP, Row, block_for_each_row, logit_of
from fusewright.ops.routines.thresholds import least_key
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

# A temperature, a p and a k. The second k is more than the groups, which then bound nothing.
OPTIONS = [(0.8, 0.9, 3), (2.0, 0.5, 300), (1.0, 0.99, 0), (1.0, 1.0, 1), (1.0, 1.0, 0)]


def find_thresholds(
    groups: Tensor, peaks: Tensor, options: Tensor, greatest: Tensor, least: Tensor
):
    lang.manual_barriers()
    block, row = lang.block(), Row(groups, peaks)
    temperature, p = (options[block, n].view(lang.float32) for n in (0, 1))
    key = least_key(row, temperature, p, options[block, 2])
    if lang.thread() == 0:
        greatest[block], least[block] = logit_of(row.top), logit_of(key)


def by_sorting(row, temperature, p, k):
    kept = np.sort(row)[::-1].astype(np.float64)
    kept = kept[kept >= kept[k - 1]] if k else kept
    masses = np.cumsum(np.exp((kept - kept[0]) / temperature))
    return kept[np.searchsorted(masses, np.float32(p) * masses[-1])] if p < 1 else kept[-1]


def check(groups, target, simulate, spread=3.0, decimals=9):
    logits = np.random.default_rng(0).normal(-2, spread, (len(OPTIONS), groups * GROUP))
    logits = logits.round(decimals).astype(np.float32)
    words = np.array(
        [[*np.float32(each[:2]).view(np.int32), each[2]] for each in OPTIONS], np.int32
    )
    x = b.placeholder("x", DType.F32, (len(OPTIONS), groups, GROUP))
    options = b.placeholder("options", DType.I32, words.shape)
    arguments, types = [x, b.reduce(Op.MAX, x, -1), options], [(DType.F32, x.shape[:1])] * 2
    peak, least = launch(find_thresholds, block_for_each_row, arguments, types)
    graph = b.finish([x, options], {"peak": peak, "least": least})
    loaded = Executable.from_graph(graph, find_target(target, simulate=simulate)).loaded
    made = loaded.run({"x": logits.reshape(x.shape), "options": words})
    want = [by_sorting(row, *each) for row, each in zip(logits, OPTIONS[:-1], strict=False)]
    np.testing.assert_array_equal(made["least"], [*want, np.nan])
    np.testing.assert_array_equal(made["peak"], logits.max(-1))


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "gfx1201"])
def test_it_is_right_in_the_simulator(chip):
    check(70, chip, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("spread", "decimals"), [(3.0, 9), (3.0, 0), (1e-4, 9)])
def test_it_is_right_for_a_large_vocabulary_with_ties_or_a_narrow_range(device, spread, decimals):
    check(1571, device, False, spread, decimals)
