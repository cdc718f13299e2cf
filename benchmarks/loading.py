"""Times how soon a model is ready from a saved file, each time in a new process with no cache."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkout

import fusewright as fw
from fusewright.frontend.onnx.model import OnnxModel
from tests.models import real_models

STEPS = """
import json, sys, time
marks = [(time.perf_counter(), time.process_time())]
def mark(): marks.append((time.perf_counter(), time.process_time()))
from fusewright import load
mark()
program = load(sys.argv[1])
mark()
from tests.models import real_models
feeds = getattr(real_models, sys.argv[2])()
program.run(feeds)
mark()
program.run(feeds)
mark()
print(json.dumps([(b[0] - a[0], b[1] - a[1]) for a, b in zip(marks, marks[1:])]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    models = [name for name in real_models.MAKERS if name.startswith(("distilgpt2", "resnet50"))]
    parser.add_argument("model", nargs="?", default="distilgpt2", choices=models)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    source = real_models.MAKERS[arguments.model]()
    feeds = "image_feeds" if arguments.model.startswith("resnet") else "token_feeds"
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "model.fw"), time.perf_counter()
        os.environ["FUSEWRIGHT_CACHE"] = str(Path(folder, "cache"))
        program = fw.compile(source, arguments.target, precision=arguments.precision)
        print(f"{'compile':12}{time.perf_counter() - start:6.2f} s")
        program.save(path)
        size, weights = path.stat().st_size, OnnxModel(source).weight_bytes
        print(f"the file has {size:,} bytes: {size / weights:.4f}x its weights")
        environment = {
            **os.environ,
            "FUSEWRIGHT_CACHE": str(Path(folder, "empty")),
            "PYTHONPATH": os.pathsep.join(str(checkout.ROOT / each) for each in ("src", ".")),
        }
        command = [sys.executable, "-W", "error::UserWarning", "-c", STEPS, path, feeds]
        runs = [
            json.loads(subprocess.check_output(command, env=environment))
            for _ in range(arguments.repeats)
        ]
    for name, *samples in zip(("import", "load", "first run", "second run"), *runs, strict=True):
        seconds, busy = sorted(samples)[len(samples) // 2]
        print(f"{name:12}{seconds:6.2f} s, {busy:.2f} s of CPU time")


if __name__ == "__main__":
    main()
