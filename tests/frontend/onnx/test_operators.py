"""Old opsets, edge cases and ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from tests.support import oracle
from tests.support.onnx_runner import one_node, run

RNG = np.random.default_rng(0)
SPECIAL = np.array([-np.inf, -90, -2.5, -1, -1e-6, -0.0, 0, 1e-6, 0.5, 1, 3, 90, np.inf], "f4")


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def octets(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def microsoft(op, *inputs, **options):
    return one_node(op, *inputs, domain="com.microsoft", **options)


def assert_matches(model, feeds):
    assert oracle.mismatch(run(model, feeds), oracle.expected(model, feeds)) is None


X = normal(2, 4, 6)
IMAGE = normal(2, 4, 3, 5)
HALF = normal(3, 4096, dtype=np.float16) + 100

CASES = {
    "softmax_flattens": one_node("Softmax", X, opset=11),
    "log_softmax_flattens": one_node("LogSoftmax", X, opset=11, axis=0),
    "log_softmax_ties": one_node("LogSoftmax", np.array([[1, 1, 0], [0, -np.inf, 2]], "f4")),
    "hardmax_flattens": one_node("Hardmax", X, opset=11),
    "slice_attributes": one_node("Slice", X, opset=9, starts=[1, -4], ends=[99, -1], axes=[1, 2]),
    "slice_back_from_before_front": one_node("Slice", X, [-99], [-99], [1], [-1]),
    "squeeze_attribute": one_node("Squeeze", X[:1, :1], opset=11, axes=[-2]),
    "unsqueeze_attribute": one_node("Unsqueeze", X, opset=11, axes=[3, 0]),
    "split_attribute": one_node("Split", X, opset=11, outputs=2, axis=2, split=[1, 5]),
    "pad_attributes": one_node("Pad", X, opset=10, pads=[0, 1, 2, 1, 0, 3], value=1.5),
    "pad_crops": one_node("Pad", X, [0, -1, 2, 0, 2, -3], np.float32(7)),
    "pad_crops_then_reflects": one_node("Pad", X, [0, 2, -1, 0, -1, 3], mode="reflect"),
    "clip_attributes": one_node("Clip", X, opset=7, min=-0.5),
    "top_k_attribute": one_node("TopK", X, opset=9, outputs=2, k=2, axis=1),
    "reduce_attribute": one_node("ReduceSum", X, opset=12, axes=[0, 2], keepdims=0),
    "mean_of_integers": one_node("ReduceMean", np.array([[-7, 2], [5, 2]], np.int32), [1]),
    "mean_past_float16": one_node("ReduceMean", HALF, [1]),
    "norm_past_float16": one_node("ReduceL2", HALF, [1]),
    "lp_pool": one_node("GlobalLpPool", IMAGE, p=3),
    "batch_norm_7": one_node("BatchNormalization", IMAGE, *abs(normal(4, 4)), opset=7),
    "gather_progression": one_node("Gather", X, [[5, 3], [4, 2]], axis=2),
    "gather_constants": one_node("Gather", X, [-1, 0, 3], axis=2),
    "gather_nd_constants": one_node("GatherND", X, [[1, -1], [0, 2], [1, 0]]),
    "einsum_chain": one_node("Einsum", X, normal(6, 3), normal(2, 3), equation="bij,jk,bk->ib"),
    "matmul_of_nothing": one_node("MatMul", normal(3, 0), normal(0, 2)),
    "concat_of_many": one_node("Concat", *(normal(2, n) for n in (3, 0, 1, 4, 2, 1)), axis=1),
    "integer_power": one_node("Pow", np.array([3, -5, 7]), np.array([19, 3, 0])),
    "dequantize_int32": one_node(
        "DequantizeLinear", np.array([2**30, -70001], np.int32), np.float16(2**-16)
    ),
    "gelu": microsoft("Gelu", X),
    "fast_gelu": microsoft("FastGelu", X, normal(6)),
    "bias_gelu": microsoft("BiasGelu", X, normal(6)),
    "quick_gelu": microsoft("QuickGelu", X, alpha=1.3),
    "simplified_norm": one_node("SimplifiedLayerNormalization", X, normal(6), epsilon=0.1),
    "skip_norm": microsoft(
        "SkipLayerNormalization", X, normal(4, 6), *normal(3, 6), outputs=["y", "", "", "sum"]
    ),
    "skip_simplified_norm": microsoft(
        "SkipSimplifiedLayerNormalization", X, X * X, *normal(2, 6), outputs=["y", "", "", "sum"]
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name):
    assert_matches(*CASES[name])


@pytest.mark.parametrize("exponent", [0, 1, 2, 5, -1, -2, 0.5, 1.5])
def test_constant_powers_keep_their_special_cases(exponent):
    got = run(*one_node("Pow", SPECIAL, np.float32(exponent)))["y0"]
    with np.errstate(all="ignore"):
        want = np.power(SPECIAL.astype(float), np.full(SPECIAL.shape, exponent))
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("fed", [1, 2])
def test_integer_powers_are_exact_past_float64(fed):
    bases, exponents = [3, -5, 7, 31, 2**53 + 1, -1], [39, 27, 22, 12, 1, 2**53 + 1]
    model, feeds = one_node("Pow", np.int64(bases), np.int64(exponents), fed=fed)
    got = fw.compile(model, "cpu").run(feeds)["y0"]
    assert got.tolist() == list(map(pow, bases, exponents))


@pytest.mark.parametrize(("op", "slope"), [("Elu", 1), ("Celu", 1), ("Selu", 1.7580993)])
def test_exponential_units_keep_their_precision_near_zero(op, slope):
    x = -np.logspace(-30, 2, 65, dtype=np.float32)
    model, feeds = one_node(op, x)
    got = fw.compile(model, "cpu").run(feeds)["y0"]
    np.testing.assert_allclose(got, slope * np.expm1(x.astype(float)), rtol=2e-6)


def test_dequantize_keeps_a_large_zero_point_exact():
    codes, zero = np.array([40001, 39998], np.uint16), np.uint16(40000)
    got = run(*one_node("DequantizeLinear", codes, np.float16(0.5), zero))["y0"]
    assert got.dtype == np.float16
    assert got.tolist() == [0.5, -1]


@pytest.mark.parametrize("kind", ["int4", "uint4", "int2", "uint2"])
@pytest.mark.parametrize("shape", [(3, 8), (3, 5), (8,), ()])
def test_narrow_weights(kind, shape):
    limits = ml_dtypes.iinfo(kind)
    values = np.asarray(RNG.integers(limits.min, limits.max + 1, shape))
    zero = np.array(1, kind)
    got = run(*one_node("DequantizeLinear", values.astype(kind), np.float32(2), zero, fed=0))
    np.testing.assert_array_equal(got["y0"], (values - 1) * 2)


@pytest.mark.parametrize(
    ("bits", "zero"),
    [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")],
)
def test_matmul_n_bits(bits, zero):
    zeros = {None: None, "packed": octets(6, -(-3 * bits // 8)), "float": normal(6, 3) + 8}[zero]
    inputs = normal(2, 3, 80), octets(6, 3, 4 * bits), normal(18), zeros, None, normal(6)
    assert_matches(*microsoft("MatMulNBits", *inputs, K=80, N=6, bits=bits, block_size=32))


@pytest.mark.parametrize("with_zero", [False, True])
@pytest.mark.parametrize("kind", [2, 4, 8, "int4", "uint4"])
def test_gather_block_quantized(kind, with_zero):
    if isinstance(kind, int):
        bits, data, zeros = kind, octets(5, 6 * kind), octets(5, -(-3 * kind // 8))
    else:
        bits, data, zeros = 4, (octets(5, 48) % 16).astype(kind), (octets(5, 3) % 16).astype(kind)
    inputs = data, np.array([[4, -1], [0, 2]]), normal(5, 3), zeros if with_zero else None
    assert_matches(*microsoft("GatherBlockQuantized", *inputs, fed=0, bits=bits, block_size=16))


def test_gather_block_quantized_gives_zeros_out_of_range():
    inputs = np.full((2, 8), 0x99, np.uint8), np.array([2, 1, -3]), np.ones((2, 1), "f4")
    got = run(*microsoft("GatherBlockQuantized", *inputs, fed=2, block_size=16))["y0"]
    assert got.sum(axis=1).tolist() == [0, 16, 0]
