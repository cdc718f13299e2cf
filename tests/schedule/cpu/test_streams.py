"""Transposes and reductions on the CPU: how they move through memory."""

import re

import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import quantized
from fusewright.schedule.cpu.transposing import Transposing
from fusewright.target.compile import generate
from tests.support.cpu_chips import AVX512, TARGETS, check
from tests.support.graph_runner import Sketch, only_launch, statements

TRANSPOSES = {
    "matrix": lambda s: b.transpose(s.input(131, 37), [1, 0]),
    "channels_last": lambda s: b.transpose(s.input(2, 19, 5, 7), [0, 2, 3, 1]) * s.input(19),
    "one_of_two": lambda s: b.transpose(s.input(20, 3, 33), [2, 1, 0]) + s.input(33, 3, 20),
}


@pytest.mark.parametrize("target", ["host", "simulated"])
@pytest.mark.parametrize("name", TRANSPOSES)
def test_transposes(name, target):
    s = Sketch()
    check(s, TRANSPOSES[name](s), TARGETS[target], Transposing)


def test_a_transpose_gathers_nothing():
    s = Sketch()
    body = only_launch(s.graph(TRANSPOSES["one_of_two"](s)), AVX512).kernel.body
    assert all(each.offset.type.width == 1 for each in statements(body, ir.Load | ir.Store))


@pytest.mark.parametrize(("rows", "prefetches"), [(64, False), (8192, True)])
def test_a_reduction_prefetches_only_what_comes_from_memory(rows, prefetches):
    s = Sketch()
    graph = s.graph(b.matmul(s.unfed(rows, 1024), s.unfed(1024)))
    assert bool(statements(only_launch(graph, AVX512).kernel.body, ir.Prefetch)) == prefetches


def test_a_softmax_keeps_several_registers_busy_and_scales_by_one_instruction():
    s = Sketch()
    kernel = only_launch(s.graph(b.softmax(s.unfed(64, 512), -1)), AVX512).kernel
    assert {each.variable.type.width for each in statements(kernel.body, ir.Set)} == {64}
    assert "vscalefps" in generate([kernel], AVX512)[0].assembly


def test_a_ragged_vector_is_one_masked_access():
    s = Sketch()
    kernel = only_launch(s.graph(s.unfed(5, 29) + s.unfed(29)), AVX512).kernel
    assembly = generate([kernel], AVX512)[0].assembly
    assert "{%k" in assembly and "vinsert" not in assembly and "vextract" not in assembly


def test_int4_is_widened_without_shuffling_bytes():
    s = Sketch()
    codes = quantized.unpack(s.unfed(64, 256, dtype=DType.U8), 4)
    weights = quantized.dequantize_blocks(codes, s.unfed(64, 16), 8, 32)
    kernel = only_launch(s.graph(b.matmul(weights, s.unfed(512))), AVX512).kernel
    assembly = generate([kernel], AVX512)[0].assembly
    assert "vpmovzxbd" in assembly
    assert not re.search("vpunpck|vpshufb|vpsrlv|vextracti", assembly)
