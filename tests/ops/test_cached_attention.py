"""Rotary embeddings and attention over a cache, as fusion sees them."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.fusion.attention import find_attention
from fusewright.fusion.matmul import long_sums
from fusewright.graph import builder as b
from fusewright.ops.attention import CausalAttention, rotary, split_heads
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import Sketch, groups, run


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("tokens", "kernels"), [(1, 1), (256, 2)])
def test_a_rotated_projection_computes_each_sum_once(tokens, kernels, interleaved):
    s = Sketch(DType.F16)
    heads = split_heads(b.matmul(s.unfed(1, tokens, 512), s.unfed(512, 1024)), 16)
    found = groups(s.graph(rotary(heads, s.unfed(tokens, 32), s.unfed(tokens, 32), interleaved)))
    assert len(found) == kernels
    sums = [each for group in found for each in long_sums(group.nest)]
    assert sum(np.prod([axis.size for axis in each.free]) for each in sums) == tokens * 1024


def test_sinks_of_any_size_stay_within_one_kernel(target):
    s, sinks = Sketch(), np.float32([-1e4, 0.5, 200, 1e30])
    q, k, v = s.input(1, 4, 3, 32), s.input(1, 2, 48, 32), s.input(1, 2, 48, 32)
    position = s.fed(np.int32(30))
    graph = s.graph(CausalAttention(0.2, 9, s.fed(sinks)).over_caches(q, k, v, position))
    (group,) = groups(graph)
    assert find_attention(group.nest)

    q, k, v = (np.repeat(x, 4 // x.shape[1], 1).astype(float) for x in [*s.feeds.values()][:3])
    age = 30 + np.arange(3)[:, None] - np.arange(48)
    scores = np.where((age >= 0) & (age < 9), q @ k.swapaxes(2, 3) * 0.2, -np.inf)
    total = np.logaddexp(np.logaddexp.reduce(scores, -1, keepdims=True), sinks[:, None, None])
    want = (np.exp(scores - total) @ v).astype(np.float32)
    assert mismatch(run(graph, s.feeds, target), {"y0": want}) is None
