"""The GPU's path, on a real one and on the stand-in, where CPU tensors pose as the GPU's."""

import ctypes
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch

from fusewright.errors import InputError
from fusewright.runtime.cuda.driver import CudaGpu
from fusewright.runtime.gpu.device import ALIGNMENT, MOST_LENT_GRAPHS, GpuDevice
from fusewright.runtime.targets import Target
from fusewright.session.compiler import Compiler
from fusewright.torch_backend import region
from tests.torch_backend.support import assert_same, compiled

stand_in = pytest.importorskip("tests.runtime.stand_in_driver")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")


class Machine(stand_in.StandInDriver):
    """It takes any host memory, and any stream. So work is done as soon as it is queued."""

    def __init__(self):
        super().__init__()
        self.stream, self.launched_on = 0, []

    def bytes_at(self, address, size):
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def array_at(self, address, parameter):
        """A tensor's end is unknown, so a parameter has all that its bound allows."""
        return super().array_at(address, replace(parameter, varies=False))

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        assert int(stream) == (self.stream or 1)
        return super().cuMemcpyHtoDAsync(to, source, size, 1)

    def cuGraphLaunch(self, executable, stream):
        self.launched_on.append(int(stream))
        status = super().cuGraphLaunch(executable, stream)
        self.finish()
        return status


@pytest.fixture
def machine(monkeypatch):
    api = Machine()
    gpu = CudaGpu(api)

    class Device(GpuDevice):
        def load(self, plan):
            api.kernels |= {code.binary: kernel for kernel, code in plan.code.items()}
            return super().load(plan)

    lent = Device(gpu, is_lent=True)

    def place_of(device, tune, allows_tf32):
        compiler = Compiler(Target(gpu.chip), lent, allows_tf32=allows_tf32)
        return region.TorchDevice(compiler, ALIGNMENT, lambda: api.stream)

    monkeypatch.setattr(region, "place_of", place_of)
    yield api
    assert api.depth == 0


def layers(x, w, v):
    return (x @ w).relu() @ v


def matrices(count, device="cpu"):
    return [torch.randn(64, 64, device=device).half() for _ in range(count)]


def test_a_call_is_one_graph_on_the_current_stream_and_copies_nothing(machine):
    function, given = compiled(layers), matrices(3)
    for machine.stream in (0, 0, 555, 555, 0):
        assert_same(function(*given), layers(*given))
    assert machine.launched_on == [1, 1, 555, 555, 1]
    assert machine.stream_waits == [555, 555, 1]  # each waits for the run before it
    assert not machine.calls["_copy"] + machine.calls["cuMemcpyHtoD"]
    assert not machine.calls["cuStreamSynchronize"] > 1  # which is the load's


def test_only_the_launches_whose_tensors_moved_are_patched(machine, monkeypatch):
    function, (x, w, *others), out = (
        compiled(layers),
        matrices(3 + MOST_LENT_GRAPHS),
        matrices(1)[0],
    )
    function(x, w, others[0])
    monkeypatch.setattr("fusewright.torch_backend.region.Region._allocate", lambda *_: out)
    for v in others:
        assert_same(function(x, w, v), layers(x, w, v))
    assert machine.calls["cuGraphInstantiate"] == MOST_LENT_GRAPHS
    assert machine.calls["cuGraphExecKernelNodeSetParams"] == 2
    for v in others[1:]:
        assert_same(function(x, w, v), layers(x, w, v))
    assert machine.calls["cuGraphExecKernelNodeSetParams"] == 2


def test_a_misaligned_tensor_is_copied(machine):
    function, flat = compiled(lambda x: x * 2), torch.randn(200)
    for start in (0, 1, 1, 4):
        assert_same(function(flat[start : start + 64]), flat[start : start + 64] * 2)


def test_sizes_reach_the_device_when_they_change(machine):
    function = compiled(lambda x: x.softmax(-1), dynamic=True)
    for length in (5, 9, 9, 7):
        x = torch.randn(1, length)
        assert_same(function(x), x.softmax(-1))
    assert len(machine.launched_on) == 4 and not machine.calls["_copy"]


