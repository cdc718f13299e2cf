"""What only a real GPU can show: graph edges, streams, and other libraries' arrays."""

import gc

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import InputError
from fusewright.runtime.cuda.driver import CudaGpu, first_gpu
from fusewright.runtime.gpu.device import GpuDevice
from fusewright.runtime.targets import Target, find_target
from tests.runtime import models, plans

pytestmark = pytest.mark.gpu

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LONG_SLEEP = 200_000_000  # cycles


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def program():
    return fw.compile(models.difference(), "cuda")


def test_the_graph_has_programmatic_edges():
    target, gpu = find_target("cuda"), first_gpu()
    if not target.chip.dependent_launch:
        pytest.skip(f"{target.chip.name} cannot overlap launches")
    loaded = plans.load(target, plans.doubling(target.chip))
    loaded.run({"x": plans.ramp()})
    with gpu:
        _, _, edges, count = gpu.call(gpu.api.cuGraphGetEdges, plans.graph_of(loaded), 16)
    programmatic = int(gpu.api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    assert [int(edge.type) for edge in edges[:count]].count(programmatic) == 3


def test_tensor_maps_in_a_graph_follow_the_callers_arrays(torch):
    target = find_target("cuda")
    if not target.chip.bulk_copy:
        pytest.skip(f"{target.chip.name} has no TMA")
    device = target.open()
    loaded = plans.load(target, plans.doubling_by_tiles(target.chip), device)
    inputs = [torch.tensor(plans.ramp(i), device="cuda") for i in range(3)]
    results = [loaded.run({"x": device.accept(x)})["y"] for x in inputs]
    for i, result in enumerate(results):
        np.testing.assert_array_equal(np.asarray(result), 2 * plans.ramp(i))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_tensors_go_in_and_come_out(torch, dtype):
    program = fw.compile(models.difference(dtype=dtype.replace("float32", "float")), "cuda")
    x = torch.tensor(X, device="cuda").to(getattr(torch, dtype))
    results = [program.run({"left": x + i, "right": -x})["y"] for i in range(5)]
    assert (results[0].shape, results[0].dtype.name) == ((2, 3), dtype)
    np.testing.assert_array_equal(np.asarray(results[1]).astype(np.float32), 2 * X + 1)
    tensors = [torch.from_dlpack(each) for each in results]
    del program, results
    gc.collect()
    for i, tensor in enumerate(tensors):
        assert tensor.is_cuda and torch.equal(tensor, 2 * x + i)


def test_outputs_are_pooled_and_can_be_fed_back(torch, program):
    y, one = torch.zeros(2, 3, device="cuda"), torch.ones(2, 3, device="cuda")
    addresses = set()
    for _ in range(100):
        y = program.run({"left": y, "right": one})["y"]
        addresses.add(torch.from_dlpack(y).data_ptr())
    assert len(addresses) == 2 and (np.asarray(y) == -100).all()


def test_misaligned_and_host_inputs_mix_with_device_ones(torch, program):
    skewed = torch.arange(-1.0, 6, device="cuda")[1:].view(2, 3)
    results = [program.run({"left": skewed, "right": X * i})["y"] for i in range(4)]
    np.testing.assert_array_equal(list(map(np.asarray, results)), [X - X * i for i in range(4)])


def test_a_call_does_not_wait_and_is_ordered_with_other_streams(torch, program):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    x, zero = (torch.zeros(2, 3, device="cuda") for _ in range(2))
    program.run({"left": x, "right": zero})
    x.fill_(0).clone()  # PyTorch may wait while it loads a kernel for the first time
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(producer):
        torch.cuda._sleep(LONG_SLEEP)
        y = program.run({"left": x.fill_(7), "right": zero})["y"]
    assert not producer.query()
    with torch.cuda.stream(consumer):
        shared = torch.from_dlpack(y)
        early = shared.clone()
        torch.cuda._sleep(LONG_SLEEP)
        late = shared.clone()
    del y, shared
    program.run({"left": zero, "right": zero})  # takes the memory that `late` is yet to read
    torch.cuda.synchronize()
    assert (early == 7).all() and (late == 7).all()


def warm(torch, x):
    """PyTorch may wait while it loads a kernel for the first time."""
    x.clone().fill_(0).clone()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def test_an_input_may_be_overwritten_on_a_side_stream_at_once(torch, program):
    """A run on the default stream would be held up there until after the overwriting."""
    side, (x, zero) = torch.cuda.Stream(), (torch.zeros(2, 3, device="cuda") for _ in range(2))
    with torch.cuda.stream(side):
        program.run({"left": x, "right": zero})
    warm(torch, x)
    torch.cuda._sleep(4 * LONG_SLEEP)
    with torch.cuda.stream(side):
        torch.cuda._sleep(LONG_SLEEP)
        y = program.run({"left": x.fill_(7), "right": zero})["y"]
        x.fill_(-1)
    assert not side.query()
    assert (np.asarray(y) == 7).all()


def test_an_input_may_be_overwritten_on_cupys_stream(torch, program):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as side:
        x, zero = cupy.asarray(X), cupy.asarray(0 * X)
        program.run({"left": x, "right": zero})
        warm(torch, torch.zeros(1, device="cuda"))
        torch.cuda._sleep(LONG_SLEEP)
        y = program.run({"left": x, "right": zero})["y"]
        x.data.memset_async(0, x.nbytes, side)
        assert (cupy.from_dlpack(y).get() == X).all()
        side.synchronize()
    torch.cuda.synchronize()


def test_runs_on_several_streams_share_an_arena_and_outputs(torch):
    target, size = find_target("cuda"), 1 << 22
    device = target.open()
    loaded = plans.load(target, plans.doubling(target.chip, 8, size), device)
    streams, sums = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()], []
    for i in range(30):
        with torch.cuda.stream(streams[i % 3]):
            x = torch.full((size,), float(i), device="cuda")
            y = torch.from_dlpack(loaded.run({"x": device.accept(x)})["y"])
            x.fill_(-1)
            torch.cuda._sleep(1_000_000)
            sums.append((y != 256 * i).sum())
            del y
    torch.cuda.synchronize()
    assert [int(each) for each in sums] == [0] * 30


