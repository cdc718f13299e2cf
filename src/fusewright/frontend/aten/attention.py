"""Scaled dot-product attention, under the name of whichever kernel PyTorch would have chosen."""

from __future__ import annotations

import math

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.frontend.aten.registry import Result, lowers, require
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.builder.functions import exp
from fusewright.graph.builder.tensor import positions


def _shares(scores: Proxy, axis: int) -> tuple[Proxy, Proxy]:
    """A softmax, and which of its rows are masked out whole. PyTorch makes those zero."""
    peak = b.reduce(Op.MAX, scores, axis, keep=True)
    powers = exp(scores - peak)
    return powers / b.reduce(Op.ADD, powers, axis, keep=True), peak.equals(-math.inf)


@lowers("_safe_softmax")
def _safe_softmax(result: Result, x: Proxy, dim: int, dtype: object = None) -> Proxy:
    shares, is_masked = _shares(x.cast(result.dtype.wide), dim)
    return b.where(is_masked, 0, shares)


def _attend(
    q: Proxy,
    k: Proxy,
    v: Proxy,
    mask: Proxy | None,
    dropout: float,
    ahead: int | None,
    scale: float | None,
) -> list[Proxy]:
    """If it is causal, a query sees the keys up to `ahead` places past its own."""
    require(not dropout, "attention with dropout")
    heads = q.shape[-3]
    k, v = (b.repeat(each, -3, heads // each.shape[-3], heads) for each in (k, v))
    dots = b.matmul(q, b.move_axis(k, -1, -2)).widened()
    scores = dots * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if mask is not None and mask.dtype is DType.BOOL:
        scores = b.where(mask, scores, -math.inf)
    elif mask is not None:
        scores += mask.cast(scores.dtype)
    if ahead is not None:
        query, key = (positions(scores.shape[-2:], axis) for axis in range(2))
        scores = b.where(key <= (query if ahead == 0 else query + ahead), scores, -math.inf)
    shares, is_masked = _shares(scores, -1)
    y = b.matmul(shares, v.cast(shares.dtype))
    return [y if mask is None and ahead in (None, 0) else b.where(is_masked, 0, y)]


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _for_cpu(
    result: Result,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Proxy | None = None,
    scale: float | None = None,
) -> list[Proxy]:
    return _attend(q, k, v, attn_mask, dropout_p, 0 if is_causal else None, scale)


@lowers("_scaled_dot_product_flash_attention.default")
def _flash(
    result: Result,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Proxy]:
    """This one alone aligns the last query with the last key."""
    ahead = k.shape[-2] - q.shape[-2] if is_causal else None
    return _attend(q, k, v, None, dropout_p, ahead, scale)


@lowers("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _with_bias(
    result: Result,
    q: Proxy,
    k: Proxy,
    v: Proxy,
    attn_bias: Proxy | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    scale: float | None = None,
) -> list[Proxy]:
    return _attend(q, k, v, attn_bias, dropout_p, 0 if is_causal else None, scale)
