"""Races in shared and global memory, and what orders accesses so that there are none."""

import itertools
import random

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.kernel.ir import Access
from fusewright.language.memory import parameter
from fusewright.simulator import history, launch
from tests.kernel.support import fault, here, ints, lines_in, run, shared_ints, tracing

pytestmark = pytest.mark.usefixtures("no_derived_barriers")


def _synchronise(barrier):
    if barrier:
        lang.barrier(warp_only=barrier == "warp")


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("kinds", ["write-read", "read-write", "write-write"])
@pytest.mark.parametrize(
    ("partner", "barrier", "races"),
    [
        ("self", None, False),
        ("lane", None, True),
        ("lane", "warp", False),
        ("lane", "block", False),
        ("warp", None, True),
        ("warp", "warp", True),
        ("warp", "block", False),
    ],
)
def test_two_accesses(chip, space, kinds, partner, barrier, races):
    lines = set()

    def access(kind, at):
        if kind == "read":
            tile.load(at), lines.add(here())
        else:
            tile.store(at, 1), lines.add(here())

    with tracing(chip, blocks=1) as trace:
        tile = shared_ints(trace.threads) if space == "shared" else ints("tile", trace.threads)
        tile.store(lang.thread(), 0)
        lang.barrier()
        first, second = kinds.split("-")
        access(first, lang.thread())
        _synchronise(barrier)
        access(second, lang.thread() ^ {"self": 0, "lane": 1, "warp": chip.lanes}[partner])
    if races:
        assert lines_in(fault(trace.kernel, r"race on tile\[\d+\]")) == lines
    else:
        run(trace.kernel)


def test_a_read_that_runs_before_its_only_write_is_a_race(chip):
    with tracing(chip) as trace:
        tile = shared_ints(1)
        with lang.when(lang.thread().eq(chip.lanes)):
            _, written = tile.store(0, 1), here()
        _, read = tile.load(0), here()
    assert lines_in(fault(trace.kernel, r"race on tile\[0\]")) == {written, read}


