"""Seeded random networks at real widths, whose batch, length and image size vary between calls.

python tests/random_networks.py FIRST COUNT [TARGET] holds that many against ONNX Runtime.
"""

import sys

import numpy as np

import fusewright as fw
from tests.models.building import model_of
from tests.support import oracle

CHANNELS = [24, 64, 96, 128, 160, 256, 320, 512]
WIDTHS = [256, 312, 384, 512, 768, 1024]


class Network:
    """Nodes as text. `x` is the latest value, and `width` its channels or features."""

    def __init__(self, seed):
        self.rng, self.lines, self.weights = np.random.default_rng(seed), [], {}
        signature, self.shapes = (self.images if seed % 2 else self.sequences)()
        body = "\n".join([*self.lines, f"y = Identity({self.x})"])
        self.model = model_of(signature, body, **self.weights)
        self.model.graph.output[0].type.tensor_type.ClearField("shape")

    def problem(self, **target):
        program, expected = fw.compile(self.model, **target), oracle.loaded(self.model)
        for shape in self.shapes:
            feeds = {"x": self.rng.standard_normal(shape, np.float32)}
            if found := oracle.mismatch(program.run(feeds), expected(feeds)):
                return "\n".join([f"at {shape}: {found}", *self.lines])
        return None

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def op(self, kind, *inputs):
        self.lines.append(f"v{len(self.lines)} = {kind}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def weight(self, *shape, fan_in=1):
        name = f"w{len(self.weights)}"
        self.weights[name] = self.rng.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)
        return name

    def activated(self, x):
        return self.op(self.pick("Relu", "Gelu", "HardSwish", "Tanh", "Identity"), x)

    def conv(self, x, channels, size, stride=1, group=1):
        pad, depth = size // 2, self.width // group
        kind = f"Conv<strides=[{stride},{stride}], pads=[{pad},{pad},{pad},{pad}], group={group}>"
        filters = self.weight(channels, depth, size, size, fan_in=depth * size * size)
        self.width = channels
        return self.op(kind, x, filters, self.weight(channels))

    def images(self):
        self.width = 3
        self.x = self.conv("x", self.pick(*CHANNELS), self.pick(3, 7), self.pick(4, 8))
        steps = [self.plain, self.plain, self.residual, self.separable, self.pooled, self.excited]
        for _ in range(self.pick(2, 3)):
            self.x = self.activated(self.pick(*steps, self.dense)())
        batch = self.pick(1, 1, "n")
        sizes = [(1, 224, 224), *self.rng.integers((1, 33, 33), (4, 230, 230), (3, 3)).tolist()]
        shapes = [(1 if batch == 1 else n, 3, h, w) for n, h, w in sizes]
        return f"(float[{batch}, 3, h, w] x) => (float y)", shapes

    def plain(self):
        return self.conv(self.x, self.pick(*CHANNELS), self.pick(1, 3, 3), self.pick(1, 2))

    def residual(self):
        return self.op("Add", self.conv(self.x, self.width, 3), self.x)

    def separable(self):
        spread = self.conv(self.x, self.width, self.pick(3, 5, 7), self.pick(1, 2), self.width)
        return self.conv(spread, self.pick(*CHANNELS), 1)

    def pooled(self):
        kind = self.pick("MaxPool", "AveragePool")
        return self.op(f"{kind}<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", self.x)

    def excited(self):
        gate = self.conv(self.op("GlobalAveragePool", self.x), self.width, 1)
        return self.op("Mul", self.x, self.op("Sigmoid", gate))

    def dense(self):
        width, grown = self.width, self.conv(self.x, 32, 3)
        self.width += width
        return self.op("Concat<axis=1>", self.x, grown)

    def sequences(self):
        self.x, self.width = "x", self.pick(*WIDTHS)
        for _ in range(self.pick(2, 3)):
            branch = self.pick(self.feed_forward, self.gated, self.attention, self.centred)()
            total = self.op("Add", self.x, branch)
            self.x = self.op("LayerNormalization", total, self.weight(self.width, fan_in=2))
        sizes = [(1, 128), *self.rng.integers((1, 2), (5, 300), (3, 2)).tolist()]
        shapes = [(*each, self.width) for each in sizes]
        return f"(float[n, s, {self.width}] x) => (float y)", shapes

    def linear(self, x, rows, columns):
        product = self.op("MatMul", x, self.weight(rows, columns, fan_in=rows))
        return self.op("Add", product, self.weight(columns))

    def feed_forward(self):
        inner = self.width * self.pick(2, 4)
        hidden = self.activated(self.linear(self.x, self.width, inner))
        return self.linear(hidden, inner, self.width)

    def gated(self):
        inner = self.pick(1000, 1376, 2048)
        gate, up = (self.linear(self.x, self.width, inner) for _ in range(2))
        return self.linear(self.op("Mul", self.activated(gate), up), inner, self.width)

    def attention(self):
        def heads(order):
            split = self.op("Reshape", self.linear(self.x, self.width, self.width), "$[0,0,8,-1]")
            return self.op(f"Transpose<perm={order}>", split)

        scores = self.op("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]))
        shares = self.op("Softmax", self.op("Mul", scores, "$0.0625"))
        mixed = self.op("Transpose<perm=[0,2,1,3]>", self.op("MatMul", shares, heads([0, 2, 1, 3])))
        return self.op("Reshape", mixed, "$[0,0,-1]")

    def centred(self):
        return self.op("Neg", self.op(self.pick("ReduceMean", "ReduceMax"), self.x, "$[1]"))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    wrong = 0
    for seed in range(first, first + count):
        found = Network(seed).problem(target=sys.argv[3] if sys.argv[3:] else "cpu")
        print(seed, found or "agrees", flush=True)
        wrong += found is not None
    sys.exit(bool(wrong))