def test_an_index_out_of_range_is_raised_by_the_next_call(machine):
    function, table = compiled(torch.nn.functional.embedding), torch.randn(8, 4)
    function(torch.tensor([1, 8]), table)
    with pytest.raises(InputError, match="in an earlier run, an index is out of range"):
        function(torch.tensor([1, 2]), table)
    assert_same(function(torch.tensor([1, 2]), table), table[1:3])


def test_a_caller_s_capture_gets_the_launches_themselves(machine):
    function, given = compiled(layers), matrices(3)
    function(*given)
    machine.stream, machine.captured = 555, []
    function(*given)
    assert ([node.early for node in machine.captured], machine.launched_on) == ([False, True], [1])


def test_everything_is_released_after_the_last_run(machine):
    machine.stream = 555
    compiled(layers)(*matrices(3))
    torch.compiler.reset()
    gc.collect()
    assert machine.calls["cuEventSynchronize"] == 1
    assert not (machine.memory or machine.graphs or machine.functions)
    assert len(machine.events) == 1  # a spare one, which the GPU keeps


@pytest.mark.gpu
@needs_cuda
def test_work_is_ordered_on_a_side_stream():
    function, (x, w, v) = compiled(layers), matrices(3, "cuda")
    want, late = function(x, w, v), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        got = function(late.copy_(x), w, v).clone()
        assert not side.query()
    torch.cuda.synchronize()
    assert torch.equal(got, want)
    assert_same(got, layers(x, w, v))


@pytest.mark.gpu
@needs_cuda
def test_a_call_can_be_captured():
    function, (x, w, v) = compiled(layers), matrices(3, "cuda")
    function(x, w, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = function(x, w, v)
    x.normal_()
    graph.replay()
    assert_same(got, layers(x, w, v))


@pytest.mark.gpu
@needs_cuda
def test_a_captured_call_outlives_calls_at_larger_sizes():
    function, (x, w, v) = compiled(layers), matrices(3, "cuda")
    others = [torch.randn(rows, 64, device="cuda").half() for rows in (70, 80, 200, 3000)]
    for each in (x, *others[:2]):
        function(each, w, v)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = function(others[1], w, v)
    for each in others:
        assert_same(function(each, w, v), layers(each, w, v))
    others[1].normal_()
    graph.replay()
    assert_same(got, layers(others[1], w, v))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
def rounds(request):
    """Gives a test of whether a compiled call uses TF32, and restores PyTorch's settings."""
    if request.param == "cpu":
        request.getfixturevalue("machine")

    def test_of(function, *shapes):
        given = [torch.randn(shape, device=request.param) for shape in shapes]
        ours, want = compiled(function), function(*(each.double() for each in given))

        def uses_tf32():
            error = (ours(*given) - want).norm() / want.norm()
            assert error < 1e-6 or 1e-4 < error < 1e-3
            return error > 1e-5

        return uses_tf32

    yield test_of
    torch.backends.fp32_precision = "none"
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


def test_tf32_follows_the_matmul_precision_from_call_to_call(rounds):
    uses_tf32 = rounds(torch.matmul, (64, 64), (64, 64))
    assert not uses_tf32()
    torch.backends.fp32_precision = "tf32"
    assert uses_tf32()
    torch.backends.fp32_precision = "none"
    for name in ("highest", "high", "highest", "medium", "highest"):
        torch.set_float32_matmul_precision(name)
        assert uses_tf32() == (name != "highest")
    for name in ("tf32", "ieee"):
        torch.backends.cuda.matmul.fp32_precision = name
        assert uses_tf32() == (name == "tf32")


def test_cudnn_can_forbid_tf32_but_not_allow_it(rounds):
    uses_tf32 = rounds(torch.conv2d, (1, 8, 10, 10), (32, 8, 3, 3))
    assert torch.backends.cudnn.allow_tf32 and not uses_tf32()
    torch.set_float32_matmul_precision("high")
    assert uses_tf32()
    torch.backends.cudnn.allow_tf32 = False
    assert not uses_tf32()
