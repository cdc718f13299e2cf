"""A short sum over long ones folds into them, if it is linear."""

import pytest

from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.ops import activations as f
from tests.support.graph_runner import Sketch, groups

TOP, ROWS, COLUMNS = 4, 24, 40

LINEAR = {
    "weighted": lambda dot, bias, share: dot * share,
    "biased": lambda dot, bias, share: share * (dot + bias),
    "subtracted": lambda dot, bias, share: (bias - dot) * share - bias,
    "divided": lambda dot, bias, share: -(dot - bias) / (abs(share) + 1),
}
NOT_LINEAR = {
    "rectified": lambda dot, bias, share: f.relu(dot + bias) * share,
    "squared": lambda dot, bias, share: dot * dot,
    "divisor": lambda dot, bias, share: share / (dot + 100),
}


def mixture(s, combine):
    dot = b.reduce(Op.ADD, s.input(TOP, ROWS, COLUMNS) * s.input(TOP, 1, COLUMNS), -1)
    return b.reduce(Op.ADD, combine(dot, s.input(TOP, ROWS), s.input(TOP, 1)), 0)


def long_loops(s, y):
    (group,) = groups(s.graph(y))
    return [loop.axis.size for loop in group.nest.loops if loop.axis.size > TOP]


@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_mixture_is_one_long_sum(name, target):
    s = Sketch()
    y = mixture(s, LINEAR[name])
    assert long_loops(s, y) == [TOP * COLUMNS]
    s.check(target, y)


@pytest.mark.parametrize("name", NOT_LINEAR)
def test_any_other_makes_siblings(name, target):
    s = Sketch()
    y = mixture(s, NOT_LINEAR[name])
    assert long_loops(s, y) == [COLUMNS] * TOP
    s.check(target, y)
