"""Long chains are cut into kernels of bounded size, so compile time stays linear."""

import sys

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.ops import activations as f
from tests.support.graph_runner import SM_90, Sketch, groups

CPU = {"target": "cpu"}


def stencil(s, length):
    x = s.input(256)
    for _ in range(length):
        x = (b.slice_axis(x, 0, 1) + b.slice_axis(x, 0, 0, -1)) * 0.5
    return x


def squaring(s, length):
    x = s.fed(s.rng.integers(-1, 2, 64).astype(np.float32))
    for _ in range(4 * length):
        x = x * x
    return b.reduce(Op.ADD, x, 0)


def many_pieces(s, length):
    return b.concat([s.input(2, 1 + n % 3) for n in range(4 * length)], 1)


def shuffles(s, length):
    x = s.input(6, 35)
    for n in range(length):
        x = b.transpose(b.reshape(x, [(10, 21), (14, 15), (6, 35)][n % 3]), [1, 0])
    return x


def pointer_chasing(s, length):
    table, x = s.fed(s.rng.permutation(50)), s.fed(np.arange(8))
    for _ in range(2 * length):
        x = b.gather(table, x)
    return x


def softmaxes(s, length):
    x = s.input(4, 64)
    for _ in range(length // 2):
        x = b.softmax(x, -1) * 8
    return x


def pyramid(s, length):
    x = s.input(16, 16, 16, 16)
    while x.rank:
        x = f.sigmoid(b.mean(x, -1))
    return x


CHAINS = [stencil, squaring, many_pieces, shuffles, pointer_chasing, softmaxes, pyramid]


@pytest.mark.parametrize("chain", CHAINS)
def test_kernels_stay_small_and_right(chain):
    s = Sketch()
    graph = s.graph(y := chain(s, 40))
    for launch in passes.plan(graph, SM_90).launches:
        assert sum(1 for _ in ir.walk(launch.kernel.body)) < 2000
    s.check(CPU, y)


def test_an_expression_that_grows_too_large_says_so():
    s = Sketch()
    assert groups(s.graph(squaring(s, 40)))[0].reason == "the expression grew too large"


def test_more_views_than_python_has_stack_frames():
    s = Sketch()
    x = s.input(6, 35)
    for _ in range(2 * sys.getrecursionlimit()):
        x = b.transpose(x, [1, 0])
    assert len(s.check(CPU, x).plan.launches) == 1
