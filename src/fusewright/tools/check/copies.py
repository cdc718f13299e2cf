"""Each way into and out of shared memory that a chip has, alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusewright import language as lang
from fusewright.core.dtypes import Array, DType
from fusewright.kernel import ir
from fusewright.kernel.atom import TF32_BITS
from fusewright.kernel.ir import Access, Cache
from fusewright.language.copies import PlainBox, RoundedBox, tensor_map
from fusewright.language.matrices import load_matrices, load_transposed
from fusewright.language.tracer import tracing
from fusewright.target.chip import Chip, Family
from fusewright.tools.check.case import Case
from fusewright.tools.check.kernels import (
    Exercise,
    keep,
    kernel_case,
    own_part,
    random_bits,
    sink,
    source,
    swizzled,
)

_MAPPED = 4096  # elements under a tensor map


class _Box(NamedTuple):
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    sizes: tuple[int, ...]
    corner: tuple[int, ...]
    cache: Cache = Cache.DEFAULT


_BOXES = {
    "inside": _Box(DType.U16, (128, 32), (1, 128), (64, 16), (64, 8)),
    "ragged": _Box(DType.U16, (77, 21), (1, 80), (64, 16), (64, 13), Cache.STREAM),
    "padded": _Box(DType.U16, (20, 3), (1, 24), (64, 8), (-8, -2)),
    "overlapping": _Box(DType.U8, (128, 20), (1, 16), (128, 24), (0, 0)),
    "permuted": _Box(DType.U32, (32, 5, 6), (1, 320, 32), (32, 2, 4), (0, 4, 3)),
    "five-axes": _Box(
        DType.U16, (64, 3, 4, 2, 2), (1, 64, 64, 8, 512), (64, 2, 2, 2, 1), (0, 2, -1, 0, 1)
    ),
    "one-axis": _Box(DType.U32, (40,), (1,), (32,), (16,)),
    "lines-of-64": _Box(DType.U8, (80, 21), (1, 80), (64, 16), (32, 8)),
    "lines-of-32": _Box(DType.U8, (80, 21), (1, 80), (32, 16), (64, 8)),
    "unswizzled": _Box(DType.U16, (77, 21), (1, 80), PlainBox((24, 8)), (64, 15)),
    "tf32": _Box(DType.F32, (40, 21), (1, 40), RoundedBox((32, 8)), (0, 2)),
}


def copy_cases(chip: Chip) -> Iterator[Case]:
    if chip.lanes == 1:
        return
    for words in (1, 2, 4):
        yield kernel_case(f"copy/registers-{4 * words}", through_registers, chip, words)
    for size in chip.async_copy_bytes if chip.async_copy else ():
        yield kernel_case(f"copy/async-{size}", thread_copies, chip, size // 4)
    if chip.matrix_loads:
        yield kernel_case("copy/ldmatrix-4-bytes", matrix_load, chip, DType.U8, 4, False)
        for count, transposed in ((n, t) for n in (1, 2, 4) for t in (False, True)):
            name = f"copy/ldmatrix-{count}{'-transposed' * transposed}"
            yield kernel_case(name, matrix_load, chip, DType.U16, count, transposed)
    for dtype in (DType.U8, DType.U16) if chip.transposing_loads else ():
        yield kernel_case(f"copy/transposed-{dtype}", transposing_load, chip, dtype)
    if chip.bulk_copy:
        for cache in (Cache.DEFAULT, Cache.STREAM):
            yield kernel_case(f"copy/bulk-{cache.value}", bulk_copies, chip, cache)
        for name, box in _BOXES.items():
            yield kernel_case(f"copy/tma-{name}", box_copy, chip, box)
        yield kernel_case("copy/tma-im2col", pixel_copy, chip)
    if chip.tensor_copy:
        yield kernel_case("copy/tdm", tensor_copy, chip)


def through_registers(chip: Chip, words: int) -> Exercise:
    """Every third thread's load is guarded off, at an offset that is far outside."""
    threads = 2 * chip.lanes
    size = threads * words
    with tracing("copy", chip, blocks=1, threads=threads) as trace:
        x, tile, thread = (
            source(DType.U32, size),
            lang.shared("tile", DType.U32, size),
            lang.thread(),
        )
        valid = thread % 3 > 0
        at = lang.select(valid, thread * words, 1 << 24)
        loaded = lang.Variable(lang.spread(0, DType.U32, words))
        with lang.when(valid):
            loaded.set(x.load(at, words, alignment=words))
        tile.store(thread * words, loaded.get(), alignment=words)
        keep(tile.load(size - words - thread * words, words, alignment=words))
    data = random_bits(DType.U32, size).reshape(threads, words)
    wanted = data * (np.arange(threads) % 3 > 0)[:, None]
    return Exercise(trace.kernel, [data], [wanted[::-1]], r"ld\.shared|ds_(read|load)")


