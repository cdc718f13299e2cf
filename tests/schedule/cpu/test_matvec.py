"""Products of a few vectors on the CPU, and of quantised matrices that are read where they lie."""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import attention, experts, quantized
from fusewright.ops.norms import rms_norm
from fusewright.ops.packed import Encoding, Table
from fusewright.runtime.targets import Target
from fusewright.schedule.cpu.matmul import CpuMatmul
from fusewright.schedule.cpu.matvec import CpuMatvec
from fusewright.target.compile import generate
from tests.support.cpu_chips import AVX2, AVX512, NEON, TARGETS, check, results
from tests.support.graph_runner import Sketch, configs, only_launch, statements

F16, U8 = DType.F16, DType.U8
ZEN3 = replace(AVX2, name="znver3", quick_subnormals=True)
_K_TABLES = Table(U8, 32), Table(F16, 256)
ENCODINGS = {
    "q2": Encoding(2, 2, (Table(F16, 16),)),
    "q4_0": Encoding(4, 8, (Table(F16, 32),)),
    "q8_0": Encoding(8, 128, (Table(F16, 32),)),
    "q4_k": Encoding(4, 0, _K_TABLES, _K_TABLES),
    "q5_k": Encoding(5, 0, _K_TABLES, _K_TABLES),
    "q6_k": Encoding(6, 32, (Table(DType.I8, 16), Table(F16, 256))),
    "awq": Encoding(4, Table(U8, 128), (Table(F16, 128),)),
    "nvfp4": Encoding(4, scales=(Table(DType.F8E4M3, 16),), floats=DType.F4E2M1),
    "e4m3": Encoding(8, scales=(Table(DType.F32, 128),), floats=DType.F8E4M3),
    "e5m2": Encoding(8, scales=(Table(DType.F32, 128),), floats=DType.F8E5M2),
}
ROWS, COLUMNS = 43, 416  # neither fills its last tile, on any chip


def packed(s, name, *shape, place=b.constant):
    encoding, arrays = ENCODINGS[name], []
    for table in encoding.tables:
        size = *shape[:-1], table.entries(shape[-1])
        if table.dtype.is_float:
            arrays.append(s.rng.uniform(0.02, 0.1, size).astype(table.dtype.numpy))
        else:
            finite = 0xBF if encoding.bits == 8 and encoding.floats else 0xFF
            arrays.append((s.rng.integers(0, 256, size, np.uint8) & finite).view(table.dtype.numpy))
    return encoding.decode([*map(place, arrays)], shape[-1], DType.F32)[0]


def times(x, matrix):
    return b.matmul(x, b.transpose(matrix, [1, 0]))


def assembly(graph, chip):
    return generate([only_launch(graph, chip).kernel], chip)[0].assembly


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("vectors", [1, 5])
def test_every_encoding(name, vectors):
    s = Sketch()
    y = times(s.input(vectors, COLUMNS), packed(s, name, ROWS, COLUMNS))
    config = check(s, y, TARGETS["host"], CpuMatvec)
    assert all(config.coded) == (name not in ("e4m3", "e5m2"))


@pytest.mark.each_once
@pytest.mark.parametrize("name", ["q2", "q4_k", "q5_k", "q6_k", "nvfp4"])
@pytest.mark.parametrize("chip", [ZEN3, AVX512, NEON], ids=["zen3", "avx512", "neon"])
def test_other_chips_take_other_words(name, chip):
    s = Sketch()
    y = times(s.input(1, COLUMNS), packed(s, name, 40, COLUMNS))
    check(s, y, Target(replace(chip, processors=4), simulate=True), CpuMatvec)
    assert assembly(s.graph(y), chip)


@pytest.mark.parametrize("name", ENCODINGS)
def test_many_vectors_widen_the_same_layout(name):
    s = Sketch()
    y = times(s.input(17, COLUMNS + 8), packed(s, name, ROWS, COLUMNS + 8, place=s.fed))
    check(s, y, TARGETS["cramped"], CpuMatmul)


