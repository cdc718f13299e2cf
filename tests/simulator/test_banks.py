"""Bank conflicts, in extra wavefronts for each warp."""

import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.simulator import simulate
from tests.kernel.support import here, shared_ints, tracing


@pytest.mark.parametrize(
    ("dtype", "stride", "width", "alignment", "extra_per_32_lanes"),
    [
        (DType.F32, 0, 1, 1, 0),
        (DType.F32, 1, 1, 1, 0),
        (DType.F32, 2, 1, 1, 1),
        (DType.F32, 32, 1, 1, 31),
        (DType.F32, 33, 1, 1, 0),
        (DType.F16, 1, 1, 1, 0),  # neighbours share a word
        (DType.F16, 4, 1, 1, 1),
        (DType.F32, 2, 2, 2, 0),  # two phases of 16 lanes
        (DType.F32, 4, 4, 4, 0),  # four phases of 8 lanes
        (DType.F32, 32, 4, 4, 4 * 7),
        (DType.F32, 4, 4, 1, 4 * 3),  # four scalar loads
        (DType.F32, 8, 8, 8, 2 * 4 * 1),  # two loads of 16 bytes
    ],
)
def test_strided_loads(chip, dtype, stride, width, alignment, extra_per_32_lanes):
    with tracing(chip) as trace:
        tile = lang.shared("tile", dtype, 40 * chip.lanes)
        with lang.loop(lang.thread(), 40 * chip.lanes, trace.threads) as at:
            tile.store(at, 0)
        _, line = tile.load(lang.lane() * stride, width, alignment=alignment), here()
    extra = extra_per_32_lanes * 3 * trace.threads // 32
    assert simulate(trace.kernel, []).bank_conflicts == ({line: extra} if extra else {})


def test_only_active_lanes_conflict(chip):
    with tracing(chip) as trace, lang.when(lang.thread() < lang.block() + 2):
        _, line = shared_ints(128).store(lang.thread() * 32, 0), here()
    assert simulate(trace.kernel, []).bank_conflicts == {line: 1 + 2 + 3}
    assert simulate(trace.kernel, [], banks=64).bank_conflicts == {line: 0 + 1 + 1}
