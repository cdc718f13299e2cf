"""Times text generation by the wall clock.

smollm2 decodes SmolLM2-135M in int4 on the CPU, beside ONNX Runtime; it needs onnxruntime,
and onnxruntime-genai unless --exported is given. smollm2-batch times it on many replies and on long
prompts. The others have random weights, and need a GPU with 24 GB and as much of the host's memory.
"""

import argparse
import sys
from pathlib import Path

import checkout  # noqa: F401
import generate_large
import generate_small
from report import Report, parse_suites

SUITES = generate_small.SUITES | generate_large.SUITES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=generate_small.SMOLLM2, help="a folder with smollm2")
    parser.add_argument("--exported", type=Path, help="smollm2 as the model builder wrote it")
    big = parser.add_argument_group("the models with random weights")
    for flag, meaning in {
        "--profile": "time each kernel of the first layers and the last",
        "--threads": "stream each reply from a thread of its own, in place of `generate`",
        "--rehearse": "run small sizes, on the CPU by default, to test this script",
    }.items():
        big.add_argument(flag, action="store_true", help=meaning)
    big.add_argument("--only", action="append", choices=generate_large.PARTS, help="repeatable")
    big.add_argument(
        "--sequences", type=lambda text: [*map(int, text.split(","))], help="such as 1,8,32,64"
    )
    big.add_argument("--target", help="in place of cuda")
    big.add_argument("--layers", type=int, help="in place of the model's")
    big.add_argument("--tokens", type=int, help="to decode, in place of 1,024")
    big.add_argument("--context", type=int, help="in place of the model's")
    big.add_argument("--folder", type=Path, help="keeps the checkpoints there for later runs")
    arguments, report = parse_suites(parser, SUITES), Report()
    arguments.target = arguments.target or ("cpu" if arguments.rehearse else "cuda")
    if "transformers" not in sys.modules and "smollm2" not in arguments.suites:
        sys.modules.setdefault("torch", None)  # as in `fusewright generate`
    for name in arguments.suites:
        with report.attempt(name):
            SUITES[name](report, arguments)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
