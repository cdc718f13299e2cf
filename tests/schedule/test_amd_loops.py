"""The inner loops of products and attention on AMD, and the kernels that once spilled there."""

import functools
import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.core.swizzle import swizzled
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.models.amd_kernels import KERNELS, main_code
from tests.schedule.test_attention_tiles import MASKS, attention
from tests.schedule.test_byte_products import layer
from tests.support.amd_code import resources
from tests.support.amd_loops import access_bytes, inner_loop
from tests.support.graph_runner import Sketch, check, check_config, configs, statements
from tests.support.sweeps import sweep

F16, I8, U8, I32 = DType.F16, DType.I8, DType.U8, DType.I32
GFX942, GFX950, GFX1100 = map(named_chip, ("gfx942", "gfx950", "gfx1100"))
UNIT = 16 * 16 * 16
# The least work for each LDS read, which is Triton's with the configs of AMD's aiter.
PEER = {
    ("gfx942", "gemm"): 5.3,
    ("gfx942", "gemm_turned"): 4.5,
    ("gfx942", "gemm_int8"): 8,
    ("gfx942", "attention"): 4,
    ("gfx950", "gemm"): 4,
    ("gfx950", "gemm_turned"): 2.6,
    ("gfx950", "gemm_int8"): 5.3,
    ("gfx950", "attention"): 2.6,
}


@functools.cache
def compiled(chip, name):
    code = main_code(KERNELS[name](), named_chip(chip))
    return inner_loop(code.assembly), resources(code.binary)


@pytest.mark.parametrize(
    ("name", "case"),
    sweep(PEER, quick=[key for key in PEER if key[1] in ("gemm_turned", "attention")]),
)
def test_a_loop_reads_lds_no_more_than_its_peer_and_has_two_waves(name, case):
    loop, used = compiled(name, case)
    assert loop.products / UNIT / len(loop.lds_reads) >= PEER[name, case]
    assert used.occupancy >= 2 and not used.spills and not loop.accumulator_moves
    assert min(map(access_bytes, loop.global_loads)) >= 8


@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_a_products_copies_lie_among_its_matrix_instructions(chip):
    loop, _ = compiled(chip, "gemm_turned")
    kinds = "".join(
        "m" if "mfma" in each else "g" for each in loop.matching("v_mfma|buffer_load|global_load")
    )
    assert "ggg" not in kinds and len(loop.matching("s_cbranch")) == 1
    assert not loop.matching("global_load|v_mov")
    assert {x.split()[0] for x in loop.lds_reads} <= {"ds_read_b128", "ds_read_b64_tr_b16"}
    assert len(loop.full_waits) <= 4


def test_gfx950_reads_values_transposed_and_keeps_their_weights_in_registers():
    loop, _ = compiled("gfx950", "attention")
    assert loop.matching("ds_read_b64_tr_b16") and not loop.lds_writes


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_grouped_experts_look_their_tokens_up_before_the_loop(chip):
    loop, used = compiled(chip, "experts")
    assert {access_bytes(each) for each in loop.global_loads} == {16}
    assert loop.products / UNIT / len(loop.lds_reads) > 4
    assert used.occupancy >= 2 and not used.spills


@pytest.mark.parametrize("chip", sweep(["gfx942", "gfx950"], quick=["gfx942"]))
def test_int4_experts_widen_each_weight_with_few_instructions_and_look_nothing_up(chip):
    loop, used = compiled(chip, "experts_int4")
    work = loop.products / UNIT
    assert {access_bytes(each) for each in loop.global_loads} == {16} and not used.spills
    assert work / len(loop.lds_reads) > 2.6 and len(loop.other_vector) < 3 * work


