"""Small ONNX models with dynamic dimensions."""

import re

import numpy as np

from tests.models.building import model_of


def _matrices(*names, rows=64, columns=64):
    random = np.random.default_rng(len(names))
    return {n: random.standard_normal((rows, columns), np.float32) / 8 for n in names}


_HEADS = """
    lead = Shape <end = 2> (x)
    split = Concat <axis = 0> (lead, $[2,-1])
    merged = Concat <axis = 0> (lead, $[64])
""" + "".join(
    f"""
    {n}0 = MatMul (x, w{n})
    {n}1 = Reshape ({n}0, split)
    {n} = Transpose <perm = [0, 2, 1, 3]> ({n}1)
    """
    for n in "qkv"
)
_MIXING = """
    shares = Softmax (scores)
    mixed0 = MatMul (shares, values)
    mixed1 = Transpose <perm = [0, 2, 1, 3]> (mixed0)
    mixed = Reshape (mixed1, merged)
    projected = MatMul (mixed, wo)
    total = Add (projected, x)
    y = LayerNormalization (total, gain)
"""


def _layer_weights():
    return _matrices("wq", "wk", "wv", "wo", "table") | {"gain": np.ones(64, np.float32)}


def encoder():
    """One layer with a table of 48 positions, a padding mask, and a mean over the tokens."""
    body = f"""
        words = Gather (table, ids)
        length = Shape <start = 1> (ids)
        places = Slice (positions, $[0], length)
        x = Add (words, places)
        {_HEADS}
        turned = Transpose <perm = [0, 1, 3, 2]> (k)
        values = Identity (v)
        dots = MatMul (q, turned)
        bias = Unsqueeze (mask, $[1,2])
        scores = Add (dots, bias)
        {_MIXING}
        pooled = ReduceMean (y, $[1])
    """
    inputs = "int64[batch, length] ids, float[batch, length] mask"
    outputs = "float[batch, length, 64] y, float[batch, 1, 64] pooled"
    weights = _layer_weights() | _matrices("positions", rows=48)
    return model_of(f"({inputs}) => ({outputs})", body, **weights)


def decoder():
    """One causal layer, which appends its keys and values to those that it is given."""
    body = f"""
        x = Gather (table, ids)
        {_HEADS}
        keys = Concat <axis = 2> (past_keys, k)
        values = Concat <axis = 2> (past_values, v)
        before0 = Shape (past_keys)
        before = Gather (before0, $2)
        after0 = Shape (keys)
        after = Gather (after0, $2)
        rows0 = Range (before, after, $1)
        rows = Unsqueeze (rows0, $[1])
        columns = Range ($0, after, $1)
        seen = LessOrEqual (columns, rows)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys)
        dots = MatMul (q, turned)
        scores = Where (seen, dots, $-1000000.0)
        {_MIXING}
    """
    past, present = "float[batch, 2, past, 32]", "float[batch, 2, total, 32]"
    inputs = f"int64[batch, length] ids, {past} past_keys, {past} past_values"
    outputs = f"float[batch, length, 64] y, {present} keys, {present} values"
    return model_of(f"({inputs}) => ({outputs})", body, **_layer_weights())


# Each takes a float `x` of any three extents to a `y` of rank 3. AXIS is 0, 1 or 2.
STEPS = {
    "transpose": "y = Transpose <perm = [1, 2, 0]> (x)",
    "softmax": "y = Softmax <axis = AXIS> (x)",
    "log_softmax": "y = LogSoftmax <axis = AXIS> (x)",
    "centre": "t = ReduceMean (x, $[AXIS])  y = Sub (x, t)",
    "sum_of_two": "t = ReduceSum (x, $[0,2])  y = Add (x, t)",
    "least": "t = ReduceMin (x, $[AXIS])  y = Add (x, t)",
    "greatest": "t = ReduceMax (x, $[AXIS])  y = Mul (x, t)",
    "product": "t = Cos (x)  u = ReduceProd (t, $[AXIS])  y = Add (x, u)",
    "log_sum_exp": "t = ReduceLogSumExp (x, $[AXIS])  y = Sub (x, t)",
    "best": "t, u = TopK <axis = AXIS, largest = 0> (x, $[1])  y = Add (x, t)",
    "gram": "t = Transpose <perm = [0, 2, 1]> (x)  u = MatMul (x, t)  y = Tanh (u)",
    "join": "t = Neg (x)  y = Concat <axis = AXIS> (x, t)",
    "reverse": "y = Slice (x, $[-1], $[-1000], $[AXIS], $[-1])",
    "every_other": "y = Slice (x, $[0], $[1000], $[AXIS], $[2])",
    "last_three": "y = Slice (x, $[-3], $[1000], $[AXIS])",
    "rotate": """t = Slice (x, $[1], $[1000], $[AXIS])  u = Slice (x, $[0], $[1], $[AXIS])
        y = Concat <axis = AXIS> (t, u)""",
    "pad": 'y = Pad (x, $[1,2], $0.5, $[AXIS])',
    "edge": 'y = Pad <mode = "edge"> (x, $[2,1], "", $[AXIS])',
    "wrap": 'y = Pad <mode = "wrap"> (x, $[1,1], "", $[AXIS])',
    "tile": "y = Tile (x, $[1,2,1])",
    "merge": "y = Reshape (x, $[1,-1,0])",
    "refold": "t = Shape (x)  u = Gather (t, $[2,0,1])  y = Reshape (x, u)",
    "ends": "y = Gather <axis = AXIS> (x, $[-1,0,0])",
    "lookup": """t = Shape (x)  n = Gather (t, $AXIS)  r = Range ($0, n, $1)  s = Mul (r, r)
        m = Mod (s, n)  i = Sub (m, n)  y = Gather <axis = AXIS> (x, i)""",
    "by_size": "t = Size (x)  u = Cast <to = 1> (t)  v = Sqrt (u)  y = Div (x, v)",
    "expand": """t = Shape (x)  u = Equal (t, $[-1])  v = Where (u, $[1], t)
        w = ReduceSum (x, $[AXIS])  y = Expand (w, v)""",
    "ones": """t = Shape (x)  u = ConstantOfShape (t)  v = Exp (u)  w = ReduceSum (v, $[AXIS])
        y = Add (x, w)""",
    "triangle": "y = Trilu (x)",
    "max_pool": "y = MaxPool <kernel_shape = [3], pads = [1, 1], strides = [2]> (x)",
    "average_pool": "y = AveragePool <kernel_shape = [3], pads = [1, 1]> (x)",
    "convolve": """t = ReduceSum (x, $[1])  w = Reshape ($[1.0,-2.0,0.5,3.0,1.0,2.0], $[2,1,3])
        y = Conv <pads = [2, 1]> (t, w)""",
}  # fmt: skip


def chain(steps):
    """The model that applies each (name, axis) in turn to `v0`, and gives `y`."""
    lines = []
    for number, (name, axis) in enumerate(steps):
        text = re.sub(r"\b([imnrstuvw])\b", rf"\1_{number}", STEPS[name].replace("AXIS", str(axis)))
        lines.append(re.sub(r"\by\b", f"v{number + 1}", re.sub(r"\bx\b", f"v{number}", text)))
    lines.append(f"y = Identity (v{len(steps)})")
    return model_of("(float[a, b, 3] v0) => (float[?, ?, ?] y)", "\n".join(lines))
