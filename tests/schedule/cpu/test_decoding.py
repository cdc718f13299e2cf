"""The CPU's attention for a few queries."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops.attention import CausalAttention, from_pages
from fusewright.runtime.targets import Target
from fusewright.schedule.cpu.decoding import CpuAttentionStep
from tests.support.cpu_chips import AVX2, AVX512, TARGETS, check, results
from tests.support.graph_runner import Sketch, configs, only_launch, statements

PAGE, PAGES = 16, 20


def paged(s, starts, group=4, head=64, *, rows=1, values=None, **options):
    table = s.fed(np.int32([s.rng.permutation(PAGES) for _ in starts]))
    keys = s.input(2, PAGES * PAGE, head)
    values = s.input(*keys.shape) if values is None else values
    k, v = (from_pages(x, table, PAGE) for x in (keys, values))
    q = s.input(len(starts), 2 * group, rows, head)
    return CausalAttention(head**-0.5, **options).over_caches(q, k, v, s.fed(np.int32(starts)))


def masked_by_data(s):
    mask = np.where(s.rng.random((4, 1, 160)) < 0.3, -np.inf, 0).astype(np.float32)
    mask[0], mask[1, 0, :-1], mask[2, 0, 5] = -np.inf, -np.inf, np.nan
    scores = b.matmul(s.input(4, 1, 40), b.transpose(s.input(4, 160, 40), [0, 2, 1]))
    return b.matmul(b.softmax(scores + s.fed(mask), -1), s.input(4, 160, 75))


CASES = {
    "groups": lambda s: paged(s, [0, 70, 319]),
    "one_head_each": lambda s: paged(s, [200], 1, 80),
    "odd_groups": lambda s: paged(s, [131, 15], 3, 20),
    "window_and_sinks": lambda s: paged(s, [300, 9], window=100, sinks=s.weights(8)),
    "two_tokens": lambda s: paged(s, [63], 2, rows=2),
    "masked_by_data": masked_by_data,
}
ON = {
    "host": TARGETS["host"],
    "avx512": Target(replace(AVX512, processors=16), simulate=True),
}


@pytest.mark.parametrize("target", ON)
@pytest.mark.parametrize("name", CASES)
def test_decoding(name, target):
    s = Sketch()
    check(s, CASES[name](s), ON[target], CpuAttentionStep)


def test_a_cache_of_16_bit_floats():
    s = Sketch(DType.F16)
    check(s, paged(s, [100]), TARGETS["host"], CpuAttentionStep)


def test_pages_past_the_end_are_not_read():
    s = Sketch()
    graph = s.graph(paged(s, [40], values=s.fed(values := s.normal(2, PAGES * PAGE, 64))))
    values.reshape(2, PAGES, -1)[:, s.feeds["x1"][0, 3:]] = np.nan
    assert np.isfinite(results(graph, s.feeds, TARGETS["host"])["y0"]).all()


def test_pages_are_read_in_place_and_asked_for_early():
    s = Sketch()
    kernel = only_launch(s.graph(paged(s, [40])), AVX2).kernel
    assert sum(each.size for each in kernel.shared) < PAGE * 64
    assert statements(kernel.body, ir.Prefetch)
    assert all(load.offset.type.width == 1 for load in statements(kernel.body, ir.Load))


def test_heads_that_share_keys_part_only_for_idle_cores():
    s = Sketch()
    graph = s.graph(paged(s, [40]))
    rows = [configs(graph, replace(AVX2, processors=cores))[0].rows for cores in (2, 4, 16)]
    assert rows == [4, 2, 1]
