"""Normalisations. They work in at least float32, because squares overflow float16."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.core.scalar import Op
from fusewright.errors import ModelError
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.elementary import power


class Standardized(NamedTuple):
    value: Proxy  # in the type of the input
    mean: Proxy  # these two are wide, and keep the reduced axes
    inverse_deviation: Proxy


def moments(x: Proxy, axes: Sequence[int], correction: float = 0) -> tuple[Proxy, Proxy]:
    """The mean, and the variance with `correction` taken from the count. Both keep the axes."""
    average = b.mean(wide := x.widened(), axes, keep=True)
    centred, count = wide - average, math.prod(x.shape[axis] for axis in axes)
    freedom = b.maximum(b.constant(count, wide.dtype) - correction, 0)
    return average, b.reduce(Op.ADD, centred * centred, axes, keep=True) / freedom


def per_channel(values: Proxy, shape: Sequence[int], axis: int = 1) -> Proxy:
    if axis >= len(shape) or values.shape != (shape[axis],):
        raise ModelError(f"{values} does not have one value for each channel of {list(shape)}")
    return b.arrange(values, shape, [axis])


def affine(x: Proxy, scale: Proxy | None, bias: Proxy | None, axis: int | None = None) -> Proxy:
    """In the type of `x`. The others broadcast to it, or else are vectors that lie along `axis`."""
    for op, given in ((Op.MUL, scale), (Op.ADD, bias)):
        if given is not None:
            given = given.cast(x.dtype)
            given = (
                b.broadcast_to(given, x.shape)
                if axis is None
                else per_channel(given, x.shape, axis)
            )
            x = b.apply(op, x, given)
    return x


def standardize(
    x: Proxy,
    axes: b.Axes,
    epsilon: float,
    scale: Proxy | None = None,
    bias: Proxy | None = None,
    centre: bool = True,
) -> Standardized:
    """Layer normalisation, or RMS normalisation if not centred. It rounds once, after the bias."""
    wide = x.widened()
    average = b.mean(wide, axes, keep=True)
    centred = wide - average if centre else wide
    inverse = 1 / b.sqrt(b.mean(centred * centred, axes, keep=True) + epsilon)
    return Standardized(affine(centred * inverse, scale, bias).cast(x.dtype), average, inverse)


def rms_norm(x: Proxy, gains: Proxy | None, epsilon: float) -> Proxy:
    return standardize(x, -1, epsilon, gains, centre=False).value


def group_norm(
    x: Proxy, groups: int, epsilon: float, scale: Proxy | None, bias: Proxy | None, axis: int = 1
) -> Standardized:
    """Of groups of each image's channels, along `axis`. The scale and bias are by channel."""
    if x.rank < 2 or groups < 1 or x.shape[axis] % groups:
        raise ModelError(f"the channels of {x} do not form {groups} groups")
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    within = [each for each in range(1, len(shape)) if each != axis]
    found = standardize(b.reshape(x.widened(), shape), within, epsilon)
    y = affine(b.reshape(found.value, x.shape), scale, bias, axis)
    return found._replace(value=y.cast(x.dtype))


def batch_norm(
    x: Proxy, mean: Proxy, variance: Proxy, epsilon: float, scale: Proxy | None, bias: Proxy | None
) -> Proxy:
    """By statistics that are given for each channel. A vector has one channel."""
    wide = (x if x.rank > 1 else b.unsqueeze(x, -1)).widened()
    gain = 1 if scale is None else scale.cast(wide.dtype)
    factor = gain / b.sqrt(variance.cast(wide.dtype) + epsilon)
    centred = wide - per_channel(mean.cast(wide.dtype), wide.shape)
    return b.reshape(affine(centred, factor, bias, 1).cast(x.dtype), x.shape)


def lp_norm(x: Proxy, axes: b.Axes, p: float, keep: bool = False) -> Proxy:
    """The result is in the wide type of `x`. The norm of order 0 counts what is not zero."""
    wide = x.widened()
    if math.isinf(p):
        return b.reduce(Op.MAX if p > 0 else Op.MIN, abs(wide), axes, keep)
    if not p:
        return b.reduce(Op.ADD, (~wide.equals(0)).cast(wide.dtype), axes, keep)
    total = b.reduce(Op.ADD, power(abs(wide) if p % 2 else wide, b.constant(p)), axes, keep)
    return b.sqrt(total) if p == 2 else power(total, b.constant(1 / p))
