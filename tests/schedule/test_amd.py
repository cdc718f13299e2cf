"""The compiler's schedules on each AMD chip: simulated, and compiled to machine code."""

import functools
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.lang import CopyAtom
from fusewright.target.amd.chips import ARCHITECTURES
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.models import real_models, workloads
from tests.models.random_graphs import RandomGraph
from tests.support import amd_code, oracle
from tests.support.graph_runner import (
    Sketch,
    check,
    check_config,
    configs,
    generic_launch,
    only_launch,
    statements,
)
from tests.support.planning_only import weightless
from tests.support.sweeps import AMD_CHIPS, sweep

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32
WIDE_LOAD = re.compile(r"(global|buffer)_load_(\w+_)?(dwordx4|b128)|tensor_load_to_lds")
MATRIX_INSTRUCTION = re.compile(r"v_(mfma|wmma)_f32_16x16x\d+_?b?f16|v_dot2c_f32_f16")


@pytest.fixture(params=AMD_CHIPS)
def chip(request):
    return named_chip(request.param)


def codes(graph, chip):
    """Each distinct kernel of a run. None spills, and each loads 128 bits at a time."""
    kernels = dict.fromkeys(launch.kernel for launch in passes.plan(graph, chip).launches)
    made = generate(list(kernels), chip)
    for code in made:
        used = amd_code.resources(code.binary)
        assert (used.spills, used.scratch) == (0, 0), code.name
        assert WIDE_LOAD.search(code.assembly), code.name
    return made


def product(m, n, k, dtype=F16):
    s = Sketch(dtype)
    return s.graph(b.matmul(s.input(m, k), b.transpose(s.input(n, k), [1, 0]))), s.feeds


def attention(heads, length, dtype=F16):
    s = Sketch(dtype)
    q, k, v = (s.input(heads, length, 64) for _ in range(3))
    scores = b.matmul(q, b.move_axis(k, -1, -2)) / 8
    shares = b.softmax(b.where(b.constant(np.tri(length, dtype=bool)), scores, -np.inf), -1)
    return s.graph(b.matmul(shares, v)), s.feeds


@pytest.mark.each_once
@pytest.mark.parametrize("spelling", ["qmoe", "standard"])
def test_the_real_expert_layer_is_three_lean_kernels(spelling, chip):
    made = codes(weightless(workloads.moe, spelling), chip)
    assert len(made) == 3
    if F16 in chip.packed_dots:
        assert all("v_dot2" in code.assembly for code in made)
    assert all(re.search(r" nt\b| slc\b|TH_LOAD_NT", code.assembly) for code in made)


@pytest.mark.parametrize("build", [workloads.gemm_reshape_gelu, workloads.gemm_reshape_residual])
def test_a_real_product_is_one_kernel_on_matrix_instructions(build, chip):
    (code,) = codes(weightless(build), chip)
    assert MATRIX_INSTRUCTION.search(code.assembly)


@functools.cache
def distilgpt2():
    return OnnxModel(real_models.distilgpt2_f16_random()).graph({})


@pytest.mark.parametrize("chip", sweep(ARCHITECTURES, quick=["gfx942"]), indirect=True)
def test_distilgpt2_compiles_to_matrix_instructions(chip):
    products = [c for c in codes(distilgpt2(), chip) if c.name.startswith(("matmul", "attention"))]
    assert len(products) >= 6
    assert all(MATRIX_INSTRUCTION.search(code.assembly) for code in products)


@pytest.mark.each_once
@pytest.mark.parametrize(
    "build",
    [
        lambda: workloads.moe("qmoe", experts=8, hidden=352, inner=96),
        lambda: workloads.moe("standard", tokens=3, experts=70, top=2, hidden=64, inner=288),
        lambda: workloads.moe(experts=8, hidden=96, inner=64, dtype=np.float32),
        lambda: workloads.fed_expert_sum(rows=40, columns=520),
        lambda: workloads.interleaved_input(20, 320),
        lambda: workloads.gemm_reshape_gelu(70, 64),
        lambda: workloads.gemm_reshape_residual(70, 3, 32),
    ],
)
def test_a_small_workload_is_right(build, chip):
    model, feeds = build()
    got = fw.compile(model, chip.name, simulate=True).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


@pytest.mark.parametrize("chip", sweep(ARCHITECTURES, quick=["gfx1201"]), indirect=True)
def test_a_tiny_gpt2_is_right(chip):
    path, feeds = real_models.tiny_gpt2(), real_models.tiny_gpt2_feeds()
    got = fw.compile(path, chip.name, simulate=True).run(feeds)
    assert oracle.mismatch(got, oracle.expected(path, feeds)) is None


@pytest.mark.each_once
@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
def test_any_config_of_a_product_and_of_attention_is_right(dtype, chip):
    pick = random.Random(chip.name + str(dtype)).choice
    check_config(*product(72, 100, 264, dtype), chip, pick)
    check_config(*attention(1, 150, dtype), chip, pick)


