"""Where Q/DQ pairs go, and what other runtimes make of them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import fusewright as fw
from tests.calibration import qdq
from tests.calibration.qdq import normal, quantized, reads_codes, scalings
from tests.models.building import parsed

IMAGES = {"x": normal(4, 3, 8, 8)}


@pytest.fixture(scope="module")
def network():
    return quantized(qdq.residual_network(), [IMAGES])


def test_only_codes_lie_between_convolutions(network):
    found = scalings(network)
    assert found.keys() == {"x", "active", "pooled", "inner", "shortcut", "block", "flat"}
    assert found["active"] == found["pooled"]
    assert [found[name][1] for name in ("pooled", "inner", "block")] == [0, 0, 0]
    assert reads_codes(network, "join") == [True, False]
    assert reads_codes(network, "rejoin") == [False, True]
    assert not qdq.operators(network)["BatchNormalization"]


def test_both_runtimes_run_it_alike(network):
    expected = qdq.in_onnxruntime(network, IMAGES)
    assert qdq.relative(fw.compile(network, "cpu").run(IMAGES)["y"], expected) < 0.005
    assert qdq.loss(network, qdq.residual_network(), IMAGES) < 0.015


@pytest.mark.parametrize(("results", "left"), [(False, 2), (True, 0)])
def test_onnxruntime_takes_its_integer_kernels(tmp_path, results, left):
    made = quantized(qdq.residual_network(), [IMAGES], quantize_results=results)
    qdq.in_onnxruntime(made, IMAGES, fused=True, saved=tmp_path / "ran.onnx")
    ran = qdq.operators(onnx.load(tmp_path / "ran.onnx"))
    assert (ran["Conv"], ran["QLinearConv"], ran["QGemm"]) == (left, 5 - left, 1)
    assert "c" not in scalings(made)  # which its Relu follows


def test_fp8_is_right_in_onnxruntime_with_its_rewrites():
    model = qdq.residual_network()
    made = quantized(model, [IMAGES], "fp8")
    kinds = {x.dtype for name, x in qdq.constants(made).items() if name.endswith("_quantized")}
    assert kinds == {np.dtype(ml_dtypes.float8_e4m3fn)}
    assert scalings(made)["x"] == pytest.approx((abs(IMAGES["x"]).max() / 448,))
    assert qdq.loss(made, model, IMAGES, fused=True) < 1 / 16


@pytest.mark.parametrize(("dtype", "most"), [("int8", 0.015), ("fp8", 0.05)])
def test_an_f16_model_stays_f16(dtype, most):
    """The inputs are small, so that the product of two scales is 0 in f16."""
    model = qdq.residual_network("float16", np.float16, opset=13)
    feeds = {"x": np.float16(IMAGES["x"] / 1000)}
    made = quantized(model, [feeds], dtype)
    assert made.graph.input == model.graph.input and made.graph.output == model.graph.output
    assert qdq.loss(made, model, feeds, fused=True) < most


def test_skipped_nodes_read_floats():
    made = quantized(qdq.residual_network(), [IMAGES], skip=["stem", "*join", "narrow"])
    for name in "stem", "narrow", "join", "rejoin":
        assert not any(reads_codes(made, name))
    assert all(reads_codes(made, "short"))
    assert scalings(made).keys() == {"pooled", "inner", "block", "flat"}
    assert qdq.operators(made)["BatchNormalization"] == 1


def test_a_transformer_keeps_attention_norms_and_its_residual_in_float(tmp_path):
    model = parsed(
        """(float[1,n,8] x, float[1,1,n] mask) => (float[1,n,8] y) {
            h = LayerNormalization(x, g)
            q = MatMul(h, wq)  k = MatMul(h, wk)  v = MatMul(h, wv)
            kt = Transpose<perm=[0,2,1]>(k)
            scores = MatMul(q, kt)  masked = Add(scores, mask)  p = Softmax(masked)
            mixed = MatMul(p, v)  o = MatMul(mixed, wq)  y = Add(o, h)
        }""",
        g=np.ones(8, np.float32),
        **{name: normal(8, 8, seed=at) / 4 for at, name in enumerate(("wq", "wk", "wv"))},
    )
    mask = np.float32([[[0, 0, 0, 0, -np.inf, np.finfo(np.float32).min]]])
    feeds = {"x": normal(1, 6, 8), "mask": mask}
    made = quantized(model, [feeds])
    assert scalings(made).keys() == {"h", "mixed"}
    assert qdq.operators(made)["DequantizeLinear"] == 5  # the two uses of a weight share one
    assert not any(any(reads_codes(made, name)) for name in ("scores", "mixed", "y"))
    assert qdq.loss(made, model, feeds) < 0.015
    qdq.in_onnxruntime(made, feeds, fused=True, saved=tmp_path / "ran.onnx")
    assert qdq.operators(onnx.load(tmp_path / "ran.onnx"))["MatMulIntegerToFloat"] == 4


def test_what_is_only_moved_takes_the_scale_of_where_it_goes():
    model = parsed(
        """(float[1,4,4,4] x) => (float[1,4,8,8] y, float[1,2,4,4] kept) {
            a = Conv(x, w)  b = Conv(x, w2)
            left, right = Split<axis=1, num_outputs=2>(a)
            part, kept = Split<axis=1, num_outputs=2>(b)
            joined = Concat<axis=1>(right, left, part)
            large = Resize(joined, , twice)
            y = Conv(large, last)
        }""",
        w=normal(4, 4, 1, 1),
        w2=normal(4, 4, 1, 1, seed=1),
        last=normal(4, 6, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
    )
    made = quantized(model, [feeds := {"x": normal(1, 4, 4, 4)}])
    found = scalings(made)
    assert found.keys() == {
        "x",
        "a",
        "left",
        "right",
        "part",
        "joined",
        "large",
    }  # b is needed whole
    assert len({found[name] for name in found.keys() - {"x"}}) == 1
    assert qdq.loss(made, model, feeds) < 0.02
