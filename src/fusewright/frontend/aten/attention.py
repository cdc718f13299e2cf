"""Scaled dot-product attention, under the name of whichever kernel PyTorch would have chosen."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from fusewright.core.extents import identical
from fusewright.frontend.aten.registry import Result, lowers, require
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import attention

_FLASH = "_scaled_dot_product_flash_attention"
_KERNELS = (
    _FLASH,
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


@lowers("_safe_softmax")
def _safe_softmax(result: Result, x: Proxy, dim: int, dtype: object = None) -> Proxy:
    """PyTorch gives zeros for a row that is masked out whole."""
    wide = x.cast(result.dtype.wide)
    return b.where(attention.hidden_rows(wide, dim), 0, b.softmax(wide, dim))


def _attend(
    kernel: str, result: Result, q: Proxy, k: Proxy, v: Proxy, *rest: Any, **options: Any
) -> list[Proxy]:
    """The kernels take the same options, but each in its own order."""
    names = [each.name for each in getattr(torch.ops.aten, kernel).default._schema.arguments[3:]]
    options.update(zip(names, rest, strict=False))
    require(not options.get("dropout_p"), "attention with dropout")
    mask, ahead = options.get("attn_mask", options.get("attn_bias")), 0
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
