"""However a mask is spelled, it becomes tests on indices, which give attention its band."""

import math

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion import measures
from fusewright.fusion.held import held_in
from fusewright.graph import builder as b
from fusewright.ops import attention
from fusewright.ops.elementary import floor_divide
from fusewright.ops.scans import cumulative
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import SMALL_GPU, Sketch, check, groups, run

F16, F32, I64 = DType.F16, DType.F32, DType.I64
N = 272  # so that a dense mask is too large to be inspected as a matter of course
LOWEST = -65504


def attended(s, mask, heads=1):
    q, k, v = (s.input(2, heads, N, 16) for _ in range(3))
    row, key = (b.positions((N, N), axis) for axis in range(2))
    scores = b.matmul(q, b.move_axis(k, -1, -2)) * 0.25
    return s.graph(attention.attend(mask(scores, row, key), v))


def only_attention(graph):
    (group,) = groups(graph)
    return group.algorithm.attention


def loads(found):
    return set(e.tensors(found.score)) - {dot.tensor for dot in held_in(found.score)}


def edges(found):
    """How far before and after its own position a query looks, if that needs no watching."""
    band = found.band.certain
    assert all(edge.slope == 1 for edge in (*band.firsts, *band.lasts))
    first = max((int(edge.base) for edge in band.firsts), default=None)
    return first, min((int(edge.base) for edge in band.lasts), default=None)


def kept(test):
    return lambda x, row, key: b.where(test(row, key), x, -math.inf)


def added(test):
    return lambda x, row, key: x + (1 - test(row, key).cast(x.dtype)) * LOWEST


def constant(values):
    return lambda x, row, key: x + b.constant(values(*np.indices((N, N))).astype(np.float16))


def by_documents(row, key):
    """As transformers finds packed texts: one begins wherever the positions do not go up by one."""
    at = b.positions([N], 0)
    steps = at - b.concat([b.constant([-1], I64), b.slice_axis(at, 0, 0, N - 1)], 0)
    texts = cumulative(Op.ADD, (~steps.equals(1)).cast(I64), 0)
    return (key <= row) & b.gather(texts, row).equals(b.gather(texts, key))


def by_counting(row, key):
    counts = cumulative(Op.ADD, b.full([N], 1, F32), 0)
    return b.gather(counts, key) <= b.gather(counts, row)


def distances():
    return b.constant(np.subtract.outer(np.arange(N), np.arange(N)))


