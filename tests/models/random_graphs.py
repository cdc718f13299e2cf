"""Seeded random graphs whose right answers do not depend on how they are rounded.

A tensor is *exact* if it holds integers that its type represents, however they are computed; only
those meet comparisons, rankings and subtraction. Every other is positive, so nothing cancels.
"""

import math
from dataclasses import dataclass

import numpy as np

from fusewright.core.dtypes import DType
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.graph.reference import evaluate
from fusewright.ops import activations as f
from fusewright.ops.quantized import dequantize_blocks, unpack
from fusewright.tools.tolerance import mismatch
from tests.support.graph_runner import Sketch, run

FLOATS = [DType.F32, DType.F32, DType.F16, DType.F16, DType.BF16, DType.F64]
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
SMALL = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12]
MEDIUM = [15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 130, 257]
LARGE = [512, 1021, 1024, 1030, 2880, 4099, 16384, 40001, 65536]
MOST_ELEMENTS, MOST_PRODUCTS = 1 << 17, 1 << 19


@dataclass(frozen=True)
class Sample:
    tensor: b.Proxy
    exact: bool


class RandomGraph(Sketch):
    def __init__(self, seed, steps=None):
        super().__init__(seed=seed)
        self.history = []
        dtype = self.pick(FLOATS if self.chance(0.75) else INTEGERS)
        self.samples = [Sample(self.leaf(self.shape(), dtype), exact=True)]
        for _ in range(steps or self.between(2, 10)):
            self.grow()
        extras = [self.pick(self.samples) for _ in range(self.pick([0, 0, 1, 2]))]
        self.outputs = [self.samples[-1], *extras]

    def problem(self, target):
        """How a target's results differ from the reference's, if they do."""
        graph = self.graph(*(each.tensor for each in self.outputs))
        got, want = run(graph, self.feeds, target), evaluate(graph, self.feeds)
        for name, sample in zip(want, self.outputs, strict=True):
            if sample.exact and not np.array_equal(got[name], want[name]):
                return f"{name} is not exact, after {self.history}"
        found = mismatch(got, want)
        return found and f"{found}, after {self.history}"

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def extent(self):
        return self.pick(self.pick([SMALL] * 30 + [MEDIUM] * 24 + [LARGE] * 5 + [[0]]))

    def shape(self):
        while True:
            shape = [self.extent() for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]))]
            if math.prod(shape) <= MOST_ELEMENTS:
                return shape

    def given(self, value):
        return self.fed(value) if self.chance(0.6) else b.constant(value)

    def leaf(self, shape, dtype, reach=3):
        lowest = 0 if dtype.limits[0] == 0 else -reach
        return self.given(self.rng.integers(lowest, reach + 1, shape).astype(dtype.numpy))

    def axis(self, x):
        return self.between(0, x.rank - 1)

    def axes(self, x):
        return sorted({self.axis(x) for _ in range(self.pick([1, 1, 2, 3]))})

    def grow(self):
        while True:
            source = self.samples[-1] if self.chance(0.85) else self.pick(self.samples)
            step = self.pick(STEPS)
            if source.tensor.rank or step in (reshaped, broadcast, unary, binary, cast):
                made = step(self, source.tensor, source.exact)
                if made and made.tensor.size <= MOST_ELEMENTS and self.is_tame(made):
                    self.samples.append(made)
                    self.history.append(f"{step.__name__}: {made.tensor}")
                    return

    def is_tame(self, sample):
        x = sample.tensor
        if not x.dtype.is_float or not x.size:
            return True
        sizes = np.abs(evaluate(self.graph(x), self.feeds)["y0"].astype(np.float64))
        if sample.exact:
            return sizes.max() < min(2 << x.dtype.mantissa_bits, 1 << 16)
        return 1e-3 < sizes.max() < 1e4

    def partner(self, shape, dtype, exact):
        """A second operand: new data, or an earlier tensor that fits."""
        fitting = [
            each
            for each in self.samples
            if each.tensor.dtype is dtype
            and each.exact >= exact
            and each.tensor.size == math.prod(shape)
        ]
        if fitting and self.chance(0.6):
            other = b.reshape(self.pick(fitting).tensor, shape)
        else:
            other = self.leaf(shape, dtype)
        return other if exact else abs(other)


