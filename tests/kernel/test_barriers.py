"""Where barriers are derived, and that the simulator agrees that they are enough."""

import random
from dataclasses import replace

import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import KernelError
from fusewright.kernel import ir
from fusewright.kernel.barriers import insert_barriers
from fusewright.kernel.ir import Access
from tests.kernel.support import fault, here, ints, lines_in, outline, run, shared_ints, tracing


def _check(trace, expected):
    assert outline(trace.kernel.body) == expected
    assert outline(insert_barriers(trace.kernel).body) == expected
    run(trace.kernel)


class Tile:
    """Each thread writes its own element, and reads that of one as far away as it may."""

    def __init__(self, trace, *, per_warp=False):
        self.array = shared_ints(trace.threads, per_warp=per_warp)
        self.partner = lang.thread() ^ ((trace.chip.lanes if per_warp else trace.threads) - 1)

    def write(self):
        self.array.store(lang.thread(), 1)

    def read(self):
        self.array.load(self.partner)


@pytest.mark.parametrize(
    ("warps", "per_warp", "barrier"), [(2, False, "BLOCK"), (2, True, "WARP"), (1, False, "WARP")]
)
def test_each_kind_of_hazard(chip, warps, per_warp, barrier):
    with tracing(chip, warps=warps) as trace:
        tile = Tile(trace, per_warp=per_warp)
        for step in (tile.write, tile.read, tile.read, tile.write, tile.write):
            step()
    _check(trace, f"write {barrier} read read {barrier} write {barrier} write")


def test_one_thread_needs_none(chip):
    with tracing(replace(chip, lanes=1), warps=1) as trace:
        tile = Tile(trace)
        tile.write()
        tile.read()
    _check(trace, "write read")


def test_a_block_barrier_covers_every_array(chip):
    with tracing(chip) as trace:
        a, b, own = Tile(trace), Tile(trace), Tile(trace, per_warp=True)
        for step in (a.write, b.write, own.write, a.read, b.read, own.read):
            step()
    _check(trace, "write write write BLOCK read read read")


@pytest.mark.parametrize(
    ("warp_only", "expected"), [(False, "write BLOCK read"), (True, "write WARP BLOCK read")]
)
def test_existing_barriers_count(chip, warp_only, expected):
    with tracing(chip) as trace:
        tile = Tile(trace)
        tile.write()
        lang.barrier(warp_only=warp_only)
        tile.read()
    _check(trace, expected)


def test_the_back_edge_needs_its_barrier(chip):
    with tracing(chip) as trace:
        tile = Tile(trace)
        with lang.loop(0, 2):
            tile.write()
            tile.read()
    _check(trace, "for(BLOCK write BLOCK read)")
    *before, loop = trace.kernel.body
    back_edge = next(each for each in loop.body if isinstance(each, ir.Barrier))
    loop = replace(loop, body=tuple(each for each in loop.body if each is not back_edge))
    message = fault(replace(trace.kernel, body=(*before, loop)), "race on tile")
    assert len(lines_in(message)) == 2


def test_a_single_trip_has_no_back_edge(chip):
    with tracing(chip) as trace:
        tile = Tile(trace)
        with lang.loop(0, 1):
            tile.write()
            tile.read()
    _check(trace, "for(write BLOCK read)")


def test_double_buffering_needs_one_barrier_for_each_half(chip):
    with tracing(chip) as trace:
        halves = Tile(trace), Tile(trace)
        with lang.loop(0, 3):
            for half in halves:
                half.write()
                half.read()
    _check(trace, "for(write BLOCK read write BLOCK read)")


def test_a_hazard_from_before_a_loop_waits_once(chip):
    with tracing(chip) as trace:
        tile = Tile(trace)
        tile.write()
        with lang.loop(0, 3):
            tile.read()
        tile.read()
    _check(trace, "write BLOCK for(read) read")


@pytest.mark.parametrize(("may_skip", "after"), [(False, "read"), (True, "BLOCK read")])
def test_a_barrier_in_a_loop_counts_if_the_loop_runs(chip, may_skip, after):
    with tracing(chip) as trace:
        tile = Tile(trace)
        tile.write()
        with lang.loop(0, lang.block() if may_skip else 2):
            lang.barrier()
        tile.read()
    _check(trace, f"write for(BLOCK) {after}")


