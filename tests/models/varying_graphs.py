"""Seeded random graphs whose batch, height and width vary, and the sizes to run them through.

python -m tests.models.varying_graphs FIRST COUNT [CHIP] holds that many against ONNX Runtime,
on the CPU or in that chip's simulator.
"""

import re
import sys
from contextlib import suppress

import numpy as np

import fusewright as fw
from fusewright.errors import ModelError
from tests.models.building import model_of
from tests.support import onnx_runner, oracle
from tests.support.compiles import compiles

CHANNELS = 8

# Each step takes `x` to `y`. Both are [?, 8, ?, ?], and so is `e`, an earlier value of other sizes.
# `{a|b}` is a choice, AXIS is an axis that varies, and `W[2,3]` is a random weight.
_SHAPE = (
    "s = Shape (x)  n = Slice (s, $[0], $[1])  h = Slice (s, $[2], $[3])  w = Slice (s, $[3], $[4])"
)
_TOKENS = f"{_SHAPE}  f = Reshape (x, $[0,8,-1])  t = Transpose <perm = [0, 2, 1]> (f)"
_IMAGE = "o = Transpose <perm = [0, 2, 1]> (z)  y = Reshape (o, s)"
_SMOOTH = '''mode = "{linear|cubic}",
    coordinate_transformation_mode = "{half_pixel|asymmetric|align_corners}"'''
