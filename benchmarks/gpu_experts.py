"""Chained gpt-oss-20b int4 expert layers, beside a hand-written CUDA layer."""

import ctypes
import functools
import subprocess
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
from gpu_bench import Load
from weights import WeightFolder, WindowBuilder

from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph.reference import evaluate
from fusewright.tools.tolerance import mismatch
from tests.models.workloads import GROUP, expert_layer

SPELLINGS = ("qmoe", "standard")
_LAYERS = 24
_TIE = 2**-9  # logits this close may swap when rounded, and either expert is right


@dataclass(frozen=True)
class Sizes:
    experts: int
    top: int
    width: int

    @property
    def bytes(self):
        """What one token reads."""
        row = self.width // 2 + self.width // GROUP * 2 + 2
        return self.top * 3 * self.width * row + self.experts * self.width * 2


def build(folder, spelling, sizes, layers, tokens=1):
    """`workloads.moe` with every layer's result as an output: its path, feeds and weights."""
    b = WindowBuilder(np.float16, folder)
    x, results = b.input("x", tokens, sizes.width), {}
    for layer in range(layers):
        x = results[f"y{layer}"] = expert_layer(b, x, spelling, *astuple(sizes), sizes.width)
    each = len(b.drawn) // layers
    weights = [b.drawn[start : start + each] for start in range(0, len(b.drawn), each)]
    model, feeds = b.finish_several(results, (tokens, sizes.width))
    return folder.save(model), feeds, weights


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def dequantized(packed, scales):
    groups = nibbles(packed).unflatten(-1, (-1, GROUP)).float() - 8
    return (groups * scales.float()[..., None]).flatten(-2)


class TorchLayer:
    """Stands in for the CUDA layer in a rehearsal."""

    def __init__(self, top, *weights):
        self.top, self.weights = top, weights

    def __call__(self, x):
        router, router_bias, w1, s1, b1, w2, s2, b2 = self.weights
        self.logits = x.float() @ router.float() + router_bias
        scores, chosen = self.logits.topk(self.top)
        both = dequantized(w1[chosen], s1[chosen]) @ x.float() + b1[chosen]
        gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        activation = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        out = (dequantized(w2[chosen], s2[chosen]) @ activation[..., None])[..., 0] + b2[chosen]
        return (x + scores.softmax(-1) @ out).half()


@functools.cache
def start_building():
    """Starts nvcc. Gives what waits for it, and loads the library."""
    folder = tempfile.TemporaryDirectory(prefix="fusewright-")
    source, name = Path(__file__).with_name("moe_decode.cu"), "moe_decode.so"
    flags = ["-O3", "-arch=sm_90", "-shared", "-Xcompiler", "-fPIC"]
    compiler = subprocess.Popen(["nvcc", *flags, "-o", name, source], cwd=folder.name)

    @functools.cache
    def library():
        if compiler.wait():
            raise RuntimeError(f"nvcc could not build {source}")
        return ctypes.CDLL(str(Path(folder.name, name)))

    return library


def _in_fragment_order(packed, scales):
    """Reorders weights so that each lane's 16-byte load is four tensor-core A fragments."""
    chunks = packed.shape[-1] // 32
    # tile, row half, row, chunk, group, lane in row, word, column pair, column
    q = nibbles(packed).reshape(-1, 2, 8, chunks, 2, 4, 2, 2, 2).permute(0, 3, 2, 5, 4, 6, 8, 7, 1)
    s = scales.reshape(-1, 2, 8, chunks, 2).permute(0, 3, 2, 4, 1)
    return (q[..., 0] | q[..., 1] << 4).contiguous(), s.contiguous()


class CudaLayer:
    def __init__(self, top, router, router_bias, w1, s1, b1, w2, s2, b2):
        width, experts = router.shape
        self.logits = router.new_zeros(experts, dtype=torch.float32)
        self.held = [router.T.contiguous(), router_bias]
        self.held += [*_in_fragment_order(w1, s1), b1, *_in_fragment_order(w2, s2), b2]
        self.held += [self.logits, router.new_zeros(top, width), router.new_zeros(width)]

    def __call__(self, x):
        table = (ctypes.c_void_p * 12)(*(each.data_ptr() for each in [x, *self.held]))
        stream, overlap = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), 1
        if error := start_building()().layer(table, stream, overlap):
            raise RuntimeError(f"a launch gave CUDA error {error}")
        return self.held[-1]


def _through(layers, x):
    return [x := layer(x) for layer in layers]


def _layer_by_layer(layers, x, top, got):
    """What each of the peer's layers makes of our input to it, as a chain amplifies rounding."""
    want, ties = [], 0
    for layer, given, ours in zip(layers, [x, *got[:-1]], got, strict=True):
        theirs = layer(given.flatten()).clone()
        best = layer.logits.topk(top + 1).values
        is_tie = bool(best[-2] - best[-1] <= _TIE * best[-2].abs())
        ties += is_tie
        want.append(ours if is_tie else theirs)
    if ties > len(layers) // 4:
        raise AssertionError(f"{ties} routers are near a tie, which leaves too little to check")
    return want


def _check_one_layer(bench, folder, sizes):
    want = None
    for spelling in SPELLINGS:
        with bench.attempt(f"one layer as {spelling}"):
            path, feeds, _ = build(folder, spelling, sizes, 1)
            want = want or evaluate(OnnxModel(path).graph({}), feeds)
            if problem := mismatch(bench.compile(path).run(feeds), want):
                raise AssertionError(problem)
            print(f"  one layer as {spelling} matches the float64 reference", flush=True)


def moe(bench):
    sizes = Sizes(8, 2, 128) if bench.rehearsal else Sizes(32, 4, 2880)
    bench.begin(f"int4 expert layer, one token, {sizes.bytes / 1e6:.1f} MB, each of {_LAYERS}")
    folder, load = WeightFolder(), Load(_LAYERS, bytes=sizes.bytes)
    name, kind = ("PyTorch", TorchLayer) if bench.rehearsal else ("hand-written CUDA", CudaLayer)
    _, feeds, weights = build(folder, SPELLINGS[0], sizes, _LAYERS)
    layers = [kind(sizes.top, *map(bench.tensor, each)) for each in weights]
    x = bench.tensor(feeds["x"][0])
    bench.time_peer(name, lambda: _through(layers, x), None, load)
    want = functools.partial(_layer_by_layer, layers, x, sizes.top)
    for spelling in SPELLINGS:
        path, _, _ = build(folder, spelling, sizes, _LAYERS)
        bench.time_ours(f"fusewright, {spelling}", path, feeds, want, load)
    _check_one_layer(bench, folder, sizes)
