"""The CUDA runtime against a stand-in driver, which needs no GPU."""

import gc
import itertools
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest

from fusewright import lang
from fusewright.core.dtypes import DType
from fusewright.errors import DeviceError, InputError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.kernel.ir import Access
from fusewright.language.matrices import await_wgmma
from fusewright.language.memory import parameter
from fusewright.language.tracer import tracing
from fusewright.runtime import dlpack
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.runtime.device import CompiledPlan
from fusewright.runtime.gpu.arrays import DeviceArray, address_of
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.runtime.targets import Target
from fusewright.session.compiler import Compiler
from fusewright.session.executable import Executable
from fusewright.session.signature import Signature
from fusewright.target.chips import named_chip
from tests.runtime import models, plans
from tests.runtime.plans import SIZE, ramp

driver = pytest.importorskip("cuda.bindings.driver")
StandInDriver = pytest.importorskip("tests.runtime.stand_in_driver").StandInDriver


class Foreign:
    """Another library's array on the stand-in GPU."""

    def __init__(self, machine, array, skew=0, strides=None, ordinal=0):
        with machine.gpu:
            self.address = int(machine.api.cuMemAlloc(array.nbytes + skew)[1]) + skew
        machine.api.bytes_at(self.address, array.nbytes)[:] = array.view(np.uint8)
        self.layout, self.streams = (array.dtype, array.shape, strides), []
        self.place = dlpack.DeviceId(dlpack.CUDA, ordinal)

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return dlpack.lend(dlpack.ExportedMemory(self.address, *self.layout, self), self.place)


class Machine:
    def __init__(self, **options):
        self.api = StandInDriver(**options)
        self.gpu = CudaGpu(self.api)
        self.chip, self.device = self.gpu.chip, GpuDevice(self.gpu)

    def load(self, plan):
        compiled = CompiledPlan(plan, self.chip)
        self.api.kernels |= {code.binary: kernel for kernel, code in compiled.code.items()}
        return self.device.load(compiled)

    def run(self, loaded, **feeds):
        return loaded.run({name: self.device.accept(each) for name, each in feeds.items()})["y"]


@pytest.fixture
def machine():
    made = Machine()
    yield made
    assert not any(made.api.depths.values())


def test_the_chip_has_the_real_number_of_multiprocessors(machine):
    assert machine.chip == replace(named_chip("sm_90"), processors=114)


def test_an_unlisted_chip_runs_the_code_of_the_one_before_it():
    listed, later = (
        Machine(COMPUTE_CAPABILITY_MAJOR=12, COMPUTE_CAPABILITY_MINOR=minor).chip
        for minor in (1, 2)
    )
    assert listed.name == later.name == "sm_121"
    assert listed.scaled_atoms and not later.scaled_atoms
    with pytest.raises(DeviceError, match="is sm_60, and sm_75 is the oldest"):
        Machine(COMPUTE_CAPABILITY_MAJOR=6)


def test_a_driver_without_a_device_is_reported():
    with pytest.raises(DeviceError, match=r"no NVIDIA GPU can be used.*NO_DEVICE"):
        Machine(status=driver.CUresult.CUDA_ERROR_NO_DEVICE)


def test_code_for_a_newer_chip_is_refused():
    chip = named_chip("sm_90")
    with pytest.raises(DeviceError, match="compiled for sm_90, but the Stand-in is sm_80"):
        Machine(COMPUTE_CAPABILITY_MAJOR=8).device.load(CompiledPlan(plans.adding(chip), chip))


def test_a_later_chip_runs_older_code_unless_it_has_group_products():
    chip, later = named_chip("sm_90"), Machine(COMPUTE_CAPABILITY_MAJOR=10).device
    with tracing("grouped", chip, blocks=1, threads=128) as trace:
        await_wgmma()
    plan = plans.adding(chip)
    later.load(CompiledPlan(plan, chip))
    grouped = replace(plan, launches=(*plan.launches, plans.Launch(trace.kernel, ())))
    with pytest.raises(DeviceError, match="that only sm_90 has, but the Stand-in is sm_100"):
        later.load(CompiledPlan(grouped, chip))


