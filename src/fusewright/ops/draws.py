"""Random numbers as a hash of a key and each element's place, so that every run draws the same."""

import hashlib
import math
from collections.abc import Sequence

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy


def _bits(key: str, shape: Sequence[int], count: int) -> Proxy:
    """The top bits of SplitMix64's outputs, from a state that the key decides."""
    state = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8])
    x = b.reshape(b.positions([math.prod(shape)], 0), shape).cast(DType.U64)
    x = x * 0x9E3779B97F4A7C15 + state
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    top = (x ^ (x >> 31)) >> (64 - count)
    return top.cast(DType.U32) if count <= 32 else top


def uniform(key: str, shape: Sequence[int], dtype: DType) -> Proxy:
    """From 0 up to but not 1, in float32 or float64."""
    count = dtype.mantissa_bits + 1
    return _bits(key, shape, count).cast(dtype) * 2.0**-count


def normal(key: str, shape: Sequence[int], dtype: DType) -> Proxy:
    """Of mean 0 and variance 1, by Box and Muller's transform."""
    radius = b.sqrt(b.log(1 - uniform(f"radius {key}", shape, dtype)) * -2)
    return radius * b.apply(Op.COS, uniform(f"angle {key}", shape, dtype) * (2 * math.pi))


def categorical(key: str, logits: Proxy, count: int) -> Proxy:
    """`count` int64 classes for each row. With Gumbel noise, the greatest follows the softmax."""
    *rows, classes = logits.shape
    logits = b.unsqueeze(logits.widened(), -2)
    # These are finest near 0, where they decide a rare class's chance.
    chance = (_bits(key, (*rows, count, classes), 32).cast(logits.dtype) + 0.5) * 2.0**-32
    waiting = -b.log1p(-b.minimum(chance, 1 - 2.0**-24))
    return b.squeeze(b.top_k(logits - b.log(waiting), 1)[1], -1)
