"""The layers that schedules are checked and timed on, as exporters write them."""

from __future__ import annotations

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.tools import workloads
from fusewright.tools.check.graphs import Draws, Workload, imported, onnx_code, written


def layer(nodes: str, dtype: DType, *shape: int) -> Workload:
    """Of one input `x`, and no weights."""
    return written(nodes, {"x": Draws(dtype)(*shape)})


def top_k(count: int, *shape: int) -> Workload:
    nodes = "values, y = TopK(x, count)"
    return written(nodes, {"x": Draws()(*shape)}, count=np.array([count]))


def layer_norm(dtype: DType, rows: int, width: int) -> Workload:
    draw, nodes = Draws(dtype), "y = LayerNormalization(x, scale, bias)"
    return written(nodes, {"x": draw(rows, width)}, scale=draw(width), bias=draw(width))


def linear(a: DType, m: int, n: int, k: int, b: DType | None = None) -> Workload:
    """Bytes give their exact sum. Floats get a bias and a ReLU, and 8-bit ones give float16."""
    draw = Draws(a)
    weights, feeds = draw(k, n, scale=4 * k**-0.5, dtype=b), {"x": draw(m, k)}
    if a.is_integer:
        return written("y = MatMulInteger(x, w)", feeds, w=weights)
    wide = DType.F16 if a.bits == 8 else a
    nodes = f"""
        a = Cast<to = {onnx_code(wide)}>(x)
        b = Cast<to = {onnx_code(wide)}>(w)
        product = MatMul(a, b)
        biased = Add(product, bias)
        y = Relu(biased)
    """
    return written(nodes, feeds, w=weights, bias=draw(n, dtype=wide))


def transposed_product(dtype: DType, m: int, n: int, k: int) -> Workload:
    draw = Draws(dtype)
    return written("y = Gemm<transA = 1>(a, b)", {"a": draw(k, m), "b": draw(k, n)})


