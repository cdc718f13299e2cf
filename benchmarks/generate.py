"""Times text generation by the wall clock.

smollm2 decodes SmolLM2-135M in int4 on the CPU, beside ONNX Runtime; it needs onnxruntime,
and onnxruntime-genai unless --exported is given. gpt-oss-20b needs only a GPU with 16 GB.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
from generate_gpt_oss import PARTS, gpt_oss_20b
from report import Figure, Report, parse_suites

from fusewright.llm.folders import find_folder, open_decoder
from fusewright.llm.loop import DecodeLoop
from fusewright.llm.sampling import Sampling
from fusewright.llm.text import Text
from fusewright.runtime.targets import find_target

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Explain why the sky is blue, and why sunsets are red."
_TOKENS, _ROUNDS, _CAPACITY = 64, 5, 512


def _export(source, folder):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    places = ["-i", source, "-o", folder / "int4", "-c", folder / "cache"]
    subprocess.run([*builder, *places, "--extra_options", "hf_token=false"], check=True)
    return folder / "int4"


def _timed(tokens):
    """The tokens, and the seconds for each after the first."""
    written, times = zip(*((token, time.perf_counter()) for token in tokens), strict=True)
    return written, (times[-1] - times[0]) / (len(times) - 1)


def _ours(folder, weights, prompt):
    target = find_target("cpu")
    loop = DecodeLoop(open_decoder(folder, target.chip, weights), target, target.open(), _CAPACITY)
    return lambda: loop.tokens(prompt, _TOKENS, Sampling())


def _onnx_runtime(folder, prompt):
    from tests.support.exported_oracle import Oracle

    oracle = Oracle(folder, threads=find_target("cpu").chip.processors)

    def tokens():
        logits = oracle.begin(prompt, _CAPACITY)
        for _ in range(_TOKENS):
            yield (token := int(np.argmax(logits)))
            logits = oracle.step([token])

    return tokens


def smollm2(report, arguments):
    report.begin(f"SmolLM2-135M in int4 on the CPU, for each of {_TOKENS} greedy tokens")
    source, scratch = find_folder(_SMOLLM2), tempfile.TemporaryDirectory(prefix="fusewright-")
    exported = arguments.exported or _export(source, Path(scratch.name))
    prompt = Text(source).encode(_PROMPT)
    peer, same = "ONNX Runtime", "fusewright, the same file"
    runners = {
        peer: _onnx_runtime(exported, prompt),
        same: _ours(exported, None, prompt),
        "fusewright, --weights int4": _ours(source, "int4", prompt),
    }
    # They take turns, so that a busy machine slows all alike.
    rounds = [{name: _timed(run()) for name, run in runners.items()} for _ in range(_ROUNDS)]
    for name in runners:
        seconds = statistics.median(each[name][1] for each in rounds)
        differs = name == same and rounds[0][same][0] != rounds[0][peer][0]
        problem = "its tokens are not ONNX Runtime's" if differs else None
        figure = Figure(name, seconds, f"{1 / seconds:.1f} tokens/s", problem)
        (report.peer if name == peer else report.ours)(figure)


SUITES = {"smollm2": smollm2, "gpt-oss-20b": gpt_oss_20b}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exported", type=Path, help="smollm2 as the model builder wrote it")
    big = parser.add_argument_group("gpt-oss-20b")
    for flag, meaning in {
        "--profile": "time each kernel of a layer",
        "--sample": "sample with temperature, top-k and top-p",
        "--rehearse": "run small sizes in the simulator, or on --target, to test this script",
    }.items():
        big.add_argument(flag, action="store_true", help=meaning)
    big.add_argument("--target", help="in place of cuda")
    big.add_argument("--layers", type=int, help="in place of 24")
    big.add_argument("--context", type=int, help="the cache's length, in place of 2048")
    big.add_argument("--skip", action="append", default=[], choices=PARTS, help="leave a part out")
    arguments, report = parse_suites(parser, SUITES), Report()
    for name in arguments.suites:
        with report.attempt(name):
            SUITES[name](report, arguments)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
