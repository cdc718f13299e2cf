"""QDQ runs on codes: the right answer to the last bit, and the plans that make it quick."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import expr as e
from fusewright.fusion.buffer import Role
from fusewright.fusion.sums import factors
from fusewright.graph.builder import matmul, placeholder, transpose
from fusewright.graph.nodes import Reduce, in_order, is_dot
from fusewright.graph.reference import evaluate
from fusewright.ops.quantized import dequantize, from_steps, unpack
from fusewright.target.chips import named_chip
from fusewright.tools.analysis.judging import Outcome, judge
from tests.models import qdq
from tests.models.qdq import QdqBuilder
from tests.support import onnx_runner, oracle
from tests.support.graph_runner import Sketch
from tests.support.one_plan import OnePlan

CHIPS = "sm_90", "gfx942", "x86-64-v3"
FP8 = ml_dtypes.float8_e4m3fn
KINDS = {
    "signed": {},
    "after_relu": {"zero": -128},
    "symmetric": {"zero": 0},
    "unsigned": {"codes": np.uint8, "zero": 128},
    "all_with_zeros": {"codes": np.uint8, "zero": 77, "weight_zero": 120},
}
WINDOWS = {
    "padded": {"pads": [1, 1, 1, 1]},
    "lopsided": {"pads": [0, 2, 3, 1], "strides": [2, 1]},
    "dilated": {"pads": [4, 4, 4, 4], "dilations": [4, 2]},
    "wider_than_the_image": {"shape": (1, 4, 2, 3), "kernel": (5, 7), "pads": [6, 3, 2, 3]},
    "grouped": {"pads": [1, 1, 1, 1], "group": 2},
    "depthwise": {"pads": [1, 1, 1, 1], "group": 32},
    "line": {"shape": (2, 8, 30), "kernel": (5,), "pads": [2, 2], "strides": [3]},
    "volume": {"shape": (1, 4, 3, 4, 5), "kernel": (3, 3, 3), "pads": [1] * 6},
}


def assert_equal(got, want):
    assert got.keys() == want.keys()
    for name, value in want.items():
        assert len(np.unique(value)) > 8
        np.testing.assert_array_equal(got[name], value)


def assert_passes_keep(model, feeds):
    """The passes alone, for each kind of chip, by the reference."""
    graph, want = onnx_runner.import_graph(model, feeds), oracle.expected(model, feeds)
    for chip in CHIPS:
        assert_equal(evaluate(passes.prepared(graph, named_chip(chip)), feeds), want)


def groups(model, feeds, chip="sm_90"):
    return passes.fused(onnx_runner.import_graph(model, feeds), named_chip(chip)).groups


def types_of_sums(graph):
    return {x.dtype for x in in_order(graph.roots) if isinstance(x, Reduce) and is_dot(x)}


def nodes(found):
    return [node for group in found for node in e.walk(group.algorithm.nest.value)]


def products(found):
    """The types under the two factors of each product."""
    folds = (x for x in nodes(found) if isinstance(x, e.Fold) and x.op is Op.ADD)
    sums = ([each for each in factors(x.body) if x.axis in each.free] for x in folds)
    return [
        tuple((x if x.dtype.bits == 8 else x.children[0]).dtype for x in pair)
        for pair in sums
        if len(pair) == 2
    ]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("kind", ["signed", "all_with_zeros"])
def test_zero_points_leave_a_convolution_whatever_its_padding(kind, window):
    assert_passes_keep(*qdq.convolution(QdqBuilder(**KINDS[kind]), **WINDOWS[window]))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_codes_keeps_its_meaning(kind):
    assert_passes_keep(*qdq.network(QdqBuilder(**KINDS[kind]), channels=16, side=4))
    assert_passes_keep(*qdq.scores_and_values(QdqBuilder(**KINDS[kind]), 8))


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_pad_of_its_own_and_a_transposed_convolution(mode):
    b = QdqBuilder()
    x = b.op("Pad", b.rounded(b.input("x", 1, 8, 6, 6)), [0, 0, 1, 2] * 2, mode=mode)
    x = b.rounded(b.conv(x, 8, 8, 3, 3, pads=[1] * 4))
    y = b.op("ConvTranspose", x, b.coded(8, 6, 4, 4, axis=1), strides=[2, 2], pads=[1] * 4)
    assert_passes_keep(*b.done(y))


BETWEEN = {
    "pool": lambda b, x: b.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "relu": lambda b, x: b.op("Relu", x),
    "reflection": lambda b, x: b.op("Pad", x, [0, 0, 1, 2] * 2, mode="reflect"),
    "join": lambda b, x: b.op("Concat", x, b.rounded(b.op("Neg", x)), axis=2),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_values_that_are_still_codes_need_no_second_quantising(between):
    b = QdqBuilder()
    x = BETWEEN[between](b, b.rounded(b.input("x", 1, 8, 6, 6)))
    built = b.done(b.conv(x, 8, 8, 3, 3, pads=[1] * 4))
    assert_passes_keep(*built)
    graph = passes.prepared(onnx_runner.import_graph(*built), named_chip("sm_90"))
    assert types_of_sums(graph) == {DType.I32}


def test_codes_of_two_scales_are_not_joined():
    b = QdqBuilder()
    x = b.op("Concat", b.rounded(b.input("x", 8, 16)), b.rounded("x", 0.25), axis=1)
    assert_passes_keep(*b.done(b.linear(x, 32, 8)))


def test_a_sum_over_two_axes_takes_codes():
    b = QdqBuilder(weight_zero=100)
    x, weights = b.rounded(b.input("x", 2, 5, 4, 8)), b.coded(4, 8, 16, axis=2)
    built = b.done(b.op("Einsum", x, weights, equation="bshd,hdo->bso"))
    assert_passes_keep(*built)
    assert products(groups(*built)) == [(DType.I8, DType.U8)]


@pytest.mark.parametrize("other", [1.0, "kept"])
def test_a_mask_cancels_before_it_meets_a_sum(other):
    b = QdqBuilder()
    b.feeds["mask"] = (b.normal(8, 16) > -1).astype(np.float32)
    b.feeds["kept"] = np.ones((8, 16), np.float32)
    mask = b.op("Mul", b.op("Sub", other, "mask"), -1e9)
    y = b.linear(b.rounded(b.input("x", 8, 32)), 32, 16)
    assert_passes_keep(*b.done(b.rounded(b.op("Add", mask, y))))


def test_a_scale_along_the_sum_stays_inside():
    b = QdqBuilder()
    assert_passes_keep(*b.done(b.op("MatMul", b.rounded(b.input("x", 4, 32)), b.coded(32, 8))))


def test_a_sum_that_an_int32_could_not_hold_is_not_made_in_one():
    b, depth = QdqBuilder(np.uint8, zero=0), 70_000
    b.feeds["x"] = np.full((2, depth), 255, np.float32)
    weights = b.op("DequantizeLinear", np.full((depth, 2), -128, np.int8), 1.0)
    model, feeds = b.done(b.op("MatMul", b.rounded("x", 1.0), weights))
    (y,) = fw.compile(model, "cpu").run(feeds).values()
    np.testing.assert_allclose(y, -128.0 * 255 * depth, rtol=1e-5)


@pytest.mark.parametrize("build", [qdq.network, qdq.scores_and_values])
def test_kernels_give_the_same_bits(build, target):
    model, feeds = build(QdqBuilder())
    assert_equal(fw.compile(model, **target).run(feeds), oracle.expected(model, feeds))


def test_signed_matrix_instructions_take_unsigned_codes():
    model, feeds = qdq.convolution(QdqBuilder(**KINDS["all_with_zeros"]), pads=[1] * 4)
    assert set(products(groups(model, feeds, "gfx942"))) == {(DType.I8, DType.I8)}
    got = fw.compile(model, "gfx942", simulate=True).run(feeds)
    assert_equal(got, oracle.expected(model, feeds))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("zero", ["dynamic", np.int8, np.uint8])
def test_codes_that_turn_over_take_their_zero_points_along(zero, chip):
    b = QdqBuilder()
    x = b.input("x", 8, 32)
    if zero == "dynamic":
        b.feeds[x] = b.feeds[x].clip(-1, 1 - 2**-7)  # whose scale is a power of two
        x = b.op("DequantizeLinear", *b.op_with_outputs("DynamicQuantizeLinear", 3, x))
    else:
        by_row = np.full(8, 2**-5, np.float32), b.octets(8).view(zero)
        x = b.op("DequantizeLinear", b.op("QuantizeLinear", x, *by_row, axis=0), *by_row, axis=0)
    model, feeds = b.done(b.linear(x, 32, 16))
    graph = passes.prepared(onnx_runner.import_graph(model, feeds), named_chip(chip))
    assert types_of_sums(graph) == {DType.I32}
    assert_equal(evaluate(graph, feeds), oracle.expected(model, feeds))


def test_one_plan_serves_images_of_any_size():
    b = QdqBuilder()
    y = b.rounded(b.conv(b.rounded("x"), 8, 16, 3, 5, pads=[1, 2, 1, 2], strides=[2, 1]))
    model = b.model([y], x=["n", 8, "h", "w"])
    plan = OnePlan(model, {"n": 2, "h": 12, "w": 14})
    for n, h, w in ((2, 12, 14), (3, 9, 17)):
        feeds = {"x": b.normal(n, 8, h, w)}
        assert_equal(plan.run(feeds, {"n": n, "h": h, "w": w}), oracle.expected(model, feeds))


@pytest.mark.parametrize("chip", CHIPS)
def test_products_take_bytes_and_only_bytes_lie_between_them(chip):
    found = groups(*qdq.network(QdqBuilder(), batch=16, channels=64, side=32), chip)
    assert len(products(found)) >= 6
    assert all(dtype.bits == 8 and dtype.is_integer for pair in products(found) for dtype in pair)
    stored = [x.buffer for x in found if x.buffer.role is Role.TEMPORARY]
    assert {each.dtype.bits for each in stored if each.size > 16 * 64} == {8}


def test_fp8_products_take_their_codes():
    model, feeds = qdq.network(QdqBuilder(FP8, zero=0), channels=16, side=4)
    assert set(products(groups(model, feeds))) == {(DType.F8E4M3, DType.F8E4M3)}
    assert_equal(fw.compile(model, "cpu").run(feeds), oracle.expected(model, feeds))


def test_a_padded_fp8_convolution_is_halved_into_fnuz():
    model, feeds = qdq.network(QdqBuilder(FP8, zero=0), channels=16, side=4)
    assert set(products(groups(model, feeds, "gfx942"))) == {(DType.F8E4M3FNUZ,) * 2}
    assert_passes_keep(model, feeds)


def test_requantising_divides_nothing_and_padding_stays_zero():
    model, feeds = qdq.convolution(QdqBuilder(), (16, 64, 32, 32), filters=64, pads=[1] * 4)
    found = [x for x in nodes(groups(model, feeds)[-1:]) if isinstance(x, e.Apply)]
    assert Op.DIV not in {each.op for each in found}
    fills = {
        x.number
        for each in found
        if each.op is Op.SELECT
        for x in each.operands[1:]
        if isinstance(x, e.Const)
    }
    assert fills == {0}


def test_codes_after_a_relu_become_unsigned_and_need_no_correction():
    model, feeds = qdq.convolution(QdqBuilder(zero=-128), pads=[1] * 4)
    found = groups(model, feeds)
    assert products(found) == [(DType.U8, DType.I8)]
    assert not e.lookups(*(each.algorithm.nest.value for each in found))


def test_a_pool_between_like_codes_converts_nothing():
    found = groups(*qdq.network(QdqBuilder(), batch=16, channels=64, side=32))
    (pool,) = (x for x in nodes(found) if isinstance(x, e.Fold) and x.op is Op.MAX)
    assert not any(each.dtype.is_float for each in e.walk(pool))


def test_codes_that_stay_in_a_kernel_stay_floats():
    b = QdqBuilder()
    y = b.rounded(b.linear(b.rounded(b.input("x", 512, 256)), 256, 256))
    found = nodes(groups(*b.done(b.op("Tanh", y)))[-1:])
    assert not [x for x in found if isinstance(x, e.Apply) and x.dtype.bits == 8]


def test_layers_with_other_scales_share_their_kernels():
    def kernels(layers):
        b = QdqBuilder()
        x = b.rounded(b.input("x", 512, 128))
        for n in range(layers):
            y = b.rounded(b.linear(x, 128, 128), 0.03 + n / 100, zero=n + 1)
            x = b.rounded(b.op("Add", x, b.op("Tanh", y)), 0.05 + n / 100, zero=-n - 1)
        return len({each.algorithm.nest for each in groups(*b.done(x), "x86-64-v3")})

    assert kernels(6) == kernels(3)


@pytest.mark.parametrize("layer", ["Conv", "LayerNormalization"])
def test_a_dynamic_range_is_read_in_the_order_of_memory(layer):
    b = QdqBuilder()
    x, codes = b.input("x", 2, 16, 24, 24), b.octets(16, 16, 3, 3).view(np.int8)
    x = b.op(layer, x, b.normal(16, 16, 3, 3) if layer == "Conv" else b.normal(24))
    x = b.op("Transpose", x, perm=[0, 1, 3, 2])
    x, _, zero = b.op_with_outputs("DynamicQuantizeLinear", 3, x)
    model, feeds = b.done(b.op("ConvInteger", x, codes, zero, pads=[1] * 4))
    found = nodes(groups(model, feeds, "x86-64-v3"))
    extremes = [x for x in found if isinstance(x, e.Fold) and x.op in (Op.MAX, Op.MIN)]
    assert extremes and all(each.body.offset is each.axis.index for each in extremes)
    ((got,), (want,)) = (
        fw.compile(model, "cpu").run(feeds).values(),
        oracle.expected(model, feeds).values(),
    )
    assert (
        np.mean(got == want) > 0.9 and np.abs(got - want).max() <= 2 * 128
    )  # a code may round the other way


def test_of_two_products_that_are_added_the_quantised_one_is_stored():
    b = QdqBuilder()
    x = b.rounded(b.input("x", 8, 128, 32, 32))
    y = b.conv(b.rounded(b.conv(x, 128, 64, 1, 1)), 64, 256, 1, 1)
    y = b.op("Add", y, b.rounded(b.conv(x, 128, 256, 1, 1)))
    assert {each.buffer.dtype.bits for each in groups(*b.done(b.rounded(y)))[:-1]} == {8}


def test_a_16_bit_result_is_rounded_once():
    b = QdqBuilder(FP8, zero=0, dtype=np.float16)
    x = b.input("x", 64, 64)
    found = nodes(groups(*b.done(b.op("Add", b.linear(b.rounded(x), 64, 64), x)))[-1:])
    rounded = [
        x for x in found if isinstance(x, e.Apply) and (x.op, x.dtype) == (Op.CAST, DType.F16)
    ]
    assert [each for each in rounded if each.operands[0].dtype is DType.F32] == found[-1:]


def test_verify_blames_no_kernel_for_a_code_on_a_step():
    x = placeholder("x", DType.I32, [4])
    codes = from_steps(x.cast(DType.F32) * 0.1, None, DType.I8).node
    known = {x.node: np.int32([5, 15, 27, 31])}
    assert judge(codes, np.int8([0, 1, 3, 3]), known, None)[0] is Outcome.SENSITIVE
    assert judge(codes, np.int8([0, 1, 2, 3]), known, None)[0] is Outcome.WRONG


def test_a_convolution_of_few_filters_is_no_part_of_a_concatenation():
    b = QdqBuilder()
    x = b.input("x", 1, 16, 80, 80)
    y = b.op("Concat", x, x, b.conv(b.rounded(x), 16, 16, 3, 3, pads=[1] * 4), axis=1)
    nests = [each.algorithm.nest for each in groups(*b.done(y), "x86-64-v3")]
    assert [nest.size for nest in nests if nest.loops] == [16 * 80 * 80]


def test_packed_weights_that_arrive_at_run_time_stay_packed():
    s = Sketch(DType.F16)
    codes = unpack(s.unfed(4096, 2048, dtype=DType.U8), 4, signed=True)
    weights = transpose(dequantize(codes, s.unfed(4096, 1)), (1, 0))
    assert (
        len(passes.fused(s.graph(matmul(s.unfed(1, 4096), weights)), named_chip("sm_90")).groups)
        == 1
    )


def test_nor_does_it_keep_the_sum_that_its_weights_zero_point_needs():
    built = qdq.convolution(
        QdqBuilder(**KINDS["all_with_zeros"]), (3, 64, 11, 41), filters=64, group=4
    )
    assert [len(each.algorithm.nest.loops) for each in groups(*built, "x86-64-v3")][-1] == 1
