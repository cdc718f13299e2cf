"""Collectives as steps of a plan, with a stand-in for the other ranks."""

from itertools import pairwise

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.errors import DeviceError
from fusewright.graph import builder as b
from fusewright.kernel.arguments import Collective
from fusewright.ops.collectives import all_gather, all_reduce, broadcast
from fusewright.runtime import dlpack
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.targets import find_target
from fusewright.session.compiler import Compiler
from tests.support.graph_runner import SM_90

X = np.arange(128, dtype=np.float32).reshape(4, 32)


class Neighbour:
    """A rank 0 that always has one more than this rank does."""

    is_capturable = False

    def __init__(self):
        self.steps = []

    def exchange(self, step, operand, result, stream):
        self.steps.append((step.collective, operand == result))
        own, made = (
            dlpack.host_array(address, each.dtype, each.size)
            for address, each in zip((operand, result), step.arguments, strict=True)
        )
        made[:] = {
            Collective.ALL_REDUCE: own + own + 1,
            Collective.ALL_GATHER: np.concatenate([own + 1, own]),
            Collective.BROADCAST: own + 1,
        }[step.collective]


def graph():
    """The second sum's operand is read again, and the first and last steps meet the caller's."""
    x = b.placeholder("x", DType.F32, X.shape)
    kept = all_reduce(broadcast(x) * 2) - 3
    return passes.finished(b.finish([x], {"y": all_gather(all_reduce(kept) * kept, 2)}))


def expected(x):
    kept = 4 * (x + 1) + 1 - 3
    return np.stack([(2 * kept + 1) * kept + 1, (2 * kept + 1) * kept])


def compiler_for(target, simulate=False):
    made = Compiler(find_target(target, simulate=simulate))
    made.device.peers = Neighbour()
    return made


@pytest.mark.parametrize("target", ["cpu", "sm_90", "gfx942"])
def test_collectives_run_between_the_launches_and_in_place_where_they_can(target):
    compiler = compiler_for(target, simulate=target != "cpu")
    loaded = compiler.device.load(compiler.compile(graph()))
    np.testing.assert_array_equal(loaded.run({"x": X})["y"], expected(X))
    assert compiler.device.peers.steps == [
        (Collective.BROADCAST, False),
        (Collective.ALL_REDUCE, True),
        (Collective.ALL_REDUCE, False),
        (Collective.ALL_GATHER, False),
    ]


def test_a_plan_prints_its_collectives():
    lines = str(passes.plan(graph(), SM_90)).splitlines()
    assert [line.split("(")[0] for line in lines if not line.startswith("launch")] == [
        "collective broadcast_128",
        "collective all_reduce_128",
        "collective all_reduce_128",
        "collective all_gather_128",
    ]


def test_a_stored_plan_keeps_its_collectives(monkeypatch, recalled, plans):
    monkeypatch.setattr("fusewright.session.stored_plans.recalled", recalled)
    for compiler in compiler_for("cpu"), compiler_for("cpu"):
        loaded = compiler.device.load(compiler.compile(graph()))
        np.testing.assert_array_equal(loaded.run({"x": X})["y"], expected(X))
    assert len(plans) == 1


def test_a_device_with_no_ranks_refuses_the_plan():
    device = find_target("sm_90", simulate=True).open()
    with pytest.raises(DeviceError, match="broadcast_128, but its device has no ranks"):
        device.load(CompiledPlan(passes.plan(graph(), SM_90), SM_90))


@pytest.mark.parametrize("is_capturable", [True, False])
def test_a_gpu_has_them_in_its_graph_if_they_can_be_captured(is_capturable):
    pytest.importorskip("cuda.bindings.driver")
    from tests.runtime.test_cuda_stand_in import Machine

    machine, neighbour = Machine(), Neighbour()
    api, execute, queued, order = machine.api, machine.api._execute, [], []

    class Queued:
        def exchange(self, *given):
            queued.append(work := lambda: neighbour.exchange(*given))
            if api.captured is None:
                api.queue.append(lambda: api._execute(work))
            else:
                api.captured.append(work)

    api._execute = lambda node: order.append(node) or (node() if callable(node) else execute(node))
    machine.device.peers, Queued.is_capturable = Queued(), is_capturable
    loaded = machine.load(passes.plan(graph(), machine.chip))
    for x in X, X + 1, X + 2:
        np.testing.assert_array_equal(machine.run(loaded, x=x), expected(x))
    assert len(queued) == (4 if is_capturable else 12) and len(neighbour.steps) == 12
    assert not any(callable(a) and not callable(z) and z.early for a, z in pairwise(order))

    # Nothing can be patched, so other addresses get a graph of their own.
    held = [loaded.run({"x": machine.device.copy_of(x)})["y"] for x in (X, X + 1)]
    np.testing.assert_array_equal(held, [expected(X), expected(X + 1)])