SPELLINGS = {
    "all true": (kept(lambda row, key: row >= 0), (None, None)),
    "zeros": (constant(lambda row, key: 0 * row), (None, None)),
    "floats": (kept(lambda row, key: key.cast(F32) - row.cast(F32) < 1), (None, 0)),
    "tril": (kept(lambda row, key: ~b.where(key <= row, b.constant(1.0), 0).equals(0)), (None, 0)),
    "documents": (kept(by_documents), (None, 0)),
    "counted": (added(by_counting), (None, 0)),
    "distance": (kept(lambda row, key: abs(row - key) <= 20), (-20, 20)),
    "finite distance": (added(lambda row, key: abs(row - key) < 20), (-19, 19)),
    "folded distance": (added(lambda row, key: abs(distances()) <= 20), (-20, 20)),
    "too far": (kept(lambda row, key: ~(abs(key - row) > 20)), (-20, 20)),
    "clamped": (kept(lambda row, key: key >= b.maximum(row - 30, 0)), (-30, None)),
    "finite window": (added(lambda row, key: (key <= row) & (key > row - 40)), (-39, 0)),
    "folded window": (
        constant(lambda row, key: np.where((key <= row) & (key > row - 40), 0, LOWEST)),
        (-39, 0),
    ),
    "floored blocks": (
        kept(lambda *both: b.Proxy.equals(*(floor_divide(x, b.constant(16)) for x in both))),
        (-15, 15),
    ),
    "finite blocks": (added(lambda row, key: (key / 16).equals(row / 16)), (-15, 15)),
    "blocks": (kept(lambda row, key: (key / 16).equals(row / 16)), (-15, 15)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_mask_of_positions_loads_nothing_and_gives_its_band(name):
    s, (mask, want) = Sketch(F16), SPELLINGS[name]
    graph = attended(s, mask)
    found = only_attention(graph)
    assert not loads(found) and edges(found) == want
    check(graph, s.feeds, {"target": "cpu"})


@pytest.mark.parametrize("name", ["finite distance", "blocks"])
def test_a_band_with_two_edges_is_right(name, target):
    s = Sketch(F16)
    check(attended(s, SPELLINGS[name][0]), s.feeds, target)


@pytest.mark.parametrize("name", ["all true", "zeros"])
def test_a_mask_that_hides_nothing_leaves_no_trace(name):
    found = only_attention(attended(Sketch(F16), SPELLINGS[name][0]))
    assert found.score is only_attention(attended(Sketch(F16), lambda x, *_: x)).score


def test_a_finite_window_that_leaves_some_row_no_key_is_not_trusted():
    s = Sketch(F32)
    graph = attended(s, lambda x, row, key: b.where(key > row + 100, x, np.finfo(np.float32).min))
    assert not only_attention(graph).band.certain
    check(graph, s.feeds, {"target": "cpu"})


LENGTHS = {
    "length": lambda n, row, key: key < n,
    "not past": lambda n, row, key: ~(n <= key),
    "offset": lambda n, row, key: key <= row + n,
    "left padding": lambda n, row, key: key >= n,
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_from_data_is_an_edge(name, target):
    s = Sketch(F16)
    n = b.reshape(s.fed(np.array([70, 200])), (2, 1, 1, 1))

    def mask(x, row, key):
        return b.where(LENGTHS[name](n, row, key), x, -math.inf)

    graph = attended(s, mask)
    band = only_attention(graph).band
    assert band.firsts if name == "left padding" else band.follows_data
    check(graph, s.feeds, target)


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_may_be_out_of_range(name):
    s = Sketch(F16)
    n = b.reshape(s.fed(np.array([-(2**40), 2**40])), (2, 1, 1, 1))
    graph = attended(s, lambda x, row, key: b.where(LENGTHS[name](n, row, key), x, -math.inf))
    check(graph, s.feeds, {"target": "cpu"})


def test_a_second_mask_that_is_added_leaves_the_first_its_band():
    s = Sketch(F16)
    padding = b.where(s.fed(np.arange(N) < 200), b.constant(0, F16), LOWEST)
    causal = added(lambda row, key: key <= row)
    graph = attended(s, lambda x, row, key: causal(x + padding, row, key))
    assert only_attention(graph).band.lasts
    check(graph, s.feeds, {"target": "cpu"})


def data_masked(s, shape, make, fill=-math.inf):
    """Two layers of many heads, which share a mask."""
    given = s.fed(make(*np.indices(shape)))
    if given.dtype is not DType.BOOL:
        given = given.equals(b.move_axis(given, -1, -2))
    x, k, v = s.input(2, 32, N, 16), s.input(2, 1, N, 16), s.input(2, 1, N, 16)
    for _ in range(2):
        scores = attention.masked(attention.attention_scores(x, k), given, fill)
        x = b.where(attention.hidden_rows(scores), 0, attention.attend(scores, v))
    return s.graph(x)


DATA = {
    "right padding": ((2, 1, 1, N), lambda n, _, row, key: key < 30 + 60 * n),
    "left padding": ((2, 1, 1, N), lambda n, _, row, key: key >= 180 + 40 * n),
    "all padding": ((2, 1, 1, N), lambda n, _, row, key: key < 100 * n),
    "texts": ((2, 1, 1, N), lambda n, _, row, key: key // (20 + 9 * n)),
    "dense": ((N, N), lambda row, key: (key <= row) & (key % 3 == 0)),
}


@pytest.mark.parametrize("name", DATA)
def test_a_mask_from_data_is_measured_once(name):
    s = Sketch(F16)
    graph = data_masked(s, *DATA[name])
    every = groups(graph, SMALL_GPU)
    bands = [each.algorithm.attention.band for each in every if each.algorithm.attention]
    assert len(bands) == 2 and all(band.firsts and band.follows_data for band in bands)
    assert all(each.algorithm.attention for each in every[-2:]) and len(every) <= 5
    check(graph, s.feeds, {"target": "cpu"})


def test_keys_past_the_padding_are_never_read():
    s = Sketch(F16)
    graph = data_masked(s, *DATA["right padding"], fill=LOWEST)
    want = run(graph, s.feeds, {"target": "cpu"})
    s.feeds["x3"][:, :, 256:] = np.nan
    assert mismatch(run(graph, s.feeds, {"target": "cpu"}), want) is None


def test_little_attention_is_not_worth_a_launch_to_measure_its_mask():
    assert len(groups(data_masked(Sketch(F16), *DATA["right padding"]))) == 2


def test_a_length_that_is_summed_is_stored_instead_of_its_mask():
    s = Sketch(F16)
    n = b.reduce(Op.ADD, s.fed(np.ones((2, 1, 1, N), np.int64)), -1, keep=True)
    lengths, last = groups(attended(s, kept(lambda row, key: (key < n) & (key <= row)), heads=8))
    assert lengths.buffer.size == 2 and len(last.algorithm.attention.band.lasts) == 2


@pytest.mark.parametrize(("block", "most"), [(32, 128 + 2 * 31), (512, 512)])
def test_blocks_of_any_size_leave_a_tile_of_queries_few_keys(block, most):
    s = Sketch(F16)
    q, k, v = (s.unfed(1, 2, 4096, 64) for _ in range(3))
    row, key = (b.positions((4096, 4096), axis) / block for axis in range(2))
    scores = attention.masked(attention.attention_scores(q, k), row.equals(key))
    assert only_attention(s.graph(attention.attend(scores, v))).band.most_keys(128, 4096) == most


WINDOWS = {
    "everywhere": None,
    "behind": lambda row, key: (key <= row) & (key > row - 100),
    "around": lambda row, key: abs(row - key) <= 20,
}


def padded(s, window, heads):
    """Four texts: with no padding, with some on the left, on the right, and with nothing else."""
    at = np.arange(N)
    visible = b.reshape(s.fed(np.stack([at >= 0, at >= 150, at < 90, at < 0])), (4, 1, 1, N))
    if WINDOWS[window]:
        visible &= WINDOWS[window](*(b.positions((N, N), axis) for axis in range(2)))
    q, k, v = s.input(4, heads, N, 16), s.input(4, 1, N, 16), s.input(4, 1, N, 16)
    scores = attention.attention_scores(q, k) + b.where(visible, b.constant(0.0, F32), LOWEST)
    return s.graph(attention.attend(scores, v))


@pytest.mark.parametrize("window", WINDOWS)
def test_a_finite_mask_that_is_measured_needs_no_watching(window, target, monkeypatch):
    monkeypatch.setattr(measures, "_LEAST_SCORES", 0)
    monkeypatch.setattr(measures, "_LEAST_REUSE", 0)
    s = Sketch(F16)
    graph = padded(s, window, heads=1)
    *before, last = groups(graph)
    band = last.algorithm.attention.band
    assert len(before) <= 2 and all(each.buffer.size == 4 for each in before)
    assert band.least_max is None and len(band.firsts) == 1 + (window != "everywhere")
    assert len(band.lasts) == 1 + (window != "everywhere")
    check(graph, s.feeds, target)


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_padding_under_a_causal_mask_is_not_worth_measuring(fill):
    s = Sketch(F16)
    visible = s.unfed(4, 1, 1, 4096, dtype=DType.BOOL)
    visible &= b.positions((4096, 4096), 1) <= b.positions((4096, 4096), 0)
    q, k, v = (s.unfed(4, 32, 4096, 64) for _ in range(3))
    scores = attention.masked(attention.attention_scores(q, k), visible, fill)
    assert only_attention(s.graph(attention.attend(scores, v))).band.lasts


def test_only_rows_with_no_key_visit_them_all():
    s = Sketch(F16)
    graph = padded(s, "around", heads=16)
    want = run(graph, s.feeds, {"target": "cpu"})["y0"]
    s.feeds["x3"][:, :, :16] = np.nan
    got = run(graph, s.feeds, {"target": "cpu"})["y0"]
    assert np.array_equal(got[:2, :, 256:], want[:2, :, 256:]) and np.isnan(got[2:, :, 256:]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
@pytest.mark.parametrize("window", WINDOWS)
def test_padded_batches_at_a_real_size(window, fill):
    s, at = Sketch(F16), np.arange(1100)
    texts = np.stack([at >= 0, at >= 600, at < 300, at < 0])
    visible = b.reshape(s.fed(texts), (4, 1, 1, at.size))
    if WINDOWS[window]:
        visible &= WINDOWS[window](*(b.positions((at.size, at.size), axis) for axis in range(2)))
    q, k, v = (s.input(4, heads, at.size, 64) for heads in (32, 8, 8))
    scores = attention.attention_scores(q, k) + b.where(visible, b.constant(0.0, F32), fill)
    graph = s.graph(b.where(attention.hidden_rows(scores), 0, attention.attend(scores, v)))
    assert groups(graph)[-1].algorithm.attention.band.follows_data
    check(graph, s.feeds, {"target": "cuda"})
