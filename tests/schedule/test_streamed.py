"""Matmuls whose rows are streamed weights: narrow ones, or large ones with few vectors."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.fusion import matmul
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import packed, quantized
from fusewright.schedule.gpu import products
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.support.graph_runner import SM_90, SMALL_GPU, Sketch, check_config, configs, statements
from tests.support.ptxas import assemble

GPUS = ["sm_80", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250"]


@pytest.fixture
def small_matrices_stream(monkeypatch):
    for module in (matmul, products):
        monkeypatch.setattr(module, "LARGE_MATRIX", 1 << 14)


def codes(s, rows, columns, bits=4, group=32, *, zeros=False, fed=False):
    given = s.fed if fed else b.constant
    fields = s.rng.integers(0, 256, (rows, columns * bits // 8), np.uint8)
    scales = given(s.normal(rows, -(-columns // group), scale=0.02))
    zero = given(s.rng.integers(0, 1 << bits, scales.shape, np.uint8)) if zeros else 1 << bits - 1
    zero = zero & (1 << bits) - 1 if zeros else zero  # whose range then shows
    return quantized.dequantize_blocks(quantized.unpack(given(fields), bits), scales, zero, group)


def mxfp4(s, rows, columns):
    pairs = s.rng.integers(0, 256, (rows, columns // 2), np.uint8)
    powers = s.rng.integers(120, 126, (rows, columns // 32), np.uint8)
    return packed.MXFP4.decode([b.constant(pairs), b.constant(powers)], columns, s.dtype)[0]


def linear(s, tokens, weights):
    rows, columns = weights.shape
    return b.matmul(s.input(tokens, columns), b.transpose(weights, (1, 0))) + s.weights(rows)


FORMS = {
    "int4": (DType.F16, codes),
    "int4 in bf16, with zero points": (DType.BF16, lambda *x: codes(*x, zeros=True)),
    "groups of 16": (DType.F16, lambda *x: codes(*x, group=16)),
    "groups of 128": (DType.F16, lambda *x: codes(*x, group=128)),
    "int2": (DType.F16, lambda *x: codes(*x, bits=2)),
    "int8": (DType.BF16, lambda *x: codes(*x, bits=8)),
    "mxfp4": (DType.BF16, mxfp4),
    "fed int4": (DType.F16, lambda *x: codes(*x, fed=True)),
    "fed int8, with zero points": (DType.F16, lambda *x: codes(*x, bits=8, zeros=True, fed=True)),
}


@pytest.mark.each_once
@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("name", FORMS)
def test_narrow_weights_are_the_register_operand(name, target):
    dtype, make = FORMS[name]
    s = Sketch(dtype)
    result = linear(s, 21, make(s, 100, 448))
    s.check(target, result)
    (launch,) = passes.plan(s.graph(result), SM_90).launches
    batches = statements(launch.kernel.body, ir.WgmmaBatch)
    assert batches and all(isinstance(x.a, ir.Ssa) for each in batches for x in each.products)
    assert "is_persistent=True" in launch.config and "producers=0" not in launch.config


@pytest.mark.each_once
@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("name", ["int4", "mxfp4", "fed int4"])
@pytest.mark.parametrize("chip", GPUS)
def test_chips_without_warp_roles_run_the_same_source(chip, name):
    (dtype, make), chip = FORMS[name], replace(named_chip(chip), processors=1)
    s = Sketch(dtype)
    result = linear(s, 9, make(s, 200, 320))
    s.check(chip, result)
    assert configs(s.graph(result), chip)[0].product.is_narrow


@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("narrow", [True, False])
def test_every_kind_of_config_is_right(narrow):
    s = Sketch(DType.F16)
    graph = s.graph(linear(s, 12, codes(s, 136, 896) if narrow else s.input(136, 896)))
    kinds = {}

    def collect(options):
        for each in options:
            kinds.setdefault((each.shape.rows // each.shape.warps[0], each.splits), repr(each))
        return options[0]

    check_config(graph, s.feeds, SMALL_GPU, collect)
    assert len(kinds) >= 4
    for text in kinds.values():
        check_config(
            graph, s.feeds, SMALL_GPU, lambda xs, t=text: next(x for x in xs if repr(x) == t)
        )


@pytest.mark.each_once
@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942", "gfx1201"])
@pytest.mark.parametrize("make", [codes, mxfp4])
def test_any_number_of_tokens_reads_one_layout(make, chip):
    found = set()
    for tokens in (1, 3, 8, 300):
        s = Sketch(DType.BF16)
        plan = passes.plan(s.graph(linear(s, tokens, make(s, 1024, 2880))), named_chip(chip))
        setup = generate([launch.kernel for launch in plan.setup], named_chip(chip))
        found.add(frozenset(each.binary for each in setup))
    assert [len(each) for each in found] == [2]  # of codes, and of scales


@pytest.mark.parametrize("tokens", [8, 128, 2048])
def test_real_sizes_neither_spill_nor_serialise_their_products(tokens):
    s = Sketch(DType.F16)
    (launch,) = passes.plan(s.graph(linear(s, tokens, codes(s, 14336, 4096))), SM_90).launches
    (code,) = generate([launch.kernel], SM_90)
    assert assemble(code.assembly, "sm_90").spills == 0
    hints = {each.cache for each in statements(launch.kernel.body, ir.BulkCopy)}
    assert (ir.Cache.STREAM in hints) == (tokens < 2048)  # if no other tile reads them
