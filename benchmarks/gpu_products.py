"""Matvecs, GEMMs and attention. A graph holds several, with distinct weights or inputs."""

import functools

import numpy as np
import torch
from gpu_bench import Load, to_numpy
from gpu_experts import dequantized
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from weights import WeightFolder, WindowBuilder

from fusewright.core.dtypes import DType
from fusewright.torch_backend import backend
from tests.models.building import ModelBuilder
from tests.models.workloads import GROUP

MATVECS = [(4096, 4096), (14336, 4096), (4096, 14336), (5120, 2880)]
GEMMS = [(348, 3072, 768), (348, 768, 3072), (348, 768, 768), (4096, 4096, 4096)]
FEW_ROWS = [(rows, 14336, 4096) for rows in (1, 4, 8, 16)]
ATTENTIONS = [((1, 12, 348, 64), True), ((2, 32, 8192, 128), False)]

_INT4_TILES = 8  # of 16 columns, in PyTorch's packing


def _finish(b, results, shape, opset=21):
    return b.finish_several({f"y{place}": y for place, y in enumerate(results)}, shape, opset)


def _dense(bench, rows, columns, depth, load, with_bias):
    """Each side has the weights as its users do: [depth, columns] in ONNX, turned in PyTorch."""
    b = WindowBuilder(np.float16, WeightFolder())
    x, biases = b.input("x", rows, depth), [b.normal(columns)] if with_bias else []
    weights = [b.normal(depth, columns, scale=depth**-0.5) for _ in range(load.count)]
    results = [b.op("Gemm" if with_bias else "MatMul", x, each, *biases) for each in weights]
    model, feeds = _finish(b, results, (rows, columns))
    left, *bias = map(bench.tensor, (feeds["x"], *biases))
    turned = [bench.tensor(each).T.contiguous() for each in weights]

    def work():
        return [functional.linear(left, each, *bias) for each in turned]

    bench.time_peer("cuBLAS", work, None, load)
    bench.time_ours("fusewright", b.folder.save(model), feeds, work(), load)


def _time_pytorch_int4(bench, x, weights, want, load):
    def repacked(packed, scales):
        high_first = packed << 4 | packed >> 4
        with_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).bfloat16()
        return torch._convert_weight_to_int4pack(high_first, _INT4_TILES), with_zeros.contiguous()

    x, held = x.bfloat16(), [repacked(*each) for each in weights]

    def work():
        return [torch._weight_int4pack_mm(x, packed, GROUP, scales) for packed, scales in held]

    bench.time_peer("PyTorch's int4 kernel", work, want, load)


def _int4(bench, rows, columns):
    b = WindowBuilder(np.float16, WeightFolder())
    load = Load(48, bytes=rows * (columns // 2 + columns // GROUP * 2))
    x, results, weights = b.input("x", 1, columns), [], []
    attributes = {"K": columns, "N": rows, "bits": 4, "block_size": GROUP}
    for _ in range(load.count):
        packed = b.octets(rows, columns // GROUP, GROUP // 2)
        scales = b.normal(rows, columns // GROUP, scale=0.2 / columns**0.5)
        results.append(b.op("MatMulNBits", x, packed, scales, domain="com.microsoft", **attributes))
        weights.append((bench.tensor(packed).flatten(1), bench.tensor(scales)))
    model, feeds = _finish(b, results, (1, rows))
    vector = bench.tensor(feeds["x"])
    want = [vector.float() @ dequantized(*each).T for each in weights]
    if not bench.rehearsal and columns % (16 * _INT4_TILES) == 0:
        with bench.attempt("packing for PyTorch"):
            _time_pytorch_int4(bench, vector, weights, want, load)
    bench.time_ours("fusewright", b.folder.save(model), feeds, want, load)


def matvec(bench):
    for rows, columns in [(48, 128)] if bench.rehearsal else MATVECS:
        bench.begin(f"matvec f16 {rows}x{columns}")
        with bench.attempt("set-up"):
            _dense(bench, 1, rows, columns, Load(24, bytes=2 * rows * columns), with_bias=False)
        bench.begin(f"matvec int4 {rows}x{columns}")
        with bench.attempt("set-up"):
            _int4(bench, rows, columns)


def gemm(bench):
    for m, n, k in [(40, 48, 64)] if bench.rehearsal else GEMMS:
        bench.begin(f"gemm f16 with bias {m}x{n}x{k}")
        with bench.attempt("set-up"):
            _dense(bench, m, n, k, Load(16, operations=2 * m * n * k), with_bias=True)


def _few_rows(bench, m, n, k):
    load, options = Load(8, bytes=2 * n * k), {"device": bench.device, "dtype": torch.bfloat16}
    torch.manual_seed(0)
    calls = [[torch.randn(rows, k, **options) for rows in (m, n)] for _ in range(load.count)]
    torch._dynamo.reset()
    compiled = torch.compile(lambda x, w: functional.linear(x, w), backend=backend, dynamic=False)

    def work(linear=functional.linear):
        return [linear(*each) for each in calls]

    bench.time_peer("cuBLAS", work, None, load)
    bench.time_peer("fusewright", functools.partial(work, compiled), work(), load, is_ours=True)


def few_rows(bench):
    for m, n, k in [(8, 48, 64)] if bench.rehearsal else FEW_ROWS:
        bench.begin(f"linear bf16 {m}x{n}x{k} under torch.compile")
        with bench.attempt("set-up"):
            _few_rows(bench, m, n, k)


def _attend(calls, causal, kind):
    with sdpa_kernel(kind):
        return [functional.scaled_dot_product_attention(*each, is_causal=causal) for each in calls]


def _attention(bench, shape, causal):
    batch, heads, length, width = shape
    load = Load(4, operations=4 * batch * heads * length * length * width // (2 if causal else 1))
    torch.manual_seed(0)
    calls = [
        [torch.randn(shape, device=bench.device, dtype=torch.bfloat16) for _ in "qkv"]
        for _ in range(load.count)
    ]
    backends = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    if not bench.rehearsal:
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    want = _attend(calls, causal, SDPBackend.FLASH_ATTENTION)
    for name, kind in backends.items():
        bench.time_peer(name, functools.partial(_attend, calls, causal, kind), want, load)
    b, results = ModelBuilder(DType.BF16.numpy, seed=0), []
    for place, tensors in enumerate(calls):
        names = [f"{letter}{place}" for letter in "qkv"]
        b.feeds.update(zip(names, map(to_numpy, tensors), strict=True))
        results.append(b.op("Attention", *names, is_causal=int(causal)))
    bench.time_ours("fusewright", *_finish(b, results, shape, opset=23), want, load)


def attention(bench):
    for shape, causal in [((1, 2, 40, 32), True)] if bench.rehearsal else ATTENTIONS:
        bench.begin(f"attention bf16 {'x'.join(map(str, shape))}{' causal' * causal}")
        with bench.attempt("set-up"):
            _attention(bench, shape, causal)
