"""What is proved about run-time integers is true, and an index emits the integer it came from."""

import operator
import random

import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.language.indices import to_index, to_value
from tests.language.tile.harness import run

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    operator.floordiv,
    operator.mod,
    fl.minimum,
    fl.maximum,
    lambda a, b: fl.select(a < b, a, b),
]


def random_integer(dice, leaves, depth):
    if depth == 0:
        return dice.choice(leaves)
    a = random_integer(dice, leaves, depth - 1)
    if dice.random() < 0.2:
        return dice.choice([operator.lshift, operator.rshift])(a, dice.randrange(4))
    number = dice.choice([-8, -3, 1, 2, 3, 4, 7, 8, 12])
    b = (
        number
        if dice.random() < 0.6
        else random_integer(dice, leaves, depth - 2 if depth > 1 else 0)
    )
    return dice.choice(OPERATIONS)(a, b)


@pytest.mark.parametrize("seed", range(4))
def test_ranges_alignments_and_round_trips(seed):
    dice, count, indices = random.Random(seed), 60, []
    loaded = np.random.default_rng(seed).integers(-20, 20, 64, np.int32)
    out = np.zeros((count, 4, 64), np.int32)

    def body(loaded, out):
        with fl.loop(8, 9, 4) as counter:
            leaves = [fl.thread(), fl.thread() % 8 * 4, loaded[fl.thread()], counter]
            for n in range(count):
                value = random_integer(dice, leaves, 4)
                indices.append(index := to_index(value))
                for row, each in enumerate([value, *map(to_value, (index, index // 6, index % 4))]):
                    out[n, row, fl.thread()] = each.to(out.dtype)

    run(body, loaded=loaded, out=out)
    for index, (value, again, quotient, remainder) in zip(indices, out, strict=True):
        assert (again == value).all(), index
        assert (quotient == value // 6).all() and (remainder == value % 4).all(), index
        assert index.bounds[0] <= value.min() and value.max() <= index.bounds[1], index
        assert not (value % index.alignment if index.alignment else value).any(), index