_METHOD = _SMOOTH.replace("linear", "nearest|nearest|linear")
STEPS = {
    "convolve": """t = Conv <pads = [1, 1, 1, 1], strides = [{1|2}, {1|2|3}]> (x, W[8,8,3,3], W[8])
        y = {Relu|Tanh|Identity} (t)""",
    "widen": """t = Conv (x, W[40,8,1,1])  u = Relu (t)
        y = Conv <pads = [0, 2, 0, 2], dilations = [1, 2]> (u, W[8,40,1,3])""",
    "depthwise": """y = Conv <group = 8, pads = [2, 1, 2, 1], strides = [{1|2}, {1|2}]>
        (x, W[8,1,5,3])""",
    "same": 'y = Conv <auto_pad = "SAME_{UPPER|LOWER}", strides = [2, {2|3}]> (x, W[8,8,3,4])',
    "transposed": """y = ConvTranspose <strides = [{1|2}, 2], pads = [0, {0|1}, 0, 0]>
        (x, W[8,8,2,3])""",
    "pool": """y = {Max|Average}Pool <kernel_shape = [3, 3], pads = [1, 1, 1, 1],
        strides = [{1|2}, 2], ceil_mode = {0|1}> (x)""",
    "excite": """t = Global{Average|Max}Pool (x)  u = Conv (t, W[8,8,1,1])  v = Sigmoid (u)
        y = Mul (x, v)""",
    "double": 'y = Resize <mode = "{nearest|linear}"> (x, "", $[1.0,1.0,{1.0|2.0},{1.5|2.0}])',
    "scale": f'y = Resize <{_METHOD}> (x, "", $[1.0,1.0,{{1.0|1.3}},{{2.1|2.7}}])',
    "shrink": """t = Pad (x, $[0,0,1,0,0,0,0,1])
        y = Resize <mode = "linear", antialias = {0|1}> (t, "", $[1.0,1.0,0.6,0.7])""",
    "float_size": f"""s = Shape (x)  t = Cast <to = 1> (s)
        u = Mul (t, $[1.0,1.0,{{0.6|0.5}},{{0.7|1.25}}])
        v = Ceil (u)  r = Cast <to = 7> (v)  y = Resize <{_SMOOTH}> (x, "", "", r)""",
    "skip": f"""s = Shape <start = 1> (x)  r = Concat <axis = 0> ($[1], s)  t = ReduceMean (e, $[0])
        u = Resize <{_SMOOTH}> (t, "", "", r)  y = Add (x, u)""",
    "sample": """t = Slice (x, $[0], $[2], $[1])  g = Transpose <perm = [0, 2, 3, 1]> (t)
        u = Sin (g)
        y = GridSample <padding_mode = "{zeros|border|reflection}"> (x, u)""",
    "instance_norm": "y = InstanceNormalization <epsilon = 0.1> (x, W[8], W[8])",
    "group_norm": "y = GroupNormalization <num_groups = 2, epsilon = 0.1> (x, W[8], W[8])",
    "layer_norm": f"{_TOKENS}  z = LayerNormalization <epsilon = 0.1> (t, W[8], W[8])  {_IMAGE}",
    "centre": "t = Reduce{Mean|Max|Min|LogSumExp|L2} (x, $[AXIS])  y = Sub (x, t)",
    "whole": "t = Reduce{Mean|Max} (x, $[0,2,3])  y = Add (x, t)",
    "softmax": "y = {Softmax|LogSoftmax} <axis = AXIS> (x)",
    "linear": f"""{_TOKENS}  u = MatMul (t, W[8,72])  v = Gelu (u)  z = MatMul (v, W[72,8])
        {_IMAGE}""",
    "gram": """t = Transpose <perm = [0, 1, 3, 2]> (x)  u = MatMul (x, t)  v = Mul (u, $0.05)
        y = Tanh (v)""",
    "attention": f"""{_TOKENS}  q = MatMul (t, W[8,16])  k = MatMul (t, W[8,16])
        u = Transpose <perm = [0, 2, 1]> (k)  d = MatMul (q, u)  m = Mul (d, $0.125)
        p = Softmax (m)
        z = MatMul (p, t)  {_IMAGE}""",
    "causal": """t = Transpose <perm = [0, 2, 3, 1]> (x)  u = Tanh (t)
        v = Transpose <perm = [0, 1, 3, 2]> (u)
        d = MatMul (u, v)  s = Shape <start = 2> (d)  c = ConstantOfShape <value = bool[1] {1}> (s)
        l = Trilu <upper = 0> (c)  m = Where (l, d, $-1000000.0)  p = Softmax (m)  z = MatMul (p, t)
        y = Transpose <perm = [0, 3, 1, 2]> (z)""",
    "turn": "y = Transpose <perm = [{0, 1, 3, 2|2, 1, 0, 3|3, 1, 2, 0}]> (x)",
    "join": """t = Slice (x, $[0], $[{1|3|1000}], $[AXIS], $[2])  u = Neg (t)
        y = Concat <axis = AXIS> (u, x)""",
    "pad": 'y = Pad <mode = "{constant|edge|wrap}"> (x, $[1,{0|1}], "", $[AXIS])',
    "stride": "y = Slice (x, $[{0|-5|-1000}], $[1000], $[AXIS], $[{2|3}])",
    "reverse": "y = Slice (x, $[-1], $[-1000], $[AXIS], $[-1])",
    "merge": "y = Reshape (x, $[0,8,{1,-1|-1,1}])",
    "refold": "s = Shape (x)  t = Gather (s, $[{3,1,0,2|0,1,3,2}])  y = Reshape (x, t)",
    "windows": f"""{_SHAPE}  r = Neg (w)  m = Mod (r, $[4])  p = Concat <axis = 0> ($[0], m)
        t = Pad (x, p, "", $[3])  u = Reshape (t, $[0,8,-1,4])  v = Softmax (u)  k = Shape (t)
        z = Reshape (v, k)  y = Slice (z, $[0], w, $[3])""",
    "shuffle": """t = DepthToSpace <blocksize = 2, mode = "{DCR|CRD}"> (x)
        y = Conv <strides = [2, 1]> (t, W[8,2,2,2])""",
    "gather": """s = Shape (x)  n = Gather (s, $AXIS)  r = Range ($0, n, $1)  t = Mul (r, r)
        m = Mod (t, n)  i = Sub (m, n)  y = Gather <axis = AXIS> (x, i)""",
    "ramp": """s = Shape (x)  n = Gather (s, $3)  f = Cast <to = 1> (n)  l = Mul (f, $0.5)
        r = Range ($0.0, l, $0.5)  t = Div (r, f)  y = Add (x, t)""",
    "assign": """t = Transpose <perm = [3, 1, 2, 0]> (x)  s = Shape (x)  n = Gather (s, $3)
        r = Range ($0, n, ${1|2|3})  i = Unsqueeze (r, $[1])  u = Gather (t, r)  v = Cos (u)
        z = ScatterND <reduction = "{none|add}"> (t, i, v)
        y = Transpose <perm = [3, 1, 2, 0]> (z)""",
    "scatter": """s = Shape (x)  n = Gather (s, $3)  r = Range ($0, n, $1)  t = Mul (r, r)
        m = Mod (t, n)
        i = Expand (m, s)  u = Cos (x)
        y = ScatterElements <axis = 3, reduction = "{add|max}"> (x, i, u)""",
    "scan": """t = Sin (x)  u = CumSum <reverse = {0|1}, exclusive = {0|1}> (t, $AXIS)
        y = Mul (u, $0.25)""",
    "best": "t, i = TopK <axis = AXIS, largest = {0|1}> (x, $[1])  y = Add (x, t)",
    "sort": f"{_SHAPE}  k = Min (w, $[{{3|1000}}])  y, i = TopK (x, k)",
    "non_zero": """t = Abs (x)  m = ReduceMax (t, $[0,1,2])  f = Reshape (m, $[-1])  s = Shape (f)
        n = Gather (s, $0)  r = Range ($0, n, $1)  q = Mod (r, $3)  c = Less (q, $2)
        g = Greater (f, $-1.0)
        k = And (c, g)  z = NonZero (k)  i = Reshape (z, $[-1])  y = Gather <axis = 3> (x, i)""",
}  # fmt: skip
_GROWING = {"transposed", "double", "scale", "join", "shuffle", "merge"}  # a graph has at most one


