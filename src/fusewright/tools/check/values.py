"""What each chip does with instructions of its own: conversions, lanes that meet, and atomics."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.core.scalar import Op, evaluate
from fusewright.language.tracer import tracing
from fusewright.target.chip import Chip
from fusewright.tools.check.case import Case
from fusewright.tools.check.kernels import (
    Exercise,
    keep,
    kernel_case,
    own_part,
    random_bits,
    sink,
    small_integers,
    source,
)

_WIDTH, _BLOCKS = 4, 8


def value_cases(chip: Chip) -> Iterator[Case]:
    for dtype in ARITHMETIC_TYPES:
        if dtype.bits < 32 and dtype is not DType.BOOL:
            yield kernel_case(f"value/convert-{dtype}", conversions, chip, dtype)
    if chip.lanes > 1:
        for dtype in (DType.F32, DType.F16, DType.I32, DType.I64):
            yield kernel_case(f"value/lanes-{dtype}", lane_traffic, chip, dtype)
        for dtype in (DType.F32, DType.F16, DType.BF16, DType.I32, DType.I64):
            yield kernel_case(f"value/atomics-{dtype}", atomics, chip, dtype)


def conversions(chip: Chip, dtype: DType) -> Exercise:
    """To float32 and from it: codes of every kind, ties between them, and what is out of range."""
    count = _BLOCKS * 256
    codes = random_bits(dtype, count)
    floats = evaluate(Op.CAST, [codes], DType.F32)
    with np.errstate(all="ignore"):
        known = np.unique(floats[np.isfinite(floats)])
        ties = known / 2 + evaluate(Op.CAST, [np.roll(known, 1)], DType.F32) / 2
        special = np.array([np.nan, np.inf, -np.inf, 3e38, -7e4, 1e-40, -0.0], np.float32)
        given = np.resize(np.concatenate([special, ties[:1024], floats * np.float32(1.03)]), count)
    with tracing(
        "convert", chip, blocks=count // _WIDTH // chip.lanes, threads=chip.lanes
    ) as trace:
        at = (lang.block() * chip.lanes + lang.thread()) * _WIDTH
        narrow, wide = (source(each, count).load(at, _WIDTH) for each in (dtype, DType.F32))
        sink(DType.F32, count).store(at, narrow.to(DType.F32))
        sink(dtype, count).store(at, wide.to(dtype))
    return Exercise(trace.kernel, [codes, given], [floats, evaluate(Op.CAST, [given], dtype)])


def lane_traffic(chip: Chip, dtype: DType) -> Exercise:
    lanes = chip.lanes
    data, lane = small_integers(dtype, (2, lanes)), np.arange(lanes)
    wanted = [data[:, (lane * 5 + 3) % lanes]]
    with tracing("lanes", chip, blocks=1, threads=2 * lanes) as trace:
        x = own_part(dtype, 1)
        keep(lang.lane_read(x, (lang.lane() * 5 + 3) % lanes))
        for size in (2 << n for n in range(lanes.bit_length() - 1)):
            keep(lang.shuffle_xor(x, size // 2))
            wanted.append(data[:, lane ^ size // 2])
            for op, fold in ((Op.ADD, np.add), (Op.MAX, np.maximum)):
                keep(lang.lane_reduce(op, x, size))
                wanted.append(np.repeat(fold.reduce(data.reshape(-1, size), 1), size))
    return Exercise(trace.kernel, [data], wanted)


def atomics(chip: Chip, dtype: DType) -> Exercise:
    """Four threads of two warps meet at each element, in shared memory and in global memory."""
    threads, places = 2 * chip.lanes, chip.lanes // 2
    with tracing("atomics", chip, blocks=1, threads=threads) as trace:
        x, thread = own_part(dtype, 1), lang.thread()
        for update in (lang.atomic_add, lang.atomic_max):
            shared = lang.shared("cells", dtype, threads)
            for cells in (sink(dtype, threads), shared):
                cells.store(thread, 1)
                lang.barrier()
                update(cells, thread % places, x)
            lang.barrier()
            keep(shared.load(thread))
    data = small_integers(DType.I64, (4, places))
    results = 1 + data.sum(0), np.maximum(data.max(0), 1)
    wanted = [np.pad(x, (0, threads - places), constant_values=1) for x in np.repeat(results, 2, 0)]
    return Exercise(trace.kernel, [data], wanted)
