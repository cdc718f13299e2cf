"""Further models of each kind in `pitfalls.py`."""

import numpy as np
import pytest

import fusewright as fw
from tests.models.building import model_of
from tests.support import oracle

RNG = np.random.default_rng(0)
NAN, INF = np.nan, np.inf
TYPES = {"float32": "float", "float64": "double"}


def normal(*shape, scale=1, dtype=np.float32):
    return (scale * RNG.standard_normal(shape)).astype(dtype)


def extremes(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low + 1, high, 0, 1, 7, high - 1, high // 3, low // 3], dtype)


HOLES = np.float32([[1, NAN, 3, -2], [NAN, 0, -0.0, 5], [INF, -INF, 2, 1], [0, 4, -3, NAN]])
LARGE = normal(3, 8, 40, scale=900, dtype=np.float16)
MASK = np.tri(6, 9, 1, dtype=bool) & (np.arange(6) % 4 > 0)[:, None]

# Every value that a body names `y...` is an output. Capitals are weights.
CASES = {
    "heads of a product, then a maximum": (
        "p = MatMul(x, W) h = Reshape(p, $[4,5,6]) t = Transpose<perm=[1,2,0]>(h) s = Add(t, B) "
        "y = ReduceMax(s, $[1])",
        {"x": normal(2, 10), "W": normal(10, 60), "B": normal(5, 1, 1)},
    ),
    "an uneven split around a strided convolution": (
        "a, b = Split<axis=1>(x, $[2,4]) c = Conv<strides=[2,1], group=2>(b, W) "
        "r = Slice(b, $[0], $[9], $[2], $[2]) s = Add(c, r) y = Concat<axis=2>(s, b, c) "
        "y1 = Neg(a)",
        {"x": normal(2, 6, 7, 5), "W": normal(4, 2, 1, 1)},
    ),
    "backward slices of backward slices": (
        "a = Slice(x, $[-2,99], $[-99,2], $[0,1], $[-2,-3]) b = Slice(a, $[-1], $[0], $[1], $[-1]) "
        "y = MatMul(b, W) y1 = Slice(x, $[-99], $[-99], $[0], $[-1]) y2 = Slice(x, $[3], $[1])",
        {"x": normal(7, 20), "W": normal(5, 3)},
    ),
    "negative indices of every gather and scatter": (
        "y = GatherElements<axis=-1>(x, i) y1 = GatherND(x, i) "
        "y2 = ScatterElements<axis=1>(x, i, y) "
        "y3 = OneHot(i, $4, $[0.0,1.0]) j = Cast<to=6>(i) y4 = Gather<axis=-1>(x, j)",
        {"x": normal(3, 4), "i": np.int64([[-1, 0], [2, -4], [-3, -1]])},
    ),
    "float16 statistics whose squares overflow": (
        "y = InstanceNormalization(x, G, G) y1 = ReduceL2(x, $[2]) y2 = Softmax(x) "
        "y3 = ReduceMean(x) y4 = LogSoftmax<axis=1>(x) y5 = GlobalAveragePool(x)",
        {"x": LARGE, "G": normal(8, dtype=np.float16)},
    ),
    "a norm of values far from zero": (
        "y = LayerNormalization(x, G)",
        {"x": normal(4, 300) + 100, "G": normal(300)},
    ),
    "rows that a large finite mask hides": (
        "s = MatMul(q, k) m = Where(keep, s, LOW) p = Softmax(m) y = MatMul(p, v) "
        "b = Where(keep, $0.0, LOW) t = Add(s, b) u = Softmax(t) y1 = MatMul(u, v)",
        {"q": normal(2, 6, 16), "k": normal(2, 16, 9), "v": normal(2, 9, 16), "keep": MASK}
        | {"LOW": np.finfo(np.float32).min},
    ),
    "a partial block with zero points": (
        "y = com.microsoft.MatMulNBits<K=70, N=5, bits=4, block_size=32>(x, W, S, Z)",
        {"x": normal(2, 3, 70), "S": normal(5, 3)}
        | {"W": RNG.integers(0, 256, (5, 3, 16), "u1"), "Z": RNG.integers(0, 256, (5, 2), "u1")},
    ),
    "empty operands": (
        "y = MatMul(e, W) y1 = ReduceSum(e, $[1]) y2 = Gather(x, none) y3 = Pad(e, $[0,1,0,2]) "
        "y4 = ReduceMax(e, $[1]) y5 = Tile(x, $[0,2]) y6 = Softmax(e) y7 = Range($3, $3, $1) "
        "y8 = Concat<axis=1>(e, e) y9 = CumSum(e, $1)",
        {"e": normal(3, 0), "W": normal(0, 4), "x": normal(3, 2), "none": np.int64([])},
    ),
    "outputs that are the same, constant or a shape": (
        "y = Relu(x) y1 = Identity(y) y2 = Flatten<axis=0>(y) y3 = Shape(y) y4 = Add(W, W) "
        "y5 = Identity(x) y6 = Expand(W, $[2,3])",
        {"x": normal(2, 3), "W": normal(3), "unused": normal(2)},
    ),
    **{
        f"{dtype.__name__} at its ends": (
            "y = Div(a, b) y1 = Mod(a, b) y2 = Max(a, b) y3 = Less(a, b) y4 = Cast<to=11>(a) "
            "y5 = Div(a, K) y6 = Mod(a, K)",
            {"a": extremes(dtype), "b": np.array([3, -7, 5, -1, -2, 9, 4, -5]).astype(dtype)}
            | {"K": dtype(8)},
        )
        for dtype in (np.int32, np.int64, np.uint32, np.uint64)
    },
    "NaN and infinity through choices": (
        "t = Transpose(x) y = Max(x, t, W) y1 = Min(t, x) y2 = LeakyRelu(x) y3 = Mul(x, $0.0) "
        'y4 = Sub(x, x) y5 = Equal(x, x) y6 = GreaterOrEqual(x, t) y7 = Clip(x, "", $1.0) '
        "y8 = MatMul(x, ZERO) y9 = Abs(x)",
        {"x": HOLES, "W": normal(4), "ZERO": np.zeros((4, 2), np.float32)},
    ),
    "rank zero": (
        "y = ReduceSum<keepdims=0>(s) y1 = Reshape(s, $[1,1]) y2 = Squeeze(y1) y3 = Where(c, s, y) "
        "y4 = Expand(s, $[2]) y5 = Shape(s) y6 = ArgMax<keepdims=0>(x) y7 = Gather(x, y6) "
        'y8 = Einsum<equation="i,i->">(x, x) y9 = Size(s)',
        {"s": np.array(2.5, np.float32), "c": np.array(True), "x": normal(5)},
    ),
}


def case(body, values):
    feeds = {name: value for name, value in values.items() if name.islower()}
    inputs = (
        f"{TYPES.get(x.dtype.name, x.dtype)}{list(x.shape) or ''} {n}" for n, x in feeds.items()
    )
    weights = {name: value for name, value in values.items() if name not in feeds}
    model = model_of(f"({', '.join(inputs)}) => ()", body, **weights)
    for name in (name for node in model.graph.node for name in node.output if name[0] == "y"):
        model.graph.output.add(name=name)
    return model, feeds


@pytest.mark.parametrize("name", CASES)
def test_it_matches_onnx_runtime(name, target):
    model, feeds = case(*CASES[name])
    got = fw.compile(model, **target).run(feeds)
    assert oracle.mismatch(got, oracle.expected(model, feeds)) is None


def test_positions_past_32_bits_in_a_padded_tiling(target):
    body = "t = Tile(x, $[3000000000]) p = Pad(t, $[5,5], $9.0) y = Gather(p, at) "
    body += "y1 = Slice(p, $[-7], $[21000000010])"
    x, at = normal(7), np.int64([4, 5, 2**31 + 5, 2**32 + 5, 2**34, -6, -5])
    model, feeds = case(body, {"x": x, "at": at})
    got = fw.compile(model, **target).run(feeds)
    assert got["y"].tolist() == [9, *x[(at[1:5] - 5) % 7], x[6], 9]
    assert got["y1"].tolist() == [x[5], x[6], 9, 9, 9, 9, 9]
