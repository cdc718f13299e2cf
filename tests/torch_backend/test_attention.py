"""The operators that PyTorch puts in the place of attention, and of a whole encoder layer."""

import numpy as np
import pytest
import torch
from torch import nn

from fusewright.core.dtypes import DType
from fusewright.frontend.aten.registry import Result, lowering_of
from fusewright.graph import builder as b
from tests.support.graph_runner import Sketch, groups, run
from tests.torch_backend.support import assert_same, compiled

CAUSAL = torch.ones(19, 19, dtype=torch.bool).triu(1)
PADDING = torch.arange(19) >= torch.tensor([[19], [11]])
MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": PADDING},
    "both": {"src_mask": CAUSAL, "src_key_padding_mask": PADDING},
}


@pytest.mark.parametrize(
    ("masks", "options"),
    [("none", {"activation": "gelu"}), ("padding", {"norm_first": True}), ("both", {})],
)
def test_an_encoder_layer_is_compiled_whole(masks, options, plans):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True, **options).eval()
    for each in layer.parameters():
        nn.init.normal_(each, std=0.2)
    x = torch.randn(2, 19, 64)
    with torch.no_grad():
        assert_same(compiled(layer)(x, **MASKS[masks]), layer(x, **MASKS[masks]))
    (plan,) = plans
    assert sum(each.kernel.name.startswith("attention") for each in plan.launches) == 1


@pytest.mark.parametrize("padding", [0, 70])
def test_a_mask_of_bool_keeps_its_band_on_the_way_to_cudnn(padding, target):
    """PyTorch makes it a bias of -65,504, which is far from the lowest bfloat16."""
    s, shape = Sketch(DType.BF16), (1, 2, 200, 200)
    q, k, v = (s.input(1, 2, 200, 32) for _ in range(3))
    visible = b.positions(shape[2:], 1) <= b.positions(shape[2:], 0)
    if padding:
        visible &= s.fed(np.arange(200) >= padding)
    bias = b.broadcast_to(b.where(visible, b.constant(0, DType.BF16), -65504), shape)
    lowering = lowering_of(torch.ops.aten._scaled_dot_product_cudnn_attention.default)
    graph = s.graph(*lowering(Result(q.dtype, q.shape), q, k, v, bias, False))
    (group,) = groups(graph)
    assert group.algorithm.attention.band.lasts

    given = (torch.from_numpy(s.feeds[f"x{n}"].astype(np.float64)) for n in range(3))
    seen = torch.ones(200, 200, dtype=torch.bool).tril() & (torch.arange(200) >= padding)
    want = nn.functional.scaled_dot_product_attention(*given, torch.where(seen, 0, -65504).double())
    np.testing.assert_allclose(
        run(graph, s.feeds, target)["y0"].astype(np.float64), want, atol=2e-2
    )
