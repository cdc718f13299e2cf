"""Runs and launches follow the caller's current stream, on a stand-in with streams of its own."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import fusewright as fw
from fusewright import lang as fl
from fusewright.errors import DeviceError, InputError
from fusewright.runtime import dlpack
from fusewright.runtime.cuda import driver
from fusewright.runtime.gpu.driver import Function
from fusewright.runtime.targets import find_target
from tests.runtime import models, plans
from tests.runtime.plans import SIZE, ramp

StreamedDriver = pytest.importorskip("tests.runtime.stand_in_streams").StreamedDriver
DEFAULT, SIDE, OTHER = 1, 77, 88
equal = np.testing.assert_array_equal


@pytest.fixture(params=[13000, 12020], ids=["R580", "R535"])
def api(request, monkeypatch):
    api, load = StreamedDriver(version=request.param), Function.__init__
    gpu = driver.CudaGpu(api)

    def announce(function, gpu, kernel, binary, **options):
        api.kernels[binary] = kernel
        load(function, gpu, kernel, binary, **options)

    monkeypatch.setattr(Function, "__init__", announce)
    monkeypatch.setattr(driver, "first_gpu", lambda: gpu)
    return api


class Unknown:
    """An array of a library that has only DLPack, and works on the default stream."""

    def __init__(self, api, array, skew=0):
        with driver.first_gpu():
            address = int(api.cuMemAlloc(array.nbytes + skew)[1]) + skew
        self.api, self.data = api, SimpleNamespace(ptr=address, device_id=0)
        self.dtype, self.shape, self.strides = array.dtype, array.shape, array.strides
        self.held = api.bytes_at(address, array.nbytes).view(array.dtype).reshape(array.shape)
        self.held[:] = array

    def write(self, stream, values):
        held = self.held
        self.api.add(stream, lambda: np.copyto(held, values))

    def __dlpack_device__(self):
        return dlpack.DeviceId(dlpack.CUDA, 0)

    def __dlpack__(self, stream=None):
        view = dlpack.ExportedMemory(self.data.ptr, self.dtype, self.shape, None, self)
        return dlpack.lend(view, self.__dlpack_device__())


@pytest.fixture
def cupy(api, monkeypatch):
    class ndarray(Unknown):
        def __init__(self, array, skew=0):
            super().__init__(api, array, skew)

    module = SimpleNamespace(ndarray=ndarray, stream=SIDE)
    module.cuda = SimpleNamespace(
        get_current_stream=lambda ordinal: SimpleNamespace(ptr=module.stream),
        runtime=SimpleNamespace(is_hip=False),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


def runner(make_plan, *arguments):
    target = find_target("cuda")
    device = target.open()
    loaded = plans.load(target, make_plan(target.chip, *arguments), device)
    return lambda **feeds: loaded.run({n: device.accept(x) for n, x in feeds.items()})["y"]


def read_on(api, stream, y):
    """As a consumer that imports it, queues a copy, and lets it go."""
    address, copy = dlpack.borrow(y, stream).address, np.zeros(y.shape, y.dtype)
    api.add(
        stream, lambda: np.copyto(copy.reshape(-1).view("u1"), api.bytes_at(address, copy.nbytes))
    )
    return copy


@pytest.mark.parametrize("skew", [0, 4])
def test_an_input_is_read_between_the_callers_writes(api, cupy, skew):
    run, x = runner(plans.doubling, 2), cupy.ndarray(ramp(), skew)
    x.write(SIDE, ramp(1))
    y = run(x=x)
    x.write(SIDE, ramp(2))
    assert api.launched_on == [SIDE] and x.held[0] == 0
    api.finish(SIDE)
    equal(y, 4 * ramp(1))


def test_pytorchs_stream_is_followed_too(api, monkeypatch):
    class Tensor(Unknown):
        pass

    raw = SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: OTHER)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, _C=raw))
    equal(runner(plans.doubling, 1)(x=Tensor(api, ramp())), 2 * ramp())
    assert api.launched_on == [OTHER]


def test_inputs_of_libraries_on_different_streams_are_ordered_both_ways(api, cupy):
    run, a, b = runner(plans.adding), Unknown(api, ramp()), cupy.ndarray(ramp())
    run(a=a, b=b)
    a.write(DEFAULT, ramp(1))
    y = run(a=a, b=b)
    a.write(DEFAULT, ramp(2))
    api.finish(DEFAULT)
    equal(y, ramp(1) + ramp())


@pytest.mark.parametrize("streams", [(SIDE, OTHER), (SIDE, 0), (0, SIDE), (SIDE, None)])
def test_a_run_waits_for_the_one_before_it_on_any_stream(api, cupy, streams):
    """They share an arena. None stands for a run from the host."""
    run, x, cupy.stream = runner(plans.doubling, 2), cupy.ndarray(ramp()), streams[0]
    first = run(x=x)
    cupy.stream = streams[1]
    api.destroyed.add(streams[0])
    second = run(x=ramp() if streams[1] is None else x)
    api.finish(streams[1] or DEFAULT)
    assert (api.bytes_at(dlpack.borrow(first, -1).address, 512).view("f4") == 4 * ramp()).all()
    equal(second, 4 * ramp())


def test_host_inputs_are_staged_in_turn(api, cupy):
    run, a, results = runner(plans.adding), cupy.ndarray(ramp()), []
    for i, cupy.stream in enumerate([SIDE, OTHER, 0, SIDE]):
        results.append(run(a=a, b=ramp(i)))
    equal(results, [ramp() + ramp(i) for i in range(4)])


@pytest.mark.parametrize("reader", [DEFAULT, SIDE, OTHER])
@pytest.mark.parametrize("writer", [0, SIDE])
def test_an_output_is_read_after_its_run_and_before_its_memory_is_used_again(
    api, cupy, writer, reader
):
    run, cupy.stream = runner(plans.doubling, 1), writer
    inputs = [cupy.ndarray(ramp(i)) for i in range(2)]
    first = read_on(api, reader, run(x=inputs[0]))
    run(x=inputs[1])
    api.finish(writer or DEFAULT, reader)
    second = read_on(api, reader, run(x=inputs[0]))
    api.finish(reader)
    equal([first, second], [2 * ramp()] * 2)
    waits = api.calls["cuCtxRecordEvent"] + api.calls["cuCtxSynchronize"]
    assert waits == (reader != (writer or DEFAULT))


def test_an_output_feeds_another_program_on_the_stream_that_is_current(api, cupy):
    first, second = runner(plans.doubling, 1), runner(plans.doubling, 2)
    y, cupy.stream = first(x=cupy.ndarray(ramp())), OTHER
    z, cupy.stream = second(x=y), SIDE
    del y
    first(x=cupy.ndarray(ramp(5)))
    api.finish(SIDE)
    equal(z, 8 * ramp())
    assert api.launched_on == [SIDE, OTHER, SIDE]


def test_nothing_is_freed_while_a_side_stream_needs_it(api, cupy):
    run, x = runner(plans.doubling, 2), cupy.ndarray(ramp())
    alive, y = weakref.ref(x), run(x=x)
    del x
    with driver.first_gpu():
        driver.first_gpu().wait()
    assert alive()
    del run, y
    gc.collect()
    api.finish(SIDE)  # which fails on memory that has been freed


def test_a_fault_on_a_side_stream_is_raised_by_the_wait(api, cupy):
    run, good = runner(plans.gathering, ramp()), np.arange(SIZE, dtype="i4")
    with pytest.raises(InputError, match=r"^an index is out of range"):
        np.asarray(run(indices=cupy.ndarray(good + 1)))
    equal(run(indices=cupy.ndarray(good)), ramp())


def test_a_staged_program_follows_the_stream(api, cupy):
    program = fw.compile(models.summing_rows(), "cuda")
    x = cupy.ndarray(np.zeros((4, 8), np.float32))
    for value in (1, 2):
        x.write(SIDE, value)
        y = program.run({"x": x})["y"]
        x.write(SIDE, -1)
        copy = read_on(api, SIDE, y)
        api.finish(SIDE)
        equal(copy, np.cumsum(np.full((4, 8), value), 0))
    assert set(api.launched_on) == {SIDE}


def test_a_run_refuses_to_be_captured(api, cupy):
    run, x = runner(plans.doubling), cupy.ndarray(ramp())
    api.captured = []
    with pytest.raises(DeviceError, match="cannot be captured"):
        run(x=x)
    api.captured = None


def test_a_run_on_the_default_stream_needs_no_ordering(api, cupy):
    run, cupy.stream = runner(plans.doubling, 1), 0
    y = run(x=run(x=run(x=cupy.ndarray(ramp()))))
    before = api.calls.copy()
    run(x=y)
    assert {*(api.calls - before)} <= {"cuGraphExecKernelNodeSetParams", "cuGraphLaunch"}


def accumulating():
    @fl.kernel
    def accumulate(x: fl.Tensor, y: fl.Tensor):
        y[fl.thread()] += x[fl.thread()]

    return accumulate[1, SIZE]


def test_a_launch_holds_an_unknown_librarys_arrays_until_it_is_done(api):
    launch, x, y = accumulating(), Unknown(api, ramp()), Unknown(api, ramp())
    alive = weakref.ref(x)
    launch(x, y)
    del x
    launch(y, y)
    assert alive()
    api.finish()
    launch(y, y)
    assert not alive()


def test_a_launch_orders_its_arrays_streams_both_ways(api, cupy):
    launch, x, y = accumulating(), Unknown(api, ramp()), cupy.ndarray(ramp())
    for first in (SIDE, DEFAULT):
        x.write(DEFAULT, ramp())
        launch(x, y)
        x.write(DEFAULT, -1)
        api.finish(first, DEFAULT)
    equal(y.held, 3 * ramp())


def test_a_launch_on_a_programs_output_follows_the_same_stream(api, cupy):
    run = runner(plans.doubling, 1)
    y = run(x=cupy.ndarray(ramp()))
    accumulating()(y, y)
    equal(run(x=y), 8 * ramp())
    assert api.launched_on == [SIDE] * 3