@pytest.mark.each_once
@pytest.mark.parametrize("storage", [DType.I8, DType.U8, DType.F8E4M3], ids=str)
def test_bytes_multiply_right_whatever_the_chips_own_flavour(storage, chip):
    s, dtype = Sketch(), F32 if storage.is_float else DType.I32
    a, w = (abs(20 * s.normal(*shape)).astype(storage.numpy) for shape in [(40, 256), (256, 56)])
    s.check(chip, b.matmul(s.fed(a).cast(dtype), b.constant(w).cast(dtype)))


@pytest.mark.parametrize("seed", range(4))
def test_a_random_graph_is_right(seed, chip):
    assert RandomGraph(seed + 100 * chip.lanes).problem(chip) is None


def test_a_fed_matvec_uses_packed_dots():
    (code,) = codes(weightless(workloads.fed_expert_sum), named_chip("gfx942"))
    assert "v_dot2" in code.assembly


def test_a_chain_into_one_accumulator_for_each_row_saves_registers(chip):
    s = Sketch(F16)
    graph = s.graph(b.matmul(s.unfed(1, 4096), b.transpose(s.unfed(14336, 4096), [1, 0])))
    chained = replace(chip, packed_dots=())
    # With registers as wide as a load's f32 products, each element gets its own accumulator.
    unchained = replace(chained, arithmetic_bytes=2 * chip.vector_bytes)
    launches = {each: generic_launch(graph, each) for each in (chip, chained, unchained)}
    assert len({launch.config for launch in launches.values()}) == 1
    *lean, wide = (
        amd_code.resources(generate([launches[c].kernel], c)[0].binary)
        for c in (chip, chained, unchained)
    )
    assert max(each.vgprs + each.agprs for each in lean) < wide.vgprs + wide.agprs


def test_copies_to_shared_memory_are_asynchronous_on_request(chip):
    def pick(options):
        plain = next(each for each in options if each.splits == 1 and each.shape.rows <= 64)
        return replace(plain, stages=2, copies=(CopyAtom.ASYNC, CopyAtom.ASYNC))

    if not chip.async_copy:
        with pytest.raises(fw.FusewrightError, match="has no such copies"):
            check_config(*product(64, 64, 256), chip, pick)
        return
    kernel, _ = check_config(*product(64, 64, 256), chip, pick)
    assert re.search(
        r"_load_\w+ .*\blds\b|load_lds|async_to_lds", generate([kernel], chip)[0].assembly
    )


def test_copies_are_asynchronous_by_default_where_they_are_wide(chip):
    kernel = only_launch(product(512, 512, 512)[0], chip).kernel
    assert bool(statements(kernel.body, ir.AsyncCopy)) == (chip.name == "gfx950")
    assert ("tensor_load_to_lds" in generate([kernel], chip)[0].assembly) == chip.tensor_copy


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("name", ["gfx942", "gfx950", "gfx1201"])
def test_no_bank_conflict_whichever_way_an_operand_lies(name, turned):
    s = Sketch(F16)
    left = b.transpose(s.input(128, 64), [1, 0]) if turned else s.input(64, 128)
    right = s.input(128, 96) if turned else b.transpose(s.input(96, 128), [1, 0])
    for graph, feeds in ((s.graph(b.matmul(left, right)), s.feeds), attention(1, 64)):
        kernel, report = check_config(graph, feeds, named_chip(name), lambda options: options[0])
        assert statements(kernel.body, ir.Mma) and report.bank_conflicts == {}


@pytest.mark.parametrize("stages", [2, 3, 9])
def test_a_pipeline_of_tensor_copies_is_right_at_ragged_edges(stages):
    def pick(options):
        plain = next(each for each in options if each.splits == 1 and each.shape.rows <= 64)
        assert plain.copies == (CopyAtom.TILE, CopyAtom.TILE)
        return replace(plain, stages=stages)

    check_config(*product(72, 100, 520), named_chip("gfx1250"), pick)


@pytest.mark.parametrize("dtype", [F16, BF16, F32, DType.F64], ids=str)
def test_the_chiplet_order_is_the_default_for_every_type(dtype, chip):
    (config,) = configs(product(512, 512, 64, dtype)[0], chip)
    assert config.order.chiplets == chip.chiplets
    if dtype is not DType.F64:
        assert configs(attention(16, 128, dtype)[0], chip)[0].chiplets == chip.chiplets


@pytest.mark.parametrize("build", [lambda: product(200, 160, 64), lambda: attention(11, 70)])
def test_the_chiplet_order_is_applied_and_changes_no_bit(build):
    (graph, feeds), chip = build(), named_chip("gfx942")
    compiled = [check(graph, feeds, each) for each in (chip, replace(chip, chiplets=1))]
    spread, plain = (fw.Program(each).run(feeds)["y0"].tobytes() for each in compiled)
    assert spread == plain
    first, second = (generate([c.plan.launches[0].kernel], chip)[0].assembly for c in compiled)
    assert first != second