class VaryingGraph:
    def __init__(self, seed, largest=40, steps=None):
        """`largest` is the longest side of an input."""
        self.rng, self.weights, self.lines = np.random.default_rng(seed), {}, []
        self.steps = steps or self._steps()
        for number, name in enumerate(self.steps):
            self.lines.append(self._spelt(STEPS[name], number))
        last = len(self.steps)
        outputs = [f"x{last}", f"x{self.rng.integers(1, last)}"] if last > 2 else [f"x{last}"]
        signature = f"(float[n, 8, h, w] x0) => ({', '.join(f'float {x}' for x in outputs)})"
        self.model = model_of(signature, "\n".join(self.lines), **self.weights)
        for output in self.model.graph.output:
            output.type.tensor_type.ClearField("shape")
        self.sizes = self._sizes(largest)

    def _steps(self):
        while True:
            steps = [str(each) for each in self.rng.choice(list(STEPS), self.rng.integers(2, 6))]
            if sum(each in _GROWING for each in steps) < 2 and not (
                "merge" in steps and {"gram", "scatter", "causal"} & {*steps}
            ):
                return steps

    def _spelt(self, text, number):
        def choice(match):
            return self.rng.choice(match[1].split("|"))

        def weight(match):
            shape, name = [*map(int, match[1].split(","))], f"weight{len(self.weights)}"
            depth = shape[0] if len(shape) == 2 else np.prod(shape[1:])
            self.weights[name] = np.float32(self.rng.standard_normal(shape) / np.sqrt(depth))
            return name

        values = {
            "x": f"x{number}",
            "y": f"x{number + 1}",
            "e": f"x{self.rng.integers(number + 1)}",
        }
        text = re.sub(r"\{([^{}]*\|[^{}]*)\}", choice, text)
        text = re.sub(r"\b[a-z]\b", lambda m: values.get(m[0], f"{m[0]}_{number}"), text)
        return re.sub(r"W\[([\d,]+)\]", weight, text.replace("AXIS", self.rng.choice([*"023"])))

    def _sizes(self, largest):
        """They grow, shrink, come to nothing on some axis, and return to the middle."""

        def near(batch, side):
            sides = self.rng.integers(max(side * 2 // 3, 1), side + 1, 2)
            return int(self.rng.integers((batch + 1) // 2, batch + 1)), *map(int, sides)

        empty = list(near(2, largest // 2))
        empty[self.rng.choice([0, 0, 1, 2])] = 0
        growing = (
            near(1, largest // 3),
            near(3, largest // 2),
            near(3, largest // 2),
            near(4, largest),
        )
        shrinking = near(3, largest * 2 // 3), near(2, largest // 2), near(2, 3), (1, 1, 1)
        return [*growing, *shrinking, tuple(empty), *(near(3, largest // 2) for _ in range(3))]

    def expected(self, feeds, session):
        """ONNX Runtime's results; for what is empty, which it often refuses, the reference's."""
        if feeds["x0"].size:
            return session(feeds)
        with suppress(ModelError):
            return onnx_runner.run(self.model, feeds)
        return None

    def check(self, **options):
        """Raises at a wrong result. Gives how many sizes met a plan that was there already."""
        session, shared = oracle.loaded(self.model), 0
        with compiles() as heard:
            program = fw.compile(self.model, **options)
            for batch, *sides in dict.fromkeys(self.sizes):
                feeds = {"x0": self.rng.standard_normal((batch, CHANNELS, *sides), np.float32)}
                if (expected := self.expected(feeds, session)) is None:
                    continue
                before = len(heard)
                problem = oracle.mismatch(program.run(feeds), expected)
                assert problem is None, "\n".join(
                    [f"at {feeds['x0'].shape}: {problem}", *self.lines]
                )
                shared += len(heard) == before
        return shared


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    target = {"target": sys.argv[3], "simulate": True} if sys.argv[3:] else {"target": "cpu"}
    wrong = 0
    for seed in range(first, first + count):
        graph = VaryingGraph(seed, 12 if sys.argv[3:] else 40)
        try:
            said = f"agrees, and {graph.check(**target)} sizes shared a plan"
        except Exception as error:
            said, wrong = f"{type(error).__name__}: {error}", wrong + 1
        print(seed, *graph.steps, said, flush=True)
    sys.exit(bool(wrong))