def test_signed_codes():
    s = Sketch()
    nibbles = quantized.unpack(
        b.constant(s.rng.integers(0, 256, (64, 256), np.uint8)), 4, signed=True
    )
    octets = b.constant(s.rng.integers(-128, 128, (64, 512), np.int8))
    x = s.input(1, 512)
    for codes in (nibbles, octets):
        y = times(x, quantized.dequantize_blocks(codes, s.weights(64, 16), None, 32))
        assert check(s, y, TARGETS["host"], CpuMatvec).coded[0].spelling.is_signed


@pytest.mark.parametrize("target", ["host", "simulated"])
@pytest.mark.parametrize("name", ["q4_k", "q6_k"])
def test_scales_of_scales_are_widened_a_vector_at_a_time(name, target):
    s = Sketch()
    y = times(s.input(3, 2816), packed(s, name, 19, 2816))
    check(s, y, TARGETS[target], CpuMatvec)
    loads = statements(only_launch(s.graph(y), AVX2).kernel.body, ir.Load)
    assert any(each.memory.dtype is F16 and each.result.type.width > 1 for each in loads)


def test_a_block_reads_each_quarter_of_its_rows_as_one_stream():
    s = Sketch()
    text = assembly(s.graph(times(s.unfed(1, 512), s.unfed(256, 512))), AVX2)
    starts = {int(each) for each in re.findall(r"vfmadd\w+\t(-?\d+)\(%r(?!sp)", text)}
    assert max(starts) - min(starts) >= 3 * 32 * 512 * 4


def test_long_rows_are_summed_in_chunks():
    s = Sketch()
    y = times(s.input(8, 2400), packed(s, "awq", 20, 2400))
    assert check(s, y, TARGETS["host"], CpuMatvec).chunk < 2400


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_activations_keep_all_their_bits_and_their_range(name):
    s = Sketch()
    x = s.normal(6, 512) * np.array([[1], [1e30], [1e-33], [0], [1], [1]], np.float32)
    x[4, 7], x[5, 9] = np.inf, np.nan
    matrix = packed(s, name, 64, 512)
    graph = s.graph(times(s.fed(x), matrix))
    weights = results(b.finish([], {"w": matrix}), {}, TARGETS["host"])["w"]
    got = results(graph, s.feeds, TARGETS["host"])["y0"]
    with np.errstate(invalid="ignore"):
        expected = (x[:, None].astype(np.float64) * weights).sum(-1)
    np.testing.assert_array_equal(got[3:], expected[3:])
    for mine, exact in zip(got[:3], expected, strict=False):
        assert np.linalg.norm(mine - exact) < 1e-6 * np.linalg.norm(exact)


def test_a_weight_of_zero_hides_a_huge_activation():
    s = Sketch()
    codes, x = s.rng.integers(0, 256, (64, 256), np.uint8), s.normal(1, 512)
    codes[:, 3], x[0, 6] = 0x88, 3e6
    matrix = quantized.dequantize_blocks(
        quantized.unpack(b.constant(codes), 4), s.weights(64, 16), 8, 32
    )
    check(s, times(s.fed(x), matrix), TARGETS["host"], CpuMatvec)


def test_a_thread_that_flushes_subnormals_gets_the_same():
    torch, s = pytest.importorskip("torch"), Sketch()
    y = times(s.input(1, 512), packed(s, "q4_k", 32, 512))
    check(s, y, TARGETS["host"], CpuMatvec)  # workers would inherit the setting
    torch.set_flush_denormal(True)
    try:
        check(s, y, TARGETS["host"], CpuMatvec)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("tokens", [1, 16])
def test_a_rotary_pair_shares_its_dots_and_the_norm_is_fused(tokens):
    s = Sketch()
    x = rms_norm(s.input(tokens, 256), s.weights(256), 1e-6)
    heads = b.reshape(times(x, packed(s, "q4_0", 128, 256)), [tokens, 2, 64])
    y = attention.rotary(heads, s.input(tokens, 1, 32), s.input(tokens, 1, 32))
    config = check(s, y, TARGETS["host"], CpuMatvec)
    assert (config.product.row.size, config.product.echo.size) == (64, 2)
    assert tokens > 1 or len(configs(s.graph(y), AVX2)) == 1


