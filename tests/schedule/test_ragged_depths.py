"""Products whose depth ends within a matrix instruction, so that some of its operands are zeros."""

import re

import pytest

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.target.compile import generate
from tests.support import ptxas
from tests.support.graph_runner import SM_90, Sketch, only_launch


def product(s, depth):
    """The first operand is computed, and so comes from registers."""
    return b.matmul(s.input(8, 256, depth) + 1, s.input(8, depth, 256))


@pytest.mark.parametrize("depth", [24, 36])
def test_no_operand_shares_a_register_with_the_sums(depth):
    """Zeros of both kinds are one value to LLVM, but the sums change before the last product."""
    s = Sketch(DType.F16)
    text = generate([only_launch(s.graph(product(s, depth))).kernel], SM_90)[0].assembly
    operands = re.findall(r"mma_async\S+ \{(.*?)\}, \{(.*?)\}", text)
    assert operands
    for sums, left in operands:
        assert set(sums.split(", ")).isdisjoint(left.split(", "))
    ptxas.assemble(text, "sm_90")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
@pytest.mark.parametrize("depth", [17, 18, 24, 33, 36, 40, 47, 54, 56, 65, 72, 100, 136])
def test_any_depth_on_the_gpu(depth, dtype):
    s = Sketch(dtype)
    s.check({"target": "cuda"}, product(s, depth))
