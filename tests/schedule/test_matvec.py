"""Dots of a few rows with matrices, on matrix instructions."""

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import activations as f
from fusewright.ops.quantized import dequantize_blocks, e2m1, unpack
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matvec import kernel
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.target.chips import named_chip
from tests.support import ptxas
from tests.support.graph_runner import (
    SM_80,
    SM_90,
    SMALL_GPU,
    Sketch,
    check,
    configs,
    executable,
    only_launch,
    statements,
)

# Bits, group, and whether there are zero points.
FORMATS = [
    *((16, None, False), (8, None, False), (8, 32, True), (4, 32, False), (4, 32, True)),
    *((4, 64, False), (4, 128, True), (4, 256, False), (4, None, True), (2, 64, False)),
    (2, 32, True),
]
# Tokens, rows and columns.
SIZES = [(1, 64, 512), (2, 9, 1056), (3, 40, 100), (16, 24, 288), (5, 17, 2880), (1, 200, 33)]
EVERY_FORMAT = pytest.mark.parametrize("form", FORMATS, ids=str)
EVERY_TYPE = pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)


def matrices(s, form, *shape, fed=False):
    (bits, group, zero_points), held = form, s.fed if fed else b.constant
    *outer, columns = shape
    if bits == 16:
        return held(s.normal(*shape, scale=columns**-0.5))

    def fields(count):
        packed = s.rng.integers(0, 256, (*outer, -(-count * bits // 8)), np.uint8)
        return unpack(held(packed), bits, count)

    group = group or columns
    groups = -(-columns // group)
    scales = held(s.normal(*outer, groups, scale=columns**-0.5 / 2**bits))
    zeros = fields(groups) if zero_points else 1 << bits - 1
    return dequantize_blocks(fields(columns), scales, zeros, group)


def projection(s, form, tokens, rows, columns, fed=False):
    x = s.input(tokens, columns)
    return b.matmul(x, b.transpose(matrices(s, form, rows, columns, fed=fed), [1, 0]))


def mxfp4(s, *shape):
    *outer, columns = shape
    codes = unpack(b.constant(s.rng.integers(0, 256, (*outer, columns // 2), np.uint8)), 4)
    powers = b.constant(s.rng.integers(118, 124, (*outer, columns // 32), np.uint8))
    scales = (powers.cast(DType.U32) * (1 << 23)).bitcast(DType.F32).cast(s.dtype)
    return e2m1(codes, s.dtype) * b.repeat(scales, -1, 32, columns)


@EVERY_TYPE
@pytest.mark.parametrize("columns", [96, 2880])
def test_four_bit_floats(columns, dtype, target):
    s = Sketch(dtype)
    y = b.matmul(s.input(1, columns), b.transpose(mxfp4(s, 40, columns), [1, 0]))
    assert is_matvec(s, y) and is_matvec(s, y, SM_80)
    s.check(target, y)


@pytest.mark.parametrize("chip", [SM_80, named_chip("gfx942")], ids=lambda chip: chip.name)
def test_four_bit_floats_repacked(chip):
    s = Sketch(DType.BF16)
    s.check(chip, b.matmul(s.input(1, 352), b.transpose(mxfp4(s, 40, 352), [1, 0])))


@pytest.mark.each_once
@pytest.mark.parametrize("form", ["mxfp4", *FORMATS[:1], *FORMATS[2:5]], ids=str)
def test_weights_that_another_kernel_reads_are_read_where_they_lie(form, target):
    s = Sketch(DType.F16)
    rows = mxfp4(s, 44, 1056) if form == "mxfp4" else matrices(s, form, 44, 1056)
    few, many = (b.matmul(s.input(n, 1056), b.transpose(rows, [1, 0])) for n in (1, 40))
    s.check(target, few, many)
    compiled = check(s.graph(few, many), s.feeds, SM_90)
    assert sum(each.arguments[-1].bytes for each in compiled.plan.setup) < rows.size // 4
    assert compiled.loaded.reports[0].bank_conflicts == {}


def test_a_rotary_pair_is_made_from_two_sums_in_the_epilogue(target):
    s = Sketch(DType.F16)
    heads = b.reshape(b.matmul(s.input(1, 256), s.weights(256, 192)), [3, 2, 32])
    low, high = (b.slice_axis(heads, 1, n, n + 1) for n in (0, 1))
    cos, sin = s.input(32), s.input(32)
    y = b.concat([low * cos - high * sin, high * cos + low * sin], 1)
    (config,) = configs(s.graph(y))
    assert len(config.contraction.terms) == 2 and config.packing.tiles == 96 // 8
    s.check(target, y)


def is_matvec(s, y, chip=SM_90):
    return [type(config) for config in configs(s.graph(y), chip)] == [Matvec]


@EVERY_TYPE
@EVERY_FORMAT
def test_few_rows_are_a_matvec(form, dtype):
    for tokens in (1, 2, 7, 16):
        s = Sketch(dtype)
        assert is_matvec(s, projection(s, form, tokens, 256, 1024)), tokens


@pytest.mark.each_once
@pytest.mark.parametrize("number", range(len(FORMATS)), ids=list(map(str, FORMATS)))
def test_right(number, target):
    for turn, dtype in enumerate([DType.F16, DType.BF16]):
        s, size = Sketch(dtype), SIZES[(number + 3 * turn) % len(SIZES)]
        y = f.relu(projection(s, FORMATS[number], *size) + s.weights(size[1], scale=0.1))
        assert is_matvec(s, y)
        s.check(target, y)


@pytest.mark.parametrize("chip", [SM_80, SMALL_GPU], ids=["sm_80", "2-processors"])
@pytest.mark.parametrize("size", [(1, 300, 256), (2, 17, 9000), (9, 8, 1056)], ids=str)
def test_right_with_other_shares(chip, size):
    s = Sketch(DType.F16)
    y = projection(s, (4, 32, True), *size)
    assert is_matvec(s, y, chip)
    s.check(chip, y)


@pytest.mark.parametrize("size", [(1, 104, 2048), (1, 24, 12288)], ids=str)
def test_the_first_blocks_ask_for_their_weights_in_turns(size, monkeypatch):
    def waits_before_the_launch_before(chip):
        body = only_launch(s.graph(y), chip).kernel.body
        kinds = [type(each) for each in ir.walk(body)]
        return ir.AwaitMbarrier in kinds[: kinds.index(ir.GridDependencyWait)]

    s = Sketch(DType.BF16)
    y = projection(s, (4, 128, True), *size)
    assert not waits_before_the_launch_before(SMALL_GPU)
    monkeypatch.setattr(kernel, "_ROUND_BYTES", 1 << 12)
    assert waits_before_the_launch_before(SMALL_GPU)
    s.check(SMALL_GPU, y)


def test_codes_that_fill_the_chip_once_get_two_tiles_a_block():
    for rows, tiles in (16, 1), (56, 2), (96, 1):
        s = Sketch(DType.BF16)
        y = projection(s, (4, 128, True), 1, rows, 4096)
        assert configs(s.graph(y), SMALL_GPU)[0].shares.tiles == tiles
        s.check(SMALL_GPU, y)


def test_siblings_with_chosen_matrices_and_a_mixture(target):
    s = Sketch(DType.F16)
    chosen, x = s.fed(s.rng.integers(-5, 5, (2, 3))), s.input(2, 1, 96, 1)
    gate, up = (
        b.matmul(b.gather(matrices(s, form, 5, 72, 96), chosen), x) for form in FORMATS[3:5]
    )
    down = b.matmul(b.gather(matrices(s, FORMATS[0], 5, 20, 72), chosen), f.swish(gate) * up)
    y = b.reduce(Op.ADD, down * s.input(2, 3, 1, 1), 1)
    assert [type(config) for config in configs(s.graph(y))] == [Matvec] * 2
    s.check(target, y)


@EVERY_FORMAT
def test_staged_weights_are_read_without_bank_conflicts(form):
    s = Sketch(DType.F16)
    compiled = s.check(SM_90, projection(s, form, 1, 16, 2048))
    (launch,), (report,) = compiled.plan.launches, compiled.loaded.reports
    copies = statements(launch.kernel.body, ir.BulkCopy)
    assert copies and report.bank_conflicts == {}


@EVERY_TYPE
@pytest.mark.parametrize("form", [FORMATS[0], FORMATS[4]], ids=str)
def test_the_ptx_has_bulk_copies_and_matrix_instructions(form, dtype):
    s = Sketch(dtype)
    graph = s.graph(projection(s, form, 1, 256, 2880))
    compiled = executable(graph, {"target": "sm_90"}).latest.compiled
    (launch,) = compiled.plan.launches
    ptx = compiled.code[launch.kernel].assembly
    assert "cp.async.bulk" in ptx and "mma.sync" in ptx
    assert ptxas.assemble(ptx, "sm_90").spills == 0


@pytest.mark.parametrize("form", FORMATS[:5], ids=str)
def test_packing_keeps_the_weights_as_small(form):
    s = Sketch(DType.F16)
    plan = executable(s.graph(projection(s, form, 1, 256, 1024)), SM_90).plan
    packed = sum(each.bytes for each in plan.launches[0].arguments if each.is_constant)
    assert packed <= 256 * 1024 * (form[0] + 0.75) / 8


def test_infinity_and_nan_reach_their_own_results_only(target):
    s = Sketch(DType.F16)
    x, weights = abs(s.normal(4, 100)) + np.float16(0.1), abs(s.normal(100, 12)) + np.float16(0.1)
    x[0, 0], x[1, 99], weights[3, 2], weights[98, 11] = np.inf, np.nan, np.nan, np.inf
    y = b.matmul(s.fed(x), b.constant(weights))
    assert is_matvec(s, y)
    s.check(target, y)


@pytest.mark.parametrize("form", [FORMATS[n] for n in (0, 2, 3, 7, 10)], ids=str)
@pytest.mark.parametrize("size", [(1, 64, 512), (3, 41, 288), (2, 24, 100)], ids=str)
def test_matrices_may_be_fed(form, size, target):
    s = Sketch(DType.F16)
    graph = s.graph(projection(s, form, *size, fed=True))
    assert not check(graph, s.feeds, target).plan.setup
    # TMA does not bring 2-bit codes, and with one vector the generic schedule loads them faster.
    assert isinstance(configs(graph)[0], Matvec) == (form[0] > 2 or size[0] > 1)


@pytest.mark.parametrize("chip", ["sm_80", "gfx942", "gfx1201"])
@pytest.mark.parametrize("form", [FORMATS[0], FORMATS[4]], ids=str)
def test_fed_matrices_need_no_tma(form, chip):
    s = Sketch(DType.BF16)
    chosen = s.fed(np.array([[2, 0], [1, 2]]))
    result = b.matmul(
        b.gather(matrices(s, form, 3, 40, 160, fed=True), chosen), s.input(2, 1, 160, 2)
    )
    graph = s.graph(result)
    assert isinstance(configs(graph, named_chip(chip))[0], Matvec)
    check(graph, s.feeds, named_chip(chip))


def test_fed_weights_travel_before_the_wait_unless_a_launch_writes_them(target):
    s = Sketch(DType.F16)
    x, w = s.input(1, 256), s.input(256, 256) * 1
    made = b.softmax(s.input(256, 256), -1)
    hidden = b.matmul(b.matmul(x, b.transpose(made, [1, 0])), b.transpose(w, [1, 0]))
    graph = s.graph(hidden, made)

    def is_early(launch):
        kinds = [type(each) for each in ir.walk(launch.kernel.body)]
        return kinds.index(ir.BulkCopy) < kinds.index(ir.GridDependencyWait)

    assert list(map(is_early, passes.plan(graph, SM_90).launches[1:])) == [False, True]
    check(graph, s.feeds, target)


def test_more_vectors_than_a_block_takes_are_a_padded_tile_if_the_matrix_is_large():
    for vectors, rows, kind in ((8, 128, Matvec), (2, 4096, Matvec), (3, 4096, TiledMatmul)):
        s = Sketch(DType.F16)
        result = b.matmul(s.unfed(vectors, 4096), b.transpose(s.unfed(rows, 4096), [1, 0]))
        assert isinstance(configs(s.graph(result))[0], kind)


def test_so_are_a_few_for_a_fed_matrix_that_lies_the_other_way(target):
    s = Sketch(DType.F16)
    graph = s.graph(b.matmul(s.input(3, 1024), s.input(1024, 1024)))
    assert isinstance(configs(graph)[0], TiledMatmul)
    check(graph, s.feeds, target)
