"""The `bench` command."""

import json
import time
from enum import StrEnum
from typing import Annotated

import typer

from fusewright.tools.analysis import onnx_runtime
from fusewright.tools.analysis.benchmark import Figures, benchmark, rival
from fusewright.tools.cli import bench_report, display
from fusewright.tools.cli.options import Inputs, Model, Precision, Seed, Shapes, TargetName, Tune
from fusewright.tools.cli.subject import open_subject


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"


def bench(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
    repeats: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 30,
    against: Annotated[Peer | None, typer.Option(help="Time it too, on the same inputs.")] = None,
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Measure the device's roofline again.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, and nothing else.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Time a model and each of its kernels, against the device's roofline."""
    if against:
        onnx_runtime.library()
    with display.aside(as_json):
        subject = open_subject(model, target, precision, tune=tune).fed(inputs, shapes, seed)
        device, chip, start = subject.open_device(), subject.target.chip, time.perf_counter()
        compilation = subject.compiled(device)
        report: Figures = {"model": str(model), "compile_seconds": time.perf_counter() - start}
        session = onnx_runtime.Session(subject.onnx, peer_of=chip) if against else None
        report |= benchmark(compilation, repeats, remeasure=remeasure)
        if session:
            report["onnxruntime"] = rival(compilation, session, report)
    if as_json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        bench_report.print_kernels(report)
        bench_report.print_percentiles(report)
