"""Operators on 8-bit codes with scales, as generated code against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import ModelError
from fusewright.session.program import executable_of
from tests.support import oracle
from tests.support.onnx_runner import one_node, run

RNG = np.random.default_rng(0)
MS = {"domain": "com.microsoft"}


def codes(dtype, *shape):
    return np.asarray(RNG.integers(0, 256, shape), np.uint8).view(dtype)


def weights(*shape):
    """Of 7 bits, as ONNX Runtime's pairs of products saturate on some processors."""
    return RNG.integers(-63, 64, shape).astype("i1")


def scales(about, *shape):
    return np.asarray(about * RNG.uniform(0.7, 1.4, shape), "f4")


def operand(dtype, *shape):
    return codes(dtype, *shape), scales(0.02), middle(dtype)


def middle(dtype):
    return np.asarray(RNG.integers(100, 156) - 128 * (dtype == "i1"), dtype)


def result(dtype, scale):
    return scales(scale), middle(dtype)


def filters(*shape):
    return weights(*shape), scales(0.01, shape[0]), np.zeros(shape[0], "i1")


def columns(*shape):
    return weights(*shape), scales(0.01, shape[-1]), weights(shape[-1]) // 8


def biases(count):
    return RNG.integers(-9000, 9000, count).astype("i4")


def _cases():
    conv = {"pads": [1, 0, 1, 2], "strides": [1, 2], "group": 2}
    pool = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
    u, i = "u1", "i1"
    x, (b, b_scale, b_zero), bias = operand(u, 2, 5, 40), columns(40, 7), scales(1, 7)
    yield "QLinearMatMul", (*x, b, b_scale, b_zero, *result(u, 0.05)), {}
    yield (
        "QLinearConv",
        (*operand(u, 2, 4, 6, 7), *filters(6, 2, 3, 3), *result(u, 0.04), biases(6)),
        conv,
    )
    yield (
        "QLinearConv",
        (*operand(i, 1, 6, 7, 4), *filters(6, 2, 3, 3), *result(i, 0.04)),
        {**conv, **MS, "channels_last": 1},
    )
    yield (
        "QGemm",
        (*operand(u, 5, 40), *filters(7, 40), biases(7), *result(u, 0.05)),
        {**MS, "transB": 1, "alpha": 0.5},
    )
    yield "QGemm", (*operand(u, 40, 5), *columns(40, 7), biases(7)), {**MS, "transA": 1}
    yield "MatMulIntegerToFloat", (x[0], b, x[1], b_scale, x[2], b_zero, bias), MS
    yield "DynamicQuantizeMatMul", (scales(1, 2, 5, 40) - 1, b, b_scale, b_zero, bias), MS
    yield "QLinearAdd", (*operand(u, 9, 20), *operand(u, 20), *result(u, 0.03)), MS
    yield "QLinearMul", (*operand(i, 9, 20), *operand(i, 9, 1), *result(i, 0.03)), MS
    yield "QLinearSigmoid", (*operand(u, 200), scales(0.004), None), MS
    yield "QLinearLeakyRelu", (*operand(i, 200), *result(i, 0.02)), {**MS, "alpha": 0.2}
    for opset in (11, 13):
        yield (
            "QLinearSoftmax",
            (*operand(u, 9, 4, 5), np.float32(1 / 256), np.uint8(0)),
            {**MS, "axis": 1, "own_opset": opset},
        )
    yield "QLinearAveragePool", (*operand(u, 2, 3, 7, 6), *result(u, 0.015)), {**MS, **pool}
    yield (
        "QLinearGlobalAveragePool",
        (*operand(i, 4, 3, 5, 30), *result(i, 0.01)),
        {**MS, "channels_last": 1},
    )
    yield (
        "QLinearConcat",
        (*result(u, 0.03), *operand(u, 9, 8), *operand(u, 9, 5)),
        {**MS, "axis": -1},
    )
    yield (
        "QLinearWhere",
        (codes(u, 9, 20) > 99, *operand(u, 9, 20), *operand(u, 20), *result(u, 0.02)),
        MS,
    )


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"), list(_cases()), ids=lambda x: x if isinstance(x, str) else ""
)
def test_it_matches_onnx_runtime(op, inputs, attributes, target):
    model, feeds = one_node(op, *inputs, fed=3 if op == "QLinearConcat" else 1, **attributes)
    for each in model.graph.node[0].attribute:
        each.name = each.name.removeprefix("own_")
    got, want = fw.compile(model, **target).run(feeds), oracle.expected(model, feeds)
    assert len(np.unique(want["y0"])) > 20  # not saturated
    assert oracle.mismatch(got, want) is None


def test_a_tie_is_rounded_before_the_zero_point_is_added():
    a, one, zero = np.uint8([[1], [3], [5]]), np.float32(1), np.uint8(0)
    case = one_node("QLinearMatMul", a, one, zero, np.uint8([[1]]), one, zero, 2 * one, zero + 1)
    assert run(*case)["y0"].ravel().tolist() == [1, 3, 3]


@pytest.mark.parametrize("kind", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz])
def test_a_product_of_8_bit_floats(kind):
    a, b, zero = np.array([[1, 2], [3, -4]], kind), np.array([[2], [0.5]], kind), np.zeros((), kind)
    by_row, scale = np.float32([1, 2]), np.float32(2)
    got = run(*one_node("QLinearMatMul", a, by_row, zero, b, scale, zero, scale, zero))["y0"]
    assert (got.dtype, got.astype("f4").tolist()) == (kind, [[3], [8]])


def test_scales_that_do_not_fit_are_refused():
    x = codes("u1", 4, 4)
    with pytest.raises(ModelError, match="one scale or zero point for the whole tensor"):
        run(*one_node("QLinearSigmoid", x, scales(1, 4), None, scales(1), **MS))


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "RandomNormalLike"])
def test_a_length_that_varies_is_compiled_for_once_more(op):
    more, domain = (columns(40, 8), MS) if "MatMul" in op else ((), {})
    model, _ = one_node(op, scales(1, 1, 3, 40), *more, **domain)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    program = fw.compile(model, "cpu")
    for length in (3, 9, 5):  # what the longer run leaves must not widen the range
        feeds = {"x0": (scales(1, 1, length, 40) - 1) * length}
        assert oracle.mismatch(program.run(feeds), run(model, feeds)) is None
    assert executable_of(program).latest.coverage
