"""Running float32 graphs in 16 bits, even if every 16-bit node were stored."""

import gc
import weakref

import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.buffer import Role
from fusewright.graph import builder as b
from fusewright.graph.builder import exp, sqrt
from fusewright.graph.nodes import Constant, Graph, Map, Read, Reduce, in_order, with_operands
from fusewright.graph.precision.narrowing import Narrower
from fusewright.graph.precision.products import unviewed
from fusewright.graph.reference import evaluate
from fusewright.ops.activations import gelu_tanh, relu
from fusewright.ops.norms import standardize
from fusewright.ops.quantized import dequantize
from fusewright.ops.windows import Window, convolve
from tests.models import pitfalls, real_models, workloads
from tests.support import oracle
from tests.support.graph_runner import Sketch, groups
from tests.support.onnx_runner import import_graph, one_node

TYPES = {"f16": DType.F16, "bf16": DType.BF16}
LOWEST = float(np.finfo(np.float32).min)

both_precisions = pytest.mark.parametrize("precision", TYPES)


def nodes_of(graph):
    return in_order(graph.outputs.values())


def products(graph):
    sums = [n for n in nodes_of(graph) if isinstance(n, Reduce) and isinstance(n.source, Map)]
    return [n for n in sums if all(isinstance(each, Read) for each in n.source.arguments)]


def roundings(graph):
    casts = [n for n in nodes_of(graph) if isinstance(n, Map) and n.op is Op.CAST]
    return [n for n in casts if n.dtype.bits == 16 and n.arguments[0].dtype is DType.F32]


def with_everything_stored(graph):
    """Rounds each 16-bit result, but for the terms of a sum of products."""
    made, terms = {}, {node.source for node in products(graph)}
    for old in nodes_of(graph):
        node = with_operands(old, [made[each] for each in old.operands])
        if isinstance(old, Map | Reduce) and old.dtype in TYPES.values() and old not in terms:
            node = b.Proxy(node).widened().cast(old.dtype).node
        made[old] = node
    return Graph(graph.inputs, {name: made[node] for name, node in graph.outputs.items()})


def mismatch(got, want, precision):
    """Float32 outputs are held to the tolerance of the type that they were computed in."""
    assert [each.dtype for each in got.values()] == [each.dtype for each in want.values()]
    for name, right in want.items():
        if right.dtype == np.float32:
            tolerance = oracle.TOLERANCE[TYPES[precision].value]
            finite, value = np.isfinite(right), got[name].astype(float)
            gap = np.linalg.norm(value[finite] - right[finite])
            if not gap <= tolerance * np.linalg.norm(right[finite].astype(float)):
                return f"{name} is off by {gap}"
            np.testing.assert_array_equal(value[~finite], right[~finite])
        elif problem := oracle.mismatch({name: got[name]}, {name: right}):
            return problem
    return None


def narrowed(graph, feeds, precision="f16"):
    """The graph in 16 bits, once it is seen to give what the float32 one gives."""
    narrow = Narrower(precision)(graph)
    assert narrow.inputs == graph.inputs
    got = evaluate(with_everything_stored(narrow), feeds)
    assert mismatch(got, evaluate(graph, feeds), precision) is None
    return narrow


def dense(s, x, columns=32):
    return b.matmul(x, s.weights(x.shape[-1], columns, scale=x.shape[-1] ** -0.5))


@both_precisions
def test_plain_layers_round_only_their_input(precision):
    s = Sketch()
    h = relu(dense(s, s.input(8, 32)) + s.weights(32))
    graph = narrowed(s.graph(dense(s, h * 0.5) + h), s.feeds, precision)
    assert [node.arguments for node in roundings(graph)] == [graph.inputs]
    assert [node.dtype for node in products(graph)] == [TYPES[precision]] * 2
    assert {n.dtype for n in nodes_of(graph) if isinstance(n, Constant)} == {TYPES[precision]}


