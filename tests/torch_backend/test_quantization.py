"""PyTorch's spellings of int8 and fp8, against eager, and the products that they become."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch.nn import functional as F

from fusewright import passes
from fusewright.core.dtypes import DType
from fusewright.graph import nodes as g
from tests.torch_backend.support import check

PT2E = torch.ops.quantized_decomposed
SIGNED, UNSIGNED = (-127, 127, torch.int8), (0, 255, torch.uint8)


def pairs(x, weights, scales, zeros):
    x = PT2E.dequantize_per_tensor(
        PT2E.quantize_per_tensor(x, 0.03, 120, *UNSIGNED), 0.03, 120, *UNSIGNED
    )
    codes = PT2E.quantize_per_channel(weights, scales, zeros, 0, *SIGNED)
    return F.linear(x, PT2E.dequantize_per_channel(codes, scales, zeros, 0, *SIGNED))


def pairs_by_tensors(x, weights, scales, zeros):
    def rounded(each, at):
        given = scales[at], zeros[at], *SIGNED
        codes = PT2E.quantize_per_tensor.tensor(each, *given)
        return PT2E.dequantize_per_tensor.tensor(codes, *given)

    return F.linear(rounded(x, 1), rounded(weights, 2))


def faked(x, weights, scales, zeros):
    x = torch.fake_quantize_per_tensor_affine(x, 0.03, 3, 0, 127)
    return F.linear(
        x, torch.fake_quantize_per_channel_affine(weights, scales, zeros.int(), 0, -128, 127)
    )


def faked_by_tensors(x, weights, scales, zeros):
    given = scales[3:4], zeros[3:4].int(), -128, 127
    return F.linear(*(torch.fake_quantize_per_tensor_affine(each, *given) for each in (x, weights)))


def operands():
    torch.manual_seed(0)
    return (
        torch.randn(24, 64),
        torch.randn(32, 64),
        torch.rand(32) / 20 + 0.01,
        torch.arange(32) - 9,
    )


@pytest.mark.parametrize("layer", [pairs, pairs_by_tensors, faked, faked_by_tensors])
def test_a_quantised_layer_sums_integers(layer, monkeypatch):
    graphs, prepare = [], passes.prepared
    monkeypatch.setattr(passes, "prepared", lambda *x: graphs.append(prepare(*x)) or graphs[-1])
    check(layer, *operands())
    (graph,) = graphs
    assert {x.dtype for x in g.in_order(graph.roots) if isinstance(x, g.Reduce)} == {DType.I32}


def test_a_scaled_product_of_fp8():
    def layer(x, weights, scales, _):
        x, weights = (each.to(torch.float8_e4m3fn) for each in (x, weights))
        return torch._scaled_mm(x, weights.t(), scales[0], scales[1], scales, None, torch.float32)

    check(layer, *operands())
