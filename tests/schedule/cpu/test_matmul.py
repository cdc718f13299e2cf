"""The CPU's matrix products: right at awkward sizes, and made of what makes them fast."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.fusion.buffer import Role
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import quantized
from fusewright.runtime.targets import Target
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.target.compile import generate
from tests.support.cpu_chips import AVX2, AVX512, NEON, TARGETS, check, results
from tests.support.graph_runner import Sketch, configs, only_launch, statements

HOST = TARGETS["host"]


def transposed(x):
    return b.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def int4_weights(s, columns, depth):
    codes = b.constant(s.rng.integers(0, 256, (columns, depth // 2), np.uint8))
    scales = s.weights(columns, depth // 32)
    return transposed(quantized.dequantize_blocks(quantized.unpack(codes, 4), scales, 8, 32))


def swiglu(s):
    both = b.reshape(b.matmul(s.input(21, 70), s.weights(70, 74, scale=0.1)), [21, 37, 2])
    return b.apply(Op.TANH, b.slice_axis(both, 2, 0, 1)) * b.slice_axis(both, 2, 1, 2)


def split_into_heads(s):
    product = b.matmul(s.input(19, 40), s.weights(40, 72)) + s.weights(72)
    return b.transpose(b.reshape(product, [19, 3, 24]), [1, 0, 2])


def normalised(s, rows):
    x = s.input(rows, 50)
    centred = x - b.unsqueeze(b.mean(x, -1), -1)
    unit = centred / b.apply(Op.SQRT, b.unsqueeze(b.mean(centred * centred, -1), -1))
    return b.matmul(unit, s.weights(50, 50)) + unit


def gathered_rows(s):
    return b.matmul(
        b.gather(s.weights(30, 41), s.fed(s.rng.integers(0, 30, 23)), 0), s.input(41, 35)
    )


PRODUCTS = {
    "weights": lambda s: b.matmul(s.input(37, 101), s.weights(101, 83)) + s.input(37, 83),
    "weights_first": lambda s: b.matmul(s.weights(70, 67), s.input(67, 49)) + s.weights(70, 1),
    "two_inputs": lambda s: b.matmul(s.input(33, 75), s.input(75, 17)),
    "both_transposed": lambda s: b.matmul(transposed(s.input(71, 35)), transposed(s.input(50, 71))),
    "along_depth": lambda s: b.matmul(s.input(65, 69), transposed(s.input(97, 69))),
    "batched": lambda s: b.matmul(s.input(3, 18, 20), s.weights(3, 20, 33)),
    "broadcast": lambda s: b.matmul(s.input(2, 1, 17, 19), s.input(3, 19, 18)),
    "prologues": lambda s: b.matmul(b.maximum(s.input(20, 33), 0), s.input(33, 47) * s.input(47)),
    "swiglu": swiglu,
    "heads": split_into_heads,
    "gathered_rows": gathered_rows,
    "int4": lambda s: b.matmul(s.input(35, 96), int4_weights(s, 45, 96)),
    "int4_one_row": lambda s: b.matmul(s.input(1, 96), int4_weights(s, 45, 96)),
    "one_row_normalised": lambda s: normalised(s, 1),
    "few_rows_normalised": lambda s: normalised(s, 5),
    "few_columns": lambda s: b.matmul(s.input(45, 70), s.weights(70, 3)),
}


@pytest.mark.each_once
@pytest.mark.parametrize("target", ["cramped", "simulated"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, target):
    s = Sketch()
    check(s, PRODUCTS[name](s), TARGETS[target], CpuMatmul)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F64], ids=str)
def test_other_floats(dtype):
    s = Sketch(dtype)
    check(s, PRODUCTS["weights"](s), TARGETS["cramped"], CpuMatmul)


def test_8_bit_floats_are_summed_in_float32():
    s = Sketch(DType.F8E4M3)
    x, w = s.input(19, 40).cast(DType.F32), s.weights(40, 35).cast(DType.F32)
    check(s, b.matmul(x, w), HOST, CpuMatmul)


@pytest.mark.parametrize(("narrow", "wide"), [(np.int8, DType.I32), (np.int64, DType.I64)])
def test_integers_are_exact(narrow, wide):
    s, most = Sketch(), min(np.iinfo(narrow).max, 1 << 28)
    x, w = (s.rng.integers(-most, most, shape, narrow) for shape in ((23, 70), (70, 37)))
    check(s, b.matmul(s.fed(x).cast(wide), b.constant(w).cast(wide)), HOST, CpuMatmul)


@pytest.mark.parametrize("streams_vectors", [False, True])
@pytest.mark.parametrize("name", ["weights", "both_transposed", "swiglu", "int4"])
def test_either_operand_can_give_the_vectors(name, streams_vectors, monkeypatch):
    choose = CpuMatmul.choose

    def forced(*arguments):
        if (config := choose(*arguments)) is None:
            return None
        blocking = replace(config.blocking, streams_vectors=streams_vectors, chunk=32)
        resident, streamed = blocking.steps
        return replace(config, blocking=replace(blocking, resident=resident, streamed=2 * streamed))

    monkeypatch.setattr(CpuMatmul, "choose", forced)
    s = Sketch()
    check(s, PRODUCTS[name](s), HOST, CpuMatmul)


def test_the_number_of_cores_changes_no_bit():
    s = Sketch()
    graph = s.graph(b.matmul(s.input(60, 900), s.weights(900, 200)))
    chips = [replace(HOST.chip, processors=cores) for cores in (1, 3)]
    assert configs(graph, chips[0]) != configs(graph, chips[1])
    first, second = (results(graph, s.feeds, Target(chip))["y0"] for chip in chips)
    assert np.array_equal(first, second)


def layer(s, rows=128, depth=256, columns=384):
    return s.graph(b.matmul(s.unfed(rows, depth), s.weights(depth, columns)) + s.weights(columns))


def main_loop(kernel):
    innermost = [
        each for each in statements(kernel.body, ir.For) if not statements(each.body, ir.For)
    ]
    return max(innermost, key=lambda loop: len(multiply_adds(loop)))


def multiply_adds(loop):
    return [each for each in statements(loop.body, ir.Compute) if each.op is Op.FMA]


@pytest.mark.parametrize(("chip", "registers"), [(AVX512, 32), (AVX2, 16), (NEON, 32)])
def test_the_main_loop_fills_the_registers_and_spills_none(chip, registers):
    kernel = only_launch(layer(Sketch()), chip).kernel
    loop = main_loop(kernel)
    assert len(multiply_adds(loop)) >= 0.6 * registers
    assert {each.result.type.width * 4 for each in multiply_adds(loop)} == {chip.vector_bytes}
    assert len(statements(loop.body, ir.Load)) < len(multiply_adds(loop))
    assert statements(loop.body, ir.Prefetch) and not statements(loop.body, ir.Store)
    (code,) = generate([kernel], chip)
    pieces = code.assembly.split(".LBB")
    hottest = max(pieces, key=lambda piece: piece.count("vfmadd") + piece.count("fmla"))
    assert not re.search(r"-byte (Folded )?(Spill|Reload)", hottest)


def resident_bytes(plan):
    read = {buffer for launch in plan.launches for buffer in launch.arguments}
    return sum(buffer.bytes for buffer in read if buffer.is_constant)


@pytest.mark.parametrize("rows", [1, 8, 128])
def test_weights_are_packed_at_load_and_read_with_no_copy(rows):
    plan = passes.plan(layer(Sketch(), rows), AVX512)
    (launch,) = plan.launches
    assert [buffer.role for buffer in launch.arguments].count(Role.PACKED) == 1
    assert {array.name for array in launch.kernel.shared} == {"sums"}


def test_quantised_weights_are_packed_without_growing():
    s = Sketch()
    plan = passes.plan(s.graph(b.matmul(s.unfed(64, 512), int4_weights(s, 384, 512))), AVX512)
    assert len(plan.setup) == 2
    assert resident_bytes(plan) <= 1.1 * 384 * 512 * (1 / 2 + 4 / 32)


def test_a_tied_embedding_is_stored_once_and_never_gathered():
    s = Sketch()
    table = s.weights(1000, 64)
    embedded = b.gather(table, s.unfed(96, dtype=DType.I64), 0)
    hidden = b.matmul(embedded, s.weights(64, 64))
    plan = passes.plan(s.graph(b.matmul(hidden, transposed(table))), AVX512)
    assert resident_bytes(plan) < 1.2 * 1000 * 64 * 4
    loads = statements(plan.launches[-1].kernel.body, ir.Load)
    assert all(load.offset.type.width == 1 for load in loads)


@pytest.mark.parametrize("cores", [2, 16])
def test_every_core_gets_a_block(cores):
    assert only_launch(layer(Sketch()), replace(AVX512, processors=cores)).kernel.blocks >= cores


@pytest.mark.parametrize(("copies", "is_packed"), [(2, False), (3, True)])
def test_weights_are_packed_only_where_memory_has_room_for_it(copies, is_packed):
    s = Sketch()
    graph = s.graph(b.matmul(s.input(40, 256), s.weights(256, 256)))
    chip = replace(AVX512, memory_bytes=copies * 256 * 256 * 4)
    assert bool(passes.plan(graph, chip).setup) == is_packed


def test_a_tile_s_rows_do_not_evict_each_other():
    heights = [
        configs(layer(Sketch(), 196, depth, 256), AVX512)[0].blocking.tile.scalars
        for depth in (1024, 1040)
    ]
    assert heights[0] <= 8 < heights[1]


@pytest.mark.parametrize("target", ["cramped", "simulated"])
def test_a_batch_that_nothing_needs_is_skipped(target):
    s = Sketch()
    products = b.matmul(s.input(3, 20, 41), s.input(3, 41, 35))
    is_used = b.reshape(s.fed(np.array([True, False, True])), [3, 1, 1])
    y = b.where(is_used, products, 0) + s.input(35)
    check(s, y, TARGETS[target], CpuMatmul)
    branches = statements(only_launch(s.graph(y), TARGETS[target].chip).kernel.body, ir.If)
    loads = ([len(statements(side, ir.Load)) for side in ir.bodies(each)] for each in branches)
    assert any(0 < skipped < taken / 4 for taken, skipped in loads)
