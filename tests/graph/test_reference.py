"""The reference's precision and errors, and that blocks do not change its answers."""

import numpy as np
import pytest

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.errors import InputError
from fusewright.graph import builder as b
from fusewright.graph import reference
from tests.models import workloads
from tests.models.moe_spellings import SPELLINGS
from tests.support import oracle
from tests.support.onnx_runner import run


def evaluate(function, *arrays):
    feeds = {f"x{place}": array for place, array in enumerate(arrays)}
    inputs = [b.placeholder(name, DType.of(x.dtype), x.shape) for name, x in feeds.items()]
    return reference.evaluate(b.finish(inputs, {"y": function(*inputs)}), feeds)["y"]


def test_only_a_cast_rounds():
    assert evaluate(lambda x: x + 1 - x, np.float16(2048)) == 1
    assert evaluate(lambda x: (x + 1).cast(DType.F16).widened() - x, np.float32(2048)) == 0


def test_a_bitcast_sees_the_narrow_type():
    assert evaluate(lambda x: (x + x).bitcast(DType.U16), np.float16(0.5)) == 0x3C00


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16])
def test_top_k_order(dtype):
    x = np.array([0.0, 2, np.nan, -0.0, 2, -np.inf], dtype.numpy)
    assert evaluate(lambda x: b.top_k(x, 6)[1], x).tolist() == [2, 1, 4, 0, 3, 5]
    smallest = b.top_k(b.constant(x), 6, largest=False)[1]
    assert reference.fold(smallest.node).tolist() == [5, 0, 3, 1, 4, 2]


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_names_its_node(index):
    with b.originating_in("lookup"), pytest.raises(InputError, match=rf"index {index} .*'lookup'"):
        evaluate(b.gather, np.zeros(3), np.array([0, index]))


def test_wrong_feeds():
    x = b.placeholder("x", DType.F32, (2,))
    graph = b.finish([x], {"y": -x})
    with pytest.raises(InputError, match="'x' is missing"):
        reference.evaluate(graph, {})
    with pytest.raises(InputError, match=r"must be float32\[2\], not float64\[3\]"):
        reference.evaluate(graph, {"x": np.zeros(3)})


def test_an_output_never_aliases_an_input():
    x = np.zeros(3)
    assert not np.shares_memory(evaluate(lambda x: x, x), x)


def test_a_long_chain_of_large_values(monkeypatch):
    monkeypatch.setattr(reference, "BLOCK", 4)

    def chain(x):
        for _ in range(600):
            x = b.transpose(x + x, (1, 0)) * 0.5
        return b.reduce(Op.MAX, x, 1)

    assert evaluate(chain, np.arange(6.0).reshape(2, 3)).tolist() == [2, 5]


@pytest.mark.parametrize(
    "case",
    [
        workloads.moe("standard", tokens=3, experts=5, hidden=32, inner=32, dtype=np.float32),
        workloads.gemm_reshape_residual(21, 3, 8, dtype=np.float32),
        SPELLINGS["dequantize_int4_transposed"](hidden=22, inner=14, dtype=np.float32),
        SPELLINGS["torch_export"](tokens=17, hidden=22, inner=14, dtype=np.float32),
    ],
)
def test_small_blocks_give_the_same_answer(case, monkeypatch):
    whole = run(*case)
    monkeypatch.setattr(reference, "BLOCK", 300)
    assert oracle.mismatch(run(*case), whole) is None
