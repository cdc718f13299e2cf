"""Pipelines with producer warps, and with persistent blocks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright import lang as fl
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.roles import forks
from fusewright.lang import CopyAtom
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.language.tile.harness import CHIPS, counting, run, small_integers
from tests.support import ptxas

GPU = pytest.param({"target": "cuda"}, id="gpu", marks=pytest.mark.gpu)
SIMULATED = pytest.param({"target": "sm_90", "simulate": True}, id="sm_90")
COUNTS = np.array([5, 0, 1, 0, 0, 2, 7, 3, -1, 4], np.int32)  # of each tile's steps
SHARE = fl.Layout((8, 8)), fl.Layout((1, 4))


@fl.kernel
def add_steps(x: fl.Tensor, counts: fl.Tensor, out: fl.Tensor, OPTIONS: fl.Const[tuple]):
    options = dict(OPTIONS)
    pipeline = fl.Pipeline(
        lambda tile, step: [fl.local_tile(x, (8, 32), (tile, step))],
        lambda tile: counts[tile],
        scheduler=fl.TileScheduler(counts.shape[0]),
        **options,
    )
    share = fl.TiledCopy(*SHARE)
    for tile, steps in pipeline.each_tile():
        total = fl.spread(0, x.dtype, 4)
        for step in range(steps):
            (staged,) = pipeline.wait(step)
            total += share.partition(staged).load()
            if not options.get("refills", True):
                pipeline.release(step)
        share.partition(fl.local_tile(out, (8, 32), (tile, 0))).store(total)


def check_sums(where, blocks=3, **options):
    x, out = counting(80, 7 * 32), np.ones((80, 32), np.float32)
    kernel = add_steps.on(where["target"], simulate=where.get("simulate", False))
    kernel[blocks, 64](x, COUNTS, out, OPTIONS=tuple(options.items()))
    is_taken = np.arange(7)[:, None] < COUNTS.repeat(8)[:, None, None]
    assert_array_equal(out, (x.reshape(80, 7, 32) * is_taken).sum(1))


@pytest.mark.parametrize("where", [SIMULATED, GPU])
@pytest.mark.parametrize("atom", CopyAtom)
@pytest.mark.parametrize("producers", [0, 1, 4])
@pytest.mark.parametrize(
    ("stages", "keep", "refills"), [(1, 0, True), (3, 1, True), (3, 2, False), (4, 0, False)]
)
def test_tiles_of_any_length_share_one_ring(where, atom, producers, stages, keep, refills):
    check_sums(where, stages=stages, keep=keep, refills=refills, producers=producers, atom=atom)


@pytest.mark.parametrize("blocks", [1, 12])
def test_there_may_be_one_block_or_more_than_tiles(blocks):
    check_sums({"target": "sm_90", "simulate": True}, blocks, stages=2, producers=1)


@pytest.mark.parametrize("chip", [*CHIPS, "sm_120"])
def test_every_chip_runs_the_same_source(chip):
    check_sums({"target": chip, "simulate": True}, stages=3, producers=1)


@fl.kernel
def add_to_first(x: fl.Tensor, counts: fl.Tensor, out: fl.Tensor):
    how = {"scheduler": fl.TileScheduler(counts.shape[0]), "producers": 2, "starts": False}
    later = fl.Pipeline(
        lambda tile, step: [fl.local_tile(x, (8, 32), (tile, step))],
        lambda tile: counts[tile],
        stages=3,
        **how,
    )
    first = fl.Pipeline(lambda tile, _: [fl.local_tile(x, (8, 32), (tile, 0))], 1, stages=1, **how)
    later.start(others=[first])
    share = fl.TiledCopy(*SHARE)
    for tile, steps in later.each_tile():
        total = share.partition(first.wait(0)[0]).load()
        for step in range(steps):
            total += share.partition(later.wait(step)[0]).load()
        share.partition(fl.local_tile(out, (8, 32), (tile, 0))).store(total)


@pytest.mark.parametrize("chip", CHIPS)
def test_pipelines_may_share_producers_and_tiles(chip):
    x, out = counting(80, 7 * 32), np.ones((80, 32), np.float32)
    add_to_first.on(chip, simulate=True)[3, 64](x, COUNTS, out)
    is_taken = np.arange(7)[:, None] < COUNTS.repeat(8)[:, None, None]
    assert_array_equal(out, x[:, :32] + (x.reshape(80, 7, 32) * is_taken).sum(1))


def test_the_cpu_runs_it_too():
    check_sums({"target": "cpu"}, stages=3, producers=1)


@pytest.mark.parametrize("atom", [CopyAtom.TILE, CopyAtom.ASYNC])
@pytest.mark.parametrize("first", [0, 2])
def test_producers_without_a_scheduler_and_barriers_among_consumers(atom, first):
    x, out = counting(8, 7 * 32), np.zeros(64, np.float32)

    def body(x, out):
        options = {"stages": 2, "producers": 1, "atom": atom, "starts": False}
        pipeline = fl.Pipeline(lambda n: [fl.local_tile(x, (8, 32), (0, n))], 7, **options)
        pipeline.start(first)
        total = fl.Variable(fl.spread(0, x.dtype, 4))
        with fl.loop(first, 7) as step:
            total.set(total.get() + fl.TiledCopy(*SHARE).partition(*pipeline.wait(step)).load())
        out[fl.thread()] = fl.block_reduce(fl.Op.ADD, total.get())

    outcome = run(body, x=x, out=out)
    assert (out == x[:, first * 32 :].sum()).all()
    consumers, producers = forks(outcome.kernel)[0].roles
    assert (consumers.warps, producers.warps, outcome.kernel.threads) == (2, 1, 96)
    loops = outcome.all(ir.For)
    assert not any(isinstance(s, ir.Barrier) for each in loops for s in ir.walk(each.body))
    ptx = generate([outcome.kernel], named_chip("sm_90"))[0].assembly
    assert (ptx.count("bar.sync 0;"), ptx.count("bar.sync 1, 64;")) == (1, 1)
    assert "setmaxnreg" not in ptx and "sm_90a" not in ptx


@pytest.mark.parametrize("buffers", [0, 2], ids=["as it is read", "through shared memory"])
def test_consumers_compute_tiles_from_what_producers_bring(buffers):
    a, b = small_integers(256, 256, dtype=np.int8), small_integers(16, 256)
    c = np.zeros((256, 16), np.float32)

    def body(a, b, c):
        def tiles(tile, step):
            codes = fl.local_tile(a, (64, 64), (tile, step))
            doubled = fl.Computed(b.dtype, lambda row, columns, x: x.to(b.dtype) * 2, codes)
            staged = fl.Staging(doubled, (64, 64), fl.chip()).at({}, 0, 0, buffers=buffers)
            return staged, fl.local_tile(b, (16, 64), (0, step))

        mma, scheduler = fl.TiledMma(b.dtype), fl.TileScheduler(4)
        pipeline = fl.Pipeline(tiles, 4, stages=3, scheduler=scheduler, producers=4)
        with pipeline.each_tile() as (tile, steps):
            total = mma.make_fragment_C((64, 16))
            with fl.loop(0, steps) as step:
                mma.gemm(total, *pipeline.wait(step))
                mma.wait()
            mma.store(total, fl.local_tile(c, (64, 16), (tile, 0)))

    run(body, threads=128, blocks=2, a=a, b=b, c=c)
    assert_array_equal(c, 2 * a.astype(np.float32) @ b.T)


@pytest.mark.parametrize(
    ("threads", "resident", "shares"),
    [
        (256, 1, (168, 232, 40)),
        (256, 2, (80, 104, 32)),
        (128, 2, (128, 224, 32)),
        (128, 3, (80, 128, 32)),
        (384, 1, (128, 160, 32)),
        (128, 1, (0, 0, 0)),  # each thread already has all that it can use
        (64, 4, (0, 0, 0)),  # the consumers are no whole warpgroup
    ],
)
def test_consumers_get_the_registers_that_producers_spare(threads, resident, shares):
    def body(x):
        fl.occupancy(fl.Occupancy.BLOCKS, resident)
        fl.Pipeline(lambda _: [x], 1, stages=1, producers=4).wait(0)

    kernel = run(body, threads=threads, x=counting(8, 32)).kernel
    assert (kernel.most_registers, *(each.registers for each in forks(kernel)[0].roles)) == shares
    ptx = generate([kernel], named_chip("sm_90"))[0].assembly
    assert ptx.count("setmaxnreg") == (2 if shares[0] else 0)
    # With fewer at entry, the consumers would wait for ever for registers that nobody has.
    assert shares[0] in (0, ptxas.assemble(ptx, "sm_90").registers)


def test_a_scheduler_needs_no_pipeline():
    @fl.kernel
    def count(out: fl.Tensor, n: fl.Int32):
        taken = 0
        for tile in fl.TileScheduler(n).each_tile():
            taken += tile
            out[tile] = taken

    count.on("cpu")[3, 1](out := np.zeros(8, np.int32), 7)
    assert out.tolist() == [0, 1, 2, 3, 5, 7, 9, 0]


def pipeline(x, **options):
    return fl.Pipeline(lambda *_: [x], 2, stages=2, producers=1, **options)


def tiled(x, **options):
    return pipeline(x, scheduler=fl.TileScheduler(4), **options)


def stores_first(x):
    x[0, fl.lane()] = 1.0
    pipeline(x)


def captures_a_thread(x):
    lane = fl.lane()
    with fl.role(1):
        x[0, 0] = lane.to(x.dtype)


def in_a_loop(x):
    with fl.loop(0, 2):
        pipeline(x)


def in_one_warp(x):
    with fl.when(fl.warp() > 0):
        pipeline(x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (stores_first, "a write of x, which the added warps would run too"),
        (lambda x: (x[0, fl.lane()], pipeline(x)), "load that depends on the thread"),
        (captures_a_thread, "depends on another role's thread"),
        (in_a_loop, "cannot be added inside this loop"),
        (in_one_warp, "would run too|only where the whole block comes"),
        (lambda x: (pipeline(x), pipeline(x)), "adds warps in one place"),
        (lambda x: pipeline(x).start(), "starts only once"),
        (lambda x: pipeline(x, per_warp=True), "cannot have 1 producers"),
        (lambda x: pipeline(x).each_tile(), "pipeline with a scheduler"),
        (lambda x: tiled(x).wait(0), "inside `each_tile`"),
        (lambda x: tiled(x, starts=False).start(1), "`steps` says which"),
        (lambda x: tiled(x, starts=False).start(others=[tiled(x, starts=False)]), "one scheduler"),
        (lambda x: list(tiled(x).each_tile()), "takes a `with`"),
        (lambda x: fl.Pipeline(lambda _: [x], lambda _: 1, stages=1), "only if there is a sched"),
        (lambda x: fl.Pipeline(lambda _: [x], 1, stages=1, producers=31), "room for 1 to 30"),
        (lambda x: fl.TileScheduler(4, 0), "one block or more"),
    ],
)
def test_mistakes_name_their_line(mistake, message):
    with pytest.raises(KernelError, match=rf"test_producers.py:\d+: .*({message})"):
        run(mistake, x=counting(8, 32))
