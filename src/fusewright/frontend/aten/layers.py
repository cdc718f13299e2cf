"""Products of matrices, and normalisations."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.core.scalar import Op
from fusewright.frontend.aten.elementwise import operands
from fusewright.frontend.aten.registry import Result, lowers, require
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.builder.functions import sqrt
from fusewright.graph.builder.reductions import matmul_factors
from fusewright.ops.norms import standardize


@lowers("mm bmm _int_mm")
def _product(result: Result, left: Proxy, right: Proxy, out_dtype: object = None) -> Proxy:
    left, right = (factor.cast(result.dtype) for factor in matmul_factors(left, right))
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


def _affine(x: Proxy, weight: Proxy | None, bias: Proxy | None) -> Proxy:
    x = x if weight is None else x * weight.cast(x.dtype)
    return x if bias is None else x + bias.cast(x.dtype)


def _per_channel(values: Proxy | None, x: Proxy) -> Proxy | None:
    return None if values is None else b.arrange(values, x.shape, [1])


@lowers("native_layer_norm")
def _layer_norm(
    result: Result,
    x: Proxy,
    normalized_shape: Sequence[int],
    weight: Proxy | None,
    bias: Proxy | None,
    eps: float,
) -> list[Proxy]:
    found = standardize(x.widened(), range(x.rank - len(normalized_shape), x.rank), eps)
    return [_affine(found.value, weight, bias), found.mean, found.inverse_deviation]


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
    grouped = b.reshape(x.widened(), (images, groups, channels // groups, *x.shape[2:]))
    found = standardize(grouped, range(2, grouped.rank), eps)
    y = _affine(b.reshape(found.value, x.shape), _per_channel(weight, x), _per_channel(bias, x))
    return [
        y,
        *(b.reshape(each, (images, groups)) for each in (found.mean, found.inverse_deviation)),
    ]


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
    wide = x.dtype.wide
    scale = 1 if weight is None else weight.cast(wide)
    factor = scale / sqrt(variance.cast(wide) + eps)
    centred = x.widened() - b.arrange(mean.cast(wide), x.shape, [1])
    return [_affine(centred, _per_channel(factor, x), _per_channel(bias, x))]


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
    y = standardize(x.widened(), [0, *range(2, x.rank)], eps).value
    return [_affine(y, _per_channel(weight, x), _per_channel(bias, x))]