def test_an_activation_with_inexact_constants_is_rounded_once_and_before_its_padding():
    s, windows = Sketch(), [Window(3, 1, 1, 1, 1, 9)]
    h = gelu_tanh(convolve(s.input(2, 4, 9), s.weights(6, 4, 3, scale=20), windows))
    graph = narrowed(s.graph(convolve(h, s.weights(5, 6, 3), windows)), s.feeds)
    assert [node.shape for node in roundings(graph)] == [(2, 4, 9), (2, 6, 9)]


def test_a_float32_residual_stream_is_stored_in_16_bits():
    s = Sketch()
    x = s.input(8, 32)
    for _ in range(3):
        x = x + dense(s, standardize(x, -1, 1e-5).value) * 0.1
    kept = roundings(narrowed(s.graph(x), s.feeds))
    assert [node.arguments[0].op for node in kept].count(Op.ADD) == 2


def test_scales_move_out_of_a_product_in_place_of_being_rounded_into_it():
    s = Sketch()
    x = s.input(8, 32)
    q, k = 0.3 * dense(s, x), dense(s, x) / 1.7
    graph = narrowed(s.graph(b.matmul(q, b.transpose(k, (1, 0)))), s.feeds)
    assert [unviewed(each) for each in products(graph)[2].source.arguments] == products(graph)[:2]


def test_quantized_weights_are_widened_straight_to_16_bits():
    s = Sketch()
    codes = b.constant(s.rng.integers(0, 256, (32, 24), np.uint8))
    weights = dequantize(codes, s.weights(24, scale=0.01), 128)
    graph = narrowed(s.graph(b.matmul(s.input(2, 32), weights)), s.feeds)
    assert len(roundings(graph)) == 1
    assert products(graph)[0].dtype is DType.F16


def test_a_tied_weight_is_one_array_in_every_graph_and_dies_with_the_model():
    table, narrow = np.ones((50, 32), np.float32), Narrower("f16")

    def converted(table, tokens):
        s, weights = Sketch(), b.constant(table)
        rows = b.gather(weights, s.fed(np.arange(tokens)))
        graph = narrow(s.graph(b.matmul(rows, b.transpose(weights, (1, 0)))))
        (array,) = (node.value for node in nodes_of(graph) if isinstance(node, Constant))
        return array

    first = weakref.ref(converted(table, 3))
    assert converted(table, 5) is first() and first().dtype == np.float16
    table = table + 1
    gc.collect()
    assert (converted(table, 3) == 2).all() and first() is None


def _large_norm(s):
    return standardize(dense(s, s.input(4, 32)) * 1000, -1, 1e-5).value


def _norm_of_zeros(s):
    return standardize(dense(s, s.input(4, 32)) * 0, -1, 1e-12).value


def _weighted_variance(s):
    h = dense(s, s.input(4, 32)) * 1000
    return sqrt(b.reduce(Op.ADD, h * h * abs(s.weights(32)), -1))


def _small_variances(s):
    variances = b.constant(np.geomspace(1e-9, 1, 32, dtype=np.float32))
    return dense(s, s.input(4, 32)) / sqrt(variances)


def _unshifted_softmax(s):
    powers = exp(dense(s, s.input(4, 32)) + 12)
    return dense(s, powers) / b.reduce(Op.ADD, powers, -1, keep=True)


def _long_softmax(s):
    return b.softmax(dense(s, s.input(1, 8), 70000) * 0.125, -1)


def _scalar_mask(s):
    hidden = s.fed(np.arange(32) >= np.array([[0], [5], [32]]))
    return dense(s, b.softmax(dense(s, s.input(3, 32)) + hidden.cast(DType.F32) * LOWEST, -1))


def _masked_values_into_a_product(s):
    masked = b.where(s.fed(np.arange(32) < 5), dense(s, s.input(3, 32)), -1e30)
    return dense(s, masked)


def _compared_mask(s):
    mask = b.constant(np.triu(np.full((32, 32), LOWEST, np.float32), 1))
    return b.where(mask.equals(LOWEST), 0, dense(s, s.input(32, 32)))


def _extreme_weights(s):
    return b.matmul(
        b.matmul(s.input(4, 32), s.weights(32, 32, scale=1e6)), s.weights(32, 8, scale=1e-9)
    )


