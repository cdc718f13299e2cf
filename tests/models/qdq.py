"""Small QDQ models. Their scales are powers of two, so every result is exact, ties and all."""

import numpy as np

from tests.models.building import ModelBuilder


class QdqBuilder(ModelBuilder):
    def __init__(self, codes=np.int8, zero=-7, weight_zero=0, dtype=np.float32):
        super().__init__(dtype)
        self.codes, self.zero, self.weight_zero = codes, zero, weight_zero

    def rounded(self, x, scale=2.0**-5, zero=None):
        zero = zero if np.dtype(self.codes).kind in "iu" else 0
        parameters = (
            self.dtype.type(scale),
            np.array(self.zero if zero is None else zero, self.codes),
        )
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def coded(self, *shape, axis=0):
        """With a scale for each slice along the axis. Weights that have a zero point are uint8."""
        dtype, count = np.uint8 if self.weight_zero else np.int8, shape[axis]
        codes = self.octets(*shape).view(dtype)
        if np.dtype(self.codes).kind not in "iu":
            codes = self.rng.integers(-15, 16, shape).astype(dtype := self.codes)
        scales = (2.0 ** self.rng.integers(-11, -8, count)).astype(self.dtype)
        zeros = (self.weight_zero + bool(self.weight_zero) * (np.arange(count) % 3)).astype(dtype)
        return self.op("DequantizeLinear", codes, scales, zeros, axis=axis)

    def bias(self, count):
        return (self.rng.integers(-64, 64, count) / 64).astype(self.dtype)

    def conv(self, x, channels, filters, *kernel, group=1, **attributes):
        weights = self.coded(filters, channels // group, *kernel)
        return self.op("Conv", x, weights, self.bias(filters), group=group, **attributes)

    def linear(self, x, depth, width):
        product = self.op("MatMul", x, self.coded(depth, width, axis=1))
        return self.op("Add", product, self.bias(width))

    def done(self, *outputs):
        return self.model(outputs), self.feeds


def convolution(b, shape=(2, 32, 9, 8), kernel=(3, 3), filters=32, **attributes):
    y = b.conv(b.rounded(b.input("x", *shape)), shape[1], filters, *kernel, **attributes)
    return b.done(b.rounded(b.op("Relu", y)))


def residual_block(b, x, channels):
    y = b.rounded(b.op("Relu", b.conv(x, channels, channels, 3, 3, pads=[1] * 4)))
    y = b.rounded(b.conv(y, channels, channels, 1, 1), 2.0**-4, zero=3)
    return b.rounded(b.op("Relu", b.op("Add", x, y)))


def network(b, batch=1, channels=32, side=8):
    """A stem, a pool, a residual, a split and a join, and a classifier."""
    x = b.rounded(b.input("x", batch, 3, 2 * side, 2 * side))
    x = b.rounded(b.conv(x, 3, channels, 3, 3, pads=[1] * 4))
    x = b.rounded(b.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    x = residual_block(b, x, channels)
    halves = b.op_with_outputs("Split", 2, x, axis=1, num_outputs=2)
    left = b.rounded(b.conv(b.rounded(halves[0]), channels // 2, channels // 2, 3, 3, pads=[1] * 4))
    x = b.rounded(b.op("Concat", left, b.rounded(halves[1]), axis=1), 2.0**-4, zero=9)
    x = b.rounded(b.conv(x, channels, channels, 1, 1))
    x = b.rounded(b.op("Flatten", b.rounded(b.op("GlobalAveragePool", x))))
    return b.done(b.linear(x, channels, 24))


def scores_and_values(b, tokens=40, width=32):
    """Products of two activations, each with a zero point."""
    x = b.rounded(b.input("x", 2, tokens, width))
    q, k, v = (b.rounded(b.linear(x, width, width), zero=zero) for zero in (5, 0, 17))
    keys = b.rounded(b.op("Transpose", k, perm=[0, 2, 1]), zero=0)
    return b.done(b.op("MatMul", b.rounded(b.op("MatMul", q, keys), 2.0**-1), v))
