"""Discrete Fourier transforms, as matrix products. A signal is [..., samples, 1 or 2 parts].

A short transform is one product with a table, which matrix units do faster than an FFT's passes.
A long one is split into two, by Cooley and Tukey's rule, and those in turn.
"""

import math

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy

_LONGEST_DIRECT = 512
_LARGEST_TABLE = 1 << 22  # roots; a longer prime length looks each up as it goes


def _rotations(length: int, sign: int) -> Array:
    """[length, 2, 2]: what multiplies a row of two parts by each root of unity."""
    steps = np.arange(length)
    angles = steps * (sign * 2 * math.pi / length)
    cos, sin = np.cos(angles), np.sin(angles)
    for each in (cos, sin):
        np.rint(each, out=each, where=4 * steps % length == 0)  # quarter turns are exact
    return np.stack([cos, sin, -sin, cos], -1).reshape(length, 2, 2)


def _direct(x: Proxy, length: int, sign: int, bins: int, parts: int) -> Proxy:
    *batch, samples, given = x.shape
    roots = _rotations(length, sign)[:, :given, :parts].astype(x.dtype.numpy)
    if samples * bins <= _LARGEST_TABLE:
        turns = np.outer(np.arange(samples), np.arange(bins)) % length
        table = b.constant(np.ascontiguousarray(roots[turns].swapaxes(1, 2)))
    else:
        products = b.unsqueeze(b.arange(samples, DType.I64), 1) * b.arange(bins, DType.I64)
        table = b.move_axis(b.gather(b.constant(roots), b.apply(Op.REM, products, length)), 1, 2)
    rows = b.reshape(x, (*batch, samples * given))
    product = b.matmul(rows, b.reshape(table, (samples * given, bins * parts)))
    return b.reshape(product, (*batch, bins, parts))


def _transform(x: Proxy, length: int, sign: int, bins: int, parts: int) -> Proxy:
    """The first `bins` and `parts` of the transform of `x`, with zeros after it up to `length`."""
    inner = max(each for each in range(1, math.isqrt(length) + 1) if not length % each)
    if length <= _LONGEST_DIRECT or inner == 1:
        return _direct(x, length, sign, bins, parts)
    outer, batch = length // inner, x.shape[:-2]
    x = b.reshape(b.pad(x, -2, 0, length - x.shape[-2]), (*batch, outer, inner, x.shape[-1]))
    x = _transform(b.move_axis(x, -3, -2), outer, sign, outer, 2)
    twiddles = _rotations(length, sign)[np.outer(np.arange(inner), np.arange(outer))]
    x = b.reduce(Op.ADD, b.unsqueeze(x, -1) * b.constant(twiddles, x.dtype), -2)
    needed = -(-bins // outer)
    x = b.move_axis(_transform(b.move_axis(x, -3, -2), inner, sign, needed, parts), -3, -2)
    # Unlike a slice, a gather is kept from taking the product before it apart.
    return b.gather(b.reshape(x, (*batch, needed * outer, parts)), b.arange(bins, DType.I64), -2)


def fourier(x: Proxy, length: int, inverse: bool = False, onesided: bool = False) -> Proxy:
    """The signal is cut, or padded with zeros, to `length`.

    If `onesided`, the spectrum is the first half of a real signal's, and an inverse has one part.
    """
    half, wide = length // 2 + 1, x.widened()
    wide = b.slice_axis(wide, -2, 0, half if inverse and onesided else length)
    if not inverse:
        return _transform(wide, length, -1, half if onesided else length, 2).cast(x.dtype)
    if onesided:  # all but the first bin and the middle one stand for their mirror images too
        number = b.unsqueeze(b.arange(wide.shape[-2], DType.I64), 1)
        wide = b.where((number > 0) & (number * 2 < length), wide * 2, wide)
    return (_transform(wide, length, 1, length, 1 if onesided else 2) / length).cast(x.dtype)
