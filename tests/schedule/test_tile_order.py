import itertools

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.index import Axis
from fusewright.fusion import expr as e
from fusewright.fusion.nest import Nest
from fusewright.language.tracer import tracing
from fusewright.plan.kernels import declare
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.frame import Frame, Overlap
from fusewright.schedule.gpu.order import TileOrder, by_chiplet
from fusewright.simulator import simulate
from tests.support.graph_runner import SM_90


def tiles_by_block(order, rows, columns):
    """What each block of a traced kernel finds to be its tile."""
    blocks = rows * columns
    nest = Nest.dense([Axis.of("i", 2 * blocks)], e.const(0, DType.I32))
    with tracing("order", SM_90, blocks=blocks, threads=SM_90.lanes) as trace:
        frame = Frame(SM_90, nest, Overlap(), declare)
        emitter = Emitter(frame)
        place = order.locate(emitter, by_chiplet(emitter, blocks, order.chiplets), rows, columns)
        with lang.when(lang.thread().eq(0)):
            pair = lang.join([emitter.index(each) for each in place])
            frame.array(frame.outputs[0]).store(2 * lang.block(), pair)
    found = np.zeros(2 * blocks, np.int32)
    simulate(trace.kernel, [found])
    return list(map(tuple, found.reshape(-1, 2).tolist()))


@pytest.mark.parametrize("chiplets", [1, 6, 8])
@pytest.mark.parametrize("group", [1, 3, 8])
def test_it_is_a_bijection_for_any_grid(group, chiplets):
    for rows, columns in itertools.product([1, 2, 3, 7, 8, 9, 17], [1, 2, 5, 16]):
        tiles = tiles_by_block(TileOrder(group, chiplets), rows, columns)
        assert sorted(tiles) == list(itertools.product(range(rows), range(columns)))


def test_neighbouring_blocks_share_a_few_rows():
    assert {row for row, _ in tiles_by_block(TileOrder(4), 32, 32)[:128]} == {0, 1, 2, 3}


def test_each_chiplet_gets_a_run_of_the_order():
    plain, spread = (tiles_by_block(TileOrder(4, n), 7, 5) for n in (1, 8))
    assert [tile for chiplet in range(8) for tile in spread[chiplet::8]] == plain