def thread_copies(chip: Chip, words: int) -> Exercise:
    """Neighbours swap their runs on the way. In the second batch, every third thread gets zeros."""
    threads = 2 * chip.lanes
    size = threads * words
    with tracing("copy", chip, blocks=1, threads=threads) as trace:
        x, thread = source(DType.U32, 2 * size), lang.thread()
        tiles, at = [lang.shared("tile", DType.U32, size) for _ in range(2)], thread * words
        tiles[1].store(at, lang.spread(7, DType.U32, words))
        for half, tile in enumerate(tiles):
            transfer = lang.Transfer(tile, at, x, half * size + (thread ^ 1) * words, words)
            lang.copy_async(transfer, thread % 3 > 0 if half else True)
            lang.commit_copies()
        for half, tile in enumerate(tiles):
            lang.await_copies(1 - half)
            keep(tile.load(size - words - at, words))
    data = random_bits(DType.U32, 2 * size).reshape(2, threads, words)
    wanted = data[:, np.arange(threads) ^ 1]
    wanted[1, ::3] = 0
    instruction = r"cp\.async\.c" if chip.family is Family.NVIDIA else r"load.*[ _]lds"
    return Exercise(trace.kernel, [data], list(wanted[:, ::-1]), instruction)


def matrix_load(chip: Chip, dtype: DType, count: int, transposed: bool) -> Exercise:
    row = 16 // dtype.bytes
    with tracing("matrices", chip, blocks=1, threads=32) as trace:
        tile, lane = lang.shared("tile", dtype, 32 * row), lang.lane()
        tile.store(lane * row, own_part(dtype, row), alignment=row)
        keep(load_matrices(tile, lane * 5 % 32 * row, count, transposed=transposed))
    data = random_bits(dtype, 32 * row)
    matrices = data.reshape(32, row)[np.arange(8 * count) * 5 % 32].reshape(count, 8, row)
    by_lane = (matrices.swapaxes(1, 2) if transposed else matrices).reshape(count, 32, -1)
    instruction = rf"ldmatrix.*x{count}{'.trans' * transposed}"
    return Exercise(trace.kernel, [data], [by_lane.swapaxes(0, 1)], instruction)


def transposing_load(chip: Chip, dtype: DType) -> Exercise:
    run, lanes, columns = ir.TRANSPOSED_BYTES // dtype.bytes, chip.lanes, ir.TRANSPOSED_COLUMNS
    with tracing("columns", chip, blocks=1, threads=lanes) as trace:
        tile, lane = lang.shared("tile", dtype, lanes * run), lang.lane()
        tile.store(lane * run, own_part(dtype, run), alignment=run)
        keep(load_transposed(tile, lane * 5 % lanes * run))
    data = random_bits(dtype, lanes * run)
    matrices = data.reshape(lanes, run)[np.arange(lanes) * 5 % lanes].reshape(-1, run, columns)
    return Exercise(trace.kernel, [data], [matrices.swapaxes(1, 2)], r"ds_\w+_tr")


