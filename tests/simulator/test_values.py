"""The simulator computes what the IR says."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.layout import Layout
from fusewright.core.scalar import Op, evaluate
from fusewright.errors import KernelError
from fusewright.kernel.atom import MmaAtom
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.simulator import launch, simulate, warp
from fusewright.target.chips import named_chip
from tests.kernel.support import fault, ints, run, shared_ints, tracing

READ, WRITE = Access.READ, Access.WRITE


def test_vectors_are_permuted_and_reinterpreted(chip):
    count = 6 * chip.lanes
    with tracing(chip) as trace:
        x, y = parameter("x", DType.U8, 4 * count, READ), ints("y", 2 * count)
        at = lang.block() * trace.threads + lang.thread()
        word = x.load(at * 4, 4, alignment=4)[[3, 2, 1, 0]].view(DType.U32)
        merged = lang.merge_bits(word, 0xFF00FF00, 0x80000001).view(DType.I32)
        y.store(at * 2, lang.join([merged, lang.block()]), alignment=2)
    result = run(trace.kernel)
    expected = (result["x"].view(">u4") & 0xFF00FF00) ^ 0x80000001
    assert_array_equal(result["y"][::2].view(np.uint32), expected)
    assert_array_equal(result["y"][1::2], np.arange(count) // trace.threads)


def test_vectors_of_offsets_gather_and_scatter(chip):
    with tracing(chip, blocks=1) as trace:
        x, y = ints("x", 2 * trace.threads, READ), ints("y", 2 * trace.threads)
        apart = lang.thread() + lang.literal([0, trace.threads], DType.I32)
        y.store(lang.thread() * 2 + lang.literal([1, 0], DType.I32), x.load(apart))
    result = run(trace.kernel)
    assert_array_equal(result["y"].reshape(-1, 2), result["x"].reshape(2, -1)[::-1].T)


def test_narrow_floats_round_at_every_step(chip):
    with tracing(chip, warps=1, blocks=1) as trace:
        x = parameter("x", DType.F16, chip.lanes, WRITE)
        x.store(lang.thread(), x.load(lang.thread()) + 4096 - 4096)
    assert set(run(trace.kernel)["x"] % 4) == {0}


def test_threads_take_their_own_paths(chip):
    with tracing(chip) as trace:
        y = ints("y", 3 * trace.threads)
        at = lang.block() * trace.threads + lang.thread()
        total = lang.Variable(lang.literal(0, DType.I32))
        with lang.loop(at % 3, at % 11, 2) as i:
            with lang.when((i + lang.block()) % 3 < 1):
                total.set(total.get() + i)
            with lang.otherwise():
                total.set(total.get() * 2 + 1)
        y.store(at, total.get())

    def expected(at):
        total = 0
        for i in range(at % 3, at % 11, 2):
            total = total + i if (i + at // trace.threads) % 3 < 1 else total * 2 + 1
        return total

    assert run(trace.kernel)["y"].tolist() == list(map(expected, range(3 * trace.threads)))


@pytest.mark.parametrize("group", [4, 32])
def test_lanes_reduce_and_read(chip, group):
    with tracing(chip) as trace:
        sums, turned = (ints(name, 3 * trace.threads) for name in ("sums", "turned"))
        at = lang.block() * trace.threads + lang.thread()
        sums.store(at, lang.lane_reduce(Op.ADD, at * at, group))
        turned.store(at, lang.lane_read(at, (lang.lane() + 1) % chip.lanes))
    result, at = run(trace.kernel), np.arange(3 * trace.threads)
    assert_array_equal(result["sums"], (at * at).reshape(-1, group).sum(1).repeat(group))
    assert_array_equal(result["turned"], np.roll(at.reshape(-1, chip.lanes), -1, 1).ravel())


_MFMA_OPERAND = Layout(((16, 4), 4), ((1, 64), 16))
_MFMA = MmaAtom(
    "mfma", 16, 16, 16, DType.F16, DType.F32,
    _MFMA_OPERAND, _MFMA_OPERAND, Layout(((16, 4), 4), ((16, 4), 1)),
)  # fmt: skip
_REPEATED_OPERAND = Layout(((16, 2), 16), ((1, 0), 16))
_WMMA = MmaAtom(
    "wmma", 16, 16, 16, DType.I8, DType.I32,
    _REPEATED_OPERAND, _REPEATED_OPERAND, Layout(((16, 2), 8), ((16, 1), 2)),
)  # fmt: skip


@pytest.mark.parametrize(
    ("atom", "lanes"),
    [*((atom, 32) for atom in named_chip("sm_90").atoms), (_MFMA, 64), (_WMMA, 32)],
)
def test_mma_multiplies_by_the_atoms_layouts(atom, lanes):
    def offsets(layout):
        return lang.join([layout(lang.lane(), value) for value in range(layout.size // lanes)])

    with tracing(replace(named_chip("sm_90"), lanes=lanes, atoms=(atom,)), warps=1) as trace:
        a = parameter("a", atom.operand, 3 * atom.m * atom.k, READ)
        b = parameter("b", atom.operands[1], atom.n * atom.k, READ)
        c = parameter("c", atom.accumulator, 3 * atom.m * atom.n, WRITE)
        own_a = a.load(offsets(atom.a) + lang.block() * (atom.m * atom.k))
        at = offsets(atom.c) + lang.block() * (atom.m * atom.n)
        c.store(at, lang.mma(atom, own_a, b.load(offsets(atom.b)), c.load(at)))
    shapes = (3, atom.k, atom.m), (atom.k, atom.n), (3, atom.n, atom.m)
    random = np.random.default_rng(0)
    least = [0 if dtype is DType.U8 else -8 for dtype in (*atom.operands, atom.accumulator)]
    a, b, c = (random.integers(low, 8, shape) for low, shape in zip(least, shapes, strict=True))
    result = run(trace.kernel, a=a.ravel(), b=b.ravel(), c=c.ravel())
    assert_array_equal(result["c"], (c + np.einsum("bkm,kn->bnm", a, b)).ravel())


@pytest.mark.parametrize("batch_lanes", [1, 128, 1 << 14])
def test_blocks_diverge_around_barriers_in_any_batch(chip, monkeypatch, batch_lanes):
    monkeypatch.setattr(launch, "_BATCH_LANES", batch_lanes)
    with tracing(chip, blocks=5) as trace:
        y, tile = ints("y", 5 * trace.threads), shared_ints(trace.threads)
        at = lang.block() * trace.threads + lang.thread()
        with lang.loop(0, lang.block()):
            tile.store(lang.thread(), y.load(at))
            y.store(at, tile.load((lang.thread() + 1) % trace.threads))
    rows = np.arange(5 * trace.threads).reshape(5, -1)
    expected = [np.roll(row, -block) for block, row in enumerate(rows)]
    assert_array_equal(run(trace.kernel)["y"].reshape(5, -1), expected)


def test_blocks_of_one_thread():
    with tracing(replace(named_chip("sm_90"), lanes=1), warps=1) as trace:
        y, tile = ints("y", 24), shared_ints(8)
        tile.store(0, y.load(lang.block() * 8, 8))
        with lang.loop(0, 8) as i:
            y.store(lang.block() * 8 + i, tile.load(7 - i))
    assert_array_equal(run(trace.kernel)["y"], np.arange(24).reshape(3, 8)[:, ::-1].ravel())


def test_the_last_warp_may_be_partial(chip):
    threads = chip.lanes + 5
    with tracing(chip, blocks=1) as trace:
        y, tile = ints("y", threads), shared_ints(threads)
        tile.store(lang.thread(), lang.thread())
        y.store(lang.thread(), tile.load(threads - 1 - lang.thread()))
    assert_array_equal(run(replace(trace.kernel, threads=threads))["y"], np.arange(threads)[::-1])


def test_arguments_must_fit_their_parameters(chip):
    with tracing(chip) as trace:
        ints("x", 4)
    fault(trace.kernel, "x needs a flat array of 4 int32", x=[1, 2, 3])
    with pytest.raises(KernelError, match="got float64"):
        simulate(trace.kernel, [np.zeros(4)])
    with pytest.raises(KernelError, match="expected 1 arguments, got 0"):
        simulate(trace.kernel, [])


def test_a_statement_runs_once_for_a_warp_of_every_block(chip, monkeypatch):
    shapes = []

    def recording(*operation):
        result = evaluate(*operation)
        shapes.append(result.shape)
        return result

    monkeypatch.setattr(warp, "evaluate", recording)
    with tracing(chip, blocks=200) as trace:
        _ = lang.block() * 3 + lang.thread() * 5
    run(trace.kernel)
    assert shapes == [(200, 1, 1), (1, chip.lanes, 1), (200, chip.lanes, 1)] * 2
