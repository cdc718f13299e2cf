"""The Attention operator. ONNX's own cases cover windows, padded caches and the fourth output."""

import numpy as np
import pytest

from fusewright.core.scalar import Op
from fusewright.errors import ModelError, UnsupportedError
from fusewright.graph.nodes import Constant, Reduce, in_order
from tests.support import oracle
from tests.support.onnx_runner import import_graph, one_node, run

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def attention(*inputs, opset=23, **options):
    return one_node("Attention", *inputs, opset=opset, fed=3, **options)


Q, K, V = normal(2, 6, 5, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 4)
PAST = normal(2, 2, 3, 8), normal(2, 2, 3, 4)
FLAT = normal(2, 5, 48), normal(2, 7, 16), normal(2, 7, 8)

CASES = {
    "grouped": attention(Q, K, V),
    "causal": attention(Q, K, V, is_causal=1, scale=0.7),
    "softcap": attention(Q, K, V, softcap=0.5),
    "bool_mask": attention(Q, K, V, (normal(2, 1, 5, 5) > 0) | np.eye(5, dtype=bool)),
    "float_mask": attention(Q, K, V, normal(5, 5), is_causal=1),
    "past": attention(Q, K, V, normal(5, 8), *PAST, is_causal=1, outputs=3),
    "three_axes": attention(*FLAT, q_num_heads=6, kv_num_heads=2),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(name):
    assert oracle.mismatch(run(*CASES[name]), oracle.expected(*CASES[name])) is None


@pytest.mark.parametrize("as_bool", [True, False])
def test_a_row_that_mask_and_causality_empty_together_is_zero(as_bool):
    allowed = np.broadcast_to(np.arange(5) >= 2, (5, 5))
    mask = allowed if as_bool else np.where(allowed, 0, -np.inf).astype("f4")
    y = run(*attention(Q, K, V, mask, is_causal=1))["y0"]
    assert not y[:, :, :2].any()
    np.testing.assert_allclose(y[:, :, 2], V[:, :, 2].repeat(3, axis=1), rtol=1e-6)


def test_a_query_past_the_reach_of_its_window_is_zero():
    y = run(*attention(Q, K[:, :, :2], V[:, :, :2], opset=25, left_window_size=1))["y0"]
    assert y[:, :, :3].all()
    assert not y[:, :, 3:].any()


def test_a_mask_does_not_hide_a_nan_in_the_queries():
    y = run(*attention(Q * np.nan, K, V, np.ones((5, 5), bool)))["y0"]
    assert np.isnan(y).all()


def test_causal_attention_is_two_products_and_a_softmax_with_no_dense_mask():
    nodes = in_order(import_graph(*CASES["causal"]).outputs.values())
    assert [n.op for n in nodes if isinstance(n, Reduce)] == [Op.ADD, Op.MAX, Op.ADD, Op.ADD]
    assert all(n.size == 1 for n in nodes if isinstance(n, Constant))


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (attention(*FLAT), ModelError, "'q_num_heads' is missing"),
        (attention(Q, K, V, q_num_heads=3), ModelError, "q_num_heads is 3"),
        (attention(Q[:, :5], K, V), ModelError, "5 query heads cannot share"),
        (attention(Q, K, V, None, PAST[0]), ModelError, "given together"),
        (attention(Q, K, V, normal(3, 2, 1, 5, 5)), ModelError, "does not broadcast"),
        (attention(Q, K, V, left_window_size=2), UnsupportedError, "left_window_size"),
        (attention(Q, K, V, qk_matmul_output_mode=4), UnsupportedError, "mode=4"),
    ],
)
def test_refusals(case, error, message):
    with pytest.raises(error, match=message):
        import_graph(*case)