def test_arrays_are_only_as_large_as_their_live_extents(machine):
    model = OnnxModel(models.difference("[n, m]"))
    target = Target(machine.chip, named=True)
    executable = Executable(Signature(model.inputs), model.graph, Compiler(target, machine.device))
    for shape, skew in [((2, 3), 0), ((3, 5), 0), ((4, 2), 4), ((1, 7), None)]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        left = x
        if skew is not None:
            left = Foreign(machine, x.reshape(-1), skew)
            left.layout = x.dtype, shape, None
        sized, feeds = executable.prepare({"left": left, "right": 3 * x})
        loaded = machine.load(executable.plan)  # which tells the stand-in about its kernels
        np.testing.assert_array_equal(
            np.asarray(loaded.run(feeds, sized.live)["y"]), -2 * x, strict=True
        )
    assert [each.name for each in executable.plan.inputs] == [*feeds] == ["left", "right"]
    assert executable.latest.coverage and sized.live.scalars
    copies = machine.api.calls["_copy"]
    loaded.run(feeds, sized.live)
    assert machine.api.calls["_copy"] - copies == 3  # sizes travel with the launches


def test_running_out_of_memory_is_reported():
    machine = Machine(capacity=1000)
    with pytest.raises(DeviceError, match="cannot allocate 1,024 more bytes"):
        machine.load(plans.gathering(machine.chip, np.tile(ramp(), 2)))


def test_host_runs_replay_one_graph_and_patch_nothing(machine):
    loaded = machine.load(plans.doubling(machine.chip))
    results = [machine.run(loaded, x=ramp(i)) for i in range(3)]
    for i, result in enumerate(results):
        assert isinstance(result, np.ndarray)
        np.testing.assert_array_equal(result, 16 * ramp(i))
    calls = machine.api.calls
    assert (calls["cuGraphInstantiate"], calls["cuGraphLaunch"]) == (1, 3)
    assert calls["cuGraphExecKernelNodeSetParams"] == 0


@pytest.mark.parametrize(("major", "early"), [(9, [False, True, True]), (8, [False] * 3)])
def test_launches_that_wait_for_their_producer_start_early(major, early):
    machine = Machine(COMPUTE_CAPABILITY_MAJOR=major)
    loaded = machine.load(plans.doubling(machine.chip, 3))
    machine.run(loaded, x=ramp())
    assert [
        node.early for node in machine.api.graphs[int(plans.graph_of(loaded))].values()
    ] == early


def _with_a_second_kernel(machine):
    plan = plans.doubling(machine.chip)
    other = replace(plan.launches[0], kernel=plans.add_kernel(machine.chip))
    return replace(plan, launches=(other, *plan.launches[1:]))


def test_a_plans_kernels_are_translated_at_the_same_time(machine, monkeypatch):
    both, load = threading.Barrier(2, timeout=60), machine.api.cuLibraryLoadData
    monkeypatch.setattr("fusewright.runtime.gpu.driver.usable_cores", lambda: 2)
    machine.api.cuLibraryLoadData = lambda *arguments: (both.wait(), load(*arguments))[1]
    loaded = machine.load(_with_a_second_kernel(machine))
    assert len(machine.api.functions) == 2
    del loaded
    gc.collect()
    assert not machine.api.functions


def test_a_kernel_that_the_driver_refuses_is_reported_and_leaves_nothing_loaded(machine):
    calls, get = itertools.count(), machine.api.cuLibraryGetModule

    def cuLibraryGetModule(library):
        refusal = machine.api.CUresult.CUDA_ERROR_INVALID_PTX, None
        return refusal if next(calls) else get(library)

    machine.api.cuLibraryGetModule = cuLibraryGetModule
    with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_PTX"):
        machine.load(_with_a_second_kernel(machine))
    gc.collect()
    machine.gpu._release_all()
    assert not machine.api.functions


