"""MoE and QMoE. What ONNX Runtime's CPU lacks is checked against an equivalent that it has."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.errors import ModelError, UnsupportedError
from fusewright.target.chips import named_chip
from tests.support import oracle
from tests.support.graph_runner import check
from tests.support.onnx_runner import import_graph, one_node, run

EXPERTS, HIDDEN, INNER = 4, 64, 96
RNG = np.random.default_rng(0)
SWIGLU = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def normal(*shape, scale=1.0):
    return (scale * RNG.standard_normal(shape)).astype(np.float32)


X, LOGITS = normal(1, 3, HIDDEN), normal(3, EXPERTS)


def layer(op, *weights, x=X, logits=LOGITS, **attributes):
    attributes = {"k": 2, "normalize_routing_weights": 1} | attributes
    return one_node(op, x, logits, *weights, fed=2, domain="com.microsoft", **attributes)


def dense(rows, columns):
    return normal(EXPERTS, rows, columns, scale=columns**-0.5), normal(EXPERTS, rows)


def pack(codes, bits):
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    fields = padded.reshape(*codes.shape[:-1], -1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def quantized(rows, columns, bits=4, block=32, with_zeros=False):
    """(packed, scales, bias), the packed zero points, and the equivalent (weights, bias)."""
    codes = RNG.integers(0, 2**bits, (EXPERTS, rows, columns))
    shape = (EXPERTS, rows, columns // block) if block else (EXPERTS, rows)
    scales, bias = normal(*shape, scale=0.3 / 2**bits), normal(EXPERTS, rows)
    zeros = RNG.integers(0, 2**bits, shape) if with_zeros else np.full(shape, 2 ** (bits - 1))
    zero, scale = (np.repeat(np.atleast_3d(a), block or columns, -1) for a in (zeros, scales))
    weights = ((codes - zero) * scale).astype(np.float32)
    packed_zeros = pack(zeros, bits) if with_zeros else None
    return (pack(codes, bits), scales, bias), packed_zeros, (weights, bias)


def assert_same(ours, theirs):
    assert oracle.mismatch(run(*ours), oracle.expected(*theirs)) is None


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_moe(activation, normalize):
    fused = activation == "swiglu"
    options = {"swiglu_fusion": 1, **SWIGLU} if fused else {}
    weights = *dense(INNER * (1 + fused), HIDDEN), *dense(HIDDEN, INNER)
    case = layer(
        "MoE", *weights, activation_type=activation, normalize_routing_weights=normalize, **options
    )
    assert_same(case, case)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_qmoe(bits, block, with_zeros):
    first, first_zeros, first_dense = quantized(2 * INNER, HIDDEN, bits, block, with_zeros)
    second, second_zeros, second_dense = quantized(HIDDEN, INNER, bits, block, with_zeros)
    options = {"activation_type": "swiglu", "swiglu_fusion": 1, **SWIGLU}
    sizes = {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    inputs = *first, *second, None, None, None, first_zeros, second_zeros
    case = layer("QMoE", *inputs, **options, **sizes)
    assert_same(case, layer("MoE", *first_dense, *second_dense, **options))
    if (bits, block) != (8, 32):  # there ONNX Runtime rounds the activations to int8
        assert_same(case, case)


def test_qmoe_without_normalization_takes_shares_of_the_whole_softmax():
    first, second = quantized(INNER, HIDDEN), quantized(HIDDEN, INNER)
    ours = layer("QMoE", *first[0], *second[0], block_size=32, normalize_routing_weights=0)
    assert_same(ours, layer("MoE", *first[2], *second[2], normalize_routing_weights=0))


@pytest.mark.parametrize("normalize", [0, 1])
def test_router_weights(normalize):
    inputs = *quantized(INNER, HIDDEN)[0], *quantized(HIDDEN, INNER)[0], *[None] * 6
    shares = abs(normal(3, EXPERTS))
    case = layer("QMoE", *inputs, shares, block_size=32, normalize_routing_weights=normalize)
    assert_same(case, case)


def test_every_layout_of_gate_and_up():
    gate, up, down = quantized(INNER, HIDDEN), quantized(INNER, HIDDEN), quantized(HIDDEN, INNER)
    halves = [np.concatenate(pair, 1) for pair in zip(gate[0], up[0], strict=True)]
    order = np.arange(2 * INNER).reshape(2, -1).T.reshape(-1)
    interleaved = [part[:, order] for part in halves]
    plain = {"activation_type": "swiglu", "block_size": 32}
    theirs = layer("QMoE", *interleaved, *down[0], swiglu_fusion=1, **plain, **SWIGLU)
    assert_same(layer("QMoE", *halves, *down[0], swiglu_fusion=2, **plain, **SWIGLU), theirs)
    assert_same(layer("QMoE", *gate[0], *down[0], *up[0], **plain, **SWIGLU), theirs)
    silu_gated = layer("MoE", *gate[2], *down[2], *up[2], activation_type="silu")
    assert_same(silu_gated, layer("QMoE", *interleaved, *down[0], swiglu_fusion=1, **plain))


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        (
            {"activation_type": "geglu"},
            lambda g, u: g / 2 * (1 + np.tanh(0.7978845608 * (g + 0.044715 * g**3))) * u,
        ),
        (
            {"activation_type": "swiglu", "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda g, u: np.minimum(g / (1 + np.exp(-g)), 0.5) * np.clip(u, -0.5, 0.5),
        ),
    ],
)
def test_activations_that_are_only_documented(options, meaning):
    first, second = dense(2 * INNER, HIDDEN)[0], dense(HIDDEN, INNER)[0]
    got = run(*layer("MoE", first, None, second, k=1, swiglu_fusion=2, **options))
    best = LOGITS.argmax(1)
    gate, up = np.split(np.einsum("tnk,tk->tn", first[best], X[0]), 2, axis=1)
    want = np.einsum("tnk,tk->tn", second[best], meaning(gate, up))
    assert oracle.mismatch(got, {"y0": want[None]}) is None


@pytest.mark.parametrize("inner", [HIDDEN // 2, HIDDEN, INNER])
def test_prepacked_weights_are_refused_even_where_one_shape_coincides(inner):
    first, second = quantized(2 * inner, HIDDEN)[0], quantized(HIDDEN, inner)[0]
    inputs = first[0].reshape(EXPERTS, HIDDEN, -1), *first[1:]
    inputs += second[0].reshape(EXPERTS, inner, -1), *second[1:]
    with pytest.raises(UnsupportedError, match=r"prepacked for CUTLASS.*export the model"):
        run(*layer("QMoE", *inputs, activation_type="swiglu", swiglu_fusion=1, block_size=32))


def test_square_weights_that_cuda_could_have_prepacked_must_say_that_they_are_not():
    inputs = *quantized(HIDDEN, HIDDEN)[0], *quantized(HIDDEN, HIDDEN)[0]
    half = {"x": X.astype(np.float16), "logits": LOGITS.astype(np.float16), "block_size": 32}
    with pytest.raises(UnsupportedError, match="nothing tells whether they are prepacked"):
        run(*layer("QMoE", *inputs, **half))
    want = oracle.expected(*layer("QMoE", *inputs, block_size=32))["y0"].astype(np.float16)
    got = run(*layer("QMoE", *inputs, weights_prepacked=0, **half))
    assert oracle.mismatch(got, {"y0": want}) is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights_prepacked": 1}, UnsupportedError, "prepacked"),
        ({"use_sparse_mixer": 1}, UnsupportedError, "use_sparse_mixer=1"),
        ({"quant_type": "fp6"}, UnsupportedError, "quant_type='fp6'"),
        ({"quant_type": "fp4"}, ModelError, r"fc1_experts_weights must have shape \[4, 64, 48\]"),
        ({"quant_type": "fp8"}, ModelError, "fc1_experts_weights must have shape"),
        ({"expert_weight_bits": 3}, UnsupportedError, "3-bit"),
        ({"activation_alpha": 2.0}, UnsupportedError, "activation_alpha"),
        ({"activation_type": "swiglu"}, ModelError, "needs fc3"),
        ({"block_size": 16}, ModelError, r"fc1_scales must have shape \[4, 96, 4\]"),
        ({"k": 5}, ModelError, "top 5"),
    ],
)
def test_refusals(options, error, message):
    inputs = *quantized(INNER, HIDDEN)[0], *quantized(HIDDEN, INNER)[0]
    with pytest.raises(error, match=message):
        run(*layer("QMoE", *inputs, **{"block_size": 32} | options))


def small_floats(kind, rows, columns, block=0, in_rows=False):
    """(codes, scales, bias), the global scale, and the equivalent (weights, bias)."""
    gains, bias = RNG.uniform(0.02, 0.04, EXPERTS).astype(np.float32), normal(EXPERTS, rows)
    if kind == "fp8":
        codes = normal(EXPERTS, rows, columns, scale=4).astype(DType.F8E4M3.numpy)
        if not block:
            return (
                (codes, None, bias),
                gains,
                (codes.astype(np.float32) * gains[:, None, None], bias),
            )
        scales = normal(EXPERTS, -(-rows // block), -(-columns // block), scale=0.03)
        spread = scales.repeat(block, 1).repeat(block, 2)[:, :rows, :columns]
        return (codes, scales, bias), None, (codes.astype(np.float32) * spread, bias)
    block, dtype = (16, DType.F8E4M3) if kind == "nvfp4" else (32, DType.F8E8M0)
    bits = RNG.integers(0, 16, (EXPERTS, rows, columns), np.uint8)
    scales = RNG.uniform(0.5, 2, (EXPERTS, rows, columns // block)).astype(dtype.numpy)
    weights = bits.view(DType.F4E2M1.numpy).astype(np.float32) * gains[:, None, None]
    weights *= scales.astype(np.float32).repeat(block, 2)
    packed = pack(bits if in_rows else bits.swapaxes(1, 2), 4).reshape(EXPERTS, columns, -1)
    return (packed, scales, bias), gains, (weights, bias)


def float_layer(kind, *scales, **options):
    """It, and the same layer with plain weights."""
    sizes = options.get("block_size", 0), options.get("weights_prepacked") == 1
    first, first_gains, first_dense = small_floats(kind, 2 * INNER, HIDDEN, *sizes)
    second, second_gains, second_dense = small_floats(kind, HIDDEN, INNER, *sizes)
    common = {"activation_type": "swiglu", "swiglu_fusion": 1, **SWIGLU}
    inputs = *first, *second, *[None] * 7, first_gains, second_gains, *scales
    ours = layer("QMoE", *inputs, quant_type=kind, **common, **options)
    return ours, layer("MoE", *first_dense, *second_dense, **common)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("fp8", {"expert_weight_bits": 8}),
        ("fp8", {"expert_weight_bits": 8, "block_size": 64}),
        ("fp4", {}),
        ("nvfp4", {}),
        ("nvfp4", {"weights_prepacked": 1}),
    ],
)
def test_weights_that_are_small_floats(kind, options):
    assert_same(*float_layer(kind, **options))


def test_wfp4afp8_rounds_its_activations_to_mxfp8():
    ours, plain = float_layer("wfp4afp8", np.ones(1, np.float32), np.ones(EXPERTS, np.float32))
    got, want = run(*ours)["y0"], oracle.expected(*plain)["y0"]
    assert 1e-3 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.05
    check(import_graph(*ours), ours[1], named_chip("gfx950"))