@pytest.mark.parametrize("tokens", [1, 3])
def test_experts(tokens):
    s = Sketch()
    x = s.input(tokens, 128)
    scores, chosen = b.top_k(s.input(tokens, 6), 2)
    gate, up, down = (
        experts.Projection(packed(s, "q4_0", 6, *shape), s.weights(6, shape[0]))
        for shape in ((192, 128), (192, 128), (128, 192))
    )
    y = experts.through_experts(x, chosen, b.softmax(scores, -1), [gate, up], experts.swiglu, down)
    check(s, y, TARGETS["host"], CpuMatvec)
    assert sum(isinstance(each, CpuMatvec) for each in configs(s.graph(y), AVX2)) == 2


def test_codes_are_not_repacked():
    s = Sketch()
    graph = s.graph(times(s.unfed(1, 512), packed(s, "q4_0", 64, 512)))
    assert not passes.plan(graph, AVX2).setup
    assert statements(only_launch(graph, AVX2).kernel.body, ir.Prefetch)


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_model_with_state_holds_its_weights_once(tokens):
    s, cache = Sketch(), b.state("cache", DType.F32, [128, 64])
    hidden = times(s.unfed(tokens, 512), packed(s, "q4_k", 256, 512))
    stored = b.update(cache, times(hidden, s.weights(64, 256)), 0, b.constant(0))
    assert not passes.plan(b.finish([*s.inputs, cache], {}, [stored]), AVX2).setup


def test_a_code_costs_a_mask_and_a_multiply_add():
    s = Sketch()
    graph = s.graph(times(s.unfed(1, 512), packed(s, "q4_0", 64, 512)))
    loops = (re.split(r"\n\.LBB", assembly(graph, chip)) for chip in (ZEN3, AVX2))
    zen, other = (max(each, key=lambda text: text.count("vfmadd")) for each in loops)
    assert (zen.count("vcvtdq2ps"), other.count("vcvtdq2ps")) == (0, 64)
    assert zen.count("vfmadd") == 72 and not re.search("vperm[pq]|vpshufb|vpmovzx", zen)


def test_eight_vectors_take_turns_at_the_registers():
    s = Sketch()
    text = assembly(s.graph(times(s.unfed(8, 512), packed(s, "q4_0", 64, 512))), AVX2)
    assert max(each.count("vfmadd") for each in re.split(r"\n\.LBB", text)) == 2 * 4 * 9


@pytest.mark.parametrize(
    ("name", "chip", "instruction"),
    [("nvfp4", AVX2, "vpshufb"), ("nvfp4", NEON, "tbl"), ("e4m3", AVX2, "vcvtph2ps")],
)
def test_small_floats_are_widened_by_an_instruction(name, chip, instruction):
    s = Sketch()
    text = assembly(s.graph(times(s.unfed(1, 512), packed(s, name, 64, 512))), chip)
    assert instruction in text and "vpinsrb" not in text


def test_widening_leaves_a_tile_its_registers():
    s = Sketch()
    graph = s.graph(times(s.unfed(256, 2048), packed(s, "q4_0", 512, 2048, place=s.fed)))
    text = assembly(graph, ZEN3)
    tile = max(re.split(r"\n\.LBB", text), key=lambda each: each.count("vfmadd"))
    assert "vpsrlvd" in text and not re.search(r"vmovaps\t%ymm\d+, .*rsp", tile.split("\tj")[0])


@pytest.mark.parametrize("dtype", [DType.F8E4M3, DType.F8E5M2], ids=str)
def test_every_8_bit_float_is_widened_exactly(dtype):
    s, codes = Sketch(), np.arange(256, dtype=np.uint8)
    graph = s.graph(s.fed(codes).bitcast(dtype).widened())
    got = results(graph, s.feeds, TARGETS["host"])["y0"]
    np.testing.assert_array_equal(got, codes.view(dtype.numpy).astype(np.float32))
