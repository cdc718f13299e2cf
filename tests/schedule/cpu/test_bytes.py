"""The CPU's products of bytes: exact for any values, and made of integer dot instructions."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.ops.windows import convolve
from fusewright.runtime.targets import Target
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.matvec import CpuMatvec
from fusewright.schedule.cpu.tile import MultiplyAdd
from fusewright.simulator import collectives
from fusewright.target.chips import host_cpu, named_chip
from fusewright.target.compile import generate
from fusewright.target.cpu.chips import CPUS, cpu_chip, is_arm, shortfall
from tests.models.building import model_of
from tests.support.cpu_chips import AVX2, TARGETS, results
from tests.support.graph_runner import Sketch, configs, only_launch, statements
from tests.support.one_plan import OnePlan
from tests.support.windows import channels_first, channels_last, windows

U8, I8, I32 = np.uint8, np.int8, DType.I32
CRAMPED = {"cache_bytes": 12 << 10, "processors": 3}


def codes(s, dtype, *shape, centre=0):
    """Mostly near the centre, as activations are, with runs of the type's extremes."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    near = np.clip(s.rng.normal(centre, 20 if low == 0 else 60, shape), low, high).astype(dtype)
    flat = near.reshape(-1)
    for start in s.rng.integers(0, flat.size, flat.size // 150 + 1):
        flat[start : start + 6] = s.rng.choice([low, high])
    return near


def fed(s, *shape, dtype=U8, centre=0):
    return s.fed(codes(s, dtype, *shape, centre=centre))


def weights(s, *shape, dtype=I8):
    return b.constant(codes(s, dtype, *shape))


def product(x, y):
    return b.matmul(x.cast(I32), y.cast(I32))


def transposed(x):
    return b.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def image(s, *shape, centre=0):
    return channels_first(fed(s, *shape, centre=centre))


def convolution(s, x, filters, taps, *, groups=1, order=channels_last, make=weights, **options):
    each = windows(x.shape[2:], taps, **options)
    w = make(s, filters, x.shape[1] // groups, *(window.taps for window in each), dtype=I8)
    return order(convolve(x.cast(I32), w.cast(I32), each, groups))


def siblings(s):
    x = fed(s, 21, 72, centre=200)
    return product(x, weights(s, 72, 35)) * product(x, weights(s, 72, 35))


def quantised_on_the_way(s):
    x = b.clip(b.apply(Op.ROUND, s.input(19, 77) * 20) + 100, 0, 255).cast(DType.U8)
    return product(x, weights(s, 77, 33))


PRODUCTS = {
    "weights": lambda s: product(fed(s, 37, 101), weights(s, 101, 83)),
    "floor": lambda s: product(fed(s, 22, 300, centre=180), weights(s, 300, 41)),
    "two_inputs": lambda s: product(fed(s, 2, 18, 75, centre=90), fed(s, 2, 75, 21, dtype=I8)),
    "along_depth": lambda s: product(fed(s, 19, 70), transposed(fed(s, 37, 70, dtype=I8))),
    "turned": lambda s: product(weights(s, 35, 70), transposed(fed(s, 22, 70, centre=140))),
    "padded": lambda s: convolution(s, image(s, 2, 7, 7, 12, centre=120), 20, 3),
    "stem": lambda s: convolution(s, fed(s, 1, 3, 9, 37), 17, 5, stride=2),
}
MORE_PRODUCTS = {
    "one_row": lambda s: product(fed(s, 1, 96), weights(s, 96, 45)),
    "few_columns": lambda s: product(fed(s, 45, 70), weights(s, 70, 3)),
    "shallow": lambda s: product(fed(s, 90, 3), weights(s, 3, 50)),
    "weights_first": lambda s: product(weights(s, 70, 67), fed(s, 67, 49)),
    "both_transposed": lambda s: product(
        transposed(fed(s, 71, 35)), transposed(fed(s, 50, 71, dtype=I8))
    ),
    "siblings": siblings,
    "computed": quantised_on_the_way,
    "gathered": lambda s: product(
        b.gather(fed(s, 30, 41), s.fed(s.rng.integers(0, 30, 23)), 0), weights(s, 41, 35)
    ),
    "unpadded": lambda s: convolution(s, image(s, 1, 8, 9, 8), 19, 3, padding=0),
    "strided": lambda s: convolution(s, image(s, 1, 9, 14, 9), 17, 3, stride=2),
    "dilated": lambda s: convolution(s, image(s, 1, 8, 9, 8), 17, 3, dilation=2),
    "deep": lambda s: convolution(s, image(s, 1, 5, 5, 70), 17, 3),
    "grouped": lambda s: convolution(s, image(s, 1, 6, 7, 24), 40, 3, groups=2),
    "fed_filters": lambda s: convolution(s, image(s, 1, 6, 7, 12), 18, 3, make=fed),
    "channels_first": lambda s: convolution(s, fed(s, 1, 5, 9, 21), 6, 3, order=lambda y: y),
    "concatenated": lambda s: convolution(
        s, b.concat([image(s, 1, 7, 9, count) for count in (12, 9)], 1), 17, 1
    ),
}


def check(s, output, target):
    graph = s.graph(output)
    assert np.array_equal(results(graph, s.feeds, target)["y0"], evaluate(graph, s.feeds)["y0"])
    (config,) = (each for each in configs(graph, target.chip) if isinstance(each, CpuMatmul))
    return config


def simulated(name):
    return Target(replace(named_chip(name), **CRAMPED), simulate=True)


def narrower_hosts():
    """This CPU, and each named one that it can stand in for."""
    here = host_cpu()
    chips = [here, *(each for each in CPUS.values() if not shortfall(here, each))]
    if not is_arm(here.triple):
        chips.append(cpu_chip(here.triple, "x86-64", "+sse2", 2))
    return [pytest.param(Target(replace(each, **CRAMPED)), id=each.name) for each in chips]


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(name):
    s = Sketch()
    check(s, PRODUCTS[name](s), Target(replace(host_cpu(), **CRAMPED)))


@pytest.mark.parametrize(
    ("name", "chip", "kind"),
    [
        ("floor", "x86-64-v3", MultiplyAdd.GUARDED),
        ("padded", "x86-64-v4+vnni", MultiplyAdd.DOT),
        ("one_row", "x86-64-v3", MultiplyAdd.WIDENED),
    ],
)
def test_each_kind_of_multiply_add_in_the_simulator(name, chip, kind):
    s = Sketch()
    config = check(s, (PRODUCTS | MORE_PRODUCTS)[name](s), simulated(chip))
    assert config.has_integer_dots
    assert config.blocking.tile.kind is kind


@pytest.mark.slow
@pytest.mark.parametrize("target", narrower_hosts())
@pytest.mark.parametrize("name", PRODUCTS | MORE_PRODUCTS)
def test_more_products_on_each_cpu_that_runs_here(name, target):
    s = Sketch()
    check(s, (PRODUCTS | MORE_PRODUCTS)[name](s), target)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["x86-64-v4", "x86-64-v4+vnni"])
@pytest.mark.parametrize("name", PRODUCTS | MORE_PRODUCTS)
def test_more_products_in_the_simulator(name, chip):
    s = Sketch()
    assert check(s, (PRODUCTS | MORE_PRODUCTS)[name](s), simulated(chip)).has_integer_dots


@pytest.mark.parametrize("types", [(U8, U8), (I8, I8), (I8, U8)], ids=str)
def test_any_signs(types):
    s = Sketch()
    y = product(fed(s, 64, 128, dtype=types[0]), weights(s, 128, 64, dtype=types[1]))
    check(s, y, TARGETS["host"])


@pytest.mark.parametrize("weight", [-128, 127])
def test_sums_at_the_edge_of_int16_do_not_saturate(weight):
    """Bytes that add up to about 256 in fours or in pairs, with no floor and above one."""
    s, rows = Sketch(), []
    for floor, common in ((0, 0), (100, 132)):
        for first, last in itertools.product((64, 128), range(-3, 4)):
            for step in ([first, first, 64, 64 + last], [first, first + last, 0, last]):
                rows.append(np.full((4, 512), common))
                rows[-1][1, [0, 1, 4, 5]] = floor + np.array(step)
    x = s.fed(np.stack(rows).astype(U8))
    check(s, product(x, s.fed(np.full((len(rows), 512, 32), weight, I8))), TARGETS["host"])


@pytest.mark.parametrize(
    ("low", "high", "share"), [(0, 60, 2 / 3), (200, 215, 2 / 3), (0, 128, 1 / 2), (0, 255, 0)]
)
def test_small_bytes_are_summed_in_int16_wherever_they_lie(low, high, share, monkeypatch):
    """Of all dots, this share takes bytes, and the others widen their sums or take int16."""
    s, types, dot = Sketch(), [], collectives.integer_dot
    monkeypatch.setattr(collectives, "integer_dot", lambda *x: types.append(x[0].dtype) or dot(*x))
    x = s.fed(s.rng.choice([low, high], (16, 64)).astype(U8))
    check(s, product(x, weights(s, 64, 64)), Target(replace(AVX2, processors=1), simulate=True))
    assert types.count(U8) / len(types) == pytest.approx(share, abs=0.06)


@pytest.mark.parametrize(("vectors", "target"), [(1, "host"), (3, "cramped"), (2, "simulated")])
def test_few_vectors_read_a_matrix_where_it_lies(vectors, target):
    s, target = Sketch(), TARGETS[target]
    graph = s.graph(product(fed(s, vectors, 333), transposed(fed(s, 70, 333, dtype=I8))))
    assert np.array_equal(results(graph, s.feeds, target)["y0"], evaluate(graph, s.feeds)["y0"])
    (config,) = configs(graph, AVX2)
    assert isinstance(config, CpuMatvec)
    assert config.has_integer_dots


@pytest.mark.slow
@pytest.mark.parametrize("channels", [3, 20])
def test_one_plan_takes_any_images(channels):
    s = Sketch()
    w = codes(s, I8, 24, channels, 3, 3)
    signature = f"(uint8[n, {channels}, h, w] x) => (int32[n, 24, h, w] y)"
    model = model_of(signature, "y = ConvInteger<pads = [1, 1, 1, 1]>(x, f)", f=w)
    plan = OnePlan(model, {"n": 2, "h": 30, "w": 40})
    assert "PLAIN" not in plan.compiled.plan.launches[-1].config
    for n, h, width in ((2, 30, 40), (3, 7, 19), (2, 45, 5)):
        x = codes(s, U8, n, channels, h, width, centre=60)
        y = plan.run({"x": x}, {"n": n, "h": h, "w": width})["y"]
        padded = np.pad(x.astype(np.int32), [(0, 0), (0, 0), (1, 1), (1, 1)])
        patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        assert np.array_equal(y, np.einsum("nchwij,fcij->nfhw", patches, w))


def test_one_plan_takes_any_rows_depth_and_columns():
    s, sizes = Sketch(), {"m": 40, "k": 70, "n": 50}
    model = model_of("(uint8[m, k] x, int8[k, n] w) => (int32[m, n] y)", "y = MatMulInteger(x, w)")
    plan = OnePlan(model, sizes)
    for m, k, n in ((40, 70, 50), (17, 301, 33), (131, 19, 100)):
        x, w = codes(s, U8, m, k, centre=150), codes(s, I8, k, n)
        y = plan.run({"x": x, "w": w}, {"m": m, "k": k, "n": n})["y"]
        assert np.array_equal(y, x.astype(np.int32) @ w)


def requantised(steps, zero, dtype):
    codes = b.clip(b.apply(Op.ROUND, steps) + zero, *dtype.limits).cast(dtype)
    return codes, codes.cast(DType.F32) - zero


def activated(s, dtype, columns):
    """A costly function of each result's code, and then more that depends on its place."""
    sums = product(fed(s, 21, 40), weights(s, 40, columns)).cast(DType.F32)
    x = requantised(sums * 2.0**-6, int(sum(dtype.limits)) // 2, dtype)[1] / 32
    gate = requantised(200 / (1 + b.apply(Op.EXP, -x)), dtype.limits[0], dtype)[1]
    y = requantised(x * gate * 0.3 + b.apply(Op.TANH, x), 9, dtype)[1]
    return requantised(y + fed(s, 21, columns).cast(DType.F32), 0, dtype)[0]


@pytest.mark.parametrize(("dtype", "columns"), [(DType.U8, 83), (DType.I8, 16)], ids=str)
def test_a_costly_function_of_a_code_is_a_table(dtype, columns):
    s = Sketch()
    check(s, y := activated(s, dtype, columns), TARGETS["host"])
    kernel = only_launch(s.graph(y), AVX2).kernel
    assert sum(each.op is Op.EXP for each in statements(kernel.body, ir.Compute)) == 1
    assembly = generate([kernel], AVX2)[0].assembly
    assert assembly.count("vpshufb") >= 16
    assert "gather" not in assembly
    assert [each.size for each in kernel.shared if each.name.startswith("table")] == [256]


def test_a_table_looks_up_no_index_for_codes_that_never_occur():
    s = Sketch()
    sums = product(fed(s, 21, 40), weights(s, 40, 32)).cast(DType.F32)
    code = b.clip(b.apply(Op.ROUND, sums * 2.0**-8), 0, 9).cast(DType.U8)
    x = b.gather(s.weights(10), code.cast(I32), 0) + code.cast(DType.F32)
    for _ in range(3):
        x = b.apply(Op.TANH, x)
    check(s, requantised(x * 90, 100, DType.U8)[0], TARGETS["host"])


@pytest.mark.parametrize("name", ["weights", "turned"])
def test_avx2_guards_activations_on_either_side(name):
    s = Sketch()
    (config,) = configs(s.graph(PRODUCTS[name](s)), AVX2)
    assert config.blocking.tile.kind is MultiplyAdd.GUARDED


@pytest.mark.parametrize("rows", [40, 4000])
def test_an_epilogue_takes_several_tiles_at_once(rows):
    s = Sketch()
    sums = product(s.unfed(rows, 512, dtype=DType.U8), weights(s, 512, 256)).cast(DType.F32)
    kernel = only_launch(s.graph(requantised(sums * 0.01, 3, DType.U8)[0]), AVX2).kernel
    rounds = (each for each in statements(kernel.body, ir.Compute) if each.op is Op.ROUND)
    assert {each.result.type.width for each in rounds} == {32}


@pytest.mark.parametrize(
    ("chip", "types", "instruction", "least"),
    [
        ("x86-64-v3", (U8, I8), "vpmaddubsw", 16),
        ("x86-64-v3+vnni", (U8, I8), "vpdpbusd", 20),
        ("x86-64-v4+vnni", (U8, I8), "vpdpbusd", 40),
        ("aarch64+dotprod", (I8, I8), "sdot", 40),
    ],
)
def test_the_main_loop_is_of_dot_instructions(chip, types, instruction, least):
    s, chip = Sketch(), replace(named_chip(chip), processors=2)
    x = s.unfed(120, 256, dtype=DType.of(np.dtype(types[0])))
    graph = s.graph(product(x, weights(s, 256, 384, dtype=types[1])))
    assembly = generate([only_launch(graph, chip).kernel], chip)[0].assembly
    blocks = re.split(r"\.LBB\w+", assembly)  # at labels and at branches
    loop = "".join(each for each in blocks if each.count(instruction) >= least)
    assert loop
    spills = re.findall(r"mov\w+\s+%[yz]mm\d+, .*\(%r[sb]p\)", loop)
    assert not spills


@pytest.mark.parametrize("chip", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1 << 18, 8, 64), (1 << 14, 448, 1 << 14)])
def test_a_block_fits_the_stack(rows, depth, columns, chip):
    s, chip = Sketch(), replace(named_chip(chip), processors=1)
    sums = product(s.unfed(rows, depth, dtype=DType.U8), s.unfed(depth, columns, dtype=DType.I8))
    launch = only_launch(s.graph(sums.cast(DType.I8)), chip)
    assert "GUARDED" in launch.config
    assert launch.kernel.shared_bytes <= chip.shared_bytes


def test_two_cores_do_not_share_the_rows_of_a_shallow_product():
    s = Sketch()
    graph = s.graph(product(s.unfed(196, 256, dtype=DType.U8), weights(s, 256, 1024)))
    assert configs(graph, AVX2)[0].blocking.streamed == 1024


def test_floats_have_no_integer_dots():
    s = Sketch()
    (config,) = configs(s.graph(b.matmul(s.unfed(40, 50), s.weights(50, 60))), AVX2)
    assert not config.has_integer_dots
