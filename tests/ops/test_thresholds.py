"""Top-k and top-p keep what sorting does, on every chip."""

import numpy as np
import pytest

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.language import Tensor
from fusewright.ops.routines.launch import launch
from fusewright.ops.routines.logit_rows import GROUP, Row, block_for_each_row, key_of, logit_of
from fusewright.ops.routines.thresholds import is_past_nucleus, kth_key
from fusewright.runtime.targets import find_target
from fusewright.session.executable import Executable

# A temperature, a p and a k. The second k is more than the groups, which then bound nothing.
OPTIONS = [(0.8, 0.9, 3), (2.0, 0.5, 300), (1.0, 0.99, 0), (1.0, 0.9, 1), (1.0, 0.01, 0)]


def find_thresholds(groups: Tensor, peaks: Tensor, options: Tensor, found: Tensor):
    """The greatest logit and the kth, and whether top-p drops each of two others."""
    lang.manual_barriers()
    block, row = lang.block(), Row(groups, peaks)
    temperature, p, *asked = (options[block, n].view(lang.float32) for n in (0, 1, 3, 4))
    kth = kth_key(row, options[block, 2])
    dropped = [is_past_nucleus(row, key_of(x), temperature, p, kth) for x in asked]
    results = [logit_of(row.top), logit_of(kth), *(each.to(lang.float32) for each in dropped)]
    if lang.thread() == 0:
        for place, each in enumerate(results):
            found[block, place] = each


def by_sorting(row, temperature, p, k):
    """The kth logit, the least that top-p keeps, and the float below that."""
    kept = np.sort(row)[::-1].astype(np.float64)
    kept = kept[kept >= kept[k - 1]] if k else kept
    masses = np.cumsum(np.exp((kept - kept[0]) / temperature))
    least = np.float32(kept[np.searchsorted(masses, np.float32(p) * masses[-1])])
    return kept[-1] if k else np.nan, least, np.nextafter(least, -np.inf, dtype=np.float32)


def check(groups, target, simulate, spread=3.0, decimals=9):
    logits = np.random.default_rng(0).normal(-2, spread, (len(OPTIONS), groups * GROUP))
    logits = logits.round(decimals).astype(np.float32)
    want = np.float32([by_sorting(row, *each) for row, each in zip(logits, OPTIONS, strict=True)])
    words = np.float32(np.column_stack([OPTIONS, want[:, 1:]])).view(np.int32)
    words[:, 2] = [each[2] for each in OPTIONS]
    x = b.placeholder("x", DType.F32, (len(OPTIONS), groups, GROUP))
    options = b.placeholder("options", DType.I32, words.shape)
    arguments, types = [x, b.reduce(Op.MAX, x, -1), options], [(DType.F32, (len(OPTIONS), 4))]
    (found,) = launch(find_thresholds, block_for_each_row, arguments, types)
    graph = b.finish([x, options], {"found": found})
    loaded = Executable.from_graph(graph, find_target(target, simulate=simulate)).loaded
    made = np.asarray(loaded.run({"x": logits.reshape(x.shape), "options": words})["found"])
    np.testing.assert_array_equal(made[:, 0], logits.max(-1))
    np.testing.assert_array_equal(made[:, 1], want[:, 0])
    assert (made[:, 2:] == [0, 1]).all()


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "gfx1201"])
def test_it_is_right_in_the_simulator(chip):
    check(70, chip, True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("spread", "decimals"), [(3.0, 9), (3.0, 0), (1e-4, 9)])
def test_it_is_right_for_a_large_vocabulary_with_ties_or_a_narrow_range(device, spread, decimals):
    check(1571, device, False, spread, decimals)