def reshaped(g, x, exact):
    if not x.size:
        return Sample(b.reshape(x, [g.extent(), 0]), exact)
    shape, left = [], x.size
    for _ in range(g.between(0, 3)):
        shape.append(g.pick([n for n in range(1, min(left, 300) + 1) if left % n == 0]))
        left //= shape[-1]
    shape.insert(g.between(0, len(shape)), left)
    return Sample(b.reshape(x, shape), exact)


def transposed(g, x, exact):
    return Sample(b.transpose(x, g.rng.permutation(x.rank).tolist()), exact)


def sliced(g, x, exact):
    axis, step = g.axis(x), g.pick([1, 1, 2, 2, 3, 4, 5, -1, -1, -2, -3, 33])
    extent = x.shape[axis]
    ends = g.between(0, extent // 3), extent - g.between(0, extent // 3)
    start, stop = (end if g.chance(0.5) else None for end in ends[:: 1 if step > 0 else -1])
    return Sample(b.slice_axis(x, axis, start, stop, step), exact)


def broadcast(g, x, exact):
    axis = g.between(0, x.rank)
    shape = [*x.shape[:axis], g.extent(), *x.shape[axis:]]
    return Sample(b.broadcast_to(b.unsqueeze(x, axis), shape), exact) if x.rank < 4 else None


def repeated(g, x, exact):
    axis, times = g.axis(x), g.pick([2, 3, 4, 32])
    if not x.size:
        return None
    if g.chance(0.5):
        return Sample(b.tile(x, [times if each == axis else 1 for each in range(x.rank)]), exact)
    return Sample(b.repeat(x, axis, times, x.shape[axis] * times - g.between(0, 1)), exact)


def padded(g, x, exact):
    axis, mode = g.axis(x), g.pick(["constant", "constant", "edge", "reflect", "wrap"])
    before, after = g.pick([0, 1, 2, 5, 32]), g.pick([0, 1, 3, 16])
    return Sample(b.pad(x, axis, before, after, mode, 1), exact) if x.size else None


def joined(g, x, exact):
    axis, pieces = g.axis(x), [x]
    for _ in range(g.pick([1, 1, 2, 4])):
        extent = x.shape[axis] if g.chance(0.6) else g.pick([0, *SMALL])
        piece = g.partner([*x.shape[:axis], extent, *x.shape[axis + 1 :]], x.dtype, exact)
        pieces.insert(g.between(0, len(pieces)), piece)
    return Sample(b.concat(pieces, axis), exact)


def _positions(g, shape, extent):
    dtype = g.pick([np.int32, np.int64])
    return g.given(g.rng.integers(-extent, extent, shape).astype(dtype))


def gathered(g, x, exact):
    axis, shape = g.axis(x), [g.pick(SMALL + MEDIUM) for _ in range(g.pick([0, 1, 1, 2]))]
    if not x.size or x.rank + len(shape) > 5:
        return None
    if g.chance(0.3):
        return Sample(b.gather_elements(x, _positions(g, x.shape, x.shape[axis]), axis), exact)
    return Sample(b.gather(x, _positions(g, shape, x.shape[axis]), axis), exact)


def looked_up(g, x, exact):
    """Computed values as indices into a table."""
    if not exact or x.rank > 3:
        return None
    extent, dtype = g.pick(SMALL + MEDIUM), g.pick(FLOATS)
    table = g.leaf([extent, g.pick(SMALL + MEDIUM)][: g.between(1, 2)], dtype)
    return Sample(b.gather(table, b.apply(Op.REM, x.cast(DType.I32), extent)), exact=True)


def unary(g, x, exact):
    if x.dtype.is_float and g.chance(0.4):
        bounded = b.clip(x, -2, 2)
        return Sample(g.pick([b.exp, f.sigmoid, lambda t: b.sqrt(t + 3)])(bounded), exact=False)
    options = [abs, f.relu, lambda t: t * t, lambda t: t + 1]
    return Sample(g.pick(options + [lambda t: -t, lambda t: 2 - t] * exact)(x), exact)


def binary(g, x, exact):
    shape = [1 if g.chance(0.3) else extent for extent in x.shape]
    other = g.partner(shape, x.dtype, exact)
    ops = [Op.ADD, Op.MUL, Op.MUL, Op.MAX, Op.MIN] + [Op.SUB] * exact
    ops += [Op.DIV, Op.REM, Op.AND, Op.XOR] * x.dtype.is_integer
    return Sample(b.apply(g.pick(ops), *[x, other][:: g.pick([1, -1])]), exact)


def selected(g, x, exact):
    other = g.partner(x.shape, x.dtype, exact)
    if g.chance(0.5):
        ramps = (
            b.constant(np.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - 1 - axis)))
            for axis in (g.axis(x), g.axis(x))
        )
        test = next(ramps) * g.pick([1, 2, -1]) <= next(ramps) + g.between(-3, 3)
    else:
        test = (x if exact else g.leaf(x.shape, DType.I8)) < 1
    return Sample(b.where(test, x, other), exact)


