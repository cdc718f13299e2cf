"""State: an array that plans on one device change where it lies."""

import numpy as np
import pytest

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.runtime.targets import find_target


def adding(amount, chip):
    total = b.state("total", DType.I32, [4])
    graph = b.finish([total], {}, [b.update(total, total + amount, 0, b.constant(0))])
    return CompiledPlan(passes.plan(graph, chip), chip)


def test_plans_share_state_and_a_fetch_sees_no_later_run(target):
    found = find_target(target["target"], simulate=target.get("simulate", False))
    device, seen = found.open(), []
    plans = [device.load(adding(amount, found.chip)) for amount in (1, 10)]
    zeros, ramp = device.zeros(DType.I32, (4,)), device.copy_of(np.arange(4, dtype=np.int32))
    for plan, state in zip(plans * 2, [zeros, zeros, ramp, zeros], strict=True):
        plan.run({"total": state})
        seen.append(device.fetch(state))
    assert [each().tolist() for each in seen] == [[1] * 4, [11] * 4, [1, 2, 3, 4], [21] * 4]
    assert device.free_bytes() > 0


def test_state_that_would_have_to_be_copied_is_refused(target):
    found = find_target(target["target"], simulate=target.get("simulate", False))
    plan = found.open().load(adding(1, found.chip))
    for state in (np.zeros(8, np.int32)[::2], np.frombuffer(bytes(16), np.int32)):
        with pytest.raises(InputError, match="the state 'total' must be"):
            plan.run({"total": state})


def test_a_gpu_runs_ahead_of_its_reader_with_one_replay_a_step():
    api = pytest.importorskip("tests.runtime.stand_in_driver").StandInDriver()
    gpu = CudaGpu(api)
    device, compiled = GpuDevice(gpu), adding(1, gpu.chip)
    api.kernels |= {code.binary: kernel for kernel, code in compiled.code.items()}
    plan, room, seen = device.load(compiled), device.free_bytes(), []
    state = device.zeros(DType.I32, (4,))
    assert device.free_bytes() == room - 16

    def step():
        plan.run({"total": state})
        seen.append(device.fetch(state))

    for _ in range(3):
        step()
    api.calls.clear()
    for count in range(1, 6):
        assert seen.pop(0)().tolist() == [count] * 4
        assert api.done < len(api.queue)
        step()
    each_step = ["cuGraphLaunch", "_copy", "cuEventRecord", "cuEventSynchronize"]
    assert api.calls == dict.fromkeys(each_step, 5)
    with pytest.raises(InputError, match="aligned array on the GPU"):
        plan.run({"total": np.zeros(4, np.int32)})
