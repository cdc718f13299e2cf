"""Products of matrices, and normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.scalar import Op
from fusewright.frontend.aten.elementwise import operands
from fusewright.frontend.aten.registry import Result, lowers, require
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops import norms


@lowers("mm bmm _int_mm")
def _product(result: Result, left: Proxy, right: Proxy, out_dtype: object = None) -> Proxy:
    left, right = (factor.cast(result.dtype) for factor in b.matmul_factors(left, right))
    return b.reduce(Op.ADD, left * right, -1)


@lowers("addmm.default baddbmm.default")
def _addmm(
    result: Result, bias: Proxy, left: Proxy, right: Proxy, beta: float = 1, alpha: float = 1
) -> Proxy:
    product, bias, scale, share = operands(result.dtype, b.matmul(left, right), bias, alpha, beta)
    if not alpha:  # a term whose factor is 0 is not read, so its NaNs do not count
        product = b.full(product.shape, 0, product.dtype)
    product = product if alpha == 1 else product * scale
    return product + (bias if beta == 1 else bias * share) if beta else product


@lowers("native_layer_norm")
def _layer_norm(
    result: Result,
    x: Proxy,
    normalized_shape: Sequence[int],
    weight: Proxy | None,
    bias: Proxy | None,
    eps: float,
) -> list[Proxy]:
    axes = range(x.rank - len(normalized_shape), x.rank)
    return list(norms.standardize(x, axes, eps, weight, bias))


@lowers("native_group_norm")
def _group_norm(
    result: Result,
    x: Proxy,
    weight: Proxy | None,
    bias: Proxy | None,
    images: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Proxy]:
    y, *statistics = norms.group_norm(x, groups, eps, weight, bias)
    return [y, *(b.reshape(each, (images, groups)) for each in statistics)]


@lowers("_native_batch_norm_legit_no_training _batch_norm_no_update")
def _frozen_batch_norm(
    result: Result,
    x: Proxy,
    weight: Proxy | None,
    bias: Proxy | None,
    mean: Proxy,
    variance: Proxy,
    momentum: float,
    eps: float,
) -> list[Proxy]:
    return [norms.batch_norm(x, mean, variance, eps, weight, bias)]


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm(
    result: Result,
    x: Proxy,
    weight: Proxy | None,
    bias: Proxy | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Proxy]:
    """By the batch's own statistics, which is how PyTorch spells instance normalisation too."""
    require(training, "batch normalisation without statistics")
    y = norms.standardize(x.widened(), [0, *range(2, x.rank)], eps).value
    return [norms.affine(y, weight, bias, 1)]