def test_a_staged_program_runs_on_a_side_stream(torch):
    program, x = fw.compile(models.summing_rows(), "cuda"), torch.zeros(4, 8, device="cuda")
    program.run({"x": x})
    warm(torch, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_SLEEP)
        y = program.run({"x": x.fill_(1)})["y"]
        x.fill_(-1)
        assert torch.from_dlpack(y).tolist() == [[row + 1] * 8 for row in range(4)]


def test_an_older_drivers_calls_work_on_this_one(torch):
    """Told that it is R535, it takes that driver's ways with graphs, events and PTX."""

    class Older:
        def __getattr__(self, name):
            return getattr(first_gpu().api, name)

        def cuDriverGetVersion(self):
            return 0, 12020

    if first_gpu().capability > 90:
        pytest.skip("R535 does not know this chip")
    gpu = CudaGpu(Older())
    device = GpuDevice(gpu)
    loaded = plans.load(Target(gpu.chip), plans.doubling(gpu.chip), device)
    inputs = [torch.tensor(plans.ramp(i), device="cuda") for i in range(3)]
    torch.cuda.synchronize()
    for i, x in enumerate(inputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            y = torch.from_dlpack(loaded.run({"x": device.accept(x)})["y"])
            np.testing.assert_array_equal(y.cpu().numpy(), 16 * plans.ramp(i))
            del y
    assert 0 < loaded.time_run({"x": plans.ramp()}, 3) < 1


def test_a_fault_is_raised_when_the_host_waits(torch):
    program, ids = fw.compile(models.embedding(), "cuda"), torch.tensor([[0, 3]], device="cuda")
    y = program.run({"ids": ids})["y"]
    with pytest.raises(InputError, match="an index is out of range"):
        np.asarray(y)
    np.testing.assert_array_equal(
        np.asarray(program.run({"ids": ids % 2})["y"])[0], models.TABLE[:2]
    )


def test_a_shape_and_an_empty_tensor_may_be_on_the_gpu(torch):
    feeds = {"x": torch.arange(6.0, device="cuda"), "shape": torch.tensor([2, 3], device="cuda")}
    np.testing.assert_array_equal(np.asarray(fw.compile(models.reshaping()).run(feeds)["y"]), X)
    empty = torch.empty(0, 3, device="cuda")
    y = fw.compile(models.difference("[n, 3]")).run({"left": empty, "right": empty})["y"]
    assert torch.from_dlpack(y).shape == (0, 3)


def test_tensors_that_cannot_be_used_are_refused(torch, program):
    x = torch.zeros(2, 3, device="cuda")
    with pytest.raises(InputError, match="must be contiguous"):
        program.run({"left": x, "right": torch.zeros(3, 2, device="cuda").T})
    with pytest.raises(InputError, match="cannot be shared through DLPack"):
        program.run({"left": x, "right": x.clone().requires_grad_()})
    with pytest.raises(InputError, match="on CUDA device 0, but the program runs on the CPU"):
        fw.compile(models.difference(), "cpu").run({"left": x, "right": x})


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries_share_arrays(library, program, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module = pytest.importorskip(library)
    y = program.run({"left": module.asarray(3 * X), "right": module.asarray(X)})["y"]
    assert y.__dlpack_device__() == (2, 0)
    assert module.from_dlpack(y).tolist() == (2 * X).tolist()
