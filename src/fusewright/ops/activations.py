"""Activation functions."""

import math

from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.elementary import expm1, scaled


def relu(x: Proxy) -> Proxy:
    return b.maximum(x, 0)


@b.in_wide_type
def leaky_relu(x: Proxy, slope: float) -> Proxy:
    return b.where(x > 0, x, x * slope)


def thresholded_relu(x: Proxy, threshold: float) -> Proxy:
    return b.where(x.widened() > threshold, x, 0)


@b.in_wide_type
def elu(x: Proxy, alpha: float, scale: float = 1, input_scale: float = 1) -> Proxy:
    """With `scale` it is SELU, and with an `input_scale` of `1 / alpha` CELU."""
    return b.where(x < 0, scaled(expm1(scaled(x, input_scale)), alpha * scale), scaled(x, scale))


def sigmoid(x: Proxy) -> Proxy:
    return 1 / (1 + b.exp(-x))


@b.in_wide_type
def hard_sigmoid(x: Proxy, slope: float, offset: float) -> Proxy:
    return b.clip(x * slope + offset, 0, 1)


def swish(x: Proxy, alpha: float = 1.0) -> Proxy:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@b.in_wide_type
def gelu(x: Proxy) -> Proxy:
    return x * 0.5 * (b.apply(Op.ERF, x * math.sqrt(0.5)) + 1)


@b.in_wide_type
def gelu_tanh(x: Proxy) -> Proxy:
    return x * 0.5 * (b.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def softplus(x: Proxy) -> Proxy:
    return relu(x) + b.log1p(b.exp(-abs(x)))
