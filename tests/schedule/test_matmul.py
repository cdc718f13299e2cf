import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.lang import CopyAtom
from fusewright.ops import activations as f
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.order import TileOrder
from fusewright.schedule.heuristics import candidates
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.models import workloads
from tests.support import oracle, ptxas
from tests.support.graph_runner import (
    SM_80,
    SM_90,
    SMALL_GPU,
    Sketch,
    check,
    check_config,
    configs,
    groups,
    only_launch,
    statements,
    without_barrier,
)
from tests.support.planning_only import weightless

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32
CHIPS = pytest.mark.parametrize("chip", [SM_90, SM_80], ids=lambda chip: chip.name)


def dense(m, n, k, dtype=F16, *, flip_a=False, flip_b=False, fed=True, batch=()):
    s = Sketch(dtype)
    a = b.move_axis(s.input(*batch, k, m), -1, -2) if flip_a else s.input(*batch, m, k)
    make = s.input if fed else s.weights
    w = b.transpose(make(n, k), [1, 0]) if flip_b else make(k, n)
    return s.graph(b.matmul(a, w) + s.weights(n)), s.feeds


def int4_weights(s, n, k):
    packed = b.constant(s.rng.integers(0, 256, (n, k // 2, 1), np.uint8))
    codes = b.reshape(b.concat([packed & 15, packed >> 4], -1), [n, k // 32, 32])
    weights = (codes.cast(s.dtype) - 8) * s.weights(n, k // 32, 1, scale=0.1)
    return b.transpose(b.reshape(weights, [n, k]), [1, 0])


def assembly(graph, chip=SM_90):
    return generate([only_launch(graph, chip).kernel], chip)[0].assembly


@pytest.mark.each_once
@pytest.mark.parametrize("dtype", [F16, BF16, F32, DType.F64], ids=str)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((100, 136, 320), {"fed": False}),
        ((104, 72, 200), {"flip_a": True, "flip_b": True}),
        ((24, 200, 136), {"batch": (3,)}),
        ((33, 37, 71), {}),
        ((33, 37, 71), {"fed": False}),
        ((18, 20, 2052), {}),
    ],
)
def test_any_size_type_and_layout(sizes, options, dtype, target):
    check(*dense(*sizes, dtype, **options), target)


def test_batches_broadcast(target):
    s = Sketch(F16)
    s.check(target, b.matmul(s.input(2, 1, 40, 64), s.input(3, 64, 48)))


@pytest.mark.each_once
@CHIPS
@pytest.mark.parametrize("seed", range(12))
def test_every_config_is_right(seed, chip):
    rng = random.Random(seed)
    m, n, k = (rng.choice(sizes) for sizes in ([40, 136, 200], [48, 99, 264], [72, 512, 1024]))
    flags = {name: rng.random() < 0.5 for name in ("flip_a", "flip_b", "fed")}
    graph, feeds = dense(m, n, k, rng.choice([F16, BF16, F32]), **flags)
    check_config(graph, feeds, chip, lambda options: rng.choice(options))


@pytest.mark.parametrize("build", [workloads.gemm_reshape_gelu, workloads.gemm_reshape_residual])
class TestDotThenReshape:
    def test_is_right(self, build, target):
        model, feeds = build(70, 64) if build is workloads.gemm_reshape_gelu else build(70, 3, 32)
        got = fw.compile(model, **target).run(feeds)
        assert oracle.mismatch(got, oracle.expected(model, feeds)) is None

    @pytest.mark.parametrize("tokens", [1, 7, 17, 348, 4099])
    @pytest.mark.parametrize("width", [3, 12, 100])
    def test_is_one_kernel(self, build, tokens, width):
        assert len(groups(weightless(build, tokens, width))) == 1

    def test_uses_group_products_and_tile_copies_at_the_real_size(self, build):
        text = assembly(weightless(build))
        assert "wgmma.mma_async" in text and "cp.async.bulk.tensor" in text
        assert ptxas.assemble(text, "sm_90").spills == 0

    def test_uses_warp_products_and_thread_copies_before_hopper(self, build):
        text = assembly(weightless(build), SM_80)
        assert all(name in text for name in ("mma.sync", "ldmatrix", "cp.async.cg"))
        assert ptxas.assemble(text, "sm_80").spills == 0


@pytest.mark.parametrize("spelling", ["interleaved", "halves", "separate"])
def test_swiglu_is_an_epilogue(spelling, target):
    s = Sketch(F16)
    x = s.input(40, 128)
    if spelling == "separate":
        gate, up = (b.matmul(x, s.weights(128, 96, scale=0.1)) for _ in range(2))
    else:
        both = b.matmul(x, s.weights(128, 192, scale=0.1))
        cuts = [(0, None, 2), (1, None, 2)] if spelling == "interleaved" else [(0, 96), (96, None)]
        gate, up = (b.slice_axis(both, 1, *cut) for cut in cuts)
    assert len(s.check(target, gate * f.sigmoid(gate) * up).plan.launches) == 1


@pytest.mark.parametrize("order", [[1, 2, 0, 3], [1, 2, 3, 0]])
def test_a_split_into_heads_is_an_epilogue(order, target):
    s = Sketch(F16)
    both = b.matmul(s.input(40, 64), s.weights(64, 192)) + s.weights(192)
    heads = b.transpose(b.reshape(both, [40, 3, 2, 32]), order)
    assert len(s.check(target, heads).plan.launches) == 1


def test_gathers_casts_and_arithmetic_are_a_prologue(target):
    s = Sketch(F16)
    table = s.fed(s.rng.standard_normal((50, 128), np.float32))
    rows = b.gather(table, s.fed(s.rng.integers(-50, 50, 40)), 0).cast(F16)
    right = b.maximum(s.input(128, 48), 0) * s.weights(128, 1)
    assert len(s.check(target, b.matmul(rows, right)).plan.launches) == 1


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_int4_weights(dtype, target):
    s = Sketch(dtype)
    compiled = s.check(target, b.matmul(s.input(70, 256), int4_weights(s, 96, 256)))
    assert len(compiled.plan.launches) == 1


@CHIPS
def test_int4_weights_stay_packed_in_shared_memory(chip):
    s = Sketch(F16)
    graph = s.graph(b.matmul(s.unfed(512, 1024), int4_weights(s, 512, 1024)))
    (config,) = configs(graph, chip)
    (staging,) = (each for each in config.stagings.values() if not each.is_direct)
    assert staging.stage_bytes == staging.shape.outer * config.depth // 2
    assert staging.atom is not CopyAtom.VECTOR and config.stages > 1


def test_a_computed_operand_feeds_a_group_from_registers():
    s = Sketch(F16)
    kernel = only_launch(s.graph(b.matmul(s.unfed(512, 1024), int4_weights(s, 512, 1024)))).kernel
    (batch,) = statements(kernel.body, ir.WgmmaBatch)
    assert all(isinstance(product.a, ir.Ssa) for product in batch.products)


def test_two_computed_operands_make_one_round_trip(target):
    s = Sketch(F16)
    product = b.matmul(b.maximum(s.input(40, 256), 0), b.minimum(s.input(256, 48), 0))
    s.check(target, product)
    shared = only_launch(s.graph(product)).kernel.shared
    assert sum("computed" in array.name for array in shared) == 1


@pytest.mark.parametrize("left", [np.int8, np.uint8])
@pytest.mark.parametrize("right", [np.int8, np.uint8])
def test_bytes_multiply_exactly_on_integer_instructions(left, right, target):
    s = Sketch()
    a, w = (
        s.rng.integers(0, 256, shape).astype(t)
        for shape, t in [((40, 272), left), ((272, 56), right)]
    )
    product = b.matmul(s.fed(a).cast(DType.I32), b.constant(w).cast(DType.I32))
    s.check(target, product)
    names = ".".join("s8" if each is np.int8 else "u8" for each in (left, right))
    assert f"k32.s32.{names}" in assembly(s.graph(product))
    assert f"m16n8k32.row.col.s32.{names}" in assembly(s.graph(product), SM_80)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("storage", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8])
def test_scales_move_out_of_a_product_of_bytes(storage, dtype, target):
    s = Sketch(dtype)
    # Whole numbers, since wgmma keeps only 14 bits of a sum of fp8 products.
    a, w = (s.rng.integers(-8, 9, shape).astype(storage) for shape in [(40, 256), (256, 56)])
    product = b.matmul(s.fed(a).cast(dtype) * 0.125, b.constant(w).cast(dtype) * s.weights(56))
    s.check(target, product)
    assert {np.int8: ".s8.s8", ml_dtypes.float8_e5m2: ".e5m2.e5m2"}.get(storage, ".e4m3.e4m3") in (
        assembly(s.graph(product))
    )


def test_float32_uses_no_matrix_instruction():
    assert "mma" not in assembly(dense(256, 256, 256, F32)[0])


def test_a_chip_without_atoms_or_copies_multiplies_by_hand():
    check(*dense(40, 56, 100, DType.BF16), named_chip("sm_75"))


def test_few_deep_tiles_are_split_with_the_same_bits_each_time(target):
    graph, feeds = dense(40, 64, 8192)
    assert configs(graph)[0].splits > 1
    program = fw.Program(check(graph, feeds, target))
    assert program.run(feeds)["y0"].tobytes() == program.run(feeds)["y0"].tobytes()


def test_a_weight_that_already_suits_is_not_stored_again():
    launch = only_launch(dense(64, 128, 64, flip_b=True, fed=False)[0])
    assert all(not buffer.name.startswith("packed") for buffer in launch.arguments)


def test_weights_travel_before_the_previous_launch_ends():
    body = only_launch(dense(256, 256, 256, fed=False)[0]).kernel.body
    before = body[: body.index(*statements(body, ir.GridDependencyWait))]
    sources = [t.source for copy in statements(before, ir.BulkCopy) for t in copy.transfers]
    assert sources and all(source.access is ir.Access.CONSTANT for source in sources)


def pipelined(copy):
    def pick(options):
        config = next(each for each in options if each.splits == 1)
        return replace(config, stages=3, copies=(copy, copy))

    return pick


LOOPS = [(SM_90, CopyAtom.TILE), (SM_90, CopyAtom.ASYNC), (SM_90, CopyAtom.VECTOR)]
LOOPS += [(SM_80, CopyAtom.ASYNC), (SM_80, CopyAtom.VECTOR)]


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(("chip", "copy"), LOOPS, ids=lambda each: getattr(each, "name", each))
def test_a_main_loop_has_no_bank_conflict(chip, copy, flipped):
    graph, feeds = dense(128, 128, 512, flip_a=flipped, flip_b=not flipped)
    assert check_config(graph, feeds, chip, pipelined(copy))[1].bank_conflicts == {}


@pytest.mark.parametrize(("chip", "copy"), LOOPS, ids=lambda each: getattr(each, "name", each))
def test_the_simulator_finds_the_race_without_the_back_edge_barrier(chip, copy):
    graph, feeds = dense(128, 128, 512, flip_b=True)

    def guard(kernel):
        """The barrier between one step's reads and the next step's writes."""
        main = next(each for each in kernel.body if isinstance(each, ir.For))
        barriers = statements(main.body, ir.Barrier)
        return barriers[-1 if chip.group_atoms and copy is not CopyAtom.VECTOR else 0]

    with pytest.raises(KernelError, match="race"):
        check_config(graph, feeds, chip, pipelined(copy), lambda k: without_barrier(k, guard(k)))


def test_a_pipelined_step_has_one_barrier():
    for chip in (SM_90, SM_80):
        kernel = only_launch(dense(1024, 1024, 1024)[0], chip).kernel
        main = next(each for each in kernel.body if isinstance(each, ir.For))
        assert len(statements(main.body, ir.Barrier)) == 1


@pytest.mark.parametrize("group", [1, 3])
def test_a_ragged_group_of_tiles_is_written_once(group):
    """The simulator refuses an output that is written twice or not at all."""
    graph, feeds = dense(7 * 64, 3 * 32, 64)

    def pick(options):
        config = next(each for each in options if (each.shape.rows, each.shape.columns) == (64, 32))
        return replace(config, order=TileOrder(group))

    check_config(graph, feeds, SM_90, pick)


def test_a_large_product_has_choices_to_tune():
    (group,) = groups(dense(4096, 4096, 256)[0])
    options = candidates(group.algorithm, SM_90)
    assert all(isinstance(each, TiledMatmul) for each in options)
    assert len({each.order for each in options}) > 1 < len({each.shape for each in options})


def test_two_products_of_different_depths_are_two_kernels():
    s = Sketch(F16)
    total = b.matmul(s.unfed(256, 128), s.weights(128, 256)) + b.matmul(
        s.unfed(256, 64), s.weights(64, 256)
    )
    assert [type(each) for each in configs(s.graph(total), SMALL_GPU)] == [TiledMatmul] * 2
