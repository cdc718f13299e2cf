"""MultiHeadAttention and RotaryEmbedding, against ONNX Runtime."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import ModelError, UnsupportedError
from tests.support import oracle
from tests.support.graph_runner import check
from tests.support.onnx_runner import import_graph, one_node, run

BATCH, HEADS, QUERIES, WIDTH = 2, 3, 5, 16
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def flat(tokens, width=WIDTH):
    return normal(BATCH, tokens, HEADS * width)


def by_head(tokens):
    return normal(BATCH, HEADS, tokens, WIDTH)


def attention(*inputs, **attributes):
    return one_node(
        "MultiHeadAttention", *inputs, domain="com.microsoft", num_heads=HEADS, **attributes
    )


def assert_same(ours, theirs=None):
    assert oracle.mismatch(run(*ours), oracle.expected(*theirs or ours)) is None


MASKS = {
    "none": None,
    "lengths": np.int32([7, 3]),
    "keys": RNG.integers(0, 2, (BATCH, 7), np.int32) | (np.arange(7) == 0),
    "pairs": RNG.integers(0, 2, (BATCH, QUERIES, 7), np.int32) | (np.arange(7) == 0),
}


@pytest.mark.parametrize("mask", MASKS)
def test_cross_attention(mask):
    inputs = flat(QUERIES), flat(7), flat(7, 8), normal(HEADS * (2 * WIDTH + 8)), MASKS[mask]
    assert_same(attention(*inputs, normal(1, HEADS, QUERIES, 7), mask_filter_value=-3.0))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_with_a_past(mask, unidirectional):
    inputs = flat(QUERIES), flat(QUERIES), flat(QUERIES), None, MASKS[mask], None
    options = {"outputs": 3, "unidirectional": unidirectional, "scale": 0.4}
    assert_same(attention(*inputs, by_head(2), by_head(2), **options))


def test_keys_and_values_from_a_cache_take_no_bias():
    assert_same(attention(flat(QUERIES), by_head(7), by_head(7), normal(3 * HEADS * WIDTH)))


def test_packed_layouts():
    """ONNX Runtime's CPU has only the plain one."""
    q, k, v = (flat(QUERIES) for _ in range(3))
    packed = np.stack([x.reshape(BATCH, QUERIES, HEADS, WIDTH) for x in (q, k, v)], 3)
    assert_same(attention(packed), attention(q, k, v))
    assert_same(attention(q, packed[:, :, :, 1:]), attention(q, k, v))


def test_compiled(target):
    model, feeds = attention(
        flat(20), flat(20), flat(20), None, np.int32([20, 9]), unidirectional=1, fed=3
    )
    check(import_graph(model, feeds), feeds, target)


def test_attention_refusals():
    qkv = flat(QUERIES), flat(7), flat(7)
    with pytest.raises(UnsupportedError, match="key_padding_mask"):
        run(*attention(*qkv, None, np.zeros(3 * BATCH + 2, np.int32)))
    with pytest.raises(UnsupportedError, match="one new key for each query"):
        run(*attention(*qkv, unidirectional=1))
    with pytest.raises(UnsupportedError, match="input 8"):
        run(*attention(*qkv, None, None, None, by_head(9), by_head(9), np.int32([2])))
    with pytest.raises(UnsupportedError, match="output 3"):
        run(*attention(*qkv, outputs=4))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("pairs", [4, 8])
@pytest.mark.parametrize("x", [flat(QUERIES), by_head(QUERIES)], ids=["flat", "by head"])
def test_rotary_embeddings(x, pairs, interleaved):
    cos, sin, places = normal(20, pairs), normal(20, pairs), RNG.integers(0, 20, (BATCH, QUERIES))
    options = {"interleaved": interleaved}
    if 2 * pairs < WIDTH:
        options |= {"rotary_embedding_dim": 2 * pairs, "num_heads": HEADS}
    for given in (places, np.int64([6])):
        assert_same(
            one_node(
                "RotaryEmbedding", x, given, cos, sin, fed=2, domain="com.microsoft", **options
            )
        )
    options |= {"num_heads": HEADS, "opset": 23}
    assert_same(one_node("RotaryEmbedding", x, cos, sin, places, **options))
    assert_same(one_node("RotaryEmbedding", x, cos[places], sin[places], **options))


def test_rotary_refusals():
    inputs = by_head(QUERIES), np.int64([0]), normal(20, 4), normal(20, 4)
    with pytest.raises(ModelError, match="half as many angles"):
        run(*one_node("RotaryEmbedding", *inputs, domain="com.microsoft"))
    with pytest.raises(UnsupportedError, match="is_packed_batching"):
        run(*one_node("RotaryEmbedding", *inputs, domain="com.microsoft", is_packed_batching=1))


@pytest.mark.parametrize("hidden_by", ["mask", "bias"])
def test_left_padding_ties_with_later_keys_at_the_lowest_number(hidden_by, target):
    keep, lowest = np.arange(70) >= np.array([[0], [9]]), float(np.finfo(np.float32).min)
    bias = np.where(keep, 0, lowest).astype(np.float32)[:, None, None].repeat(70, 2)
    hiding = (keep.astype(np.int32), None) if hidden_by == "mask" else (None, bias)
    inputs = flat(70), flat(70), flat(70), None, *hiding
    model, feeds = attention(*inputs, fed=6, unidirectional=1, mask_filter_value=lowest)
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None