@pytest.mark.parametrize("chip", [GFX942, GFX950], ids=lambda chip: chip.name)
@pytest.mark.parametrize("name", ["gemm", "gemm_int8"])
def test_the_lanes_that_cdna_serves_together_read_different_banks(name, chip):
    """The simulator counts conflicts among neighbours, which 16-byte reads there are not."""
    together = [*range(4), *range(20, 24), *[*range(12, 16), *range(24, 28)] * (chip.banks > 32)]
    (config,) = configs(KERNELS[name](), chip)
    atom = config.product.reader.warp
    for tile in (each.shape for each in config.stagings.values()):
        places = (divmod(atom.a(lane, 0), atom.m)[::-1] for lane in together)
        offsets = (swizzled(tile.layout(*place), tile.swizzles) for place in places)
        banks = {each * tile.dtype.bytes // 4 % chip.banks for each in offsets}
        assert len(banks) == len(together)


def product(dtype, rows, columns, depth, turned=(False, False)):
    s = Sketch(dtype)

    def side(lines, is_turned):
        values = s.rng.integers(-4, 5, (depth, lines) if is_turned else (lines, depth))
        fed = s.fed(values.astype(dtype.numpy))
        fed = fed.cast(I32) if dtype.is_integer else fed
        return b.transpose(fed, [1, 0]) if is_turned else fed

    right = b.transpose(side(columns, turned[1]), [1, 0])
    return s.graph(b.matmul(side(rows, turned[0]), right)), s.feeds


@pytest.mark.parametrize("chip", [GFX942, GFX950, GFX1100], ids=lambda chip: chip.name)
@pytest.mark.parametrize(("dtype", "depth"), [(F16, 408), (I8, 816)], ids=str)
def test_turned_operands_are_right_at_ragged_edges_with_no_bank_conflict(dtype, depth, chip):
    def pick(options):
        return next(
            x for x in options if x.splits == 1 and (x.shape.rows, x.shape.columns) == (64, 64)
        )

    kernel, report = check_config(*product(dtype, 80, 48, depth, (True, True)), chip, pick)
    assert bool(statements(kernel.body, ir.LoadTransposed)) == chip.transposing_loads
    assert report.bank_conflicts == {}


def test_the_largest_tile_fills_lds_and_its_epilogue_waits_for_that_memory():
    def pick(options):
        return next(x for x in options if x.splits == 1 and x.shape.rows == x.shape.columns == 256)

    kernel, _ = check_config(*product(F16, 200, 200, 256), GFX942, pick)
    assert kernel.shared_bytes == GFX942.shared_bytes
    later = kernel.shared[kernel.overlays[0] :]
    uses = "".join(
        "|" if isinstance(each, ir.Barrier) else "e" if each.memory in later else "s"
        for each in ir.walk(kernel.body)
        if isinstance(getattr(each, "memory", None), ir.Shared)
        or (isinstance(each, ir.Barrier) and not each.warp_only)
    )
    assert re.search(r"s\|e+$", uses)


@pytest.mark.parametrize(
    ("name", "case"),
    sweep(
        list(itertools.product(("gfx942", "gfx950", "gfx1100", "gfx1201"), MASKS)),
        quick=[
            ("gfx942", "window"),
            ("gfx942", "buckets"),
            ("gfx950", "bias"),
            ("gfx950", "alibi"),
        ],
    ),
)
def test_two_bands_of_queries_are_right_under_any_mask(name, case):
    def pick(options):
        return replace(next(x for x in options if x.warps == 2 and x.splits == 1), bands=2)

    check_config(*attention(case, 1, 100, 150), named_chip(name), pick)


def bytes_with_a_zero_point():
    s = Sketch()
    weights = b.constant(s.rng.integers(-128, 128, (96, 40), np.int8)).cast(I32)
    return s.graph(b.matmul(s.unfed(35, 96, dtype=U8).cast(I32) - 7, weights))


def decoding(heads, shared, width, keys):
    s = Sketch(F16)
    q = s.unfed(shared, heads // shared, 1, width)
    k, v = (s.unfed(shared, 1, keys, width) for _ in range(2))
    return s.graph(b.matmul(b.softmax(b.matmul(q, b.move_axis(k, -1, -2)) * width**-0.5, -1), v))


def ragged():
    s = Sketch(F16)
    return s.graph(b.matmul(s.unfed(4000, 1000), s.unfed(1000, 4040)) + s.unfed(4000, 4040))


TIGHT = {
    "ragged": ragged,
    "bytes": bytes_with_a_zero_point,
    "short_cache": functools.partial(decoding, 4, 2, 64, 301),
    "long_cache": functools.partial(decoding, 32, 8, 128, 2048),
} | {name: KERNELS[name] for name in ("gemm_turned", "gemm_int8", "attention")}


@pytest.mark.parametrize(
    ("name", "case"),
    sweep(
        list(itertools.product(("gfx1100", "gfx1201"), TIGHT)),
        quick=[("gfx1100", name) for name in ("bytes", "short_cache", "long_cache")],
    ),
)
def test_nothing_spills_on_rdna(name, case):
    chip = named_chip(name)
    kernels = [launch.kernel for launch in passes.plan(TIGHT[case](), chip).launches]
    assert {resources(code.binary).scratch for code in generate(kernels, chip)} == {0}


@pytest.mark.parametrize("dtype", [I8, F16], ids=str)
def test_padding_costs_a_convolution_no_arithmetic_on_what_it_loads(dtype):
    check(*layer(dtype, (1, 7, 7, 64), 32, 3), GFX942)
    code = main_code(layer(dtype, (8, 28, 28, 128), 128, 3)[0], GFX942)
    loop = inner_loop(code.assembly)
    assert loop.products and not resources(code.binary).spills
    assert {access_bytes(each) for each in loop.global_loads + loop.lds_reads} == {16}
    assert len(loop.other_vector) <= 8 * len(loop.global_loads)