def bulk_copies(chip: Chip, cache: Cache) -> Exercise:
    """They fill two stages, phase after phase."""
    steps, tile = 7, 256
    with tracing("stages", chip, blocks=2, threads=64) as trace:
        x, y = source(DType.U32, 2 * steps * tile), sink(DType.U32, 2 * tile)
        stages, arrived = lang.shared("stages", DType.U32, 2 * tile), lang.Signals("arrived", 2)

        def fetch(step: lang.Value | int) -> None:
            to, start = step % 2 * tile, (lang.block() * steps + step) * tile
            halves = [lang.Transfer(stages, to + at, x, start + at, 128) for at in (0, 128)]
            arrived.copy(step % 2, halves, cache)

        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
            arrived.init(1)
            fetch(0)
        total, own = lang.Variable(lang.spread(0, DType.U32, 4)), lang.thread() * 4
        with lang.loop(0, steps, unroll=2) as step:
            lang.barrier()
            with lang.when(lang.thread().eq(0) & (step + 1 < steps)):
                fetch(step + 1)
            arrived.wait(step % 2, step // 2)
            total.set(total.get() + stages.load(step % 2 * tile + own, 4, alignment=4))
        y.store(lang.block() * tile + own, total.get(), alignment=4)
    data = random_bits(DType.U32, 2 * steps * tile)
    wanted = data.reshape(2, steps, tile).sum(axis=1, dtype=np.uint32)
    return Exercise(trace.kernel, [data], [wanted], r"cp\.async\.bulk\.shared")


def _box_kernel(chip: Chip, box: _Box, windows: Sequence[tuple[int, int, int]] = ()) -> ir.Kernel:
    count, skipped = math.prod(box.sizes), ir.SWIZZLE_ROWS * ir.SWIZZLE_ROW // box.dtype.bytes
    with tracing("box", chip, blocks=1, threads=32) as trace:
        whole = ir.Parameter("source", box.dtype, _MAPPED, Access.READ)
        x = tensor_map(whole, box.extents, box.strides, box.sizes, windows=windows)
        y, arrived = sink(box.dtype, count), lang.Signals("arrived", 1)
        tile = lang.shared("tile", box.dtype, skipped + count, swizzled=True)
        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
            arrived.copy(0, [lang.TileTransfer(tile, skipped, x, box.corner)], box.cache)
        arrived.wait(0)
        with lang.loop(lang.thread(), count, 32) as at:
            y.store(at, tile.load(skipped + at))
    return trace.kernel


def box_copy(chip: Chip, box: _Box) -> Exercise:
    """What is outside arrives as zeros."""
    data = arrives = random_bits(box.dtype, _MAPPED)
    if isinstance(box.sizes, RoundedBox):  # a little less than what TF32 holds rounds up to that
        bits = np.random.default_rng(0).standard_normal(_MAPPED, np.float32).view(np.uint32)
        data, arrives = (((bits & TF32_BITS) - less).view(np.float32) for less in (5, 0))
    row_bytes = box.sizes[0] * box.dtype.bytes
    places = np.indices(box.sizes[::-1]).reshape(len(box.sizes), -1)[::-1].T + box.corner
    inside = ((places >= 0) & (places < box.extents)).all(axis=1)
    wanted = np.where(inside, arrives[places @ box.strides * inside], 0)
    wanted = wanted if isinstance(box.sizes, PlainBox) else swizzled(wanted, row_bytes)
    instruction = rf"cp\.async\.bulk\.tensor\.{len(box.sizes)}d"
    return Exercise(_box_kernel(chip, box), [data], [wanted], instruction)


def pixel_copy(chip: Chip) -> Exercise:
    """One tap of a padded 3x3 window, for pixels that run on from one image into the next."""
    images, height, width, channels, pixels = 2, 5, 6, 64, 32
    extents = channels, width, height, images
    strides = tuple(math.prod(extents[:axis]) for axis in range(4))
    box = _Box(DType.U16, extents, strides, (channels, pixels), (0, 1, 1, 0, 2, 0))
    data = random_bits(box.dtype, _MAPPED)
    planes = data[: math.prod(extents)].reshape(extents[::-1])
    tapped = np.pad(planes, ((0, 0), (1, 1), (1, 1), (0, 0)))[:, :height, 2:]
    wanted: Array = tapped.reshape(-1, channels)[2 * width + 2 :][:pixels]
    kernel = _box_kernel(chip, box, [(-1, -1, 1)] * 2)
    return Exercise(kernel, [data], [swizzled(wanted)], r"\.im2col")


def tensor_copy(
    chip: Chip,
    padding: int = 8,
    start: Callable[[], lang.Value | int] = lambda: 3 * 200 + 16,
    wait: Callable[[], None] = lang.await_tensor_copies,
) -> Exercise:
    """Each of two waves copies 8 rows of 64, with gaps. Only 11 rows and 50 columns exist."""
    pitch = 64 + padding
    with tracing("box", chip, blocks=1, threads=2 * chip.lanes) as trace:
        tile, x = lang.shared("tile", DType.F16, 16 * pitch), source(DType.F16, 14 * 200)
        first, y = lang.warp() * 8, sink(DType.F16, 16 * 64)
        row = lang.Transfer(tile, first * pitch, x, start() + first * 200, 64)
        lang.copy_tensor(row, rows=8, stride=200, padding=padding, inside=(11 - first, 50))
        wait()
        for at in range(16):
            y.store(at * 64 + lang.thread(), tile.load(at * pitch + lang.thread()))
    data, wanted = np.arange(14 * 200).reshape(14, 200).astype(np.float16), np.zeros((16, 64))
    wanted[:11, :50] = data[3:, 16:66]
    return Exercise(trace.kernel, [data], [wanted], "tensor_load_to_lds")
