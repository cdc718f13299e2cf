"""Kernels that need a warp. Each is assembled, checked in the simulator, and run on a GPU."""

import itertools

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import ARITHMETIC_TYPES, DType
from fusewright.core.scalar import Op, evaluate
from fusewright.kernel.ir import Access
from fusewright.language.tracer import tracing
from fusewright.target.chips import named_chip
from tests.target.machines import (
    WARP_MACHINES,
    machine_named,
    operand_names,
    random_bits,
    sink,
    small_integers,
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
    with tracing("multiply", machine.chip, blocks=1, threads=32) as trace:
        layouts, dtypes = (atom.a, atom.b, atom.c), (*atom.operands, atom.accumulator)
        places = [
            lang.join([each(lang.lane(), v) for v in range(each.size // 32)]) for each in layouts
        ]
        fragments = [source(dtype, 512).load(at) for dtype, at in zip(dtypes, places, strict=True)]
        sink(atom.accumulator, 128).store(places[2], lang.mma(atom, *fragments))
    inputs = [small_integers(dtype, 512, seed) for seed, dtype in enumerate(dtypes)]
    a, b, c = (each.astype(np.float64) for each in inputs)
    wanted = c[:128].reshape(8, 16) + b.reshape(-1, 8)[: atom.k].T @ a.reshape(-1, 16)[: atom.k]
    assert machine.run(trace.kernel, *inputs)[-1].tolist() == wanted.ravel().tolist()


@pytest.mark.parametrize("cache", [lang.Cache.DEFAULT, lang.Cache.STREAM], ids=lambda c: c.value)
def test_bulk_copies_fill_two_stages_phase_after_phase(machine, cache):
    if not machine.chip.bulk_copy:
        pytest.skip("needs bulk copies")
    steps, tile = 7, 256
    with tracing("stages", machine.chip, blocks=2, threads=64) as trace:
        x, y = source(DType.U32, 2 * steps * tile, Access.CONSTANT), sink(DType.U32, 2 * tile)
        stages, arrived = lang.shared("stages", DType.U32, 2 * tile), lang.Signals("arrived", 2)

        def fetch(step):
            to, start = step % 2 * tile, (lang.block() * steps + step) * tile
            halves = [lang.Transfer(stages, to + at, x, start + at, 128) for at in (0, 128)]
            arrived.copy(step % 2, halves, cache)

        with lang.when(lang.thread().eq(0)):
            arrived.init(0)
            arrived.init(1)
            fetch(0)
        lang.launch_dependents()
        lang.grid_dependency_wait()
        total = lang.Variable(lang.literal([0] * 4, DType.U32))
        with lang.loop(0, steps, unroll=2) as step:
            lang.barrier()
            with lang.when(lang.thread().eq(0) & (step + 1 < steps)):
                fetch(step + 1)
            arrived.wait(step % 2, step // 2)
            total.set(
                total.get() + stages.load(step % 2 * tile + lang.thread() * 4, 4, alignment=4)
            )
        y.store(lang.block() * tile + lang.thread() * 4, total.get(), alignment=4)
    data = random_bits(DType.U32, 2 * steps * tile)
    wanted = data.reshape(2, steps, tile).sum(axis=1, dtype=np.uint32)
    assert machine.run(trace.kernel, data)[-1].tolist() == wanted.ravel().tolist()
