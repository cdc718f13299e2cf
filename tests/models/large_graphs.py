"""ONNX models of any number of nodes, in the shapes of graph that strain a compiler differently."""

import numpy as np
from onnx import TensorProto

from tests.models.building import ModelBuilder


class _Graph(ModelBuilder):
    __call__ = ModelBuilder.op

    def __len__(self):
        return len(self.nodes)

    def normal(self, *shape):
        return super().normal(*shape, scale=shape[0] ** -0.5)


def pointwise_chain(nodes):
    g, x = _Graph(), "x"
    while len(g) < nodes:
        x = g("Relu", g("Add", g("Mul", x, g.normal(64)), g.normal(64)))
    return g.model([x], x=(8, 64))


def transformer(nodes):
    g, x = _Graph(), "x"

    def heads(value, order):
        return g(
            "Transpose", g("Reshape", g("MatMul", value, g.normal(32, 32)), [24, 2, 16]), perm=order
        )

    while len(g) < nodes:
        h = g("LayerNormalization", x, g.normal(32), g.normal(32))
        scores = g("Mul", g("MatMul", heads(h, [1, 0, 2]), heads(h, [1, 2, 0])), 0.25)
        mixed = g("MatMul", g("Softmax", scores), heads(h, [1, 0, 2]))
        mixed = g("Reshape", g("Transpose", mixed, perm=[1, 0, 2]), [24, 32])
        x = g("Add", x, g("MatMul", mixed, g.normal(32, 32)))
        h = g("LayerNormalization", x, g.normal(32), g.normal(32))
        x = g("Add", x, g("MatMul", g("Relu", g("MatMul", h, g.normal(32, 64))), g.normal(64, 32)))
    return g.model([x], x=(24, 32))


def distinct_layers(nodes):
    """No two layers share a kernel, as each has numbers of its own in its code."""
    g, x = _Graph(), "x"
    while len(g) < nodes:
        x = g("MatMul", x, g.normal(32, 32))
        for _ in range(8):
            x = g("Abs", g("Sub", g("Mul", x, 0.5 + len(g) / 2**17), 0.25))
    return g.model([x], x=(1, 32))


def quantized_layers(nodes):
    """As ONNX Runtime's dynamic quantisation writes them."""
    g, x = _Graph(), "x"
    while len(g) < nodes:
        codes, scale, zero = g.op_with_outputs("DynamicQuantizeLinear", 3, x)
        weights = (g.normal(32, 32) * 128).astype(np.int8)
        product = g("MatMulInteger", codes, weights, zero, np.int8(0))
        x = g("Mul", g("Cast", product, to=TensorProto.FLOAT), g("Mul", scale, 1 / 128))
    return g.model([x], x=(24, 32))


def _branches(g, count):
    return [g("Mul", "x", g.normal(64)) for _ in range(count)]


def wide_sum(nodes):
    g = _Graph()
    return g.model([g("Sum", *_branches(g, nodes))], x=(8, 64))


def wide_concat(nodes):
    g = _Graph()
    return g.model([g("Concat", *_branches(g, nodes), axis=0)], x=(8, 64))


def uneven_concat(rows, widths):
    """Piece i is the first columns of `x`, plus i."""
    g = _Graph()
    pieces = [g("Add", g("Slice", "x", [0], [n], [1]), float(i)) for i, n in enumerate(widths)]
    return g.model([g("Concat", *pieces, axis=1)], x=(rows, 3))


def wide_fan_out(nodes):
    """Every step of a chain reads one costly value."""
    g = _Graph()
    x = shared = g("Softmax", g("MatMul", "x", g.normal(64, 64)))
    while len(g) < nodes:
        x = g("Add", g("Mul", x, g.normal(64)), shared)
    return g.model([x], x=(8, 64))


def many_outputs(nodes):
    g = _Graph()
    shared = g("Softmax", "x")
    return g.model([g("Mul", shared, g.normal(64)) for _ in range(nodes)], x=(8, 64))


def tapped_chain(nodes):
    """Each step is an output too."""
    g, steps = _Graph(), ["x"]
    while len(g) < nodes:
        steps.append(g("Relu", g("Add", steps[-1], g.normal(64))))
    return g.model(steps[1:], x=(8, 64))


def long_skips(nodes):
    """Like a U-Net: all results of the first half are alive at once."""
    g, x, skips = _Graph(), "x", []
    while 5 * len(skips) < nodes:
        skips.append(x := g("Relu", g("MatMul", x, g.normal(32, 32))))
    for skip in reversed(skips):
        x = g("Relu", g("MatMul", g("Add", x, skip), g.normal(32, 32)))
    return g.model([x], x=(24, 32))


def views(nodes):
    g, x = _Graph(), "x"
    while len(g) < nodes:
        x = g("Reshape", g("Transpose", g("Reshape", x, [64, 8])), [8, 64])
        x = g("Squeeze", g("Unsqueeze", x, [0]), [0])
    return g.model([x], x=(8, 64))


def viewed_layers(nodes):
    """Long runs of views that cancel, with a product at the start and each step read again."""
    g = _Graph()
    x = total = g("MatMul", "x", g.normal(64, 64))
    while len(g) < nodes:
        x = g("Transpose", g("Transpose", x))
        total = g("Add", g("Mul", total, 0.5), x)
    return g.model([total], x=(8, 64))


def shape_arithmetic(nodes):
    """As PyTorch exports `x.view(x.size(0), -1, 8)`. The number of rows is left open."""
    g, x = _Graph(), "x"
    while len(g) < nodes:
        rows = g("Unsqueeze", g("Gather", g("Shape", x), 0), [0])
        split = g("Relu", g("Reshape", x, g("Concat", rows, [-1], [8], axis=0)))
        x = g("Add", g("Reshape", split, g("Shape", x)), g.normal(64))
    return g.model([x], x=("rows", 64))


def size_chain(nodes):
    """One long calculation on a dimension that is left open."""
    g = _Graph()
    size = g("Shape", "x")
    for _ in range(nodes // 2):
        size = g("Sub", g("Add", size, [3, 3]), [3, 3])
    return g.model([g("Relu", g("Reshape", "x", size))], x=("rows", 64))


GRAPHS = {
    build.__name__: build
    for build in (
        *(pointwise_chain, transformer, distinct_layers, wide_sum, wide_concat, wide_fan_out),
        *(many_outputs, tapped_chain, long_skips, views, viewed_layers),
        *(quantized_layers, shape_arithmetic, size_chain),
    )
}


def feeds_for(model):
    """One set of feeds; or two, which make a program take an open dimension at run time."""
    rows, columns = model.graph.input[0].type.tensor_type.shape.dim
    rng = np.random.default_rng(1)
    return [
        {"x": rng.standard_normal((count, columns.dim_value), np.float32)}
        for count in ([rows.dim_value] if rows.dim_value else [3, 5])
    ]
