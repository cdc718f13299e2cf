"""Matmuls and convolutions of int8 and fp8 on NVIDIA's tensor cores."""

import random

import numpy as np
import pytest

from fusewright import lang, passes
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.ops.quantized import from_steps
from fusewright.ops.windows import Window, convolve
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.support import ptxas
from tests.support.graph_runner import (
    SM_90,
    SMALL_GPU,
    Sketch,
    check,
    check_config,
    configs,
    only_launch,
    run,
    statements,
)

U8, I8, F8, F16, F32 = DType.U8, DType.I8, DType.F8E4M3, DType.F16, DType.F32


def codes(s, dtype, *shape):
    """So small that every sum is exact."""
    return s.rng.integers(0 if dtype is U8 else -3, 4, shape).astype(dtype.numpy)


def layer(dtype, image, filters, size=1, result=None, *, stride=1, zero=0, residual=True):
    """A convolution with channels last unless they are few, whose factors are powers of two."""
    s, total = Sketch(), DType.I32 if dtype.is_integer else F32 if dtype is F8 else dtype
    x = codes(s, dtype, *image)
    x = s.fed(np.moveaxis(x, -1, 1).copy()) if image[-1] < 4 else b.move_axis(s.fed(x), -1, 1)
    w = b.constant(codes(s, I8 if dtype is U8 else dtype, filters, image[-1], size, size))
    x = b.pad(b.pad(x, 2, size // 2, size // 2), 3, size // 2, size // 2)
    windows = [Window(size, stride, 1, 0, 0, -(-n // stride)) for n in image[1:3]]
    y = b.move_axis(convolve(x.cast(total), w.cast(total), windows), 1, -1).cast(F32)
    y = y * b.constant(2 ** s.rng.integers(-2, 3, filters).astype(np.float32))
    y += b.constant(codes(s, F32, filters))
    if residual:
        y += s.fed(codes(s, dtype, *y.shape)).cast(F32) * 0.5
    if (result := result or dtype).bits > 8:
        return s.graph(y.cast(result)), s.feeds
    return s.graph(from_steps(y, b.constant(np.array(zero, result.numpy)), result)), s.feeds


def machine_code(graph, chip=SM_90):
    text = generate([only_launch(graph, chip).kernel], chip)[0].assembly
    return [line.split()[line.startswith("@")] for line in ptxas.disassemble(text, chip.name)]


def count(code, *names):
    return sum(each.startswith(names) for each in code)


@pytest.mark.parametrize(
    ("dtype", "channels", "filters", "size", "result", "zero"),
    [
        (U8, 64, 64, 3, U8, 0),
        (I8, 32, 96, 3, I8, -7),
        (F8, 48, 64, 3, F8, 0),
        (F8, 64, 40, 1, F16, 0),
    ],
    ids=str,
)
def test_a_quantised_layer_is_exact(dtype, channels, filters, size, result, zero, target):
    check(*layer(dtype, (2, 7, 6, channels), filters, size, result, zero=zero), target)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 24))]
)
def test_every_config_is_right(seed):
    rng = random.Random(seed)
    dtype, channels = [U8, F8][seed % 2], rng.choice([16, 48, 32, 64, 96, 128, 320])
    sizes = (2, 13, 12, channels), rng.choice([48, 96, 128, 256]), rng.choice([1, 3])
    built = layer(dtype, *sizes, rng.choice([dtype, F16, F32]), stride=rng.choice([1, 2]))
    check_config(*built, SMALL_GPU, rng.choice)


@pytest.mark.parametrize(
    ("dtype", "channels", "row"),
    [(U8, 96, 128), (F8, 64, 64), (I8, 64, 64), (F16, 32, 64)],
    ids=str,
)
def test_tma_brings_short_runs_of_channels(dtype, channels, row):
    (config,) = configs(layer(dtype, (8, 28, 28, channels), 64, 3)[0])
    assert {each.atom for each in config.stagings.values()} == {lang.CopyAtom.TILE}
    assert config.product.row_bytes == row and config.product.matmul.depth.size % config.depth == 0


@pytest.mark.parametrize("name", ["sm_89", "sm_90", "gfx942"])
@pytest.mark.parametrize("channels", [3, 16])
def test_few_filters_still_take_matrix_instructions(channels, name):
    graph, feeds = layer(I8, (1, 12, 12, channels), 16, 3)
    (config,) = configs(graph, named_chip(name))
    assert config.product.atom.warp.operands == (I8, I8) and not config.product.atom.warp.is_fma
    check(graph, feeds, named_chip(name))


@pytest.mark.parametrize("is_made", [False, True])
def test_bytes_that_lie_across_the_sum_are_stored_along_it(is_made):
    s = Sketch()
    x, y = s.fed(codes(s, I8, 512, 256)), s.fed(codes(s, I8, 256, 144))
    if is_made:  # as a quantised attention's values are
        first = b.constant(codes(s, I8, 144, 144)).cast(DType.I32)
        y = from_steps(b.matmul(y.cast(DType.I32), first).cast(F32) * 0.25, None, I8)
    graph = s.graph(b.matmul(x.cast(DType.I32), y.cast(DType.I32)))
    _, config = configs(graph, SMALL_GPU)
    assert all(each.is_direct for each in config.stagings.values())
    check(graph, s.feeds, SMALL_GPU)


@pytest.mark.parametrize(("channels", "size", "stride"), [(3, 7, 2), (3, 3, 2), (1, 7, 4)])
def test_a_stem_travels_in_squares_of_pixels(channels, size, stride):
    graph, feeds = layer(U8, (3, 37, 34, channels), 32, size, stride=stride)
    copy, config = configs(graph, SMALL_GPU)
    image, _ = config.stagings.values()
    assert [leaf.width for leaf in image.leaves] == [16] and isinstance(copy, Pointwise)
    check(graph, feeds, SMALL_GPU)


def test_an_infinity_stays_in_its_windows_under_the_deepest_step():
    graph, feeds = layer(F16, (1, 12, 12, 64), 32, 3, residual=False)
    feeds["x0"][0, 6, 5] = np.inf
    check_config(graph, feeds, SMALL_GPU, lambda options: max(options, key=lambda x: x.depth))


def test_weights_that_another_kernel_reads_are_not_stored_again():
    s = Sketch()
    table = b.constant(codes(s, I8, 256, 128))
    product = b.matmul(s.unfed(512, 128, dtype=I8).cast(F32), b.transpose(table, [1, 0]).cast(F32))
    rows = b.gather(table, s.unfed(5, dtype=DType.I64), 0)
    launches = passes.plan(s.graph(product, rows), SM_90).launches
    assert len({x for each in launches for x in each.arguments if x.is_constant}) == 1


def test_a_short_sum_takes_a_short_step():
    (config,) = configs(layer(U8, (8, 28, 28, 64), 256)[0])
    assert config.depth == 64


@pytest.mark.parametrize(("dtype", "zero"), [(U8, 0), (I8, -128), (F8, 0)], ids=str)
def test_results_are_packed_in_registers_and_stored_as_whole_vectors(dtype, zero):
    code = machine_code(layer(dtype, (8, 32, 32, 128), 128, zero=zero)[0])
    stores = count(code, "STG")
    assert stores == count(code, "STG.E.128") and not count(code, "LDG.E.U8", "LDG.E.S8")
    assert count(code, "F2IP", "F2FP.SATFINITE") == 8 * stores
    assert not count(code, "F2I.", "FRND", "FMNMX", "FSETP", "STS.64")


@pytest.mark.parametrize(
    ("dtype", "zero", "low"),
    [(U8, 0, None), (I8, 0, 0), (I8, -7, None), (U8, 3, 3), (F8, 0, 0)],
    ids=str,
)
def test_ties_overflows_and_nan_are_quantised_as_the_reference_does(dtype, zero, low, target):
    s, odd = Sketch(), [np.nan, np.inf, 2.0**22 + 0.5, 1.5 * 2**23, 2.0**31, 1e30, 448.5, 1e-40]
    x = s.fed(np.concatenate([np.arange(-300, 300, 0.25), odd, np.negative(odd)]).astype("f"))
    steps = x if dtype is F8 else b.apply(Op.ROUND, x) + zero
    least, most = (-448, 448) if dtype is F8 else dtype.limits
    graph = s.graph(b.clip(steps, least if low is None else low, most).cast(dtype))
    check(graph, s.feeds, target)
    assert not count(machine_code(graph), "FRND", "F2I.")


def test_a_quantised_activation_divides_only_by_a_reciprocal():
    s = Sketch()
    y = b.matmul(*(s.fed(codes(s, I8, 128, 128)).cast(DType.I32) for _ in "ab")).cast(F32) * 0.1
    code = machine_code(s.graph(from_steps(y / (1 + b.apply(Op.EXP, -y)) + y * 0.3, None, I8)))
    assert count(code, "MUFU.RCP") and count(code, "FFMA") and not count(code, "FCHK")


def deep_product(depth, rows=72, columns=64):
    s = Sketch()
    a, w = (np.abs(s.normal(n, depth)).astype(F8.numpy) for n in (rows, columns))
    return s.graph(b.matmul(s.fed(a).cast(F32), b.transpose(s.fed(w), [1, 0]).cast(F32))), s.feeds


def test_wgmma_sums_at_most_128_products_of_fp8():
    batches = statements(only_launch(deep_product(8192)[0]).kernel.body, ir.WgmmaBatch)
    assert batches and all(each.atom.warp.operand is F8 for each in batches)
    assert all(len(each.products) <= 4 and each.products[0].overwrites for each in batches)


def test_a_large_fp8_product_takes_the_widest_tile_and_spills_nothing():
    s = Sketch(F8)
    a, w = (s.unfed(8192, 8192).cast(F32) for _ in "aw")
    graph = s.graph(b.matmul(a, b.transpose(w, [1, 0])).cast(F16))
    (config,) = configs(graph)
    assert config.shape.rows * config.shape.columns == 128 * 256 and config.producers
    assert not count(machine_code(graph), "STL")


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 8192, 65536])
def test_the_error_of_an_fp8_sum_does_not_grow_with_its_depth(depth):
    """Its terms are all positive. In one accumulator, the error at 8,192 would be 7%."""
    graph, feeds = deep_product(depth)
    (got,), (want,) = (
        run(graph, feeds, {"target": "cuda"}).values(),
        evaluate(graph, feeds).values(),
    )
    assert np.abs(got / want - 1).max() < 2**-9


@pytest.mark.parametrize("name", ["sm_89", "sm_90"])
def test_an_fp8_convolution_uses_fp8_instructions(name):
    (config,) = configs(layer(F8, (2, 14, 14, 512), 64, 3)[0], named_chip(name))
    assert config.product.atom.warp.operands == (F8, F8)
