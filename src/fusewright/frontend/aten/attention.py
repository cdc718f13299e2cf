"""Scaled dot-product attention, under the name of whichever kernel PyTorch would have chosen."""

from __future__ import annotations

from fusewright.frontend.aten.registry import Result, lowers, require
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import decoding


@lowers("_safe_softmax")
def _safe_softmax(result: Result, x: Proxy, dim: int, dtype: object = None) -> Proxy:
    """PyTorch gives zeros for a row that is masked out whole."""
    wide = x.cast(result.dtype.wide)
    return b.where(decoding.hidden_rows(wide, dim), 0, b.softmax(wide, dim))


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
    scores = decoding.masked(decoding.attention_scores(q, k, scale), mask)
    scores = scores if ahead is None else decoding.causal(scores, ahead)
    y = decoding.weighted_values(b.softmax(scores, -1), v)
    if mask is None and ahead in (None, 0):
        return [y]
    return [b.where(decoding.hidden_rows(scores), 0, y)]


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
