"""Compiles well-known architectures for every chip: `python -m tests.e2e.architecture_sweep`.

Where the target is present, the results are held against ONNX Runtime's. It exits with 1 if any
case fails, and with 2 if the deadline left some unreached.
"""

import argparse
import gc
import importlib
import itertools
import logging
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

STARTED = time.monotonic()
sys.path.insert(0, str(Path(__file__).parents[2] / "src"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np  # noqa: E402
import onnx  # noqa: E402
from onnx import numpy_helper  # noqa: E402

import fusewright as fw  # noqa: E402
from fusewright.target.amd.chips import ARCHITECTURES  # noqa: E402
from fusewright.target.cpu.chips import usable_cores  # noqa: E402
from fusewright.target.nvidia.chips import GENERATIONS  # noqa: E402
from fusewright.tools.tolerance import TOLERANCE, compare  # noqa: E402
from tests.models.real_models import cache_folder  # noqa: E402
from tests.support import oracle  # noqa: E402
from tests.support.forked import CRASHED, UNREACHED, run_all  # noqa: E402

# Each is a function in `architectures`, which is imported only when there is something to export.
MODELS = [
    *("densenet", "yolov8", "mobilenet", "inception", "shufflenet", "unet", "lstm"),
    *("resnet", "regnet", "efficientnet", "convnext", "vit", "swin", "segformer"),
    *("bert", "deberta", "gpt2", "llama", "qwen3", "t5", "whisper", "wav2vec2"),
]
TYPES, CHIPS, PRESENT = ["f32", "f16", "int8"], [*GENERATIONS, *ARCHITECTURES], ["cpu", "cuda"]
PASSED, REFUSED, WRONG = "passed", "refused", "wrong"


def export(name, folder):
    """Leaves the model in float32 and in int8, its feeds and its answers: all, or none."""
    if (folder / name).exists():
        return PASSED, ""
    from tests.models import architectures

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (made := Path(scratch, name)).mkdir()
        feeds = architectures.export(name, made / "f32.onnx")
        _quantize(made / "f32.onnx", made / "int8.onnx", feeds)
        answers = {t: oracle.expected(made / f"{t}.onnx", feeds)["y"] for t in ("f32", "int8")}
        nudged = oracle.expected(_with_scales_nudged(onnx.load(made / "int8.onnx")), feeds)["y"]
        np.savez(made / "feeds.npz", **feeds)
        np.savez(made / "answers.npz", **answers, nudged=nudged)
        made.rename(folder / name)
    return PASSED, ""


def _quantize(source, path, feeds):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self, left=[feeds]):  # noqa: B006 (a new list for each model)
            return left.pop() if left else None

    kinds = ["Conv", "ConvTranspose", "MatMul", "Gemm", "Relu", "Clip", "Concat", "MaxPool"]
    quantization.quantize_static(
        source, path, Reader(), per_channel=True, op_types_to_quantize=kinds
    )


def _with_scales_nudged(model):
    """Moves each scale by far more than float32's rounding does, and by far less than int8's."""
    scales = {node.input[1] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    rng = np.random.default_rng(0)
    for tensor in (each for each in model.graph.initializer if each.name in scales):
        value = numpy_helper.to_array(tensor) * np.float32(1 + rng.choice([-1e-5, 1e-5]))
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(value), tensor.name))
    return model


def _tolerance(kind, answers):
    """Rounding flips an int8 code, which flips more: the oracle shows how far that goes."""
    if kind != "int8":
        return TOLERANCE["float32" if kind == "f32" else "float16"]
    return max(2 * compare(answers["nudged"], answers["int8"], 1).error, TOLERANCE["float32"])


def judge(folder, name, kind, target, depth="code"):
    """One case's verdict, and its reason."""
    home, stored = folder / name, "int8" if kind == "int8" else "f32"
    precision = "f16" if kind == "f16" else None
    # A program for the simulator is planned and traced, and gets no machine code.
    simulate = depth == "plan" and target not in PRESENT
    program = fw.compile(home / f"{stored}.onnx", target, precision=precision, simulate=simulate)
    if depth == "ptxas" and target in GENERATIONS:
        from tests.support.ptxas import assemble

        for text in {kernel.assembly for kernel in program.kernels}:
            assemble(text, target)
    if target not in PRESENT:
        return PASSED, ""
    with np.load(home / "feeds.npz") as feeds, np.load(home / "answers.npz") as answers:
        got = program.run({each: feeds[each] for each in feeds})["y"]
        found = compare(got, answers[stored], _tolerance(kind, answers))
    if found.problem:
        return WRONG, f"{found.problem}; the tolerance is {found.tolerance:.1e}"
    return PASSED, f"error {found.error:.1e} of {found.tolerance:.1e}"


