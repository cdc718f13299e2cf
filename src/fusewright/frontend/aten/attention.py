"""Attention, under the name of whichever kernel PyTorch would have chosen."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fusewright.core.dtypes import DType
from fusewright.core.extents import identical
from fusewright.core.scalar import Op
from fusewright.frontend.aten.registry import Result, lowers, require
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.graph.stretches import BOOLEAN_FILL
from fusewright.ops import activations, attention, norms

_FLASH = "_scaled_dot_product_flash_attention"
_CUDNN = "_scaled_dot_product_cudnn_attention"
_KERNELS = (
    _FLASH,
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    _CUDNN,
)
_PADDING_MASK = 1  # the kind that is [batch, keys]


@lowers("_safe_softmax")
def _safe_softmax(result: Result, x: Proxy, dim: int, dtype: object = None) -> Proxy:
    """PyTorch gives zeros for a row that is masked out whole."""
    wide = x.cast(result.dtype.wide)
    return b.where(attention.hidden_rows(wide, dim), 0, b.softmax(wide, dim))


def _marked(bias: Proxy) -> Proxy:
    """For cuDNN, PyTorch turns a mask of bool into float16's lowest number, in any type."""
    views, node = g.views_of(bias.node)
    if not (isinstance(node, g.Map) and node.op is Op.SELECT and node.dtype.is_float):
        return bias
    test, *sides = node.arguments
    if [*map(g.number_of, sides)] != [0, float(node.dtype.numpy.type(-DType.F16.largest_finite))]:
        return bias
    marked = b.where(Proxy(test), b.constant(0, DType.F32), BOOLEAN_FILL)
    return Proxy(g.viewed(marked.node, views))


def _attend(
    kernel: str, result: Result, q: Proxy, k: Proxy, v: Proxy, *rest: Any, **options: Any
) -> list[Proxy]:
    """The kernels take the same options, but each in its own order."""
    names = [each.name for each in getattr(torch.ops.aten, kernel).default._schema.arguments[3:]]
    options.update(zip(names, rest, strict=False))
    require(not options.get("dropout_p"), "attention with dropout")
    mask, ahead = options.get("attn_mask", options.get("attn_bias")), 0
    if kernel == _CUDNN and mask is not None:
        mask = _marked(mask)
    scores = attention.masked(attention.attention_scores(q, k, options.get("scale")), mask)
    if options.get("is_causal"):
        if kernel == _FLASH:  # it alone aligns the last query with the last key
            ahead = k.shape[-2] - q.shape[-2]
        scores = attention.causal(scores, ahead)
    y = attention.weighted_values(b.softmax(scores, -1), v)
    if mask is None and identical(ahead, 0):
        return [y]
    return [b.where(attention.hidden_rows(scores), 0, y)]


for _kernel in _KERNELS:
    lowers(f"{_kernel}.default")(partial(_attend, _kernel))


@lowers("_transformer_encoder_layer_fwd.default")
def _encoder_layer(
    result: Result,
    x: Proxy,
    width: int,
    heads: int,
    qkv_weight: Proxy,
    qkv_bias: Proxy,
    out_weight: Proxy,
    out_bias: Proxy,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_scale: Proxy,
    first_shift: Proxy,
    second_scale: Proxy,
    second_shift: Proxy,
    up_weight: Proxy,
    up_bias: Proxy,
    down_weight: Proxy,
    down_bias: Proxy,
    mask: Proxy | None = None,
    mask_type: int | None = None,
) -> Proxy:
    """What `nn.TransformerEncoderLayer` calls in inference. Its mask hides wherever it is not 0."""
    if mask is not None:
        mask = ~(b.unsqueeze(mask, 1, 2) if mask_type == _PADDING_MASK else mask).cast(DType.BOOL)

    def linear(x: Proxy, weight: Proxy, bias: Proxy) -> Proxy:
        return b.matmul(x, b.move_axis(weight, 0, 1)) + bias

    def attend(x: Proxy) -> Proxy:
        every = attention.split_heads(linear(x, qkv_weight, qkv_bias), 3 * heads)
        q, k, v = (b.slice_axis(every, 1, n * heads, (n + 1) * heads) for n in range(3))
        y = attention.attend(attention.masked(attention.attention_scores(q, k), mask), v)
        return linear(attention.merge_heads(y), out_weight, out_bias)

    def feed(x: Proxy) -> Proxy:
        activation = activations.gelu if use_gelu else activations.relu
        return linear(activation(linear(x, up_weight, up_bias)), down_weight, down_bias)

    blocks = (attend, first_scale, first_shift), (feed, second_scale, second_shift)
    for block, scale, shift in blocks:
        if norm_first:
            x = x + block(norms.standardize(x, -1, eps, scale, shift).value)
        else:
            x = norms.standardize(x + block(x), -1, eps, scale, shift).value
    return x
