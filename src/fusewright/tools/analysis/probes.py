"""Kernels that do nothing but move memory, or nothing but multiply, as fast as a chip can."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright import language as lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel import ir
from fusewright.kernel.atom import MmaAtom, WgmmaAtom
from fusewright.kernel.ir import SWIZZLE_ROW, Access, Kernel
from fusewright.language.matrices import await_wgmma, descriptor, wgmma
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.target.chip import Chip
from fusewright.tools.analysis.kernels import Unit

OPERANDS = 64  # the elements of an arithmetic probe's input

_GPU_THREADS = 256
_BLOCKS_PER_PROCESSOR = 8
_STREAMS = 4  # loads that each thread has in flight
_UNROLLED = 8
_MATRIX_SUMS = 64  # registers of accumulators, enough to hide a matrix instruction's latency


def _threads(chip: Chip) -> int:
    return _GPU_THREADS if chip.lanes > 1 else 1


def streaming(chip: Chip, most_bytes: int, *, reads: bool, writes: bool) -> Kernel:
    """Fills `target` with ones, copies `source` to it, or leaves it each thread's sum."""
    threads, width = _threads(chip), chip.vector_bytes // DType.U32.bytes
    words = most_bytes // DType.U32.bytes
    run = threads * width * max(min(8 if chip.lanes > 1 else 4096, words // threads // 256), 1)
    blocks = max(words // (_STREAMS * run), 1)
    size, name = (
        blocks * _STREAMS * run,
        "copy" if reads and writes else "read" if reads else "fill",
    )
    with tracing(f"probe_{name}", chip, blocks=blocks, threads=threads) as trace:
        source = parameter("source", DType.U32, size, Access.READ) if reads else None
        target = parameter("target", DType.U32, size if writes else blocks * threads, Access.WRITE)
        ones = lang.spread(1, DType.U32, width)
        total = lang.Variable(lang.spread(0, DType.U32, width))
        start = lang.block() * (_STREAMS * run) + lang.thread() * width
        with lang.loop(0, run, threads * width) as step:
            places = [start + step + stream * run for stream in range(_STREAMS)]
            values = [source.load(at, width, alignment=width) if source else ones for at in places]
            for at, value in zip(places, values, strict=True):
                if writes:
                    target.store(at, value, alignment=width)
                else:
                    total.set(total.get() + value)
        if not writes:
            target.store(lang.block() * threads + lang.thread(), lang.fold(Op.ADD, total.get()))
    return trace.kernel


@dataclass(frozen=True)
class ArithmeticProbe:
    """Its parameters are `steps`, `operands` and `sums`.

    If the operands are ones, each multiply-add of each step adds one to the sums.
    """

    kernel: Kernel
    flops_per_step: int


_Step = Callable[[Sequence[lang.Variable]], None]
_Body = tuple[list[lang.Variable], _Step, int]  # sums, a step, and its multiply-adds in a thread


def arithmetic(chip: Chip, unit: Unit) -> ArithmeticProbe:
    blocks, threads = chip.processors * _BLOCKS_PER_PROCESSOR, _threads(chip)
    name = f"probe_{str(unit).lower().replace(' ', '_')}"
    wgmmas = [atom for atom in chip.group_atoms if atom.warp.operands == (unit.dtype,) * 2]
    atoms = [atom for atom in chip.atoms if atom.operand is unit.dtype]
    with tracing(name, chip, blocks=blocks, threads=threads) as trace:
        steps = parameter("steps", DType.I32, 1, Access.READ).load(0)
        operands = parameter("operands", unit.dtype, OPERANDS, Access.READ)
        if not unit.is_matrix:
            sums, step, count = _multiply_adds(chip, operands)
        elif wgmmas:
            sums, step, count = _wgmma_products(chip, wgmmas[0], operands)
        else:
            largest = max(atoms, key=lambda atom: atom.m * atom.n * atom.k)
            sums, step, count = _products(chip, largest, operands)
        with lang.loop(0, steps):
            step(sums)
        totals = lang.join([lang.fold(Op.ADD, each.get()) for each in sums])
        result = parameter("sums", totals.dtype, blocks * threads, Access.WRITE)
        result.store(lang.block() * threads + lang.thread(), lang.fold(Op.ADD, totals))
    return ArithmeticProbe(trace.kernel, 2 * count * blocks * threads)


def _distinct_sums(dtype: DType, width: int, count: int) -> list[lang.Variable]:
    """A compiler would merge chains that start alike."""
    starts = (range(chain * width, (chain + 1) * width) for chain in range(count))
    return [lang.Variable(lang.literal(each, dtype)) for each in starts]


def _multiply_adds(chip: Chip, operands: lang.Array) -> _Body:
    width = max(chip.arithmetic_bytes // operands.dtype.bytes, 1)
    chains = 16 if chip.lanes > 1 else 3 * chip.registers // chip.arithmetic_bytes
    own = lang.thread() % 2  # what all lanes share may be left to a scalar unit
    a, b = operands.load(own, width), operands.load(own + width, width)

    def step(sums: Sequence[lang.Variable]) -> None:
        for each in [*sums] * _UNROLLED:
            each.set(lang.fma(each.get(), a, b))

    return _distinct_sums(operands.dtype, width, chains), step, _UNROLLED * chains * width


def _products(chip: Chip, atom: MmaAtom, operands: lang.Array) -> _Body:
    width = atom.c.size // chip.lanes
    chains = max(_MATRIX_SUMS // width, 2)
    a = operands.load(0, atom.a.size // chip.lanes)
    b = operands.load(0, atom.b.size // chip.lanes).to(atom.operands[1])

    def step(sums: Sequence[lang.Variable]) -> None:
        for each in sums:
            each.set(lang.mma(atom, a, b, each.get()))

    count = chains * atom.m * atom.n * atom.k // chip.lanes
    return _distinct_sums(atom.accumulator, width, chains), step, count


def _wgmma_products(chip: Chip, atom: WgmmaAtom, operands: lang.Array) -> _Body:
    columns, warp = max(atom.widths), atom.warp
    depth, width = SWIZZLE_ROW // warp.operand.bytes, chip.vector_bytes // warp.operand.bytes
    tile = lang.shared("tile", warp.operand, columns * depth, swizzled=True)
    for start in range(0, columns * depth, _GPU_THREADS * width):
        tile.store(start + lang.thread() * width, operands.load(0, width), alignment=width)
    lang.barrier()
    slices = [descriptor(tile, start) for start in range(0, depth, warp.k)] * _UNROLLED

    def step(sums: Sequence[lang.Variable]) -> None:
        wgmma(atom, [ir.Wgmma(sums[0].ir, each, each) for each in slices])
        await_wgmma()  # another warpgroup keeps the unit busy meanwhile

    held = warp.m * columns // chip.lanes
    total = lang.Variable(lang.spread(0, warp.accumulator, held))
    return [total], step, len(slices) * held * warp.k
