"""Kernels that need a warp. Each is assembled, checked in the simulator, and run on a GPU."""

import itertools

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import ARITHMETIC_TYPES
from fusewright.core.scalar import Op, evaluate
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip
from fusewright.tools.check.atoms import warp_product
from tests.target.machines import (
    WARP_MACHINES,
    assert_passes,
    machine_named,
    operand_names,
    random_bits,
    sink,
    source,
)


@pytest.fixture(params=WARP_MACHINES)
def machine(request):
    return machine_named(request.param)


def test_lanes_read_and_reduce_every_type(machine):
    cases = list(itertools.product([Op.ADD, Op.MUL, Op.MAX, Op.MIN], [4, 32]))
    with tracing("lanes", machine.chip, blocks=1, threads=64) as trace:
        at = lang.thread()
        for x in [source(dtype, 64).load(at) for dtype in ARITHMETIC_TYPES]:
            sink(x.dtype, 64).store(at, lang.lane_read(x, (at * 5 + 3) % 32))
            for op, lanes in cases:
                sink(x.dtype, 64).store(at, lang.lane_reduce(op, x, lanes))
    exact_in_any_order = np.random.default_rng(0).choice([-1, 1, 0.5, 2, 1], 64)
    exact_in_any_order[45] = np.nan
    few_signs = np.sign(exact_in_any_order) * (np.arange(64) % 16 < 4)  # e5m2 counts only to 8
    inputs = [
        (few_signs if d.bits == 8 else exact_in_any_order).astype(d.numpy)
        if d.is_float
        else random_bits(d, 64)
        for d in ARITHMETIC_TYPES
    ]
    results = iter(machine.run(trace.kernel, *inputs)[len(inputs) :])
    for dtype, x in zip(ARITHMETIC_TYPES, inputs, strict=True):
        wanted = [x.reshape(2, 32)[:, (np.arange(32) * 5 + 3) % 32].ravel()]
        for op, lanes in cases:
            total, *rest = x.reshape(-1, lanes).T
            for column in rest:
                total = evaluate(op, [total, column], dtype)
            wanted.append(np.repeat(total, lanes))
        for each in wanted:
            compared = np.float64 if dtype.is_float else dtype.numpy
            np.testing.assert_array_equal(next(results).astype(compared), each.astype(compared))


@pytest.mark.parametrize("atom", named_chip("sm_90").atoms, ids=operand_names)
def test_a_matrix_instruction_multiplies_in_its_layouts(machine, atom):
    if atom not in machine.chip.atoms:
        pytest.skip("needs this matrix instruction")
    assert_passes(machine, warp_product(machine.chip, atom).trial(machine.chip))
