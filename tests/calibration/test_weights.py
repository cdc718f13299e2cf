"""Weights and biases, however a model spells them."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import fusewright as fw
from fusewright.errors import ModelError
from tests.calibration import qdq
from tests.calibration.qdq import normal, quantized
from tests.models.building import parsed

ROWS = {"x": normal(32, 8)}
NORM = "y = BatchNormalization(c, v, b, b, v)"

# The input's shape, the weight's, its axis of output channels, and the nodes.
LAYERS = {
    "gemm": ((4, 8), (8, 6), 1, "y = Gemm<alpha=0.5, beta=2.0>(x, w, b)"),
    "gemm_transposed": ((8, 4), (6, 8), 0, "y = Gemm<transA=1, transB=1>(x, w, b)"),
    "gemm_on_the_left": ((8, 6), (8, 4), 1, "y = Gemm<transA=1>(w, x, b)"),
    "matmul_on_the_left": ((8, 6), (4, 8), 0, "c = MatMul(w, x) y = Add(c, b)"),
    "matmul_of_a_vector": ((8,), (8, 6), 1, "c = MatMul(x, w) y = Add(b, c)"),
    "behind_a_transpose": ((4, 8), (6, 8), 0, "t = Transpose(w) y = MatMul(x, t)"),
    "depthwise": (
        (2, 6, 9),
        (6, 1, 3),
        0,
        f'c = Conv<group=6, auto_pad="SAME_LOWER">(x, w) {NORM}',
    ),
    "transposed": ((1, 4, 3, 3), (4, 3, 2, 2), 1, f"c = ConvTranspose<group=2>(x, w, b) {NORM}"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_output_channel_has_its_own_scale(name):
    given, shape, axis, body = LAYERS[name]
    others = [at for at in range(len(shape)) if at != axis]
    weight = normal(*shape) * np.expand_dims(np.float32(0.1) ** np.arange(shape[axis]), others)
    signature = f"(float{list(given)} x) => (float[{','.join('?' * len(given))}] y)"
    vectors = {"b": normal(6) / 1e6, "v": abs(normal(6)) + 1}
    model = parsed(f"{signature} {{ {body} }}", w=np.float32(weight), **vectors)
    made = quantized(model, [feeds := {"x": normal(*given)}])
    (codes,) = (x for n, x in qdq.constants(made).items() if x.dtype == np.int8 and x.ndim > 1)
    codes = codes.T if name == "behind_a_transpose" else codes
    assert (abs(codes).max(tuple(others)) == 127).all()
    assert qdq.loss(made, model, feeds) < 0.02


@pytest.mark.parametrize(("dtype", "scales"), [("int8", ()), ("fp8", (6,))])
def test_a_stack_of_matrices_has_scales_that_onnxruntime_takes(dtype, scales):
    model = parsed("(float[2,4,8] x) => (float[2,4,6] y) { y = MatMul(x, w) }", w=normal(2, 8, 6))
    made = quantized(model, [feeds := {"x": normal(2, 4, 8)}], dtype)
    assert qdq.constants(made)["w_scale"].shape == scales
    assert qdq.loss(made, model, feeds) < 0.05


def test_a_weight_may_be_a_constant_node_or_an_input_too():
    model = qdq.dense(opset=8, ir_version=3)
    expected = qdq.constants(quantized(qdq.dense(), [ROWS]))
    weight = model.graph.initializer.pop(0)
    model.graph.node.append(helper.make_node("Constant", [], ["w"], value=weight))  # out of order
    model.graph.input.append(helper.make_tensor_value_info("b", 1, [4]))
    made = quantized(model, [ROWS])
    assert [each.name for each in made.graph.input] == ["x"]
    np.testing.assert_equal(qdq.constants(made), expected)


def test_a_tied_table_stays_for_its_look_up():
    text = """(int64[n] ids) => (float[n,20] y) {
        h = Gather(table, ids)  t = Transpose(table)  y = MatMul(h, t) }"""
    model, feeds = parsed(text, table=normal(20, 8)), {"ids": np.arange(20)}
    made = quantized(model, [feeds])
    np.testing.assert_array_equal(qdq.constants(made)["table"], normal(20, 8))
    assert qdq.loss(made, model, feeds) < 0.01


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("size", [0, 1e-30, 1])
def test_dead_channels_and_inputs_keep_their_biases(dtype, size):
    model = qdq.dense(normal(8, 4) * np.float32([0, 1e-12, 1e-42, 1]))
    feeds = {"x": ROWS["x"] * np.float32(size)}
    made = quantized(model, [feeds], dtype)
    assert all((x > 0).all() for name, x in qdq.constants(made).items() if "scale" in name)
    np.testing.assert_allclose(
        qdq.in_onnxruntime(made, feeds, fused=True)[0, :3], normal(4)[:3], 1e-5
    )


@pytest.mark.parametrize(
    ("given", "shape", "body"),
    [
        ((2, 16, 64), (64, 6), "c = MatMul(x, w) y = Add(c, b)"),
        ((16, 64), (6, 64), "y = Gemm<transB=1>(x, w)"),
        ((4, 16, 3, 5), (6, 8, 3, 3), "y = Conv<group=2, pads=[2,0,1,3], dilations=[2,1]>(x, w)"),
        ((4, 16, 4), (6, 16, 5), 'y = Conv<strides=[2], auto_pad="SAME_UPPER">(x, w, b)'),
    ],
)
def test_the_bias_takes_back_what_rounding_the_weights_adds(given, shape, body):
    """The inputs are exact in fp8, so that all of the error is the weights'."""
    signature = f"(float{list(given)} x) => (float[{','.join('?' * len(given))}] y)"
    model = parsed(f"{signature} {{ {body} }}", w=normal(*shape), b=normal(6))
    is_conv = "Conv" in body
    levels = np.float32([1, 2, 4, -1] * (16 // 4 if is_conv else 16))
    feeds = {
        "x": np.ones(given, np.float32) * levels.reshape(-1, *[1] * (len(given) - 2) * is_conv)
    }
    made = quantized(model, [feeds], "fp8")
    error = qdq.in_onnxruntime(made, feeds) - qdq.in_onnxruntime(model, feeds)
    assert abs(np.moveaxis(error, 1 if is_conv else -1, 0).reshape(6, -1).mean(1)).max() < 1e-4


def test_a_weight_that_is_not_finite_is_refused_by_name():
    with pytest.raises(ModelError, match=r"weight 'w' has NaN or infinity.*skip the layer 'fc'"):
        fw.quantize(qdq.dense(np.full((8, 4), np.inf, np.float32)), [ROWS], target="cpu")


def test_only_the_float_layers_of_a_quantised_model_are_quantised():
    text = "(float[n,8] x) => (float[n,8] y) { [one] h = MatMul(x, w) [two] y = MatMul(h, v) }"
    model = parsed(text, w=normal(8, 8), v=normal(8, 8, seed=1))
    half = quantized(model, [ROWS], skip="two")
    whole = quantized(half, [ROWS])
    assert qdq.scalings(whole).keys() == {"x", "h"}
    assert qdq.scalings(whole)["x"] == qdq.scalings(half)["x"]
    assert numpy_helper.to_array(half.graph.initializer[0]).dtype == np.float32
    with pytest.raises(ModelError, match="quantised already"):
        fw.quantize(whole, [ROWS], target="cpu")
