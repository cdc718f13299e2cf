"""Runs one small program of each kind once, and checks it against the reference.

compute-sanitizer --tool memcheck python benchmarks/sanitize.py
compute-sanitizer --tool racecheck python benchmarks/sanitize.py
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import checkout
import generate_checkpoints as checkpoints
import numpy as np
from report import Report, parse_suites

import fusewright as fw
from fusewright.core.dtypes import DType
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph.reference import evaluate
from fusewright.tools.tolerance import mismatch
from tests.models import workloads
from tests.models.building import ModelBuilder

sys.path.append(str(checkout.ROOT / "examples"))
from persistent_gemm import persistent_gemm


def _split_sum():
    b = ModelBuilder(np.float32, seed=0)
    return b.finish(b.op("ReduceSum", b.input("x", 3, 400_003), [1]), 3, 1)


def _norm_and_softmax():
    b = ModelBuilder(np.float16, seed=0)
    normed = b.op("LayerNormalization", b.input("x", 37, 3001), b.normal(3001))
    return b.finish(b.op("Softmax", normed), 37, 3001)


def _gathers():
    b = ModelBuilder(np.float16, seed=0)
    b.feeds |= {"rows": np.array([499, 0, -1, 7, 7]), "columns": b.rng.integers(-77, 77, (5, 19))}
    rows = b.op("Gather", b.normal(500, 77), "rows")
    return b.finish(b.op("GatherElements", rows, "columns", axis=1), 5, 19)


def _gemm(m, n, k, dtype=np.float16):
    b = ModelBuilder(dtype, seed=0)
    weights = b.normal(k, n, scale=k**-0.5)
    return b.finish(b.op("Gemm", b.input("x", m, k), weights, b.normal(n)), m, n)


def _int4_rows(tokens, rows, columns):
    b = ModelBuilder(np.float16, seed=0)
    product = workloads.int4_matmul(b, b.input("x", tokens, columns), rows, columns)
    return b.finish(product, tokens, rows)


def _convolution():
    b = ModelBuilder(np.float16, seed=0)
    x, weights = b.input("x", 1, 24, 15, 17), b.normal(40, 24, 3, 3, scale=0.1)
    return b.finish(b.op("Conv", x, weights, pads=[1] * 4, strides=[2, 1]), 1, 40, 8, 17)


def _attention(heads, shared_heads, length, width, causal):
    b = ModelBuilder(np.float16, seed=0)
    q = b.input("q", 1, heads, length, width)
    k, v = (b.input(name, 1, shared_heads, length, width) for name in "kv")
    y = b.op("Attention", q, k, v, is_causal=int(causal))
    return b.finish_several({"y": y}, (1, heads, length, width), opset=23)


def _compiled(make, target, simulate):
    model, feeds = make()
    program = fw.compile(model, target, simulate=simulate)
    return program.run(feeds), evaluate(OnnxModel(model).graph({}), feeds)


def _persistent_gemm(k, target, simulate):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((520, k), (k, 264)))
    persistent_gemm(a, b, c := np.empty((520, 264), np.float16), target, simulate, blocks=3)
    return {"c": c}, {"c": (a.astype(np.float32) @ b).astype(np.float16)}


def _paged_batch(target, simulate):
    """A prompt step, and a decode step that splits the longest sequence, beside the CPU's."""
    from tests.llm.stepping import decoded, engine_of

    rng, results = np.random.default_rng(0), []
    prompts = [rng.integers(1000, size=length).tolist() for length in (3, 70, 450)]
    with tempfile.TemporaryDirectory() as name:
        checkpoints.write(checkpoints.small(checkpoints.GPT_OSS), folder := Path(name))
        for where in ((target, simulate), ("cpu",)):
            engine = engine_of(folder, *where, tokens=8192, sequences=4, prompts=(4,))
            logits = np.stack([each for _, each in decoded(engine, prompts, 1)])
            results.append({"logits": logits.astype(DType.BF16.numpy)})
    return results


PROGRAMS = {
    "experts": partial(workloads.moe, experts=5, layers=2),
    "grouped_experts": partial(workloads.moe, tokens=6, experts=8, hidden=1024, inner=1088),
    "grouped_experts_many": partial(workloads.moe, tokens=150, experts=8, hidden=1024, inner=1088),
    "streamed_int4": partial(_int4_rows, 21, 1000, 2880),
    "streamed_dense": partial(_gemm, 9, 1096, 2048),
    "fed_experts": workloads.fed_expert_sum,
    "matvec_long": partial(workloads.matvec, 1000, 14336),
    "matvec_long_int4": partial(workloads.matvec, 1000, 14336, bits=4),
    "matvec_tails": partial(workloads.matvec, 77, 1003),
    "matvec_tails_int4": partial(workloads.interleaved_input, 77, 2880),
    "split_sum": _split_sum,
    "norm_and_softmax": _norm_and_softmax,
    "gathers": _gathers,
    "gemm_gelu": workloads.gemm_reshape_gelu,
    "gemm_residual": workloads.gemm_reshape_residual,
    "gemm_deep": partial(_gemm, 64, 128, 4096),
    "gemm_ragged": partial(_gemm, 131, 75, 203),
    "gemm_float32": partial(_gemm, 70, 90, 100, np.float32),
    "convolution": _convolution,
    "attention_causal": partial(_attention, 2, 2, 348, 64, causal=True),
    "attention_grouped": partial(_attention, 4, 2, 520, 128, causal=False),
}
CASES = {name: partial(_compiled, make) for name, make in PROGRAMS.items()} | {
    "paged_batch": _paged_batch,
    "producers_tma": partial(_persistent_gemm, 328),
    "producers_cp_async": partial(_persistent_gemm, 324),  # TMA cannot take these rows of A
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--simulate", action="store_true")
    arguments, report = parse_suites(parser, CASES), Report()
    for name in arguments.suites:
        with report.attempt(name):
            if problem := mismatch(*CASES[name](arguments.target, arguments.simulate)):
                raise AssertionError(problem)
            print(f"  {name} matches the reference", flush=True)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
