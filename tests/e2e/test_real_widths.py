"""Real widths give kernels large stack frames and every kind of edge, which tiny graphs do not."""

import re

import numpy as np
import pytest

import fusewright as fw
from tests.models.building import model_of
from tests.models.random_networks import Network
from tests.support import oracle
from tests.support.sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(8), quick=[0, 1]))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_random_network_agrees_at_every_size(device, seed):
    assert Network(seed).problem(target=device) is None


def test_a_large_stack_frame_is_made_on_entry():
    """Later on, the register in which LLVM probes the stack may hold a value."""
    rng = np.random.default_rng(0)
    u, v = (rng.standard_normal((512, n, 3, 3), np.float32) / 50 for n in (3, 512))
    model = model_of(
        "(float[1, 3, h, w] x) => (float[1, 512, ?, ?] y)",
        "a = Conv<strides=[8,8], pads=[1,1,1,1]>(x, u)  y = Conv<pads=[1,1,1,1]>(a, v)",
        u=u,
        v=v,
    )
    program = fw.compile(model, "cpu")
    for size in [(224, 224), (150, 200)]:
        feeds = {"x": rng.standard_normal((1, 3, *size), np.float32)}
        assert oracle.mismatch(program.run(feeds), oracle.expected(model, feeds)) is None
    for kernel in program.kernels:
        before_probe, probe, _ = kernel.assembly.partition("subq\t$4096, %rsp")
        assert not (probe and re.search(r"^\tj[a-z]+\t", before_probe, re.MULTILINE)), kernel.name
