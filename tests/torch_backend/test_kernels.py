"""Users' kernels inside compiled functions."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fusewright import lang as fl
from fusewright.errors import InputError, KernelError
from fusewright.torch_backend import backend
from tests.torch_backend.support import assert_same, compiled


@fl.kernel
def axpy(x: fl.Tensor, out: fl.Tensor, by: fl.Float32, BLOCK: fl.Const[int] = 64):
    i = fl.block() * BLOCK + fl.thread()
    if i < x.size:
        out[i] += x[i] * by


@fl.kernel
def mapped(x: fl.Tensor, function: fl.Const, layout: fl.Const, *, through: fl.Const):
    t = fl.thread()
    if t < layout.size:
        x[layout(t)] = function(x[layout(t)].to(through).to(x.dtype))


def assert_like_eager(fast, function, *arguments):
    copies = [each.clone() if torch.is_tensor(each) else each for each in arguments]
    assert_same([fast(*arguments), arguments], [function(*copies), copies])


def test_launches_keep_their_place_among_regions(device):
    kept = axpy.on(device)[2, 64]

    def layer(x, state):
        out = torch.ones_like(x)
        before = out * 2
        kept(x * 2, out, 3)
        between = out + 1
        axpy.on(device)[1, 64](out[:50], state[::2], by=0.5)
        axpy.on(device)[(fl.cdiv(50, 32),), 32](state[1::2], state[::2], 2, BLOCK=32)
        fresh = x.sin()
        kept(x[:1].expand(100), fresh, -1.0)
        return before, between, out.relu(), state.sum(), fresh

    fast = compiled(layer, fullgraph=True)
    for _ in range(2):
        assert_like_eager(fast, layer, *(torch.randn(100, device=device) for _ in range(2)))


def test_sizes_and_scalars_vary_without_tracing_again(device):
    plain = axpy.on(device)
    tuned = fl.autotune([{"BLOCK": 64}, {"BLOCK": 128}])(axpy)

    def layer(x, by):
        out, size = x + 1, x.shape[0]
        plain[fl.cdiv(size, 64), 64](x, out, by)
        plain[(fl.cdiv(size, 64), 1), 64](x, out, 1)
        tuned.on(device)[lambda c: fl.cdiv(size, c["BLOCK"]), lambda c: c["BLOCK"]](x, out, size)
        return out

    counter = CompileCounterWithBackend(backend)
    fast = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for size, by in (100, 0.5), (300, 2.5), (70, -1.25), (7, 3.0):
        assert_like_eager(fast, layer, torch.randn(size, device=device), by)
    assert counter.frame_count == 1


def test_constants_of_any_kind_pass(device):
    def layer(x, function):
        y = x * 10
        mapped.on(device)[1, 64](y, function, fl.Layout(4, 2), through=fl.int32)
        return y

    fast = compiled(layer, fullgraph=True)
    for function in fl.function(lambda v: v + 1), fl.function(lambda v: v * 3):
        assert_like_eager(fast, layer, torch.randn(8, device=device), function)


@pytest.mark.gpu
def test_a_kernel_with_no_target_runs_where_the_tensors_lie():
    def layer(x):
        out = x.cos()
        axpy[2, 64](x * 2, out, 3)
        return out.relu()

    assert_like_eager(compiled(layer, fullgraph=True), layer, torch.randn(100, device="cuda"))


def test_what_a_graph_cannot_hold_runs_between_two():
    host = np.ones(100, np.float32)

    def layer(x):
        out = x * 2
        axpy.on("cpu")[2, 64](host, out, 3)
        report = axpy.on("sm_90", simulate=True)[2, 64](x, out, 1)
        return out + 1, len(report.bank_conflicts)

    assert_like_eager(compiled(layer), layer, torch.randn(100))


def test_a_bad_launch_raises_its_own_error():
    with pytest.raises(InputError, match="missing 1 required"):
        compiled(lambda x: axpy.on("cpu")[1, 64](x, x))(torch.ones(4))


def test_a_store_that_the_graph_does_not_know_of_is_an_error():
    @fl.kernel
    def either(x: fl.Tensor, y: fl.Tensor):
        (x if x.size < 9 else y)[0] = 1

    fast = compiled(lambda x, y: either.on("cpu")[1, 1](x, y), dynamic=True)
    fast(torch.zeros(4), torch.zeros(4))
    with pytest.raises(KernelError, match="dynamic=False"):
        fast(torch.zeros(10), torch.zeros(10))
