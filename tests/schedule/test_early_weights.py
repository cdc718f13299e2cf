"""Weights that arrive at run time travel before the previous launch ends, as constants do."""

import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from tests.support.graph_runner import SM_90, Sketch, statements


def copied_before_the_wait(launch):
    """Producers, if there are any, wait for themselves."""
    forks = statements(launch.kernel.body, ir.Roles)
    body = forks[0].roles[-1].body if forks else launch.kernel.body
    every = statements(body, ir.GridDependencyWait | ir.BulkCopy | ir.AsyncCopy)
    early = every[: [*map(type, every)].index(ir.GridDependencyWait)]
    sources = [t.source for x in early if isinstance(x, ir.BulkCopy) for t in x.transfers]
    sources += [x.transfer.source for x in early if isinstance(x, ir.AsyncCopy)]
    buffers = dict(zip(launch.kernel.parameters, launch.arguments, strict=True))
    return {buffers[source].name for source in sources}


@pytest.mark.parametrize("columns", [64, 36], ids=["boxes", "threads"])
def test_an_input_is_copied_early_and_a_result_is_not(target, columns):
    s = Sketch(DType.F16)
    y = b.matmul(b.matmul(s.input(64, 64), s.input(64, 64)), s.input(64, columns))
    first, second = passes.plan(s.graph(y), SM_90).launches
    assert (copied_before_the_wait(first), copied_before_the_wait(second)) == (set(), {"x2"})
    s.check(target, y)
