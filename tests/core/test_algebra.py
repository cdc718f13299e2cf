"""The layout algebra on seeded random layouts: against its definitions, and against pycute."""

import random

import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.core.index import Axis
from fusewright.errors import KernelError
from fusewright.lang import Layout, Swizzle

pycute = pytest.importorskip("pycute", reason="pip install --no-deps nvidia-cutlass==4.2.0.0")

CASES = 400
EXTENTS = (1, 2, 2, 3, 4, 4, 5, 6, 8)


@pytest.fixture
def dice(request):
    return random.Random(request.node.name)


def random_shape(dice, depth=2):
    if depth == 0 or dice.random() < 0.3:
        return dice.choice(EXTENTS)
    shape = tuple(random_shape(dice, depth - 1) for _ in range(dice.randint(1, 3)))
    return shape if fl.size(shape) <= 600 else random_shape(dice, depth)


def any_layout(dice):
    compact = Layout(random_shape(dice))
    if dice.random() < 0.5:
        return one_to_one(dice, compact.shape)
    return compact.with_strides(dice.choice((0, 1, 2, 3, 4, 6, 12, 24)) for _ in compact.leaves)


def one_to_one(dice, shape=None, gaps=(1, 1, 1, 2, 3)):
    """Its leaves lie in a random order, with random gaps between."""
    compact = Layout(shape or random_shape(dice))
    strides, step = {}, 1
    for n in dice.sample(range(len(compact.leaves)), len(compact.leaves)):
        strides[n] = step = step * dice.choice(gaps)
        step *= compact.leaves[n][0]
    return compact.with_strides(strides[n] for n in sorted(strides))


def random_tiler(dice, layout):
    def tile():
        return dice.choice([dice.choice(EXTENTS), one_to_one(dice, random_shape(dice, 1))])

    if isinstance(layout.shape, int) or dice.random() < 0.4:
        return tile()
    return tuple(tile() for _ in range(dice.randint(1, len(layout.modes))))


def theirs(thing):
    """A number is spelled out as a layout: given one, pycute's `logical_product` divides."""
    if isinstance(thing, tuple):
        return tuple(map(theirs, thing))
    layout = thing if isinstance(thing, Layout) else Layout(thing)
    return pycute.Layout(layout.shape, layout.stride)


def agrees(got, name, *operands):
    """False if pycute refuses: it wants strides to divide even where a leaf stays in one mode."""
    try:
        want = getattr(pycute, name)(*map(theirs, operands))
    except AssertionError:
        return False
    assert_same(got, want)
    return True


def ours(layout):
    return Layout(layout.shape, layout.stride)


def offsets(layout):
    return layout(np.arange(layout.size)).tolist()


def assert_same(got, want):
    """Equal but for the strides of modes of one element, which no coordinate can observe."""
    want = ours(want)
    assert got.shape == want.shape, (got, want)
    assert offsets(got) == offsets(want), (got, want)


