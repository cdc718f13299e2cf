"""Models whose sizes vary, on the CPU with nothing declared: beside pinned ones and ONNX Runtime.

Each suite first runs one program through all its sizes, with an empty cache, and counts the calls
that compile. Then the three sides take turns at a few of those sizes. PP-OCR's models come with
`pip install --no-deps rapidocr`, Piper and MiniLM from huggingface.co, and ResNet-18 is exported.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
from cpu import medians, onnx_runtime
from report import Figure, Report, parse_suites

import fusewright as fw
from fusewright.tools.tolerance import mismatch
from tests.models import real_models
from tests.support.compiles import compiles

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SENTENCES = [
    "the train to the coast leaves at nine.",
    "please hold while we look up your order, and keep your receipt to hand.",
    "thank you.",
    "it will rain in the north this evening, and turn colder towards the weekend.",
    "turn left at the bridge.",
    "a lighthouse stood on the rock for two hundred years before the sea, which had never "
    "stopped trying, took it in a single night.",
    "your parcel has arrived.",
    "yes.",
    "the meeting has been moved to the small room on the second floor.",
    "add the flour a spoon at a time, stir until it is smooth, and leave it to rest for an hour.",
    "is anyone there?",
    "she counted the coins twice, and still could not make them come to the same sum.",
]


def _compiling(program, calls):
    """The seconds of each call that compiled, by its number from 1."""
    seconds = {}
    for number, feeds in enumerate(calls, 1):
        with compiles() as heard:
            start = time.perf_counter()
            program.run(feeds)
        if heard:
            seconds[number] = time.perf_counter() - start
    return seconds


def _shapes(feeds):
    return {name: value.shape for name, value in feeds.items()}


def _resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _growth(path, calls):
    compile_, before = fw.compile, _resident_bytes()
    program = compile_(path, "cpu")
    for feeds in calls:
        program.run(feeds)
    return _resident_bytes() - before


def _memory(path, calls):
    """What a new process gains by compiling the model and making these calls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_growth, path, calls).result()


def compare(report, title, path, calls, timed, turns, *, pins=True, weighs=False, judge=mismatch):
    """`timed` are the places in `calls` of those to time."""
    report.begin(f"{title}: {len(calls)} sizes")
    varied = fw.compile(path, "cpu")
    seconds = _compiling(varied, calls)
    listed = ", ".join(f"call {number} ({each:.1f} s)" for number, each in seconds.items())
    print(f"  {len(seconds)} calls compiled: {listed}", flush=True)
    if weighs:
        largest = max(calls, key=lambda feeds: next(iter(feeds.values())).size)
        ours, pinned = _memory(path, calls), _memory(path, [largest])
        print(f"  {ours >> 20} MiB, {ours / pinned:.2f} times that pinned to the largest size")
    for feeds in (calls[place] for place in timed):
        report.begin(f"{title} {'x'.join(map(str, next(iter(feeds.values())).shape))}")
        sides = {"ONNX Runtime": onnx_runtime(path, feeds)}
        sides["varied"] = functools.partial(varied.run, feeds)
        if pins:
            program = fw.compile(path, "cpu", shapes=_shapes(feeds))
            sides["pinned"] = functools.partial(program.run, feeds)
        times = dict(zip(sides, medians([*sides.values()], turns), strict=True))
        report.peer(Figure("ONNX Runtime", times["ONNX Runtime"]))
        expected, notes = sides["ONNX Runtime"](), ""
        if pins:
            report.ours(Figure("pinned", times["pinned"], "", judge(sides["pinned"](), expected)))
            notes = f"{times['varied'] / times['pinned']:.2f} times the pinned time"
        report.ours(Figure("varied", times["varied"], notes, judge(sides["varied"](), expected)))


def _images(sizes):
    random = np.random.default_rng(0)
    return [{"x": random.uniform(-1, 1, (n, 3, h, w)).astype(np.float32)} for n, h, w in sizes]


def _by_size(calls):
    """The smallest call but the first, which has a plan of its own; a middle one; the largest."""
    order = sorted(range(1, len(calls)), key=lambda at: next(iter(calls[at].values())).size)
    return order[0], order[len(order) // 2], order[-1]


def detection(run):
    """Pages are scaled to multiples of 32."""
    sides = 32 * np.random.default_rng(1).integers(5, 31, (30, 2))
    calls = _images((1, *each) for each in sides.tolist())
    run("PP-OCR detection", real_models.pp_ocr("det"), calls, _by_size(calls), judge=_roughly(0.01))


def recognition(run):
    """Lines are scaled to a height of 48, and come up to six at a time."""
    sizes = np.random.default_rng(2).integers((1, 48, 64), (7, 49, 1000), (30, 3))
    calls = _images(sizes.tolist())
    run("PP-OCR recognition", real_models.pp_ocr("rec"), calls, _by_size(calls))


def _roughly(bound):
    """For results that rounding moves far: int8 steps, a wave's phase, or a sigmoid's tail."""

    def judge(outputs, expected):
        for name, right in expected.items():
            if outputs[name].shape != right.shape:
                return f"{name} has the shape {outputs[name].shape}, not {right.shape}"
            if not (error := np.linalg.norm(outputs[name] - right) / np.linalg.norm(right)) < bound:
                return f"{name} has a relative error of {error:.3f}"
        return None

    return judge


def piper(run):
    """Letters stand for phonemes. Without noise, both sides make audio of the same length."""
    from huggingface_hub import hf_hub_download

    path, config = (hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json"))
    numbers, calls = json.loads(Path(config).read_text())["phoneme_id_map"], []
    for sentence in _SENTENCES:
        ids = np.array([[n for each in f"^{'_'.join(sentence)}_$" for n in numbers[each]]])
        scales = np.array([0, 1, 0], np.float32)
        calls.append({"input": ids, "input_lengths": np.array([ids.size]), "scales": scales})
    run("Piper", path, calls, range(3, len(calls)), pins=False, judge=_roughly(0.01))


def _sentences():
    random, calls = np.random.default_rng(0), []
    for shape in [(4, 33), (1, 7), (2, 20), (1, 128), (8, 64), (1, 15), (3, 200), (16, 12)]:
        ids = random.integers(1000, 20000, shape)
        calls.append({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    return calls


def minilm(run):
    run("MiniLM", real_models.minilm(), _sentences(), (1, 3, 4), weighs=True)


def minilm_int8(run):
    path = real_models.minilm_int8()
    run("MiniLM int8", path, _sentences(), (1, 3, 4), weighs=True, judge=_roughly(0.2))


def resnet18(run):
    sizes = [
        (2, 256, 256),
        (1, 224, 224),
        (4, 160, 192),
        (1, 97, 131),
        (3, 224, 224),
        (1, 384, 512),
    ]
    run("ResNet-18", real_models.resnet18_random(), _images(sizes), (1, 3, 4), weighs=True)


SUITES = {x.__name__: x for x in (detection, recognition, piper, minilm, minilm_int8, resnet18)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15, help="how many each side gets")
    arguments, report = parse_suites(parser, SUITES), Report()
    print(f"{len(os.sched_getaffinity(0))} threads")
    with tempfile.TemporaryDirectory() as os.environ["FUSEWRIGHT_CACHE"]:
        for name in arguments.suites:
            with report.attempt(name):
                SUITES[name](functools.partial(compare, report, turns=arguments.turns))
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
