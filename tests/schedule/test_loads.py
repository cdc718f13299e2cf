"""Memory is read in wide, aligned pieces. The simulator faults on any read outside a buffer."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.ops import activations as f
from fusewright.ops.quantized import dequantize_blocks, unpack
from tests.support.graph_runner import (
    SM_80,
    SM_90,
    Sketch,
    access_bytes,
    executable,
    loads_from,
    only_launch,
)

ROWS = 8


def int4_projection(s, give, columns, zero_points=False):
    packed = give(s.rng.integers(0, 256, (ROWS, columns // 2), np.uint8))
    zeros = give(s.rng.integers(0, 16, (ROWS, columns // 32), np.uint8)) if zero_points else 8
    weights = dequantize_blocks(unpack(packed, 4), give(s.normal(ROWS, columns // 32)), zeros, 32)
    return b.matmul(weights, s.input(columns))


@pytest.mark.parametrize("columns", [2880, 4096])
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fed", "chip"),
    [(DType.F16, True, SM_80), (DType.F32, True, SM_90), (DType.F32, False, SM_90)],
    ids=["f16 with no TMA", "f32", "f32 constant"],
)
def test_int4_is_read_in_place_16_bytes_at_a_time(dtype, fed, chip, zero_points, columns):
    s = Sketch(dtype)
    y = int4_projection(s, s.fed if fed else b.constant, columns, zero_points)
    (launch,) = s.check(chip, y).plan.launches
    by_shape = {each.shape: each.name for each in launch.arguments}
    words = loads_from(launch, by_shape[ROWS, columns // 2])
    assert min(map(access_bytes, words)) >= 16
    assert len(loads_from(launch, by_shape[ROWS, columns // 32])) == len(words)


@pytest.mark.parametrize("fed", [True, False])
def test_int4_loads_reach_the_ptx_whole(fed):
    s = Sketch(DType.F16)
    graph = s.graph(int4_projection(s, s.fed if fed else b.constant, 2880))
    compiled = executable(graph, {"target": "sm_80"}).latest.compiled
    (launch,) = compiled.plan.launches
    lines = compiled.code[launch.kernel].assembly.splitlines()
    loads = [line.split()[0] for line in lines if "ld.global" in line]
    assert any(load.endswith((".v4.b32", ".v4.u32", ".v2.b64")) for load in loads)
    assert not any(load.endswith(("b8", "u8", "s8")) for load in loads)


def interleaved(s, stride, columns, used):
    x = s.input(columns * stride)
    first, *others = (b.slice_axis(x, 0, start, step=stride) for start in used)
    return f.swish(first) * others[0] if others else first


CONSUMERS = {
    "pointwise": lambda s, x: x + 1,
    "reduction": lambda s, x: b.matmul(s.input(ROWS, x.size), x),
    "matvec": lambda s, x: b.matmul(s.weights(ROWS, x.size), x),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize(
    ("stride", "used"), [(2, [0, 1]), (2, [1]), (3, [0, 2]), (3, [1]), (4, [1, 3]), (4, [3])]
)
def test_small_strides_are_read_with_wide_loads(consumer, stride, used):
    s = Sketch(DType.F16)
    y = CONSUMERS[consumer](s, interleaved(s, stride, 1024, used))
    (launch,) = s.check(SM_90, y).plan.launches
    assert min(map(access_bytes, loads_from(launch, "x0"))) >= 16


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_wide_loads_stop_at_the_end_of_the_buffer(consumer, stride, target):
    s = Sketch(DType.F16)
    x = b.slice_axis(s.input(127 * stride + 1), 0, step=stride)
    s.check(target, CONSUMERS[consumer](s, x))


def test_both_halves_of_a_pair_come_from_one_load():
    s = Sketch(DType.F16)
    assert len(loads_from(only_launch(s.graph(interleaved(s, 2, 1024, [0, 1]))), "x0")) == 1


def test_an_odd_length_keeps_its_wide_loads():
    s = Sketch(DType.F16)
    launch = only_launch(s.graph(b.reduce(Op.ADD, s.unfed(4099), 0)))
    assert max(map(access_bytes, loads_from(launch, "x0"))) >= 16


def test_offsets_past_int32_are_wide():
    s = Sketch(DType.F16)
    x = s.unfed(1 << 20, 4096)
    for y in (x + 1, b.reduce(Op.ADD, x, 0), b.softmax(x, 1)):
        loads = loads_from(only_launch(s.graph(y)), "x0")
        assert {load.offset.type.dtype for load in loads} == {DType.I64}