def _set_when(condition):
    variable = lang.Variable(lang.block())
    with lang.when(condition):
        variable.set(0)
    return variable.get()


def _loaded(offset):
    return ints("x", 1024, Access.READ).load(offset)


@pytest.mark.parametrize("per_warp", [False, True])
@pytest.mark.parametrize(
    ("value", "uniform_in"),
    [
        (lambda lanes: lang.block(), "block"),
        (lambda lanes: _loaded(lang.block()), "block"),
        (lambda lanes: _set_when(lang.block() < 1), "block"),
        (lambda lanes: lang.warp() + lang.block(), "warp"),
        (lambda lanes: lang.thread() >> (lanes.bit_length() - 1), "warp"),
        (lambda lanes: (lang.thread() < lanes).to(DType.I32), "warp"),
        (lambda lanes: _loaded(lang.warp()), "warp"),
        (lambda lanes: _set_when(lang.warp() < 1), "warp"),
        (lambda lanes: lang.lane_read(lang.thread(), 0), "warp"),
        (lambda lanes: lang.lane_reduce(Op.MIN, lang.thread(), lanes), "warp"),
        (lambda lanes: lang.thread() // (lanes // 2), "thread"),
        (lambda lanes: _loaded(lang.lane()), "thread"),
        (lambda lanes: _set_when(lang.lane() < 1), "thread"),
        (lambda lanes: lang.lane_read(lang.thread(), lang.lane() ^ 1), "thread"),
        (lambda lanes: lang.lane_reduce(Op.MIN, lang.thread(), 4), "thread"),
    ],
)
def test_a_barrier_goes_as_deep_as_all_its_threads_do(chip, value, uniform_in, per_warp):
    with tracing(chip) as trace:
        tile, condition = Tile(trace, per_warp=per_warp), value(chip.lanes) < 1
        tile.write()
        with lang.when(condition), lang.when(lang.block() < 2):
            tile.read()
    barrier = "WARP" if per_warp else "BLOCK"
    is_inside = uniform_in == "block" or (uniform_in == "warp" and per_warp)
    expected = f"write if(if({barrier} read))" if is_inside else f"write {barrier} if(if(read))"
    assert outline(trace.kernel.body).endswith(expected)
    run(trace.kernel)


def test_a_variable_that_varies_from_the_second_trip(chip):
    with tracing(chip) as trace:
        tile, variable = Tile(trace), lang.Variable(lang.block())
        with lang.loop(0, 2):
            tile.write()
            with lang.when(variable.get() < 1):
                tile.read()
            variable.set(lang.thread())
    _check(trace, "for(BLOCK write BLOCK if(read))")


def test_a_strided_fill_is_no_hazard(chip):
    with tracing(chip) as trace:
        tile = shared_ints(300)
        with lang.loop(lang.thread(), 300, trace.threads) as at:
            tile.store(at, at)
        with lang.loop(lang.thread(), 300, trace.threads) as at:
            tile.load(299 - at)
    _check(trace, "for(write) BLOCK for(read)")


@pytest.mark.parametrize(
    "divergent", [lambda: lang.when(lang.warp() < 1), lambda: lang.loop(lang.thread(), 9)]
)
def test_a_hazard_inside_divergent_control_flow(chip, divergent):
    with pytest.raises(KernelError, match=r"probe: .* tile .* need a barrier") as caught:  # noqa: SIM117
        with tracing(chip), divergent():
            tile = shared_ints(9)
            _, written = tile.store(0, 1), here()
            _, read = tile.load(1), here()
    assert lines_in(str(caught.value)) == {written, read}


def test_a_pipeline_of_bulk_copies(chip):
    with tracing(chip) as trace:
        size = trace.threads
        x, y = ints("x", 6 * size, Access.CONSTANT), ints("y", 3 * size)
        tile, full = shared_ints(2 * size), lang.Signals("full", 2)

        def fetch(part, slot):
            full.copy(slot, [lang.Transfer(tile, slot * size, x, part * size, size)])

        with lang.when(lang.thread().eq(0)):
            for step in (full.init, lambda slot: fetch(slot, slot)):
                step(0)
                step(1)
        total = lang.Variable(lang.literal(0, DType.I32))
        with lang.loop(0, 6) as part:
            full.wait(part % 2, part // 2)
            total.set(total.get() + tile.load(part % 2 * size + lang.thread()))
            with lang.when(lang.thread().eq(0) & (part < 4)):
                fetch(part + 2, part % 2)
        y.store(lang.block() * size + lang.thread(), total.get())
    _check(trace, "if(init init copy copy) BLOCK for(await read BLOCK if(copy))")
    assert run(trace.kernel)["y"].tolist() == [15 * size + 6 * at for at in range(size)] * 3


def test_a_copy_in_another_branch_waits_for_the_initialisation(chip):
    with tracing(chip) as trace:
        x, tile, full = ints("x", 4), shared_ints(4), lang.Signals("full", 1)
        with lang.when(lang.thread().eq(0)):
            full.init(0)
        with lang.when(lang.thread().eq(1)):
            full.copy(0, [lang.Transfer(tile, 0, x, 0, 4)])
        full.wait(0)
        tile.load(0)
    _check(trace, "if(init) BLOCK if(copy) await read")


def test_stores_to_a_disjoint_array_need_none(chip):
    with tracing(chip) as trace:
        tile = shared_ints(3 * trace.threads, disjoint=True)
        with lang.loop(0, 2):
            tile.store(lang.thread(), 1)
            with lang.when(lang.thread() % 2 < 1):
                tile.store(trace.threads + lang.thread(), 2)
                tile.store(2 * trace.threads + lang.thread(), 3)
            tile.load(lang.thread() ^ (trace.threads - 1))
    _check(trace, "for(BLOCK write if(write write) BLOCK read)")


@pytest.mark.parametrize(
    ("steps", "disjoint", "expected"),
    [
        ("write async land read", False, "write BLOCK async land BLOCK read"),
        ("write async land read", True, "write async land BLOCK read"),
        ("write read async read land", True, "write BLOCK read BLOCK async read land"),
        ("async land async land read", False, "async land async land BLOCK read"),
        ("async land write", False, "async land BLOCK write"),
        ("async land write", True, "async land write"),
    ],
)
def test_a_copy_follows_at_its_start_and_precedes_at_its_wait(chip, steps, disjoint, expected):
    with tracing(chip) as trace:
        x, tile = ints("x", 1), shared_ints(2 * trace.threads, disjoint=disjoint)
        for step in steps.split():
            if step == "write":
                tile.store(lang.thread(), 1)
            elif step == "async":
                lang.copy_async(lang.Transfer(tile, trace.threads + lang.thread(), x, 0, 1))
                lang.commit_copies()
            elif step == "land":
                lang.await_copies()
            else:
                tile.load(0 if "write" in steps else trace.threads)
    _check(trace, expected)


def test_one_barrier_serves_a_branch_and_what_follows(chip):
    with tracing(chip) as trace:
        tile = Tile(trace)
        tile.write()
        with lang.when(lang.block() < 1):
            tile.read()
        tile.read()
    _check(trace, "write BLOCK if(read) read")


@pytest.mark.parametrize("uniform", [lang.warp, lambda: lang.lane_read(_loaded(lang.thread()), 0)])
def test_a_warps_hazard_inside_a_branch_that_warps_take_whole(chip, uniform):
    with tracing(chip) as trace:
        tile = Tile(trace, per_warp=True)
        with lang.when(uniform() < 1):
            tile.write()
            tile.read()
    _check(trace, "if(write WARP read)")


def test_random_kernels_have_no_races(chip):
    dice = random.Random(chip.lanes)

    def body(tiles, depth):
        for _ in range(dice.randint(1, 3)):
            step = getattr(dice.choice(tiles), dice.choice(["read", "write"]))
            match dice.randrange(5 if depth else 2):
                case 0:
                    step()
                case 1:
                    with lang.when(lang.thread() % 3 < 2):
                        step()
                case 2:
                    with lang.when(lang.block() < dice.randint(1, 2)):
                        body(tiles, depth - 1)
                    with lang.otherwise():
                        body(tiles, depth - 1)
                case _:
                    with lang.loop(0, dice.choice([2, lang.block()])):
                        body(tiles, depth - 1)

    for _ in range(40):
        with tracing(chip) as trace:
            tiles = Tile(trace), Tile(trace), Tile(trace, per_warp=True)
            for tile in tiles:
                tile.write()
            body(tiles, 2)
        _check(trace, outline(trace.kernel.body))
