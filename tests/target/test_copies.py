"""Each way into and out of shared memory by itself, in the simulator and on a GPU."""

import re

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.lang import Cache
from fusewright.language.copies import tensor_map
from fusewright.language.matrices import load_matrices
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.runtime.plans import doubling_by_tiles
from tests.support import ptxas
from tests.target.machines import WARP_MACHINES, machine_named, random_bits, sink, source, swizzled


@pytest.fixture(params=WARP_MACHINES)
def machine(request):
    return machine_named(request.param)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_thread_copies_its_bytes_or_writes_zeros(machine, count):
    if not machine.chip.async_copy:
        pytest.skip("needs asynchronous copies")
    size = 64 * count
    with tracing("copy", machine.chip, blocks=1, threads=64) as trace:
        x, y, at = source(DType.U32, 2 * size), sink(DType.U32, 2 * size), lang.thread() * count
        tiles = [lang.shared("tile", DType.U32, size) for _ in range(2)]
        tiles[1].store(at, lang.spread(7, DType.U32, count))
        for half, valid in enumerate([True, lang.thread() % 3 > 0]):
            lang.copy_async(lang.Transfer(tiles[half], at, x, half * size + at, count), valid)
            lang.commit_copies()
        for half, tile in enumerate(tiles):
            lang.await_copies(1 - half)
            y.store(half * size + at, tile.load(size - count - at, count))
    data = random_bits(DType.U32, 2 * size)
    wanted = data.reshape(2, 64, count).copy()
    wanted[1, ::3] = 0
    assert machine.run(trace.kernel, data)[-1].tolist() == wanted[:, ::-1].ravel().tolist()


@pytest.mark.parametrize(
    ("dtype", "count", "transposed"),
    [(DType.U8, 4, False), *((DType.U16, n, t) for n in (1, 2, 4) for t in (False, True))],
    ids=str,
)
def test_a_warp_loads_matrices_from_the_rows_that_its_lanes_name(machine, dtype, count, transposed):
    row = 16 // dtype.bytes
    with tracing("matrices", machine.chip, blocks=1, threads=32) as trace:
        tile, lane = lang.shared("tile", dtype, 32 * row), lang.lane()
        tile.store(lane * row, source(dtype, 32 * row).load(lane * row, row), alignment=row)
        loaded = load_matrices(tile, lane * 5 % 32 * row, count, transposed=transposed)
        sink(dtype, 32 * loaded.width).store(lane * loaded.width, loaded)
    data = random_bits(dtype, 32 * row)
    matrices = data.reshape(32, row)[np.arange(8 * count) * 5 % 32].reshape(count, 8, row)
    by_lane = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(count, 32, -1)
    assert machine.run(trace.kernel, data)[-1].tolist() == by_lane.swapaxes(0, 1).ravel().tolist()


@pytest.mark.parametrize(
    ("dtype", "extents", "strides", "box", "corner", "cache"),
    [
        (DType.U16, (128, 32), (1, 128), (64, 16), (64, 8), Cache.DEFAULT),
        (DType.U16, (77, 21), (1, 80), (64, 16), (64, 13), Cache.STREAM),
        (DType.U16, (20, 3), (1, 24), (64, 8), (-8, -2), Cache.DEFAULT),
        (DType.U8, (128, 20), (1, 16), (128, 24), (0, 0), Cache.DEFAULT),
        (DType.U32, (32, 5, 6), (1, 320, 32), (32, 2, 4), (0, 4, 3), Cache.DEFAULT),
        (
            DType.U16,
            (64, 3, 4, 2, 2),
            (1, 64, 64, 8, 512),
            (64, 2, 2, 2, 1),
            (0, 2, -1, 0, 1),
            Cache.DEFAULT,
        ),
        (DType.U32, (40,), (1,), (32,), (16,), Cache.DEFAULT),
    ],
    ids=["inside", "ragged", "padded", "overlapping", "permuted", "five-axes", "one-axis"],
)
def test_a_box_arrives_swizzled_with_zeros_for_what_is_outside(
    machine, dtype, extents, strides, box, corner, cache
):
    if not machine.chip.bulk_copy:
        pytest.skip("needs TMA")
    size, count, skipped = 4096, int(np.prod(box)), 8 * box[0]
    with tracing("box", machine.chip, blocks=1, threads=32) as trace:
        x = tensor_map(
            ir.Parameter("x", dtype, size, Access.READ), extents=extents, strides=strides, box=box
        )
        y, arrived = sink(dtype, count), lang.Signals("arrived", 1)
        tile = lang.shared("tile", dtype, skipped + count, swizzled=True)
        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
            arrived.copy(0, [lang.TileTransfer(tile, skipped, x, corner)], cache)
        arrived.wait(0)
        with lang.loop(lang.thread(), count, 32) as at:
            y.store(at, tile.load(skipped + at))
    data = random_bits(dtype, size)
    places = np.indices(box[::-1]).reshape(len(box), -1)[::-1].T + corner
    inside = ((places >= 0) & (places < extents)).all(axis=1)
    wanted = np.where(inside, data[places @ strides * inside], 0)
    assert swizzled(machine.run(trace.kernel, data)[-1]).tolist() == wanted.tolist()


@pytest.mark.parametrize("machine_name", ["sm_120", "sm_121"])
def test_a_bulk_copy_is_no_call_into_the_driver(machine_name):
    chip = named_chip("sm_120")
    with tracing("run", chip, blocks=1, threads=32) as trace:
        x = parameter("x", DType.F32, 128, Access.READ)
        tile, arrived = lang.shared("tile", DType.F32, 128), lang.Signals("arrived", 1)
        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
            arrived.copy(0, [lang.Transfer(tile, 0, x, 0, 128)], cache=lang.Cache.STREAM)
        arrived.wait(0)
    for code in generate([trace.kernel, doubling_by_tiles(chip).launches[0].kernel], chip):
        instructions = "\n".join(ptxas.disassemble(code.assembly, machine_name))
        assert re.search("UBLKCP|UTMALDG", instructions) and "CALL" not in instructions
