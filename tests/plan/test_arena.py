"""The memory plan."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from fusewright.core.dtypes import DType
from fusewright.fusion.buffer import Role
from fusewright.plan.arena import plan_arena
from fusewright.plan.launches import Launch
from tests.runtime.plans import buffer


def temporaries(*sizes):
    return [buffer(f"t{i}", Role.TEMPORARY, size, DType.U8) for i, size in enumerate(sizes)]


def arena_of(*steps):
    return plan_arena([Launch(None, tuple(step)) for step in steps])


@given(
    st.lists(st.integers(0, 3000), min_size=12, max_size=12),
    st.lists(st.lists(st.integers(0, 11), max_size=3), max_size=16),
)
def test_buffers_that_live_together_lie_apart(sizes, steps):
    buffers = temporaries(*sizes)
    arena = arena_of(*([buffers[i] for i in step] for step in steps))
    uses = {b: [n for n, step in enumerate(steps) if i in step] for i, b in enumerate(buffers)}
    assert set(arena.offsets) == {b for b in buffers if uses[b]}
    for each, start in arena.offsets.items():
        assert start % 256 == 0 and start + each.bytes <= arena.bytes
    for (a, at_a), (b, at_b) in itertools.combinations(arena.offsets.items(), 2):
        if uses[a][0] <= uses[b][-1] and uses[b][0] <= uses[a][-1]:
            assert at_a + a.bytes <= at_b or at_b + b.bytes <= at_a


def test_a_long_chain_needs_two_buffers():
    assert arena_of(*itertools.pairwise(temporaries(*[1024] * 20_000))).bytes == 2048


def test_neighbouring_gaps_merge_and_the_last_one_grows():
    a, b, c, large = temporaries(256, 256, 256, 1024)
    assert arena_of([a, b, c], [b], [large]).bytes == 1024


def test_the_smallest_gap_that_fits_is_taken():
    wide, wall, narrow, end, small = temporaries(1024, 768, 512, 256, 512)
    arena = arena_of([wide, wall, narrow, end], [wall, end, small])
    assert arena.offsets[small] == arena.offsets[narrow]