def int4_linear(dtype: DType, m: int, n: int, k: int) -> Workload:
    draw = Draws(dtype)
    nodes = f"y = com.microsoft.MatMulNBits<K = {k}, N = {n}, block_size = 32>(x, codes, scales)"
    codes, scales = draw(n, k // 32, 16, dtype=DType.U8), draw(n, k // 32, scale=0.02)
    return written(nodes, {"x": draw(m, k)}, codes=codes, scales=scales)


def scaled_linear(weights: DType, activations: DType, group: int, scales: DType) -> Workload:
    """Codes times codes, with a scale for each group of weights. Floats have as many."""
    draw, (m, n, k) = Draws(), (48, 256, 512)
    own = k if activations.is_integer else group

    def codes(dtype: DType, rows: int) -> Array:
        if dtype in (DType.I4, DType.I8):
            half = 1 << dtype.code_bits - 1
            return draw.rng.integers(-half, half, (rows, k)).astype(dtype.numpy)
        return draw(rows, k, scale=2).astype(dtype.numpy)

    def table(rows: int, block: int) -> Array:
        return (2 ** draw.rng.uniform(-5, -2, (rows, k // block))).astype(scales.numpy)

    to = f"axis = 1, output_dtype = {onnx_code(DType.F16)}"
    nodes = f"""
        a = DequantizeLinear<{to}, block_size = {own}>(x, x_scales)
        b = DequantizeLinear<{to}, block_size = {group}>(w, w_scales)
        y = Gemm<transB = 1>(a, b)
    """
    feeds = {"x": codes(activations, m), "x_scales": table(m, own)}
    return written(nodes, feeds, w=codes(weights, n), w_scales=table(n, group))


def fp8_linear() -> Workload:
    """In QDQ, with OCP's codes, which a chip whose own are FNUZ has to convert."""
    draw = Draws(DType.F16)
    nodes = f"""
        codes = QuantizeLinear<output_dtype = {onnx_code(DType.F8E4M3)}>(x, scale)
        a = DequantizeLinear(codes, scale)
        b = DequantizeLinear(w, scale)
        y = MatMul(a, b)
    """
    weights, scale = draw(320, 136, scale=64, dtype=DType.F8E4M3), np.array(2**-6, np.float16)
    return written(nodes, {"x": draw(200, 320)}, w=weights, scale=scale)


def experts(dtype: DType, tokens: int, width: int = 128) -> Workload:
    """Each token favours two experts by far, so that no rounding can change its route."""
    count, draw = 8, Draws(dtype)
    model, _ = workloads.moe(experts=count, top=2, hidden=width, inner=width, dtype=dtype.numpy)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = tokens
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = tokens
    router = next(each for each in model.graph.initializer if each.name == "router")
    router.raw_data = np.eye(width, count, dtype=dtype.numpy).tobytes()
    x = draw(tokens, width)
    x[:, :count] = draw.rng.permuted(np.tile(np.arange(count) * 0.75, (tokens, 1)), axis=1)
    return imported(model, {"x": x})


def convolutions(dtype: DType, channels: int, size: int, groups: int = 1) -> Workload:
    """Three, so that the layout around the 3x3 one is the compiler's choice."""
    draw = Draws(dtype)
    nodes = f"""
        first = Conv(x, before)
        second = Conv<pads = [1, 1, 1, 1], group = {groups}>(first, taps, bias)
        active = Relu(second)
        y = Conv(active, after)
    """
    before, after = (draw(channels, channels, 1, 1, scale=channels**-0.5) for _ in range(2))
    taps = draw(channels, channels // groups, 3, 3, scale=(9 * channels / groups) ** -0.5)
    feeds = {"x": draw(2, channels, size, size)}
    return written(nodes, feeds, before=before, taps=taps, bias=draw(channels), after=after)


def quantized_convolutions(channels: int, size: int) -> Workload:
    """Two in QDQ, with zero points and padding. Scales are powers of two, so codes are exact."""
    draw, nodes, weights = Draws(DType.I8), [], {}
    for source, result in (("x", "h"), ("h", "y")):
        nodes.append(f"""
            {result}_in = DequantizeLinear({source}, scale, zero)
            {result}_taps = DequantizeLinear<axis = 0>({result}_codes, scales)
            {result}_sums = Conv<pads = [1, 1, 1, 1]>({result}_in, {result}_taps)
            {result} = QuantizeLinear({result}_sums, scale, zero)
        """)
        weights[f"{result}_codes"] = draw(channels, channels, 3, 3)
    weights["scales"] = 2 ** -draw.rng.integers(11, 14, channels).astype(np.float32)
    weights |= {"scale": np.array(0.125, np.float32), "zero": np.array(117, np.uint8)}
    return written("".join(nodes), {"x": draw(2, channels, size, size, dtype=DType.U8)}, **weights)


def depthwise(dtype: DType, channels: int, size: int) -> Workload:
    draw, nodes = Draws(dtype), f"y = Conv<pads = [1, 1, 1, 1], group = {channels}>(x, taps)"
    return written(nodes, {"x": draw(1, channels, size, size)}, taps=draw(channels, 1, 3, 3))


def attention(
    dtype: DType, heads: int, queries: int, keys: int, width: int = 64, is_causal: bool = False
) -> Workload:
    draw = Draws(dtype)
    lengths = {"q": queries, "k": keys, "v": keys}
    feeds = {name: draw(1, heads, length, width) for name, length in lengths.items()}
    return written(f"y = Attention<is_causal = {int(is_causal)}>(q, k, v)", feeds)


def masked_attention(dtype: DType) -> Workload:
    """Two heads share each key, and a mask arrives as data."""
    draw = Draws(dtype)
    feeds = {"q": draw(2, 4, 70, 64), "k": draw(2, 2, 150, 64), "v": draw(2, 2, 150, 64)}
    mask = draw.rng.random((2, 1, 70, 150)) < 0.7
    return written("y = Attention(q, k, v, mask)", feeds | {"mask": mask})