def test_one_bulk_copy_gives_every_kernel_the_largest_carve_out(machine):
    with plans.tracing("staged", machine.chip) as trace:
        x = parameter("x", DType.F32, SIZE, Access.READ)
        tile, signals = lang.shared("tile", DType.F32, 16384), lang.Signals("arrived", 1)
        with lang.when(lang.thread().eq(0)):
            signals.init(0)
            signals.copy(0, [lang.Transfer(tile, 0, x, 0, SIZE)])
        signals.wait(0)
    plan = plans.doubling(machine.chip)
    staged = plans.Launch(trace.kernel, plan.inputs)
    held = [machine.load(plan), machine.load(replace(plan, launches=(*plan.launches, staged)))]
    limit, carve_out = "MAX_DYNAMIC_SHARED_SIZE_BYTES", "PREFERRED_SHARED_MEMORY_CARVEOUT"
    found = (function.attributes for function in machine.api.functions.values())
    assert sorted(found, key=lambda each: tuple(each.values())) == [
        {limit: 0},
        {limit: 0, carve_out: 100},
        {limit: 65536 + 128, carve_out: 100},
    ]
    del held


def test_device_runs_do_not_wait_and_patch_only_what_moved(machine):
    loaded, calls = machine.load(plans.doubling(machine.chip)), machine.api.calls
    first, second = Foreign(machine, ramp(0)), Foreign(machine, ramp(1))
    machine.run(loaded, x=first)
    done = machine.api.done
    machine.run(loaded, x=first)
    assert calls["cuGraphExecKernelNodeSetParams"] == 0
    kept = machine.run(loaded, x=second)
    assert calls["cuGraphExecKernelNodeSetParams"] == 1
    other = machine.run(loaded, x=first)
    assert calls["cuGraphExecKernelNodeSetParams"] == 3
    assert (machine.api.done, first.streams) == (done, [1, 1, 1])
    assert isinstance(kept, DeviceArray)
    np.testing.assert_array_equal(kept, 16 * ramp(1))
    np.testing.assert_array_equal(other, 16 * ramp(0))


def test_tensor_maps_are_encoded_again_only_when_their_buffer_moves(machine):
    loaded = machine.load(plans.doubling_by_tiles(machine.chip))
    inputs, order = [Foreign(machine, ramp(i)) for i in range(2)], [0, 0, 1, 1, 0]
    results = [machine.run(loaded, x=inputs[i]) for i in order]
    assert machine.api.calls["cuTensorMapEncodeTiled"] == 2 * 3
    np.testing.assert_array_equal(list(map(np.asarray, results)), [2 * ramp(i) for i in order])


def test_an_output_that_is_fed_back_is_not_held_with_a_borrowed_input(machine):
    loaded, step = machine.load(plans.adding(machine.chip)), Foreign(machine, ramp())
    y, addresses = step, set()
    for _ in range(9):
        y = machine.run(loaded, a=y, b=step)
        addresses.add(address_of(y))
    assert len(addresses) == 2
    np.testing.assert_array_equal(y, 10 * ramp())


def test_steady_runs_allocate_nothing(machine):
    loaded, x = machine.load(plans.doubling(machine.chip, 1)), Foreign(machine, ramp())
    counts = []
    for _ in range(6):
        y = machine.run(loaded, x=x)
        machine.api.finish()
        counts.append((machine.api.calls["cuMemAlloc"], machine.api.calls["cuEventCreate"]))
    assert len(set(counts[1:])) == 1
    np.testing.assert_array_equal(machine.run(loaded, x=y), 4 * ramp())


def test_an_input_lives_until_the_gpu_is_done_with_it(machine):
    loaded, x = machine.load(plans.doubling(machine.chip, 1)), Foreign(machine, ramp())
    alive, y = weakref.ref(x), machine.run(loaded, x=x)
    del x
    assert alive()
    np.asarray(y)
    assert not alive()


