"""A strided convolution of a few channels of bytes, as one over squares of pixels.

A pixel's own bytes are too few for a GPU's copies. With each square of a stride's size stored
together, and the padding stored too, a row of the window is one run of whole vectors.
The window grows to whole squares, with weights of zero, which is harmless only to integers.
"""

from __future__ import annotations

import math

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic, likely
from fusewright.core.index import ZERO, Index, unflatten
from fusewright.core.scalar import Op
from fusewright.fusion.convolutions import is_dense, patches_of
from fusewright.fusion.product_inputs import LARGE
from fusewright.fusion.quantized.parameters import value_of
from fusewright.graph import builder as b
from fusewright.graph import nodes as g
from fusewright.graph.builder import Proxy
from fusewright.ops.quantized import BYTES

_VECTOR_BYTES, _LARGEST_SQUARE = 16, 64
_MOST_GROWTH = 2.5  # of the sum


def fold_strides(graph: g.Graph, launch_cost: int) -> g.Graph:
    def rule(node: g.Node) -> g.Node:
        if node.dtype is not DType.I32 or not (patches := patches_of(node)):
            return node
        casts = [x for x in node.operands[0].operands if isinstance(x, g.Map) and x.op is Op.CAST]
        match [x.operands[0] for x in casts if x.operands[0].dtype in BYTES]:
            case [first, weights] if first is patches and is_dense(patches):
                if likely(patches.size) <= LARGE * launch_cost:
                    return node
                return _over_squares(patches, weights) or node
        return node

    return graph.rewritten(rule)


def _over_squares(patches: g.Read, weights: g.Node) -> g.Node | None:
    image, depth = Proxy(patches.source), patches.axes[-1]
    parts = [x.separate(depth) for x in patches.coordinates if isinstance(x, Index)]
    if len(parts) != image.rank or is_dynamic(depth.size):
        return None
    sliding = [n for n, (at, tap) in enumerate(parts) if at.free and tap.free]
    still = [n for n, (at, _) in enumerate(parts) if at is ZERO]
    channel = max(still, key=lambda n: (bool(parts[n][1].free), n), default=0)
    others = [n for n in range(image.rank) if n not in (channel, *sliding)]
    if not still or any(parts[n][1].free for n in others):
        return None
    strides = [parts[n][0].alignment for n in sliding]
    if is_dynamic(*(image.shape[n] for n in (channel, *sliding))):
        return None
    pixels, count = math.prod(strides), image.shape[channel]
    square = [*strides, count + -count % (_VECTOR_BYTES // math.gcd(_VECTOR_BYTES, pixels))]
    if pixels == 1 or count >= _VECTOR_BYTES or math.prod(square) > _LARGEST_SQUARE:
        return None
    *taps, channels = (
        np.broadcast_to(parts[n][1].evaluate({depth: np.arange(depth.size)}), depth.size)
        for n in (*sliding, channel)
    )
    if min(x.bounds[0] for n in (*sliding, channel) for x in parts[n]) < 0:
        return None
    outer, inner = zip(*map(np.divmod, taps, strides), strict=True)
    terms = [*(int(each.max()) + 1 for each in outer), *square]
    if math.prod(terms) > _MOST_GROWTH * depth.size or (known := value_of(Proxy(weights))) is None:
        return None
    places = np.ravel_multi_index((*outer, *inner, channels), terms)
    if len(set(places.tolist())) < depth.size or known.shape[-1] != depth.size:
        return None
    spread = np.zeros((*known.shape[:-1], math.prod(terms)), known.dtype)
    spread[..., places] = known

    corners = [parts[n][0] // stride for n, stride in zip(sliding, strides, strict=True)]
    counts = [corner.bounds[1] + reach for corner, reach in zip(corners, terms, strict=False)]
    squares = _in_squares(image, (others, sliding, channel), counts, square)
    shape = (*patches.shape[:-1], math.prod(terms))
    *own, summed = b.indices_of(shape)
    point = dict(zip(patches.axes, own, strict=False))
    window = unflatten(summed, [*terms[: len(sliding)], math.prod(square)])
    firsts = [*(parts[n][0] for n in others), *corners, ZERO]
    steps = [*[ZERO] * len(others), *window]
    at = [first.substitute(point) + step for first, step in zip(firsts, steps, strict=True)]
    left, right = b.read(squares, shape, at), b.broadcast_to(b.constant(spread), shape)
    return b.reduce(Op.ADD, left.cast(DType.I32) * right.cast(DType.I32), -1).node


def _in_squares(
    image: Proxy, axes: tuple[list[int], list[int], int], counts: list[int], square: list[int]
) -> Proxy:
    """Over the other axes, so many squares along each sliding one, and a square's bytes."""
    others, sliding, channel = axes
    for n, count, size in zip((*sliding, channel), (*counts, 1), square, strict=True):
        image = b.pad(image, n, 0, max(count * size - image.shape[n], 0))
    shape = (*(image.shape[n] for n in others), *counts, math.prod(square))
    *outer, byte = b.indices_of(shape)
    *within, own = unflatten(byte, square)
    at = dict(zip((*others, *sliding), outer, strict=True)) | {channel: own}
    at |= {n: at[n] * size + x for n, size, x in zip(sliding, square, within, strict=False)}
    return b.read(image, shape, [at[n] for n in range(image.rank)])