def defined(dice, operation, operands, least=CASES // 4):
    """The cases in which our operation is defined, which must be a fair share."""
    found = []
    for _ in range(CASES):
        case = operands()
        try:
            found.append((case, operation(*case)))
        except KernelError:
            continue
    assert len(found) >= least
    return found


def test_sizes_and_offsets(dice):
    for layout in (any_layout(dice) for _ in range(CASES)):
        other = theirs(layout)
        assert (fl.size(layout), fl.cosize(layout)) == (other.size(), other.cosize())
        assert theirs(Layout(layout.shape)) == pycute.Layout(layout.shape)
        index = dice.randrange(layout.size)
        assert layout(index) == other(index) == layout(pycute.idx2crd(index, layout.shape))


def test_coalesce(dice):
    for layout in (any_layout(dice) for _ in range(CASES)):
        assert fl.coalesce(layout) == ours(pycute.coalesce(theirs(layout)))
        assert offsets(fl.coalesce(layout)) == offsets(layout)
        if isinstance(layout.shape, tuple):
            profile = (1,) * len(layout.modes)
            assert fl.coalesce(layout, profile) == ours(pycute.coalesce(theirs(layout), profile))


def test_composition(dice):
    cases = defined(dice, fl.composition, lambda: (any_layout(dice), any_layout(dice)))
    compared = 0
    for (outer, inner), got in cases:
        if inner.cosize > outer.size:
            continue
        assert offsets(got) == [outer(n) for n in offsets(inner)], (outer, inner)
        compared += agrees(got, "composition", outer, inner)
    assert compared > 40


def test_composition_refuses_nothing_that_pycute_gets_right(dice):
    right = refused = 0
    for _ in range(4 * CASES):
        outer, inner = one_to_one(dice), one_to_one(dice, random_shape(dice, 1))
        try:
            want = ours(pycute.composition(theirs(outer), theirs(inner)))
        except AssertionError:
            continue
        if inner.cosize <= outer.size and offsets(want) == [outer(n) for n in offsets(inner)]:
            right += 1
            try:
                fl.composition(outer, inner)
            except KernelError:
                refused += 1
    assert right > 200
    assert refused == 0


def test_complement(dice):
    for layout in (one_to_one(dice) for _ in range(CASES)):
        bound = dice.randint(1, 3 * layout.cosize)
        got = fl.complement(layout, bound)
        assert got == ours(pycute.complement(theirs(layout), bound))
        both = fl.make_layout(layout, got)
        assert both.size >= bound
        assert fl.right_inverse(both).size == both.size


def test_inverses(dice):
    for layout in (one_to_one(dice) for _ in range(CASES)):
        right, left = fl.right_inverse(layout), fl.left_inverse(layout)
        assert right == ours(pycute.right_inverse(theirs(layout)))
        assert [layout(n) for n in offsets(right)] == list(range(right.size))
        image, other = np.array(offsets(layout)), ours(pycute.left_inverse(theirs(layout)))
        assert left(image).tolist() == other(image).tolist() == list(range(layout.size))


@pytest.mark.parametrize("name", ["logical_divide", "zipped_divide", "tiled_divide"])
def test_divisions(dice, name):
    def operands():
        layout = any_layout(dice)
        return layout, random_tiler(dice, layout)

    compared = 0
    for (layout, tiler), got in defined(dice, getattr(fl, name), operands):
        assert set(offsets(got)) >= set(offsets(layout))
        # Past the end of a mode of one element, pycute forgets its stride.
        if got.size == layout.size or min(mode.size for mode in layout.modes) > 1:
            compared += agrees(got, name, layout, tiler)
    assert compared > 60


def test_flat_divide_only_regroups():
    layout, tiler = Layout((12, 10, 7), (10, 1, 120)), (3, Layout(5, 2))
    tile, rest = fl.zipped_divide(layout, tiler).modes
    assert fl.flat_divide(layout, tiler).modes == (*tile.modes, *rest.modes)
    assert fl.flat_divide(layout, tiler).shape == (3, 5, 4, 2, 7)


def test_logical_product(dice):
    def operands():
        block = one_to_one(dice, random_shape(dice, 1))
        return block, random_tiler(dice, block)

    cases = [
        (case, got) for case, got in defined(dice, fl.logical_product, operands) if got.size < 5000
    ]
    assert all(len(set(offsets(mode))) == mode.size for _, got in cases for mode in got.modes)
    assert sum(agrees(got, "logical_product", *case) for case, got in cases) > 100


@pytest.mark.parametrize("is_raked", [False, True])
def test_blocked_and_raked_products(dice, is_raked):
    for _ in range(60):
        block, grid = (one_to_one(dice, tuple(dice.choices(EXTENTS, k=2)), (1,)) for _ in "ab")
        got = (fl.raked_product if is_raked else fl.blocked_product)(block, grid)
        rows, columns = np.indices([mode.size for mode in got.modes])
        height, width = grid.shape if is_raked else block.shape
        fast, slow = (rows % height, columns % width), (rows // height, columns // width)
        within, copy = (slow, fast) if is_raked else (fast, slow)
        assert (got(rows, columns) == block(within) + block.size * grid(copy)).all()
        unzipped = ours(pycute.logical_product(theirs(block), theirs(grid)))
        assert (got(rows, columns) == unzipped(within, copy)).all()


def test_slices(dice):
    def coordinate(shape):
        if dice.random() < 0.3:
            return None
        if isinstance(shape, int) or dice.random() < 0.3:
            return dice.randrange(fl.size(shape))
        return tuple(map(coordinate, shape))

    for layout in (any_layout(dice) for _ in range(CASES)):
        at = coordinate(layout.shape)
        want, offset = pycute.slice_and_offset(at, theirs(layout))
        assert fl.slice_and_offset(at, layout) == (ours(want), offset)
        assert layout(at) == (ours(want) if pycute.has_none(at) else offset)


def test_recasting_covers_the_same_bits(dice):
    def bits(layout, width):
        return {n * width + bit for n in offsets(layout) for bit in range(width)}

    def operands():
        return *dice.choices((4, 8, 16, 32), k=2), one_to_one(dice, random_shape(dice, 1))

    for (new, old, layout), got in defined(dice, fl.recast_layout, operands):
        assert bits(got, new) == bits(layout, old), (new, old, layout)
    assert fl.recast_layout(8, 4, fl.row_major(6, 10)) == fl.row_major(6, 5)
    assert fl.recast_layout(8, 32, Layout((3, 5), (1, 4))) == Layout((12, 5), (1, 16))


def test_swizzles(dice):
    for _ in range(50):
        bits, base = dice.randint(0, 3), dice.randint(0, 4)
        shift = dice.choice((-1, 1)) * dice.randint(bits, 5)
        swizzle, other = Swizzle(bits, base, shift), pycute.Swizzle(bits, base, shift)
        numbers = np.arange(2 * swizzle.period)
        assert (swizzle(numbers) == other(numbers)).all()
        layout = fl.composition(swizzle, one_to_one(dice))
        assert offsets(layout) == [other(n) for n in offsets(layout.layout)]
        assert max(offsets(layout)) < fl.cosize(layout)


def test_a_swizzled_layout_is_divided_under_its_swizzle():
    whole = fl.composition(Swizzle(3, 3, 3), fl.row_major(16, 64))
    assert fl.zipped_divide(whole, (8, 8))((3, 1), (1, 2)) == whole(11, 17) == 11 * 64 + (17 ^ 24)


def test_results_take_index_expressions():
    tiles = fl.zipped_divide(fl.row_major(12, 10), (3, 5))
    within, tile = Axis.of("within", 15), Axis.of("tile", 8)
    values = dict(zip((within, tile), np.indices((15, 8)), strict=True))
    assert (tiles(within.index, tile.index).evaluate(values) == tiles(*values.values())).all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fl.composition(fl.row_major(6, 4), Layout(4, 4)), "do not divide an extent of 6"),
        (lambda: fl.composition(fl.row_major(4, 4), Layout((3, 3), (1, 1))), "overflow"),
        (lambda: fl.composition(Layout(8), Layout(2, -1)), "negative"),
        (lambda: fl.composition(Swizzle(1, 1, 1), (2, 2)), "composed with a layout"),
        (lambda: fl.complement(Layout((4, 2), (1, 2)), 16), "overlap"),
        (lambda: fl.left_inverse(Layout((4, 2), (0, 1))), "no left inverse"),
        (lambda: fl.logical_divide(Layout(24), Layout((2, 2), (1, 3))), "leave gaps"),
        (lambda: fl.logical_divide(Layout(24), 0), "empty"),
        (lambda: fl.zipped_divide(Layout((4, 4)), (2, 2, 2)), "3 modes does not fit"),
        (lambda: fl.recast_layout(32, 8, fl.row_major(4, 6)), "contiguous runs of 32 bits"),
        (lambda: fl.recast_layout(8, 16, Layout(4, 2)), "contiguous runs"),
        (lambda: fl.recast_layout(24, 16, Layout(6)), "do not make"),
        (lambda: Swizzle(3, 0, 2), "abs.shift. >= bits"),
        (lambda: Layout((2, 2.5)), "compile-time integers"),
        (lambda: Layout((2, -2)), "negative extent"),
        (lambda: Layout((2, 2))(1, 1, 1), "3 coordinates do not fit"),
        (lambda: Layout((1024, 1024)).table(), "too large"),
    ],
)
def test_what_is_not_defined_says_why(attempt, message):
    with pytest.raises(KernelError, match=message):
        attempt()