def _extreme_scales(s):
    return dense(s, dense(s, dense(s, s.input(4, 32)) * 1e6) * 1e-15)


def _float_indices(s):
    steps = b.constant(np.linspace(0.1, 0.9, 32, dtype=np.float32))
    return (s.fed(np.arange(9000, 9032)).cast(DType.F32) * steps + 0.5).cast(DType.I64)


def _rotary_angles(s):
    rates = b.constant(np.geomspace(0.9, 1e-4, 32, dtype=np.float32)[None])
    positions = s.fed(np.arange(3000, 3004, dtype=np.float32)[:, None])
    return dense(s, s.input(4, 32)) * b.apply(Op.COS, b.matmul(positions, rates))


def _float64(s):
    return (s.input(40).cast(DType.F64) + 1e-7) * b.constant(s.rng.standard_normal(40))


DELICATE = [
    _large_norm, _norm_of_zeros, _weighted_variance, _small_variances, _unshifted_softmax,
    _long_softmax, _scalar_mask, _masked_values_into_a_product, _compared_mask, _extreme_weights,
    _extreme_scales, _float_indices, _rotary_angles, _float64,
]  # fmt: skip


@both_precisions
@pytest.mark.parametrize("build", DELICATE, ids=lambda build: build.__name__[1:])
def test_what_would_not_fit_stays_float32(build, precision):
    s = Sketch()
    narrowed(s.graph(build(s)), s.feeds, precision)


@both_precisions
def test_a_dense_mask_is_clamped_and_a_hidden_row_stays_finite(precision):
    s, mask = Sketch(), np.triu(np.full((32, 32), LOWEST, np.float32))
    mask[5, 0] = -np.inf
    graph = s.graph(b.softmax(dense(s, s.input(32, 32)) - 40 + b.constant(mask), -1))
    narrow = Narrower(precision)(graph)
    clamped = [n.value for n in nodes_of(narrow) if isinstance(n, Constant)][-1]
    assert clamped.dtype == TYPES[precision].numpy
    assert (clamped[0, 0], clamped[5, 0]) == (-TYPES[precision].largest_finite, -np.inf)
    y = evaluate(with_everything_stored(narrow), s.feeds)["y0"]
    np.testing.assert_allclose(y.sum(axis=1), 1, rtol=1e-5)
    assert not np.triu(y)[1:].any()


def test_the_model_s_own_rounding_is_kept():
    s = Sketch()
    h = dense(s, s.input(4, 32))
    graph = Narrower("f16")(s.graph(h.cast(DType.F16).widened() - h))
    assert evaluate(graph, s.feeds)["y0"].any()


@pytest.mark.parametrize("name", sorted(set(pitfalls.CASES) - {"offsets_past_int32"}))
def test_pitfall(name):
    model, feeds = pitfalls.CASES[name]()
    narrowed(import_graph(model, feeds), feeds)


@both_precisions
def test_gpt2_multiplies_and_stores_16_bits(precision):
    feeds = real_models.tiny_gpt2_feeds()
    graph = narrowed(import_graph(real_models.tiny_gpt2(), feeds), feeds, precision)
    assert [node.dtype for node in products(graph)] == [TYPES[precision]] * 13
    stored = [each.buffer for each in groups(graph) if each.buffer.role is Role.TEMPORARY]
    assert {buffer.dtype for buffer in stored if buffer.size >= 40 * 64} == {TYPES[precision]}


@both_precisions
def test_compile(precision, target):
    model, feeds = workloads.gemm_reshape_gelu(5, 16, dtype=np.float32)
    got = fw.compile(model, precision=precision, **target).run(feeds)
    want = oracle.expected(model, feeds)
    assert mismatch(got, want, precision) is None
    assert oracle.mismatch(got, want) is not None


@pytest.mark.parametrize("precision", ["f32", "float16", np.float16, ["f16"]])
def test_other_precisions_are_refused(precision):
    with pytest.raises(fw.FusewrightError, match='"f16" or "bf16"'):
        fw.compile(one_node("Relu", np.ones(2, "f4"))[0], "cpu", precision=precision)