def test_lanes_that_store_to_one_element(chip):
    with tracing(chip) as trace:
        shared_ints(trace.threads).store(lang.thread() // 2, 1)
    fault(trace.kernel, r"tile\[0\]: written by thread 1 .* written by thread 0 .* at once")


def test_a_barrier_orders_only_the_blocks_that_pass_it(chip):
    with tracing(chip) as trace:
        tile = shared_ints(trace.threads)
        tile.store(lang.thread(), 1)
        with lang.when(lang.block() < 2):
            lang.barrier()
        tile.load(lang.thread() ^ 1)
    fault(trace.kernel, "race on tile.* of block 2")


def test_a_per_warp_array_in_two_warps(chip):
    def kernel(partner):
        with tracing(chip) as trace:
            tile = shared_ints(trace.threads, per_warp=True)
            tile.store(lang.thread(), 1)
            lang.barrier()
            tile.load(lang.thread() ^ partner)
        return trace.kernel

    run(kernel(1))
    assert len(lines_in(fault(kernel(chip.lanes), "is per_warp, but two warps use it"))) == 2


@pytest.mark.parametrize("batch_lanes", [1, 1 << 14])
def test_blocks_race_whatever_their_barriers(chip, monkeypatch, batch_lanes):
    monkeypatch.setattr(launch, "_BATCH_LANES", batch_lanes)

    def kernel(access, shift):
        with tracing(chip) as trace:
            y = ints("y", 3, access)
            y.load((lang.block() + shift) % 3, cache=lang.Cache.COHERENT)
            lang.barrier()
            with lang.when(lang.thread().eq(0)):
                y.store(lang.block(), 1)
        return trace.kernel

    run(kernel(Access.WRITE, 0))
    run(kernel(Access.FLAG, 1))
    fault(kernel(Access.WRITE, 1), r"race on y\[")


def _split_sum(chip, *, release=True, acquire=True, cache=lang.Cache.COHERENT, counters=1):
    """Each block stores a part, and the last to arrive adds them up."""
    with tracing(chip, blocks=4) as trace:
        parts, y = ints("parts", 4 * trace.threads), ints("y", trace.threads)
        count = parameter("count", DType.U32, 2, Access.WRITE)
        is_last = lang.shared("is_last", DType.BOOL, 1)
        parts.store(lang.block() * trace.threads + lang.thread(), lang.block() + lang.thread())
        _synchronise(release and "block")
        with lang.when(lang.thread().eq(trace.threads - 1)):
            is_last.store(0, count.arrive(lang.block() % counters, 4 // counters))
        _synchronise(acquire and "block")
        with lang.when(is_last.load(0) & (lang.block() > 2) if acquire else lang.block() > 2):
            four = lang.thread() + lang.literal(np.arange(4) * trace.threads, DType.I32)
            y.store(lang.thread(), lang.fold(Op.ADD, parts.load(four, cache=cache)))
    return trace.kernel


@pytest.mark.parametrize("batch_lanes", [1, 1 << 14])
def test_arrivals_order_blocks(chip, monkeypatch, batch_lanes):
    monkeypatch.setattr(launch, "_BATCH_LANES", batch_lanes)
    zero = {"count": [0, 0]}
    result = run(_split_sum(chip), **zero)
    assert result["y"].tolist() == [6 + 4 * thread for thread in range(2 * chip.lanes)]
    assert result["count"].tolist() == [0, 0]
    fault(_split_sum(chip, cache=lang.Cache.DEFAULT), "needs Cache.COHERENT", **zero)
    for mistake in ({"release": False}, {"acquire": False}, {"counters": 2}):
        fault(_split_sum(chip, **mistake), "race on parts.* nothing to order", **zero)
    fault(_split_sum(chip), r"count\[0\] already holds 9", count=[9, 0])


def test_arrivals_chain_through_counters(chip):
    with tracing(chip, warps=1, blocks=4) as trace:
        parts, y = ints("parts", 4), ints("y", 1)
        count = parameter("count", DType.U32, 3, Access.WRITE)
        with lang.when(lang.thread().eq(0)):
            parts.store(lang.block(), lang.block() + 1)
            with lang.when(count.arrive(lang.block() // 2, 2)), lang.when(count.arrive(2, 2)):
                y.store(0, lang.fold(Op.ADD, parts.load(0, 4, cache=lang.Cache.COHERENT)))
    assert run(trace.kernel, count=[0, 0, 0])["y"] == [10]


def _has_race(steps, lanes):
    """Tries every pair of accesses."""
    for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(steps), 2):
        if isinstance(first, str) or isinstance(second, str) or not (first[0] or second[0]):
            continue
        between = steps[i:j]
        for (a, x), (b, y) in itertools.product(first[1].items(), second[1].items()):
            ordered = (
                a == b or "block" in between or ("warp" in between and a // lanes == b // lanes)
            )
            if x == y and not ordered:
                return True
    return False


@pytest.mark.parametrize("logged_cells", [0, 1 << 22])
def test_races_are_found_as_by_brute_force(chip, monkeypatch, logged_cells):
    monkeypatch.setattr(history, "_MOST_LOGGED_CELLS", logged_cells)
    dice, verdicts = random.Random(logged_cells + chip.lanes), []
    threads = [0, 1, 2, chip.lanes, chip.lanes + 1]

    def step():
        if dice.random() < 0.4:
            return dice.choice(["warp", "warp", "block"])
        writes = dice.random() < 0.25
        chosen = dice.sample(threads, 1 if writes else dice.randint(1, 3))
        return writes, {thread: dice.randrange(2) for thread in chosen}

    for _ in range(100):
        steps = [step() for _ in range(8)]
        table = np.full((len(steps), 2 * chip.lanes), -1)
        with tracing(chip, blocks=1) as trace:
            places, tile = ints("places", table.size, Access.READ), ints("tile", 2)
            for row, each in enumerate(steps):
                if isinstance(each, str):
                    _synchronise(each)
                    continue
                writes, elements = each
                table[row, list(elements)] = list(elements.values())
                at = places.load(lang.thread() + row * trace.threads)
                with lang.when(at >= 0):
                    tile.store(at, 1) if writes else tile.load(at)
        verdicts.append(_has_race(steps, chip.lanes))
        if verdicts[-1]:
            fault(trace.kernel, "race on tile", places=table.ravel())
        else:
            run(trace.kernel, places=table.ravel())
    assert 20 < sum(verdicts) < 80
