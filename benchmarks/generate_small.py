"""SmolLM2-135M on the CPU: one reply beside ONNX Runtime, replies together, and prompts."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from report import Figure

import fusewright as fw
from fusewright.llm.locations import find_model
from fusewright.llm.text import Text
from fusewright.runtime.targets import find_target

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PROMPT = "Explain why the sky is blue, and why sunsets are red."
_TOKENS, _ROUNDS, _CAPACITY, _REPLIES = 64, 5, 512, 16
_LENGTHS = 16, 32, 64, 128, 256, 512, 768, 1024, 1025, 1040, 1280, 1536, 2048, 2049


def _export(source, folder):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", source, "-o", folder / "int4", "-c", folder / "cache"]
    subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)
    return folder / "int4"


def _ours(folder, weights):
    """Like its peer, it gives the tokens and the seconds for each after the first."""
    generator = fw.Generator(folder, "cpu", weights=weights, context=_CAPACITY)

    def run():
        (reply,) = generator.generate([_PROMPT], max_tokens=_TOKENS)
        return reply.tokens, 1 / reply.statistics.tokens_per_second

    return run


def _onnx_runtime(folder):
    from tests.support.exported_oracle import Oracle

    oracle, text = Oracle(folder, threads=find_target("cpu").chip.processors), Text(folder)

    def run():
        tokens = [int(np.argmax(oracle.begin(text.encode(_PROMPT), _CAPACITY)))]
        start = time.perf_counter()
        while len(tokens) < _TOKENS and tokens[-1] not in text.stop_tokens:
            tokens.append(int(np.argmax(oracle.step(tokens[-1:]))))
        return tokens, (time.perf_counter() - start) / (len(tokens) - 1)

    return run


def beside_onnx_runtime(report, arguments):
    report.begin(f"SmolLM2-135M in int4 on the CPU, for each of {_TOKENS} greedy tokens")
    source, scratch = (
        find_model(arguments.model),
        tempfile.TemporaryDirectory(prefix="fusewright-"),
    )
    exported = arguments.exported or _export(source, Path(scratch.name))
    peer, same = "ONNX Runtime", "fusewright, the same file"
    runners = {
        peer: _onnx_runtime(exported),
        same: _ours(exported, None),
        "fusewright, --weights int4": _ours(source, "int4"),
    }
    # They take turns, so that a busy machine slows all alike.
    rounds = [{name: run() for name, run in runners.items()} for _ in range(_ROUNDS)]
    for name in runners:
        seconds = statistics.median(each[name][1] for each in rounds)
        differs = name == same and rounds[0][same][0] != rounds[0][peer][0]
        problem = "its tokens are not ONNX Runtime's" if differs else None
        figure = Figure(name, seconds, f"{1 / seconds:.1f} tokens/s", problem)
        (report.peer if name == peer else report.ours)(figure)


def batching(report, arguments):
    report.begin(
        f"SmolLM2-135M on the CPU, for {_REPLIES} greedy replies of up to {_TOKENS} tokens"
    )
    prompts = [f"Story {n}. Once upon a time there was" for n in range(_REPLIES)]
    generator, options = fw.Generator(arguments.model, "cpu", warm=True), {"chat": False}
    ways, times, texts = {"in turns": 1, "together": _REPLIES}, {}, {}
    for _ in range(3):
        for name, count in ways.items():
            start, groups = time.perf_counter(), range(0, _REPLIES, count)
            texts[name] = [
                reply.text
                for at in groups
                for reply in generator.generate(
                    prompts[at : at + count], max_tokens=_TOKENS, **options
                )
            ]
            times.setdefault(name, []).append(time.perf_counter() - start)
    problem = None if texts["together"] == texts["in turns"] else "the replies differ"
    report.peer(Figure("in turns", statistics.median(times["in turns"])))
    report.ours(Figure("together", statistics.median(times["together"]), problem=problem))

    report.begin("SmolLM2-135M on the CPU, from a prompt to its first token")
    words = iter(np.random.default_rng(0).choice([" a", " the", " of", " and"], 1 << 16).tolist())
    rounds = [
        [
            generator.generate(
                ["".join(next(words) for _ in range(length))], max_tokens=1, **options
            )
            for length in _LENGTHS
        ]
        for _ in range(3)
    ]
    for replies in zip(*rounds, strict=True):
        seconds = statistics.median(each.statistics.first_token_seconds for (each,) in replies)
        length = replies[0][0].statistics.prompt_tokens
        report.ours(Figure(f"{length:,} tokens", seconds, f"{seconds / length * 1e6:,.0f} us each"))


SUITES = {"smollm2": beside_onnx_runtime, "smollm2-batch": batching}
