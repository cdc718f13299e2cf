"""Small matmuls, `c = a @ b.T` in 64x64x64 tiles, with each kind of main loop."""

import numpy as np
from numpy.testing import assert_array_equal

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.kernel import ir
from fusewright.kernel.ir import Access
from fusewright.language.copies import tensor_map
from fusewright.language.matrices import (
    await_wgmma,
    descriptor,
    load_matrices,
    wgmma,
)
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.simulator import simulate
from fusewright.target.chips import named_chip

HOPPER = named_chip("sm_90")
GROUP_ATOM = HOPPER.group_atoms[0]
SIDE, TILE, STAGES = 64, 64 * 64, 3


def swizzle(row, column):
    return row * SIDE + (column ^ row % 8 * 8)


class Matmul:
    """The steps that the loops are made of."""

    def __init__(self, m, n, k, source):
        self.m, self.n, self.k, self.steps = m, n, k, k // SIDE
        self.sources = source("a", m, k), source("b", n, k)
        self.c = parameter("c", DType.F32, m * n, Access.WRITE)
        self.tiles = [
            lang.shared(name, DType.F16, STAGES * TILE, disjoint=True, swizzled=True)
            for name in ("a_tile", "b_tile")
        ]
        self.corner = lang.block() // (n // SIDE) * SIDE, lang.block() % (n // SIDE) * SIDE
        self.total = lang.Variable(lang.literal([0] * 32, DType.F32))

    def pieces(self, step):
        """This thread's 16-byte transfers, and whether each lies inside its matrix."""
        extents = self.m, self.n
        for tile, source, first, rows in zip(
            self.tiles, self.sources, self.corner, extents, strict=True
        ):
            for part in range(4):
                row, column = lang.thread() // 8 + 16 * part, lang.thread() % 8 * 8
                start = lang.minimum(first + row, rows - 1) * self.k + step * SIDE + column
                to = step % STAGES * TILE + swizzle(row, column)
                yield lang.Transfer(tile, to, source, start, 8), first + row < rows

    def copy_async(self, step):
        with lang.when(step < self.steps):
            for transfer, valid in self.pieces(step):
                lang.copy_async(transfer, valid)
        lang.commit_copies()

    def boxes(self, step):
        return [
            lang.TileTransfer(tile, step % STAGES * TILE, source, (step * SIDE, first))
            for tile, source, first in zip(self.tiles, self.sources, self.corner, strict=True)
        ]

    def warp_mma(self, step):
        stage, lane, total = step % STAGES * TILE, lang.lane(), self.total.get()
        totals = [total[4 * j : 4 * j + 4] for j in range(8)]
        for k in range(0, SIDE, 16):
            at = swizzle(lang.warp() * 16 + lane % 16, k + lane // 16 * 8)
            a = load_matrices(self.tiles[0], stage + at, 4)
            for j in range(8):
                at = swizzle(8 * j + lane % 8, k + lane // 8 * 8)
                b = load_matrices(self.tiles[1], stage + at, 2)
                totals[j] = lang.mma(GROUP_ATOM.warp, a, b, totals[j])
        self.total.set(lang.join(totals))

    def wgmma(self, step):
        def product(k):
            a, b = (descriptor(tile, step % STAGES * TILE + k) for tile in self.tiles)
            return ir.Wgmma(self.total.ir, a, b)

        wgmma(GROUP_ATOM, [product(k) for k in range(0, SIDE, 16)])

    def store(self):
        total = self.total.get()
        for pair in range(16):
            row = self.corner[0] + lang.warp() * 16 + lang.lane() // 4 + pair % 2 * 8
            column = self.corner[1] + lang.lane() % 4 * 2 + pair // 2 * 8
            with lang.when(row < self.m):
                self.c.store(row * self.n + column, total[2 * pair : 2 * pair + 2], alignment=2)


def _flat(name, rows, k):
    return parameter(name, DType.F16, rows * k, Access.READ)


def _boxed(name, rows, k):
    shape = {"extents": (k, rows), "strides": (1, k), "box": (SIDE, SIDE)}
    return tensor_map(ir.Parameter(name, DType.F16, rows * k, Access.READ), **shape)


def copies_and_warps(*shape):
    matmul = Matmul(*shape, _flat)
    for step in range(STAGES - 1):
        matmul.copy_async(step)
    with lang.loop(0, matmul.steps) as step:
        lang.await_copies(STAGES - 2)
        matmul.copy_async(step + STAGES - 1)
        matmul.warp_mma(step)
    matmul.store()


def boxes_and_groups(*shape):
    matmul, full = Matmul(*shape, _boxed), lang.Signals("full", STAGES)
    with lang.when(lang.thread().eq(0)):
        for slot in range(STAGES):
            full.init(slot)
        for step in range(STAGES - 1):
            full.copy(step, matmul.boxes(step))
    with lang.loop(0, matmul.steps) as step:
        full.wait(step % STAGES, step // STAGES)
        matmul.wgmma(step)
        await_wgmma(1)
        ahead = step + STAGES - 1
        with lang.when(lang.thread().eq(0) & (ahead < matmul.steps)):
            full.copy(ahead % STAGES, matmul.boxes(ahead))
    await_wgmma()
    matmul.store()


def copies_and_groups(*shape):
    matmul = Matmul(*shape, _flat)
    for step in range(STAGES - 1):
        matmul.copy_async(step)
    with lang.loop(0, matmul.steps) as step:
        lang.await_copies(STAGES - 2)
        matmul.wgmma(step)
        await_wgmma(1)
        matmul.copy_async(step + STAGES - 1)
    await_wgmma()
    matmul.store()


def one_buffer(*shape):
    matmul = Matmul(*shape, _flat)
    with lang.loop(0, matmul.steps) as step:
        for piece, _ in matmul.pieces(step):
            data = piece.source.load(piece.start, 8, alignment=8)
            piece.destination.store(piece.to % TILE, data, alignment=8)
        matmul.warp_mma(0)
    matmul.store()


def trace(pipeline, m, n, k):
    blocks = -(-m // SIDE) * (n // SIDE)
    with tracing("probe", HOPPER, blocks=blocks, threads=128) as traced:
        pipeline(m, n, k)
    return traced.kernel


def check(kernel, m, n, k):
    """Simulates a matmul on small integers, which it gets exactly right, and gives the report."""
    dice = np.random.default_rng(0)
    a, b = (dice.integers(-4, 5, (rows, k)).astype(np.float32) for rows in (m, n))
    c = np.zeros(m * n, np.float32)
    report = simulate(kernel, [*(each.astype(np.float16).ravel() for each in (a, b)), c])
    assert_array_equal(c.reshape(m, n), a @ b.T)
    return report