def _caught(task, *arguments):
    try:
        return task(*arguments)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        said = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
        return REFUSED if isinstance(error, fw.FusewrightError) else CRASHED, said


def cases(models=MODELS, kinds=TYPES, targets=("cpu", *CHIPS), seed=0):
    """In rounds that each have every model and type, so a run that is cut short is a fair one."""
    rng, pairs = random.Random(seed), list(itertools.product(models, kinds))
    rng.shuffle(pairs)
    present = [each for each in targets if each in PRESENT]
    absent = [each for each in targets if each not in PRESENT]
    rng.shuffle(absent)
    return [(*pair, target) for target in present for pair in pairs] + [
        (*pair, absent[(turn + place) % len(absent)])
        for turn in range(len(absent))
        for place, pair in enumerate(pairs)
    ]


def report(results, verbose):
    for case, (verdict, why, seconds) in sorted(results.items()):
        if verbose or verdict not in (PASSED, UNREACHED):
            print(f"{verdict} {' '.join(case)} ({seconds:.1f} s): {' '.join(why.split())[:400]}")
    counts = Counter(verdict for verdict, _, _ in results.values())
    tally = ", ".join(f"{counts[n]} {n}" for n in (PASSED, REFUSED, WRONG, CRASHED, UNREACHED))
    print(f"{len(results)} cases in {time.monotonic() - STARTED:.0f} s: {tally}", flush=True)
    return 1 if counts.keys() - {PASSED, UNREACHED} else 2 if counts[UNREACHED] else 0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("--models", nargs="+", choices=MODELS, default=MODELS)
    option("--types", nargs="+", choices=TYPES, default=TYPES)
    option("--targets", nargs="+", choices=[*PRESENT, *CHIPS], default=["cpu", *CHIPS])
    option("--cuda", action="store_true", help="run on this machine's GPU as well")
    option("--depth", choices=("plan", "code", "ptxas"), default="code", help="for absent chips")
    option("--folder", type=Path, default=cache_folder() / "sweep", help="keeps the exports")
    option("--jobs", type=int, default=usable_cores(), help="processes; one a core by default")
    option("--sample", type=int, metavar="N", help="this many cases, chosen by --seed")
    option("--seed", type=int, default=0)
    option("--deadline", type=float, default=float("inf"), help="seconds for the whole command")
    option("--patience", type=float, default=300, help="seconds for one case")
    option("--verbose", action="store_true", help="print every case")
    given = parser.parse_args(arguments)
    limits = given.jobs, STARTED + given.deadline, given.patience
    targets = dict.fromkeys([*given.targets, *["cuda"] * given.cuda])
    chosen = cases(given.models, given.types, targets, given.seed)
    if given.sample:
        chosen = random.Random(given.seed).sample(chosen, min(given.sample, len(chosen)))

    missing = sorted({name for name, _, _ in chosen if not (given.folder / name).exists()})
    logging.disable(logging.WARNING)  # the exporter's and the quantiser's advice
    for module in (
        "fusewright.frontend.onnx.model",
        *["tests.models.architectures"] * bool(missing),
    ):
        importlib.import_module(module)  # once, and not in every process
    gc.freeze()
    gc.set_threshold(50_000)  # compiling makes many objects, and few cycles
    exports = run_all([partial(_caught, export, name, given.folder) for name in missing], *limits)
    results = {
        (name, "export"): each
        for name, each in zip(missing, exports, strict=True)
        if each[0] != PASSED
    }
    chosen = [case for case in chosen if (case[0], "export") not in results]
    tasks = [partial(_caught, judge, given.folder, *case, given.depth) for case in chosen]
    results |= zip(chosen, run_all(tasks, *limits), strict=True)
    return report(results, given.verbose)


if __name__ == "__main__":
    sys.exit(main())
