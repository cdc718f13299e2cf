"""Products whose activations are quantised too, with scales that may vary along the sum."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion import matmul, product_inputs
from fusewright.fusion.groups import Group
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import codes, grouping, packed, quantized
from fusewright.schedule.gpu import products
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.models.quantized_layers import (
    FP8,
    FP8_BLOCKS,
    INT8,
    MXFP4,
    MXFP8,
    Scheme,
    dense,
    experts,
)
from tests.support.amd_code import resources
from tests.support.graph_runner import (
    SM_90,
    Sketch,
    check,
    check_config,
    configs,
    groups,
    statements,
)
from tests.support.onnx_runner import import_graph
from tests.support.ptxas import assemble

INT4, STATIC_FP8 = Scheme(DType.I4, 32), Scheme(DType.F8E4M3, static=True)
OFFSET = Scheme(DType.U8, zeros=True, static=True)
INTEGERS, FLOATS, SCALED = r"s32\.[su]8|i32_\w+_iu?8", r"f32\.e4m3\.e4m3|fp8_fp8", r"_scale"
CHIPS = ["sm_89", "sm_90", "sm_120", "gfx942", "gfx950", "gfx1201", "gfx1250"]
# The weights, the activations, and the instruction of a chip that has no scaled one.
CASES = {
    "W4A8": (INT4, INT8, INTEGERS),
    "zero points": (Scheme(DType.U4, 64, zeros=True), OFFSET, INTEGERS),
    "int4 x fp8": (Scheme(DType.I4, 128), FP8, FLOATS),
    "uint4 x fp8": (Scheme(DType.U4, 32, zeros=True), STATIC_FP8, FLOATS),
    "fp8 blocks": (FP8_BLOCKS, FP8_BLOCKS, FLOATS),
    "int8 blocks": (Scheme(DType.I8, 32), Scheme(DType.I8, 64), INTEGERS),
    "MXFP4 x MXFP8": (MXFP4, MXFP8, FLOATS),
    "MXFP4 x MXFP4": (MXFP4, MXFP4, FLOATS),
    "MXFP4 x fp8": (MXFP4, FP8, FLOATS),
    "MXFP8": (MXFP8, MXFP8, FLOATS),
    "MXFP4 x int8": (MXFP4, INT8, INTEGERS),
}


@pytest.fixture
def small_layers_count(monkeypatch):
    monkeypatch.setattr(grouping, "_FEWEST_STREAMED_BYTES", 0)
    monkeypatch.setattr(product_inputs, "LARGE", 1)
    for module in (matmul, products):
        monkeypatch.setattr(module, "LARGE_MATRIX", 1 << 14)


def small(name):
    return replace(named_chip(name), processors=2)


def instructions(plan):
    kinds = ir.Mma, ir.WgmmaBatch, ir.ScaledMma
    return {x.atom.name for each in plan.launches for x in statements(each.kernel.body, kinds)}


def assert_uses(plan, pattern):
    names = instructions(plan)
    assert names and all(re.search(pattern, each) for each in names), names


def wanted(case, chip):
    weights, _, plain = CASES[case]
    is_scaled = weights.powers and plain is FLOATS and named_chip(chip).scaled_atoms
    return SCALED if is_scaled else plain


def checked(case, target):
    model, feeds = case
    check(import_graph(model, feeds), feeds, target)


def each_case_on_some_chips():
    for (n, case), (m, chip) in ((x, y) for x in enumerate(CASES) for y in enumerate(CHIPS)):
        is_quick = case in ("W4A8", "MXFP4 x MXFP8") or (n + m) % 5 == 0
        yield pytest.param(case, chip, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "chip"), [*each_case_on_some_chips()])
def test_a_dense_product_takes_narrow_instructions(case, chip, plans):
    checked(dense(*CASES[case][:2], 20, 72, 320, np.float32), small(chip))
    assert_uses(plans[0], wanted(case, chip))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 300])
@pytest.mark.parametrize("case", CASES)
def test_dense_products_on_a_gpu(case, tokens):
    checked(dense(*CASES[case][:2], tokens, 1000, 1344, np.float32, np.float16), {"target": "cuda"})


@pytest.mark.parametrize(
    ("case", "chip"),
    [("W4A8", "sm_90"), ("MXFP4 x MXFP8", "gfx950"), ("fp8 blocks", "gfx942")]
    + [
        pytest.param(x, y, marks=pytest.mark.slow)
        for x in ("zero points", "MXFP4 x MXFP4")
        for y in CHIPS
    ],
)
@pytest.mark.usefixtures("small_layers_count")
def test_experts_are_grouped_and_only_their_codes_are_multiplied(case, chip, plans):
    checked(experts(*CASES[case][:2], 24, 4, 2, 128, 128, np.float32), small(chip))
    assert_uses(plans[0], wanted(case, chip))
    assert sum("TiledMatmul" in each.config for each in plans[0].launches) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("case", ["W4A8", "zero points", "MXFP4 x int8"])
def test_experts_on_a_gpu(case, tokens):
    layer = experts(*CASES[case][:2], tokens, 8, 2, 1024, 512, np.float32, np.float16)
    checked(layer, {"target": "cuda"})


@pytest.mark.parametrize("activations", [INT8, OFFSET, MXFP8, MXFP4])
def test_an_expert_layer_stores_codes_and_one_activation(activations):
    graph = import_graph(*experts(MXFP4, activations, 512, 8, 2, 512, 512))
    tiled = [each for each in groups(graph) if isinstance(each, Group) and each.algorithm.matmul]
    assert [len(each.algorithm.matmul.dots) for each in tiled] == [2, 1]
    for each in tiled:
        assert (
            max((x for x in each.operands if not x.is_constant), key=lambda x: x.size).dtype.bits
            == 8
        )


@pytest.mark.usefixtures("small_layers_count")
def test_blocks_may_be_spelled_as_rows_of_their_own(plans):
    """As PyTorch code has it, with the experts' weights as inputs."""
    s = Sketch()

    def rounded(x):
        blocks = b.reshape(x, (x.size // 64, 64))
        scales = b.reduce(Op.MAX, abs(blocks), 1, keep=True) / 440 + 1e-6
        return b.reshape((blocks / scales).cast(DType.F8E4M3).widened() * scales, x.shape)

    def project(x, chosen):
        weights = s.fed(s.normal(4, 128, 128).astype(DType.F8E4M3.numpy))
        matrices = b.gather(weights, chosen).widened() * 0.1
        return b.squeeze(b.matmul(matrices, b.unsqueeze(rounded(x), -1)), -1)

    chosen = b.top_k(s.input(24, 4), 2)[1]
    hidden = b.maximum(project(s.input(24, 1, 128), chosen), 0)
    s.check(small("sm_90"), b.reduce(Op.ADD, project(hidden, chosen), 1))
    assert_uses(plans[0], FLOATS)
    assert sum("TiledMatmul" in each.config for each in plans[0].launches) == 2


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
@pytest.mark.parametrize("case", ["zero points", "MXFP4 x MXFP8", "fp8 blocks"])
def test_a_few_tokens_take_the_matvec(case, chip, plans):
    checked(dense(*CASES[case][:2], 2, 72, 320, np.float32), small(chip))
    assert plans[0].launches[-1].config.startswith("Matvec")


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.usefixtures("small_layers_count")
def test_sums_of_plain_codes_stay_exact(tokens, target):
    s = Sketch()
    x = s.fed(s.rng.integers(200, 256, (tokens, 2048), np.uint8)).cast(DType.I32)
    nibbles = quantized.unpack(
        b.constant(s.rng.integers(0, 256, (80, 1024), np.uint8)), 4, signed=True
    )
    octets = b.constant(s.rng.integers(100, 128, (80, 2048), np.int8))
    for weights in (nibbles, octets):
        result = b.matmul(x, b.transpose(weights.cast(DType.I32), (1, 0)))
        s.check(target, result)
        (launch,) = passes.plan(s.graph(result), SM_90).launches
        assert ("Matvec" if tokens == 1 else "is_persistent=True") in launch.config


@pytest.mark.parametrize(
    ("tokens", "rows", "widths"), [(80, 256, {80}), (112, 256, {48, 64}), (208, 128, {16, 64})]
)
def test_partial_sums_fit_beside_the_totals(tokens, rows, widths):
    s = Sketch()
    fields = quantized.unpack(b.constant(s.rng.integers(0, 256, (rows, 128), np.uint8)), 4)
    weights = quantized.dequantize_blocks(fields, s.weights(rows, 2), 8, 128)
    x = s.fed(s.rng.integers(-128, 128, (tokens, 256), np.int8)).cast(s.dtype)
    graph = s.graph(b.matmul(x, b.transpose(weights, (1, 0))))

    def pick(options):
        return next(
            x for x in options if (x.shape.rows, x.shape.columns, x.threads) == (rows, tokens, 256)
        )

    kernel, _ = check_config(graph, s.feeds, SM_90, pick)
    batches = statements(kernel.body, ir.WgmmaBatch)
    assert {2 * x.products[0].accumulator.type.width for x in batches} == widths
    assert max(x.pending for x in statements(kernel.body, ir.AwaitWgmma)) == (tokens == 80)


@pytest.mark.usefixtures("small_layers_count")
def test_integer_factors_and_wrapping_sums_are_no_scales():
    s = Sketch()
    x, factors = (s.fed(s.rng.integers(-99, 99, (24, n), np.int8)) for n in (256, 8))
    fields = b.constant(s.rng.integers(0, 256, (72, 128), np.uint8))
    weights = b.transpose(quantized.unpack(fields, 4, signed=True), (1, 0))
    scaled = x.cast(DType.I32) * b.repeat(factors.cast(DType.I32) * 1001, 1, 32, 256)
    s.check(small("sm_90"), b.matmul(scaled, weights.cast(DType.I32)))
    s.check(small("sm_90"), b.matmul(x, weights))


@pytest.mark.parametrize("chip", ["sm_90", "gfx950"])
def test_codes_and_scales_may_all_arrive_at_run_time(chip, plans):
    """As PyTorch has them: scaled in float32, and rounded to the model's type."""
    s = Sketch(DType.BF16)
    x, w = (s.fed(s.normal(n, 256).astype(DType.F8E4M3.numpy)) for n in (24, 136))
    down, across = (s.fed(s.rng.uniform(1, 2, (n, 2)).astype(np.float32)) for n in (24, 2))
    x = quantized.dequantize_blocks(x, down, None, 128).cast(s.dtype)
    w = quantized.dequantize_blocks(w, b.repeat(across, 0, 128, 136), None, 128).cast(s.dtype)
    s.check(small(chip), b.matmul(x, b.transpose(w, (1, 0))))
    assert_uses(plans[0], FLOATS)


def test_a_power_of_two_that_is_decoded_once_is_stored_as_its_byte(plans):
    s = Sketch()
    pairs = b.constant(s.rng.integers(0, 256, (72, 128), np.uint8))
    powers = b.constant(s.rng.integers(120, 126, (72, 8), np.uint8))
    weights, _ = packed.MXFP4.decode([pairs, powers], 256, s.dtype)
    x = codes.rounded_to_mxfp8(s.input(20, 256))
    s.check(small("gfx950"), b.matmul(x, b.transpose(weights, (1, 0))))
    assert_uses(plans[0], SCALED)


@pytest.mark.parametrize("chip", ["sm_80", "gfx1100"])
def test_without_fp8_a_float32_model_multiplies_its_codes_in_float16(chip, plans):
    checked(dense(FP8_BLOCKS, FP8_BLOCKS, 20, 72, 256, np.float32), small(chip))
    assert_uses(plans[0], "f16")


@pytest.mark.parametrize("case", ["zero points", "MXFP4 x MXFP8"])
def test_the_cpu_is_right(case):
    checked(dense(*CASES[case][:2], 20, 40, 128, np.float32), {"target": "cpu"})


def test_activations_that_the_model_leaves_alone_stay_in_16_bits():
    assert_uses(passes.plan(import_graph(*dense(INT4, None, 64, 1024, 1024)), SM_90), r"f16\.f16")


@pytest.mark.parametrize(("tokens", "kind"), [(1, "Matvec"), (9, "producers=1")])
@pytest.mark.usefixtures("small_layers_count")
def test_e2m1_weights_of_a_float16_model_stay_packed(tokens, kind, plans):
    checked(dense(MXFP4, None, tokens, 72, 256), small("sm_90"))
    assert kind in plans[0].launches[0].config and len(plans[0].setup) == 2


def test_fnuz_halves_keep_every_code():
    s, every = Sketch(), np.arange(256, dtype=np.uint8).view(DType.F8E4M3.numpy)
    x = s.fed(np.eye(32, dtype=np.float32)).cast(DType.F8E4M3).widened()
    weights = b.transpose(b.constant(np.repeat(every[:, None], 32, 1)), (1, 0))
    result = b.matmul(x, weights.widened())
    s.check(small("gfx942"), result)
    assert_uses(passes.plan(s.graph(result), small("gfx942")), FLOATS)


@pytest.mark.parametrize("case", ["W4A8", "fp8 blocks"])
def test_any_number_of_tokens_reads_one_layout(case):
    found = set()
    for tokens in (1, 300):
        plan = passes.plan(import_graph(*dense(*CASES[case][:2], tokens, 1024, 1024)), SM_90)
        found.add(frozenset(x.binary for x in generate([x.kernel for x in plan.setup], SM_90)))
    assert [len(each) for each in found] == [2]  # of codes, and of scales


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("case", ["W4A8", "fp8 blocks", "MXFP4 x MXFP8"])
def test_large_experts_do_not_spill(case, chip):
    graph, chip = import_graph(*experts(*CASES[case][:2], 1024, 8, 4, 2048, 1024)), named_chip(chip)
    kernels = [x.kernel for x in passes.plan(graph, chip).launches if "TiledMatmul" in x.config]
    for code in generate(kernels, chip):
        is_amd = chip.name.startswith("gfx")
        assert (
            resources(code.binary) if is_amd else assemble(code.assembly, chip.name)
        ).spills == 0


def test_a_zero_point_of_gathered_nibbles_costs_no_sum_of_the_activations():
    s = Sketch()
    fields = b.constant(s.rng.integers(0, 256, (4, 40, 128), np.uint8))
    nibbles = quantized.unpack(b.gather(fields, s.fed(np.int64(2))), 4)
    x = s.fed(s.rng.integers(-128, 128, (256, 1), np.int8)).cast(s.dtype)
    result = b.matmul(quantized.dequantize(nibbles, s.weights(40, 1), 8), x)
    s.check(small("sm_90"), result)
    (config,) = configs(s.graph(result))
    assert [each.bits for each in config.packing.terms] == [4]
    assert len(groups(s.graph(result))[0].nest.loops) == 1


def test_one_token_s_experts_fold_into_one_sum_and_find_no_scale_again():
    graph = import_graph(*experts(Scheme(DType.I4), INT8, 1, 5, 4, 2048, 1024))
    sums = [[x.op for x in each.nest.loops if x.axis.size > 16] for each in groups(graph)]
    assert sums == [[Op.MAX], [Op.ADD, Op.ADD], [Op.MAX], [Op.ADD]]
