"""Indices that arrive at run time: where they are resolved, and what a bad one does."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.kernel import ir
from fusewright.session.program import Program
from fusewright.target.chips import host_cpu
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import (
    SM_90,
    Sketch,
    executable,
    loads_from,
    only_launch,
    statements,
)


def innermost_loops(launch):
    loops = statements(launch.kernel.body, ir.For)
    return [loop for loop in loops if not statements(loop.body, ir.For)]


@pytest.mark.parametrize("chip", [SM_90, host_cpu()], ids=["sm_90", "cpu"])
@pytest.mark.parametrize("summed", [False, True], ids=["rows", "mixture"])
def test_an_index_is_resolved_once_for_each_slice(chip, summed):
    s = Sketch(DType.F16)
    experts = b.gather(s.unfed(8, 2, 256, 16384), s.unfed(4, dtype=DType.I64))
    viewed = b.reshape(b.transpose(b.slice_axis(experts, 2, step=-1), [0, 2, 1, 3]), [4, 512, -1])
    dots = b.reduce(Op.ADD, viewed * s.unfed(16384), -1)
    y = b.reduce(Op.ADD, dots * s.unfed(4, 1), 0) if summed else dots
    launch = only_launch(s.graph(y), chip)
    (main,) = (loop for loop in innermost_loops(launch) if loads_from(launch, "x0", loop.body))
    assert loads_from(launch, "x1") and not loads_from(launch, "x1", main.body)


def test_a_gathered_axis_that_is_reduced_is_resolved_for_each_element(target):
    s = Sketch()
    bag = b.gather(s.input(50, 12), s.fed(s.rng.integers(-50, 50, (3, 301))))
    assert len(s.check(target, b.reduce(Op.ADD, bag, 1)).plan.launches) == 1


def projection(s, table, chosen):
    return b.matmul(b.gather(table, chosen), s.input(table.shape[-1]))


# Each gives the extent that is indexed, and the result.
GATHERS = {
    "rows": lambda s, at: (5, b.gather(s.input(5, 33), at)),
    "elements": lambda s, at: (5, b.gather(s.input(5), at)),
    "reduced": lambda s, at: (5, b.reduce(Op.MAX, b.gather(s.input(5, 70), at), [0, 1])),
    "fed_experts": lambda s, at: (5, projection(s, s.input(5, 16, 64), at)),
    "constant_experts": lambda s, at: (5, projection(s, s.weights(5, 16, 64), at)),
    "one_row": lambda s, at: (1, b.gather(s.input(1, 8), at)),
    "equal_rows": lambda s, at: (5, b.gather(b.broadcast_to(s.input(8), [5, 8]), at)),
}


@pytest.mark.parametrize("name", GATHERS)
def test_an_index_out_of_range_raises_and_does_no_harm(name, target):
    s = Sketch(DType.F16)
    extent, y = GATHERS[name](s, s.fed(np.array([0, -1, 0, 0])))
    graph = s.graph(y)
    program = Program(executable(graph, target))
    for bad in (extent, -extent - 1, 2**32, -(2**63), 2**63 - 1):
        with pytest.raises(InputError, match="out of range"):
            program.run(s.feeds | {"x0": np.array([0, 0, bad, 0])})
    assert mismatch(program.run(s.feeds), evaluate(graph, s.feeds)) is None


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.uint64])
def test_indices_of_any_type_are_checked(dtype, target):
    s = Sketch()
    chosen = s.fed(np.array([0, 99], dtype))
    program = Program(s.check(target, b.gather(s.input(100), chosen)))
    with pytest.raises(InputError, match="out of range"):
        program.run(s.feeds | {"x0": np.array([0, np.iinfo(dtype).max], dtype)})


def test_an_index_that_another_gather_checks_costs_no_kernel():
    s = Sketch()
    chosen = s.unfed(4, dtype=DType.I64)
    zeros = b.constant(np.zeros((5, 8), np.float32))
    only_launch(s.graph(b.gather(s.unfed(5, 8), chosen) + b.gather(zeros, chosen)))
