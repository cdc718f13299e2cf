"""The index simplifier against brute force."""

import math
import random
import weakref

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.index import (
    Axis,
    Index,
    Quotient,
    Remainder,
    Size,
    coarsen,
    flatten,
    unflatten,
)
from fusewright.core.swizzle import xor
from fusewright.fusion import expr
from fusewright.fusion.buffer import Buffer, Role

SEEDS = range(8)
FACTORS = [-32, -6, -4, -3, -2, -1, 0, 1, 1, 2, 2, 3, 4, 4, 6, 8, 12, 16, 32]
DIVISORS = [1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 24, 32, 64]


class Space:
    """Three axes, of which the last may end at a run-time size, and every point of them."""

    def __init__(self, rng):
        self.rng = rng
        size = Size("n", rng.choice([1, 3]), rng.choice([3, 6]))
        extents = [rng.choice([1, 2, 3, 4, 6, 8, 12, 16, 33]) for _ in range(2)]
        extents.append(rng.choice([size.index, size.index * 2 + 1, 4]))
        self.axes = [Axis.of(name, extent) for name, extent in zip("ijk", extents, strict=True)]
        ranges = [np.arange(a.bounds[0], a.bounds[1] + 1) for a in (*self.axes, size)]
        grids = (grid.ravel() for grid in np.meshgrid(*ranges))
        points = dict(zip((*self.axes, size), grids, strict=True))
        inside = points[self.axes[2]] < self.axes[2].extent.evaluate(points)
        self.points = {atom: values[inside] for atom, values in points.items()}

    def values(self, index):
        return index.evaluate(self.points) + np.zeros_like(self.points[self.axes[0]])

    def sample(self, depth=4):
        """An index, and its values as plain integer arithmetic gives them."""
        rng = self.rng
        if not depth:
            atom = rng.choice([*self.axes, *self.points])
            return atom.index, self.points[atom]
        index, values = self.sample(rng.choice([depth - 1, depth - 1, 0]))
        factor, divisor, shift = rng.choice(FACTORS), rng.choice(DIVISORS), rng.randint(-40, 40)
        match rng.randrange(7):
            case 0:
                return shift - index, shift - values
            case 1:
                return index * factor + shift, values * factor + shift
            case 2:
                return index // divisor, values // divisor
            case 3:
                return index % divisor, values % divisor
            case 4:
                high, weight = rng.choice(DIVISORS), rng.choice([divisor, divisor, factor])
                return tuple(x // divisor % high * weight + x % divisor for x in (index, values))
        other, others = self.sample(depth - 1)
        return index * factor + other, values * factor + others


def samples(seed, count=400):
    rng = random.Random(seed)
    for _ in range(count // 20):
        space = Space(rng)
        for _ in range(20):
            yield space, *space.sample()


@pytest.mark.parametrize("seed", SEEDS)
def test_values_bounds_and_alignment(seed):
    for space, index, values in samples(seed):
        assert np.array_equal(space.values(index), values), index
        low, high = index.bounds
        assert low <= values.min() and values.max() <= high, index
        assert not (values % index.alignment if index.alignment else values).any(), index


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_replaces_all_axes_at_once(seed):
    for space, index, _ in samples(seed, 200):
        mapping, points = {}, dict(space.points)
        for axis in space.rng.sample(space.axes, 2):
            inner, values = space.sample(2)
            surely_inside = axis.extent.bounds[0]
            mapping[axis], points[axis] = inner % surely_inside, values % surely_inside
        assert np.all(space.values(index.substitute(mapping)) == index.evaluate(points)), index


@pytest.mark.parametrize("seed", SEEDS)
def test_coarsen_leaves_less_than_a_step(seed):
    found = 0
    for space, index, values in samples(seed):
        divisor = space.rng.choice([0, *DIVISORS])
        if result := coarsen(index, divisor):
            coarse, step = result
            found += 1
            assert step > 1 and divisor % step == 0
            assert np.array_equal(space.values(coarse), values // step), (index, divisor)
    assert found > 20


@pytest.mark.parametrize("seed", SEEDS)
def test_separate_loses_nothing(seed):
    for space, index, values in samples(seed, 100):
        axis = space.rng.choice(space.axes)
        rest, using = index.separate(axis)
        assert axis not in rest.free
        assert all(axis in atom.free for atom, _ in using.terms)
        assert np.array_equal(space.values(rest + using), values)


@pytest.mark.parametrize("seed", SEEDS)
def test_sums_have_one_form(seed):
    for space, first, _ in samples(seed, 100):
        second = space.sample()[0]
        assert first + second is second + first
        assert first - first is Index.of(0)
        assert first * 6 // 3 is first * 2
        assert (first * 6 + 5) % 3 is Index.of(2)


def factorisation(rng, size):
    shape = []
    for _ in range(rng.randint(0, 4)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return [*shape, size]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chain_of_reshapes_and_back_is_the_identity(seed):
    rng = random.Random(seed)
    for _ in range(150):
        size = rng.choice([1, 12, 30, 64, 96, 210, 360, 2880])
        first, *others = (factorisation(rng, size) for _ in range(rng.randint(2, 4)))
        start = tuple(Axis.of(f"i{n}", extent).index for n, extent in enumerate(first))
        point, shape = start, first
        for following in (*others, first):
            point, shape = unflatten(flatten(point, shape), following), following
        assert point == start, (first, others)


@pytest.mark.parametrize("seed", SEEDS)
def test_reshapes_compose_by_substitution(seed):
    """This is the order in which fusion meets them: each is simplified alone first."""
    rng = random.Random(seed)

    def axes(shape):
        return [Axis.of(f"i{n}", extent) for n, extent in enumerate(shape)]

    def position(shape):
        return flatten([axis.index for axis in axes(shape)], shape)

    for _ in range(150):
        size = rng.choice([12, 30, 64, 96, 210, 360, 2880])
        shape = factorisation(rng, size)
        offset = position(shape)
        for _ in range(3):
            following = factorisation(rng, size)
            point = unflatten(position(following), shape)
            offset = offset.substitute(dict(zip(axes(shape), point, strict=True)))
            assert offset is position(following), (shape, following)
            shape = following


@pytest.mark.parametrize("seed", SEEDS)
def test_the_digits_of_a_strided_position_join_again(seed):
    rng = random.Random(seed)
    for _ in range(300):
        shape = factorisation(rng, rng.choice([30, 64, 96, 360]))
        size, step = math.prod(shape), rng.choice([1, 2, 3, 4, 6, 8])
        start = rng.randrange(step)
        position = Axis.of("i", len(range(start, size, step))).index * step + start
        position = rng.choice([position, size - 1 - position])
        assert flatten(unflatten(position, shape), shape) is position, (position, shape)


def test_a_split_axis_loses_its_divisions():
    group, byte, nibble = Axis.of("group", 90), Axis.of("byte", 16), Axis.of("nibble", 2)
    k = group.index * 32 + byte.index * 2 + nibble.index
    assert k // 32 is group.index
    assert k // 2 is group.index * 16 + byte.index
    assert k % 2 is nibble.index
    assert k // 2 % 16 is byte.index


def test_nested_divisions_collapse():
    x = Axis.of("x", 1000).index
    assert x // 4 // 8 is Quotient(x, 32).index
    assert x % 32 % 8 is Remainder(x, 8).index
    assert x % 32 // 8 is x // 8 % 4
    assert x // 4 * 4 + x % 4 is x


def test_a_run_time_size_bounds_its_axis():
    size = Size("n", 1, 64).index
    row, column = Axis.of("row", size), Axis.of("column", 8)
    assert (row.index * 8 + column.index).bounds == (0, 511)
    assert row.index // 64 is Index.of(0)
    assert (size * 8 + column.index) // 8 is size
    with pytest.raises(TypeError, match="n is not known at compile time"):
        int(row.extent)


@pytest.mark.parametrize("divisor", [0, -2])
def test_divisors_are_positive(divisor):
    with pytest.raises(ValueError, match="positive"):
        Axis.of("x", 8).index // divisor


def test_an_index_prints_largest_factor_first():
    row, column = Axis.of("row", 4), Axis.of("column", 9)
    assert str(row.index * 8 - (column.index + 1) // 2 - 3) == "8*row - 1*((column + 1) // 2) - 3"


def test_arithmetic_on_plain_indices_is_worked_out_once(monkeypatch):
    x, y = Axis.of("x", 96).index, Axis.of("y", 7).index

    def digest():
        return ((x * 7 + y + 5) // 4 % 6).digest

    want = digest()
    monkeypatch.setattr(Index, "__init__", lambda *_: pytest.fail("an index was made again"))
    assert digest() == want


def test_arithmetic_keeps_no_tensor_alive():
    table = Buffer("table", Role.CONSTANT, DType.I32, (8,), np.arange(8, dtype=np.int32))
    row = expr.lookup(expr.load(table, Axis.of("x", 8).index), 64)
    for index in (row, Axis.of("ragged", row).index, row // 4, xor(row, Axis.of("y", 4).index)):
        assert coarsen((index * 6 + 5 + index * 2) // 2 % 64 * 2)
    kept = weakref.ref(table)
    del table, row, index
    assert kept() is None
