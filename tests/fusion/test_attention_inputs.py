"""Attention reads plain loads of narrow types, and what layers share is stored once."""

import math

import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.graph import builder as b
from fusewright.ops import attention
from tests.support.graph_runner import SMALL_GPU, Sketch, check, groups

F16, F32 = DType.F16, DType.F32


def projected(s, x, heads):
    return attention.split_heads(b.matmul(x, s.weights(x.shape[-1], heads * 32, scale=0.1)), heads)


def tables(tokens):
    rates = b.constant([100 ** -(n % 16 / 16) for n in range(32)], F32)
    angles = b.positions((tokens, 32), 0).cast(F32) * rates
    return [b.apply(op, angles).cast(F16) for op in (Op.COS, Op.SIN)]


def turned(x, cos, sin):
    halves = -b.slice_axis(x, -1, 16), b.slice_axis(x, -1, 0, 16)
    return x * b.unsqueeze(cos, 0) + b.concat(halves, -1) * b.unsqueeze(sin, 0)


def widened(q, k, v, bias=0):
    """As PyTorch spells it when none of its kernels takes the mask."""
    q, k, v = (b.repeat(x.widened(), 1, q.shape[1] // x.shape[1], q.shape[1]) for x in (q, k, v))
    scores = b.matmul(q * 0.42, b.move_axis(k, -1, -2) * 0.42) + bias
    return b.matmul(b.softmax(scores, -1), v).cast(F16)


def layers(s, tokens, rotary=False, bias=0, batch=1):
    x, angles = s.input(batch, tokens, 64), tables(tokens)
    for _ in range(2):
        q, k, v = (projected(s, x, heads) for heads in (4, 2, 2))
        if rotary:
            q, k = turned(q, *angles), turned(k, *angles)
        x = b.matmul(attention.merge_heads(widened(q, k, v, bias)), s.weights(128, 64, scale=0.1))
    return s.graph(x)


def attentions(graph):
    found = [each.algorithm.attention for each in groups(graph, SMALL_GPU)]
    return list(filter(None, found))


def kernels_with(op, graph):
    nodes = (e.walk(each.nest.value) for each in groups(graph, SMALL_GPU))
    return sum(any(isinstance(n, e.Apply) and n.op is op for n in each) for each in nodes)


@pytest.mark.parametrize("rotary", [False, True])
def test_operands_are_stored_narrow_unscaled_and_once_for_each_head(rotary):
    graph = layers(Sketch(F16), 256, rotary)
    found = attentions(graph)
    assert len(found) == 2
    for each in found:
        assert all(isinstance(x, e.Element) and x.dtype is F16 for x in each.operands)
        assert [x.tensor.size // (256 * 32) for x in each.operands] == [4, 2, 2]


@pytest.mark.parametrize(
    "scaled", [lambda q: q / 5.7, lambda q: (q.widened() * 0.17).cast(F16)], ids=["divided", "wide"]
)
def test_a_scale_of_the_queries_is_left_to_the_scores(scaled):
    s = Sketch(F16)
    every = projected(s, s.input(1, 256, 64), 6)
    q, k, v = (b.slice_axis(every, 1, n, n + 2) for n in (0, 2, 4))
    graph = s.graph(attention.attend(attention.attention_scores(scaled(q), k, 1), v))
    (found,) = attentions(graph)
    assert len({each.tensor for each in found.operands}) == 1
    check(graph, s.feeds, {"target": "cpu"})


def test_all_layers_read_one_table_of_sines():
    graph = layers(Sketch(F16), 256, rotary=True)
    assert kernels_with(Op.SIN, graph) == 1
    assert all(
        each.nest.size <= 256 * 32
        for each in groups(graph, SMALL_GPU)
        if any(getattr(n, "op", None) is Op.SIN for n in e.walk(each.nest.value))
    )


def test_a_few_queries_are_turned_in_the_kernel():
    s = Sketch(F16)
    q, k, v = s.input(1, 4, 1, 32), s.input(1, 4, 512, 32), s.input(1, 4, 512, 32)
    assert len(groups(s.graph(widened(turned(q, s.input(1, 32), s.input(1, 32)), k, v)))) == 1


def test_heads_that_share_values_may_each_have_their_own_keys():
    s = Sketch(F16)
    assert attentions(s.graph(widened(*(s.input(1, n, 64, 32) for n in (4, 4, 2)))))


def bucketed(s, tokens):
    """T5's: a table by the logarithm of the distance, under a causal mask."""
    row, key = (b.positions((tokens, tokens), axis) for axis in range(2))
    buckets = b.apply(Op.LOG, (abs(row - key) + 1).cast(F32)).cast(DType.I64)
    bias = b.unsqueeze(b.transpose(b.gather(s.input(8, 4), buckets), (2, 0, 1)), 0)
    return b.where(key <= row, bias, -math.inf).widened()


@pytest.mark.parametrize("batch", [1, 2])
def test_a_costly_bias_is_stored_once_and_its_mask_is_not(batch):
    s = Sketch(F16)
    graph = layers(s, 128, bias=bucketed(s, 128), batch=batch)
    assert kernels_with(Op.LOG, graph) == 1
    for each in attentions(graph):
        (bias,) = (n for n in e.walk(each.score) if isinstance(n, e.Element) and n.dtype is F16)
        assert bias.offset.separate(each.key)[1] is each.key.index and not e.lookups(bias)
        assert each.band.lasts


def test_a_cheap_bias_stays_in_the_kernel():
    s = Sketch(F16)
    row, key = (b.positions((128, 128), axis) for axis in range(2))
    bias = (key - row).cast(F32) * s.input(4, 1, 1).widened()
    assert len(groups(layers(s, 128, bias=bias), SMALL_GPU)) == len(
        groups(layers(Sketch(F16), 128), SMALL_GPU)
    )


def test_the_results_are_right(target):
    s = Sketch(F16)
    check(layers(s, 80, rotary=True, bias=bucketed(s, 80)), s.feeds, target)


def gathered(by_position, tokens):
    """DeBERTa's."""
    row, key = (b.positions((1, 2, tokens, tokens), axis) for axis in (2, 3))
    return b.gather_elements(by_position, b.minimum(abs(row - key), tokens - 1), 3)


def shifted(by_position, tokens):
    """Transformer-XL's."""
    wider = b.reshape(b.pad(by_position, 3, 1, 0), (1, 2, 2 * tokens, tokens))
    return b.slice_axis(b.reshape(b.slice_axis(wider, 2, 1), by_position.shape), 3, 0, tokens)


@pytest.mark.parametrize("skew", [gathered, shifted])
def test_dots_by_relative_position_are_a_bias(skew, target):
    s = Sketch(F16)
    q, k, v, places = (s.input(1, 2, n, 32) for n in (72, 72, 72, 143))
    scores = attention.attention_scores(q, k) + skew(attention.attention_scores(q, places), 72) / 3
    graph = s.graph(attention.attend(scores, v))
    assert len(groups(graph)) == 2 and [len(each.dots) for each in attentions(graph)] == [1]
    score = attentions(graph)[0].score
    assert not any(each.divisions for each in e.indices(score))
    assert not any(getattr(each, "op", None) is Op.DIV for each in e.walk(score))
    check(graph, s.feeds, target)


def test_the_rows_and_columns_of_an_image_are_one_axis_of_queries():
    """SAM's bias has a term for each, which splits them."""
    s = Sketch(F16)
    q, k, v = (s.input(1, 2, 32 * 32, 32) for _ in range(3))
    bias = b.unsqueeze(b.move_axis(s.input(32, 32, 32), 0, 1), -1)
    scores = (
        attention.attention_scores(q, k)
        + b.reshape(b.broadcast_to(bias, (32, 32, 32, 32)), (1024, 1024)).widened()
    )
    assert [each.row.size for each in attentions(s.graph(attention.attend(scores, v)))] == [1024]


def test_values_in_pages_are_read_in_place():
    s = Sketch(F16)
    table = s.unfed(1, 16, dtype=DType.I32)
    k, v = (attention.from_pages(s.unfed(2, 4096, 128), table, 128) for _ in range(2))
    causal = attention.CausalAttention(None)
    y = causal.over_caches(s.unfed(1, 8, 128, 128), k, v, s.unfed(1, dtype=DType.I64))
    assert len(groups(s.graph(y), SMALL_GPU)) == 1


def test_a_large_bias_is_gathered_along_its_rows_before_attention():
    s = Sketch(F16)
    q, k, v = (s.input(1, 2, 128, 32) for _ in range(3))
    bias = b.move_axis(gathered(s.input(1, 2, 128, 128), 128), -1, -2).widened()
    graph = s.graph(attention.attend(attention.attention_scores(q, k) + bias, v))
    assert not e.lookups(attentions(graph)[0].score)
    check(graph, s.feeds, {"target": "cpu"})