def test_a_consumer_keeps_an_output_beyond_its_program(machine):
    loaded = machine.load(plans.doubling(machine.chip, 1))
    view = dlpack.borrow(machine.run(loaded, x=Foreign(machine, ramp())), stream=1)
    machine.run(loaded, x=Foreign(machine, ramp(5)))
    del loaded
    machine.api.finish()
    np.testing.assert_array_equal(machine.api.bytes_at(view.address, 512).view("f4"), 2 * ramp())
    address = view.address
    del view
    assert address not in machine.api.memory


def test_another_stream_is_ordered_after_a_run_and_before_the_next(machine):
    loaded, x = machine.load(plans.doubling(machine.chip, 1)), Foreign(machine, ramp())
    dlpack.borrow(machine.run(loaded, x=x), stream=1)
    dlpack.borrow(machine.run(loaded, x=x), stream=77)
    assert machine.api.stream_waits == [77]
    machine.run(loaded, x=x)
    assert (machine.api.stream_waits, machine.api.calls["cuCtxRecordEvent"]) == ([77, 1], 1)


def test_misaligned_and_host_inputs_mix_with_device_ones(machine):
    loaded = machine.load(plans.adding(machine.chip))
    results = [machine.run(loaded, a=Foreign(machine, ramp(i), 4), b=ramp(i)) for i in range(3)]
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, 2 * ramp(i))


def test_device_arrays_that_cannot_be_used_are_refused(machine):
    with pytest.raises(InputError, match="must be contiguous"):
        machine.device.accept(Foreign(machine, ramp(), strides=(2,)))
    with pytest.raises(InputError, match="on CUDA device 1, but the program runs on the Stand-in"):
        machine.device.accept(Foreign(machine, ramp(), ordinal=1))


def test_a_fault_is_raised_at_the_next_wait_or_run(machine):
    loaded, good = machine.load(plans.gathering(machine.chip, ramp())), np.arange(SIZE, dtype="i4")
    late = machine.run(loaded, indices=Foreign(machine, good + 1))
    with pytest.raises(InputError, match=r"^an index is out of range in embed/Gather"):
        np.asarray(late)
    machine.run(loaded, indices=Foreign(machine, good + 1))
    machine.api.finish()
    with pytest.raises(InputError, match="in an earlier run, an index is out of range"):
        machine.run(loaded, indices=good)
    with pytest.raises(InputError, match=r"^an index is out of range"):
        machine.run(loaded, indices=good + 1)
    np.testing.assert_array_equal(machine.run(loaded, indices=good), ramp())


def test_repacked_weights_are_on_the_device_once(machine):
    weights = [ramp(i, 1024) for i in range(8)]
    first = machine.load(plans.adding_reversed(machine.chip, weights))
    assert machine.api.peak <= (8 + 2) * 4096  # two temporaries, or one source
    uploads = machine.api.calls["cuMemcpyHtoD"]
    second = machine.load(plans.adding_reversed(machine.chip, [each[:] for each in weights]))
    assert machine.api.calls["cuMemcpyHtoD"] == uploads == 8
    del first
    np.testing.assert_array_equal(machine.run(second, x=0 * weights[0]), sum(weights)[::-1])
    del second
    gc.collect()
    api = machine.api
    assert not (api.memory or api.pinned or api.functions or api.graphs)


def test_memory_is_not_freed_during_a_capture(machine):
    loaded = machine.load(plans.gathering(machine.chip, ramp()))
    with machine.gpu.capture_lock:
        del loaded
        assert machine.api.memory
    with machine.gpu:
        machine.gpu.wait()
    assert not machine.api.memory


def test_timings_span_the_launches_and_nothing_else(machine):
    loaded = machine.load(plans.doubling(machine.chip, 2))
    assert loaded.time_run({"x": ramp()}, 1) == 2e-3
    before = machine.api.calls["cuLaunchKernelEx"]
    assert loaded.time_launches({"x": ramp()}, 1) == [1e-3, 1e-3]
    assert machine.api.calls["cuLaunchKernelEx"] - before == 2 * 2 * 4  # each follows a flush