def cast(g, x, exact):
    if not exact:
        return Sample(x.cast(DType.BF16), exact)
    dtype = g.pick(FLOATS * 2 + INTEGERS)
    return Sample((x.cast(DType.BOOL) if g.chance(0.1) else x).cast(dtype), exact)


def reduced(g, x, exact):
    op = g.pick([Op.ADD] * 4 + [Op.MAX, Op.MIN] + [Op.MUL] * x.dtype.is_integer)
    return Sample(b.reduce(op, x, g.axes(x), keep=g.chance(0.4)), exact)


def centred(g, x, exact):
    """A reduction that comes back to the tensor it was taken from."""
    folded = b.reduce(g.pick([Op.ADD, Op.MAX, Op.MIN]), x, g.axes(x), keep=True)
    return Sample(x - folded if exact else x + folded, exact)


def softened(g, x, exact):
    return Sample(b.softmax(b.clip(x, -2, 2), g.axes(x)), False) if x.dtype.is_float else None


def multiplied(g, x, exact):
    columns = g.pick(SMALL + MEDIUM)
    if x.size * columns > MOST_PRODUCTS:
        return None
    shape = [x.shape[-1], columns]
    turned = g.chance(0.5)
    other = g.partner(shape[::-1] if turned else shape, x.dtype, exact)
    return Sample(b.matmul(x, b.transpose(other, [1, 0]) if turned else other), exact)


def projected(g, x, exact):
    """Through quantised matrices, which an index may choose."""
    rows, columns, bits = g.pick(SMALL + MEDIUM), x.shape[-1], g.pick([2, 4, 4, 8])
    if not (exact and x.dtype.is_float and 0 < x.size * rows <= MOST_PRODUCTS):
        return None
    block, experts = g.pick([16, 32, 32, 64, 128, columns]), g.pick([1, 3])
    packed = g.rng.integers(0, 256, (experts, rows, -(-columns * bits // 8)), np.uint8)
    codes = unpack(b.constant(packed & 7 if bits == 8 else packed), bits, columns)
    per_block = experts, rows, -(-columns // block)
    scales = b.constant(g.rng.integers(-1, 3, per_block).astype(x.dtype.numpy))
    zeros = b.constant(g.rng.integers(0, 4, per_block, np.uint8)) if g.chance(0.4) else 2
    chosen = _positions(g, x.shape[:-1] if g.chance(0.5) else (), experts)
    weights = b.gather(dequantize_blocks(codes, scales, zeros, block), chosen)
    return Sample(b.squeeze(b.matmul(weights, b.unsqueeze(x, -1)), -1), exact)


def ranked(g, x, exact):
    axis = g.axis(x)
    count = min(x.shape[axis], g.pick([1, 1, 2, 3, 4, 8, 17, 20]))
    return Sample(g.pick(b.top_k(x, count, axis, g.chance(0.7))), exact) if exact else None


STEPS = [
    *(reshaped, reshaped, transposed, transposed, sliced, sliced, broadcast, repeated, padded),
    *(joined, gathered, gathered, looked_up, unary, unary, binary, binary, selected, cast),
    *(reduced, reduced, reduced, centred, centred, softened, multiplied, multiplied),
    *(projected, ranked),
]
