"""Programs with ranges beside pinned ones, on an NVIDIA GPU, from files that were made without it.

Weights are seeded. Each side's figure is the median replay of its launches, over several turns.
Without a network or an exporter, pass copies that tests/models/seeded_weights.py has made.
"""

import argparse
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import onnx
from report import Report

import fusewright as fw
from fusewright.session.program import executable_of
from tests.models import real_models
from tests.models.seeded_weights import with_seeded_weights, without_weights

_TURNS, _REPEATS = 5, 10


def sentences(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def images(*shape):
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


SUITES = {  # the model, its feeds, their ranges, and the sizes to time
    "minilm": (
        real_models.minilm,
        sentences,
        {"input_ids": ((1, 48), (1, 256))},
        [(1, 1), (2, 5), (1, 40), (7, 25), (8, 128), (40, 37), (24, 128), (48, 256)],
    ),
    "resnet50": (
        real_models.resnet50_open,
        images,
        {"x": ((1, 32), 3, 224, 224)},
        [(batch, 3, 224, 224) for batch in (1, 3, 6, 8, 16, 21, 32)],
    ),
}


def _hide_the_gpu():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _compile(model, chip, shapes, precision, path):
    if not path.exists():
        start = time.perf_counter()
        fw.compile(model, chip, shapes=shapes, precision=precision).save(path)
        print(f"{path.name}: compiled in {time.perf_counter() - start:.0f} s", flush=True)
    return path


def _compare(ranged, pinned, feeds, tolerance):
    """Each side's seconds, and a complaint if their results differ."""
    got, want = (next(iter(each.run(feeds).values())) for each in (ranged, pinned))
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    sides, seconds = [executable_of(each).prepare(feeds) for each in (ranged, pinned)], ([], [])
    for _ in range(_TURNS):
        for (plan, tensors), samples in zip(sides, seconds, strict=True):
            samples += plan.time_runs(tensors, _REPEATS)
    assert error <= tolerance, f"the results differ by {error:.1e}"
    return map(statistics.median, seconds)


def _submit(pool, folder, arguments):
    """For each model and precision, the job for its ranges and those for its sizes."""
    jobs = {}
    for name in arguments.suites or SUITES:
        make, feed, ranges, sizes = SUITES[name]
        source = getattr(arguments, name) or without_weights(make())
        onnx.save(with_seeded_weights(source), model := Path(folder, f"{name}.onnx"))
        for precision in (None, "f16"):
            pins = ({key: x.shape for key, x in feed(*size).items()} for size in sizes)
            stem = f"{name}_{precision or 'f32'}"
            jobs[name, precision] = [
                (model, arguments.chip, shapes, precision, Path(folder, f"{stem}_{n}.fw"))
                for n, shapes in enumerate((ranges, *pins))
            ]
    longest = {key: pool.submit(_compile, *each[0]) for key, each in jobs.items()}
    return {
        key: [longest[key], *(pool.submit(_compile, *job) for job in each[1:])]
        for key, each in jobs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--chip", default="sm_90")
    parser.add_argument("--folder", help="keep the compiled files here, and use those that are")
    for name in SUITES:
        parser.add_argument(f"--{name}", metavar="COPY", help="a copy without weights")
    arguments, report = parser.parse_args(), Report()
    logging.basicConfig()
    logging.getLogger("fusewright").setLevel(logging.INFO)  # it would tell of any compile
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.folder or temporary
        with ProcessPoolExecutor(mp_context=spawning, initializer=_hide_the_gpu) as pool:
            jobs = _submit(pool, folder, arguments)
        for (name, precision), (whole, *pinned) in jobs.items():
            report.begin(f"{name} in {precision or 'float32'}")
            with report.attempt("ranges"):
                start = time.perf_counter()
                ranged, (_, feed, _, sizes) = fw.load(whole.result()), SUITES[name]
                plans, loading = len(executable_of(ranged).plans), time.perf_counter() - start
                print(f"  {plans} plans, loaded in {loading:.1f} s")
                for size, job in zip(sizes, pinned, strict=True):
                    exact, tolerance = fw.load(job.result()), 2e-2 if precision else 1e-4
                    ours, theirs = _compare(ranged, exact, feed(*size), tolerance)
                    times = f"{ours * 1e6:.0f} us, pinned {theirs * 1e6:.0f}"
                    print(
                        f"  {'x'.join(map(str, size))}: {times}: {ours / theirs:.2f}x", flush=True
                    )
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
