"""Times a new process to SmolLM2-135M's first token, beside transformers' pipeline.

It also times compiling DistilGPT2. The package is a copy with its bytecode, as pip leaves it.
"Without PyTorch" is a virtual environment that links to every other installed package.
"""

import argparse
import compileall
import os
import shutil
import site
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections import defaultdict
from pathlib import Path

import checkout

from tests.models import real_models

MODEL, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?"
GENERATE = ["-m", "fusewright", "generate", MODEL, "-p", PROMPT, "--max-tokens", "1"]
PIPELINE = f"""
from transformers import pipeline
generate = pipeline("text-generation", {MODEL!r}, device="cpu")
reply = generate([dict(role="user", content={PROMPT!r})], max_new_tokens=1, do_sample=False)
print(reply[0]["generated_text"][-1]["content"], flush=True)
"""
COMPILE = """
import sys, time
from fusewright import compile
import fusewright.frontend.onnx.model
start = time.perf_counter()
compile(sys.argv[1], "cpu")
print(time.perf_counter() - start, flush=True)
"""


def installed(source, folder):
    shutil.copytree(source / "src" / "fusewright", folder / "fusewright")
    compileall.compile_dir(folder, quiet=1)
    return folder


def without_pytorch(folder):
    """Gives its interpreter."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for each in (x for home in site.getsitepackages() for x in Path(home).glob("*")):
        if "torch" not in each.name.lower() and not (packages / each.name).exists():
            (packages / each.name).symlink_to(each)
    python = folder / "bin" / "python"
    assert subprocess.run([python, "-c", "import torch"], capture_output=True).returncode
    return python


def first_output(command, package, cache):
    """The seconds until a new process prints anything, and all that it prints."""
    environment = {**os.environ, "PYTHONPATH": str(package), "FUSEWRIGHT_CACHE": str(cache)}
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=log
        ) as child:
            printed = child.stdout.read(1)
            seconds = time.perf_counter() - start
            printed += child.stdout.read()
        if child.returncode:
            log.seek(0)
            sys.exit(log.read())
    return seconds, printed.decode().strip()


def time_generation(package, folder, repeats):
    bare, line = without_pytorch(folder / "venv"), [*GENERATE, "--target", "cpu"]
    commands = {  # in this order, so that the first of ours fills the cache
        "transformers' pipeline": [sys.executable, "-c", PIPELINE],
        "empty cache, without PyTorch": [bare, *line],
        "warm cache, without PyTorch": [bare, *line],
        "warm cache": [sys.executable, *line],
    }
    times, tokens = defaultdict(list), set()
    for turn in range(repeats):
        for name, command in commands.items():
            seconds, token = first_output(command, package, folder / f"cache{turn}")
            times[name].append(seconds)
            tokens.add(token)
    if len(tokens) > 1:
        sys.exit(f"WRONG: the first tokens differ: {sorted(tokens)}")
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(f"SmolLM2-135M, from a new process to its first token, {tokens.pop()!r}")
    for name, seconds in medians.items():
        share = seconds / medians["transformers' pipeline"]
        print(f"  {name:30}{seconds:6.2f} s {share:5.2f}x the pipeline")


def time_compiling(packages, folder, repeats):
    command, times = [sys.executable, "-c", COMPILE, real_models.distilgpt2()], defaultdict(list)
    for turn in range(repeats):
        for name, package in packages.items():
            for state in ("empty", "warm"):
                whole, printed = first_output(command, package, folder / f"{package.name}{turn}")
                times[f"{name}{state} cache"].append((float(printed), whole))
    print("DistilGPT2 at 1x348: `fw.compile`, and the whole of a new process")
    for name, samples in times.items():
        call, whole = map(statistics.median, zip(*samples, strict=True))
        print(f"  {name:30}{call:6.2f} s {whole:6.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("generate", "compile"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--beside", type=Path, help="another checkout, to compile with in turns")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        packages = {"": installed(checkout.ROOT, folder / "ours")}
        if options.beside:
            packages["the other, "] = installed(options.beside, folder / "other")
        if options.only != "compile":
            time_generation(packages[""], folder, options.repeats)
        if options.only != "generate":
            time_compiling(packages, folder, options.repeats)


if __name__ == "__main__":
    main()
