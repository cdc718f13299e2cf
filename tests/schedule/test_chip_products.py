"""Each schedule on the chips whose products are their own: sm_75, gfx90a and gfx1030.

A later NVIDIA GPU runs sm_75's code as it is, so that is also checked on hardware.
"""

import re
from dataclasses import replace

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.kernel import ir
from fusewright.target.chips import named_chip
from fusewright.target.compile import generate
from tests.schedule.test_amd import attention, product
from tests.schedule.test_convolution import convolution
from tests.schedule.test_streamed import codes, linear, small_matrices_stream  # noqa: F401
from tests.support.graph_runner import Sketch, check, configs, only_launch, statements
from tests.support.onnx_runner import import_graph
from tests.support.sweeps import sweep

F16, BF16, I8, U8 = DType.F16, DType.BF16, DType.I8, DType.U8


def bytes_product(left, right, m=70, n=56, k=272):
    s = Sketch()
    a = s.rng.integers(0, 256, (m, k), np.uint8).view(left.numpy)
    w = s.rng.integers(0, 256, (k, n), np.uint8).view(right.numpy)
    return s.graph(b.matmul(s.fed(a).cast(DType.I32), b.constant(w).cast(DType.I32))), s.feeds


def image_product(name):
    model, feeds = convolution(name, np.float16)
    return import_graph(model, feeds), feeds


def weights_product(tokens, make, rows=200, columns=320):
    s = Sketch(F16)
    return s.graph(linear(s, tokens, make(s, rows, columns))), s.feeds


CASES = {
    "matmul": (F16, lambda: product(72, 100, 136)),
    "int8": (I8, lambda: bytes_product(I8, I8)),
    "convolution": (F16, lambda: image_product("2-D")),
    "attention": (F16, lambda: attention(1, 70)),
    "matvec": (F16, lambda: weights_product(1, codes)),
    "streamed": (F16, lambda: weights_product(9, codes)),
}
LARGE = {
    "matmul": lambda: product(1000, 1032, 1544),
    "bf16": lambda: product(300, 264, 520, BF16),
    "u8 by int8": lambda: bytes_product(U8, I8, 1000, 520, 1040),
    "u8": lambda: bytes_product(U8, U8, 300, 520, 1040),
    "attention": lambda: attention(8, 1000),
    "bf16 attention": lambda: attention(2, 200, BF16),
    "matvec": lambda: weights_product(1, codes, 2048, 4096),
    "dense matvec": lambda: weights_product(2, Sketch.weights, 2048, 4096),
    "streamed": lambda: weights_product(24, codes, 2048, 4096),
}


def operands_of(compiled):
    kernels = (launch.kernel for launch in compiled.plan.launches)
    return {each.atom.operand for kernel in kernels for each in statements(kernel.body, ir.Mma)}


@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize("name", sweep(["sm_75", "gfx90a", "gfx1030"], quick=["sm_75", "gfx1030"]))
@pytest.mark.parametrize("case", CASES)
def test_it_is_right_and_uses_the_chips_products(case, name):
    (operand, build), chip = CASES[case], replace(named_chip(name), processors=2)
    graph, feeds = build()
    found = operands_of(check(graph, feeds, chip))
    if case == "matvec" and name != "sm_75":  # which has dot products of its own
        return
    assert found == {operand}
    if case == "streamed" and name != "gfx1030":
        assert configs(graph, chip)[0].product.is_narrow


@pytest.mark.gpu
@pytest.mark.usefixtures("small_matrices_stream")
@pytest.mark.parametrize(
    "build",
    [*(build for _, build in CASES.values()), *LARGE.values()],
    ids=[*CASES, *(f"large {name}" for name in LARGE)],
)
def test_turings_code_is_right_on_a_gpu(build):
    check(*build(), {"target": "sm_75"})


@pytest.mark.parametrize("dtype", [F16, I8], ids=str)
def test_gfx1030_feeds_its_dot_products_whole_vectors(dtype):
    chip, s = named_chip("gfx1030"), Sketch()
    a, w = (s.unfed(256, 256, dtype=dtype) for _ in range(2))
    wide = F16 if dtype is F16 else DType.I32
    launch = only_launch(s.graph(b.matmul(a.cast(wide), w.cast(wide))), chip)
    blocks = re.split(r"^\.LBB", generate([launch.kernel], chip)[0].assembly, flags=re.M)
    loop = max(blocks, key=lambda text: text.count("v_dot"))
    assert loop.count("v_dot") >= 16 and "v_perm" not in loop
    assert set(re.findall(r"ds_read\w+", loop)) == {"ds_read_b128"}
