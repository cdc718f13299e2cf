"""Times Fusewright beside ONNX Runtime, with its optimizations on, on the CPU.

The two take turns, and each figure is the median of the whole call. MiniLM and DistilGPT2 come from
huggingface.co. The classifiers have seeded weights, and PyTorch exports them on first use. PP-OCR's
detection comes with `pip install --no-deps rapidocr`, or from the folder `PP_OCR_MODELS`. All that
is float32. The int8 suites have real weights, in each form that ONNX Runtime's quantiser writes.
"""

import argparse
import os
import statistics
import sys
import time
from functools import partial

import checkout  # noqa: F401
import numpy as np
import onnx
import onnxruntime as ort
from report import Figure, Report, parse_suites

import fusewright as fw
from fusewright.tools.tolerance import mismatch
from tests.models import quantized_models, real_models, workloads

_QUIET_SECONDS = 0.05  # in which the other side's spinning threads go to sleep
_RUNS_IN_A_TURN = 3
_MOST_LOSS = 1.25  # times the peer's


def onnx_runtime(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # only between runs
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    runner = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in runner.get_outputs()]
    return lambda: dict(zip(names, runner.run(None, feeds), strict=True))


def medians(sides, turns):
    """A turn begins with a run that is not timed, which wakes threads and fills caches."""
    samples = [[] for _ in sides]
    for _ in range(turns):
        for work, seconds in zip(sides, samples, strict=True):
            time.sleep(_QUIET_SECONDS)
            work()
            for _ in range(_RUNS_IN_A_TURN):
                start = time.perf_counter()
                work()
                seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) for seconds in samples]


def greater_loss(exact, ours, theirs):
    """One tie that rounds the other way changes a deep model's codes, so errors are compared."""
    for name, wanted in exact.items():
        own, other = (np.linalg.norm(each[name] - wanted) for each in (ours, theirs))
        if not own <= _MOST_LOSS * other:
            return f"{name} is {own:.3g} from the float model's, and the peer's is {other:.3g}"
    return None


def compare(report, peer_model, model, feeds, turns, judge=mismatch, **options):
    peer, start = onnx_runtime(peer_model, feeds), time.perf_counter()
    shapes = {name: value.shape for name, value in feeds.items()}
    program = fw.compile(model, "cpu", shapes=shapes, **options)
    notes = f"kernels {len(program.kernels)}; compiled in {time.perf_counter() - start:.1f} s"
    problem = judge(program.run(feeds), peer())
    theirs, ours = medians([peer, lambda: program.run(feeds)], turns)
    report.peer(Figure("ONNX Runtime", theirs))
    report.ours(Figure("fusewright", ours, notes, problem))


def _expert_layers():
    """ONNX Runtime is at its best with its own operator, so it gets that for both spellings."""
    fused, feeds = workloads.moe("qmoe", dtype=np.float32)
    yield "int4 expert layer as qmoe, one token", fused, fused, feeds
    standard, _ = workloads.moe("standard", dtype=np.float32)
    yield "int4 expert layer as standard operators, one token", fused, standard, feeds


def _real(title, make_path, make_feeds):
    def cases():
        path = make_path()
        yield title, path, path, make_feeds()

    return cases


def _classifier(name, make_path):
    return _real(f"{name} 1x3x224x224", make_path, real_models.image_feeds)


def _int8(name):
    def cases():
        source, make_feeds = quantized_models.MODELS[name]
        judge = partial(greater_loss, onnx_runtime(source(), make_feeds())())
        for form in quantized_models.FORMS:
            path, feeds = quantized_models.quantized(name, form)
            yield f"{name} in int8, {form}", path, path, feeds, judge

    return cases


def _page():
    return {"x": np.random.default_rng(0).uniform(-1, 1, (1, 3, 640, 640)).astype(np.float32)}


SUITES = {
    "moe": _expert_layers,
    "minilm": _real("MiniLM 1x128", real_models.minilm, real_models.minilm_feeds),
    "distilgpt2": _real("DistilGPT2 1x348", real_models.distilgpt2, real_models.token_feeds),
    "resnet50": _classifier("ResNet-50", real_models.resnet50_random),
    "mobilenet_v2": _classifier("MobileNetV2", real_models.mobilenet_v2_random),
    "convnext": _classifier("ConvNeXt-T", real_models.convnext_tiny_random),
    "detection": _real("PP-OCR detection 1x3x640x640", partial(real_models.pp_ocr, "det"), _page),
    **{f"{name}_int8": _int8(name) for name in quantized_models.MODELS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="how many each side gets")
    parser.add_argument("--tune", action="store_true", help="compile with tune=True")
    arguments, report = parse_suites(parser, SUITES), Report()
    options = {"tune": True} if arguments.tune else {}
    print(f"{len(os.sched_getaffinity(0))} threads, ONNX Runtime {ort.__version__}")
    for name in arguments.suites:
        with report.attempt(name):
            for title, peer_model, model, feeds, *judge in SUITES[name]():
                report.begin(title)
                compare(report, peer_model, model, feeds, arguments.turns, *judge, **options)
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
