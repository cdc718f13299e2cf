import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import Axis, Index
from fusewright.core.swizzle import Swizzle, swizzled
from fusewright.language.tile.shared_tiles import TileShape
from fusewright.target.chips import named_chip


@pytest.mark.parametrize("chip", ["sm_90", "gfx942", "gfx950", "gfx1201"])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize(
    "sizes", [(DType.F16, 64, 64, False), (DType.F16, 96, 64, True), (DType.U8, 40, 32, False)]
)
def test_a_swizzled_tile_holds_each_element_once(sizes, dense, chip):
    shape = TileShape.of(*sizes, dense).suited_to(named_chip(chip))
    offsets = swizzled(shape.layout(*np.indices((shape.outer, shape.depth))), shape.swizzles)
    assert np.unique(offsets).size == offsets.size and offsets.max() < shape.size
    line, along = map(int, shape.element_at(Index.of(offsets[27, 19])))
    assert (line, along) == ((19, 27) if shape.transposed else (27, 19))


@pytest.mark.parametrize("swizzle", [Swizzle(3, 3, 3), Swizzle(2, 0, 5), Swizzle(2, 1, -3)])
def test_a_swizzle_does_the_same_to_an_index_as_to_a_number(swizzle):
    axis = Axis.of("offset", 1024)
    index = swizzle(axis.index)
    assert all(int(index.substitute({axis: n})) == swizzle(n) for n in range(0, 1024, 7))
