"""Launches on device arrays: against a stand-in driver, and with PyTorch on a real GPU."""

import ctypes
import struct
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fusewright import lang as fl
from fusewright.errors import DeviceError, InputError
from fusewright.runtime import device
from fusewright.runtime.cuda import driver
from fusewright.runtime.targets import find_target
from fusewright.simulator import simulate
from tests.runtime import plans

stand_in = pytest.importorskip("tests.runtime.stand_in_driver")


def axpy():
    @fl.kernel
    def axpy(a: fl.Float32, x: fl.Tensor, y: fl.Tensor, TIMES: fl.Const[int] = 1):
        row = fl.block() * fl.threads_per_block() + fl.thread()
        y[row, :] = x[row, :].load() * a * TIMES + y[row, :].load()

    return axpy


class Driver(stand_in.StandInDriver):
    """Like a thread of the caller's, it may or may not have the context current."""

    def __init__(self):
        super().__init__()
        self.streams, self.is_capturing = [], False

    def cuLaunchKernel(self, function, *rest):
        *sizes, shared, stream, pointers, extra = rest
        if not self.depth:
            return (self.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        kernel = self.functions[int(function)].kernel
        if kernel is None:  # it only empties the cache
            return (stand_in.OK,)
        assert (sizes[1:], shared, extra) == ([1, 1, kernel.threads, 1, 1], kernel.shared_bytes, 0)
        count = len(kernel.parameters)
        slots = (ctypes.c_void_p * (count + len(kernel.scalars))).from_address(pointers)
        addresses = list(map(self._address, kernel.parameters, slots[:count]))
        numbers = [
            struct.unpack(scalar.dtype.numpy.char, ctypes.string_at(slot, scalar.dtype.bytes))[0]
            for scalar, slot in zip(kernel.scalars, slots[count:], strict=True)
        ]

        def execute():
            bound = zip(kernel.parameters, addresses, strict=True)
            arrays = [
                self.bytes_at(a, p.size * p.dtype.bytes).view(p.dtype.numpy) for p, a in bound
            ]
            simulate(replace(kernel, blocks=sizes[0]), arrays, scalars=numbers)

        self.streams.append(int(stream))
        self.queue.append(execute)
        return (stand_in.OK,)

    def cuStreamIsCapturing(self, stream):
        return stand_in.OK, self.CUstreamCaptureStatus(int(self.is_capturing))


@pytest.fixture
def api(monkeypatch):
    api, generate = Driver(), device.generate
    gpu = driver.CudaGpu(api)

    def announce(kernels, chip):
        codes = generate(kernels, chip)
        api.kernels[codes[0].binary] = kernels[0]
        return codes

    monkeypatch.setattr(driver, "first_gpu", lambda: gpu)
    monkeypatch.setattr(device, "generate", announce)
    return api


@pytest.fixture
def cupy(api, monkeypatch):
    """As much of CuPy as a launch may touch."""

    class ndarray:
        def __init__(self, array, skew=0):
            with driver.first_gpu():
                address = int(api.cuMemAlloc(array.nbytes + skew)[1]) + skew
            self.data = SimpleNamespace(ptr=address, device_id=0)
            self.dtype, self.shape, self.strides = array.dtype, array.shape, array.strides
            self.held = api.bytes_at(address, array.nbytes).view(array.dtype).reshape(array.shape)
            self.held[:] = array

    module = SimpleNamespace(ndarray=ndarray, stream=SimpleNamespace(ptr=0))
    module.cuda = SimpleNamespace(
        get_current_stream=lambda device_id: module.stream, runtime=SimpleNamespace(is_hip=False)
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


ONES = np.ones((64, 4), np.float32)


def test_host_arrays_are_copied_in_and_only_written_ones_out(api):
    y = ONES.copy()
    axpy()[2, 32](2, ONES, y)
    assert (y == 3).all() and (api.calls["cuMemcpyHtoD"], api.calls["cuMemcpyDtoH"]) == (2, 1)
    assert not api.allocated


def test_host_arrays_that_overlap_do_so_on_the_gpu(api):
    both = np.ones((64, 2, 4), np.float32)
    axpy()[2, 32](2, both[:, 0], both[:, 1])
    assert (both == [[1], [3]]).all() and api.calls["cuMemcpyHtoD"] == 1


def test_host_arrays_that_overlap_keep_the_alignment_that_wide_accesses_need(api):
    @fl.kernel
    def spread(x: fl.Tensor, y: fl.Tensor):
        y[fl.thread(), :] = y[fl.thread(), :].load() + x[0]

    whole = np.arange(1 + 32 * 4, dtype=np.float32)
    spread[1, 32](whole[:2], whole[1:].reshape(32, 4))
    assert (whole == np.arange(whole.size)).all() and api.calls["cuMemcpyHtoD"] == 1


def test_what_lies_between_a_host_arrays_elements_is_not_written_back(api):
    both = np.ones((64, 2, 4), np.float32)
    upload = api.cuMemcpyHtoD

    def then_another_thread_writes(*arguments):
        status = upload(*arguments)
        both[:, 1] += 1
        return status

    driver.first_gpu().calls.upload = then_another_thread_writes
    axpy()[2, 32](2, ONES, both[:, 0])
    assert (both == 3).all()


def test_device_arrays_are_queued_on_the_current_stream_with_no_other_call(api, cupy):
    kernel, x, y = axpy(), cupy.ndarray(ONES), cupy.ndarray(ONES)
    kernel[2, 32](2, x, y)
    calls, cupy.stream.ptr = api.calls.copy(), 77
    kernel[1, 32](10, x, y)
    assert api.streams == [1, 77] and api.calls == calls and (y.held == 1).all()
    api.finish()
    assert (y.held[:32] == 13).all() and (y.held[32:] == 3).all()


def test_a_plan_of_several_launches_takes_scalars_as_a_kernel_does(api):
    plans.check_scalars(find_target("cuda"))
    assert len(api.streams) == 4 and not api.graphs


def test_a_tensor_map_follows_its_array(api, cupy):
    @fl.kernel
    def fetch(x: fl.Tensor, out: fl.Tensor):
        source, arrived = fl.TileSource(x, (8, 32)), fl.Signals("arrived", 1)
        tile = fl.shared("tile", x.dtype, 256, swizzled=True)
        if fl.thread() == 0:
            arrived.init(0)
            arrived.copy(0, [source.transfer((0, 0), tile)])
        arrived.wait(0)
        if fl.thread() == 0:
            out[0] += tile.load(0)

    out = cupy.ndarray(np.zeros(1, np.float32))
    a, b = (cupy.ndarray(np.full((8, 32), n, np.float32)) for n in (1, 10))
    for x in (a, a, b):
        fetch[1, 32](x, out)
    api.finish()
    assert out.held[0] == 12 and api.calls["cuTensorMapEncodeTiled"] == 2


def test_a_dynamic_tensor_s_map_has_the_rows_of_each_launch(api, cupy):
    @fl.kernel
    def fetch(scale: fl.Float32, x: fl.DynamicTensor):
        fl.Pipeline(lambda _: [fl.local_tile(x, (8, 32), (0, 0))], 1, stages=1).wait(0)

    x = cupy.ndarray(np.ones((8, 32), np.float32))
    for scale, rows in enumerate([5, 5, 8, 0]):
        x.shape = rows, 32
        fetch[1, 32](scale, x)
    api.queue.clear()
    assert [extents for _, extents, *_ in api.tensor_maps.values()] == [(32, 5), (32, 8), (32, 1)]


def test_what_would_fault_is_refused(api, cupy):
    x = cupy.ndarray(ONES)
    with pytest.raises(InputError, match=r"`y` of axpy: .*16 bytes at a time"):
        axpy()[2, 32](2, x, cupy.ndarray(ONES, skew=4))
    with pytest.raises(InputError, match="lie in one place"):
        axpy()[2, 32](2, x, ONES.copy())
    with pytest.raises(InputError, match="runs on the CPU"):
        axpy().on("cpu")[2, 32](2, x, x)
    with pytest.raises(DeviceError, match="for sm_100"):
        axpy().on("sm_100")[2, 32](2, x, x)
    assert not api.streams


def test_tuning_runs_on_copies_and_never_in_a_capture(api, cupy):
    kernel = fl.autotune([{"TIMES": 1}, {"TIMES": 1.0}, {"TIMES": 2}])(axpy())
    x, y = cupy.ndarray(ONES), cupy.ndarray(ONES)
    api.is_capturing = True
    with pytest.raises(DeviceError, match="while a graph is captured"):
        kernel[2, 32](2, x, y)
    api.is_capturing = False
    kernel[2, 32](2, x, y)
    api.finish()
    assert len(api.streams) > 3 and (y.held == 1 + 2 * kernel.best["TIMES"]).all()


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    return module if module.cuda.is_available() else pytest.skip("needs PyTorch with CUDA")


@pytest.mark.gpu
def test_a_launch_follows_torchs_stream(torch):
    kernel, (x, y) = axpy(), torch.ones(2, 64, 4, device="cuda")
    kernel[2, 32](0, x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(5)
        kernel[2, 32](2, x, y)
        assert (y == 11).all()


@pytest.mark.gpu
def test_a_launch_is_captured_in_a_graph(torch):
    kernel = fl.autotune([{"TIMES": 1}, {"TIMES": 1.0}])(axpy())
    x, y = torch.ones(2, 64, 4, device="cuda")
    kernel[2, 32](1, x, y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[2, 32](10, x, y)
    kernel[2, 32](100, x, y)
    graph.replay()
    graph.replay()
    assert (y == 122).all()


@pytest.mark.gpu
def test_a_launch_follows_cupys_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.asarray(ONES), cupy.asarray(ONES)
        axpy()[2, 32](2, x, y)
        assert (y.get() == 3).all()
