"""The `quantize` command."""

import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fusewright.calibration.layers import WeightedLayer
from fusewright.calibration.losses import Losses
from fusewright.calibration.quantizer import METHOD, PERCENTILE, Calibrator
from fusewright.calibration.samples import Sample, about
from fusewright.calibration.saving import data_path, save_model
from fusewright.errors import InputError
from fusewright.session.saved.container import is_saved
from fusewright.tools.cli import display, files
from fusewright.tools.cli.options import TargetName
from fusewright.tools.cli.subject import check_destination

_SUFFIXES = ".npz", ".npy"


def quantize(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or a .pt2 file.")],
    samples: Annotated[
        Path,
        typer.Option(
            metavar="DIR",
            help="A folder with an .npz for each sample, or an .npy if the model has one input.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")
    ],
    dtype: Annotated[str, typer.Option(metavar="int8|fp8", help="The 8-bit type.")] = "int8",
    method: Annotated[
        str, typer.Option(metavar="max|percentile|mse", help="What decides an activation's range.")
    ] = METHOD,
    percentile: Annotated[
        float | None,
        typer.Option(metavar="NUMBER", help=f"For that method; {PERCENTILE} by default."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A node to leave in float. It may have wildcards."),
    ] = None,
    quantize_results: Annotated[
        bool,
        typer.Option(
            "--quantize-results",
            help="Also quantise every convolution's result, as ONNX Runtime's kernels need.",
        ),
    ] = False,
    target: TargetName = "auto",
) -> None:
    """Calibrate a model on samples, write it in int8 or fp8, and report what that loses."""
    paths = _sample_files(samples)
    for each in output, data_path(output):
        check_destination(each, model, [*map(str, paths)])
    if is_saved(model):
        raise InputError(f"{model} is a saved program; quantise the model that it was made from")
    calibrator = Calibrator(model, dtype, method, percentile, skip or (), quantize_results, target)

    def go_through(title: str, use: Callable[[Sample], None]) -> None:
        console, columns = Console(stderr=True), Progress.get_default_columns()
        with Progress(*columns, MofNCompleteColumn(), console=console) as progress:
            for path in progress.track(paths, description=title):
                feeds = _read(path, calibrator.runner.input_names)
                with about(str(path)):
                    use(feeds)

    go_through("Checking   ", calibrator.runner.check)
    go_through("Calibrating", calibrator.observe)
    quantized = calibrator.quantized()
    losses = Losses(calibrator, quantized)
    go_through("Comparing  ", losses.observe)
    written = save_model(quantized, output)
    _report(calibrator.layers, losses)
    if note := calibrator.unreached():
        display.say(f"Note: {note}.")
    size = display.amount(sum(each.stat().st_size for each in written), "B")
    display.say(
        f"Wrote {' and '.join(map(str, written))} ({size}), with "
        f"{display.counted(len(calibrator.layers), 'layer')} in {dtype}, "
        f"from {display.counted(len(paths), 'sample')}."
    )


def _sample_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; --samples takes one of .npz or .npy files")
    shown = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    paths = [each for each in shown if each.suffix.lower() in _SUFFIXES]
    if not paths:
        raise InputError(
            f"{folder} has no .npz or .npy files; save each sample's inputs, as the model takes "
            "them, with np.savez(path, **feeds)"
        )
    if others := [each.name for each in shown if each.suffix.lower() not in _SUFFIXES]:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        display.say(f"Note: passed over what is not an .npz or .npy file: {others[0]}{more}.")
    return paths


def _read(path: Path, names: Sequence[str]) -> Sample:
    if isinstance(arrays := files.read_arrays(path), dict):
        return arrays
    if len(names) != 1:
        raise InputError(f"{path} has one array, and the model takes {names}; give .npz files")
    return {names[0]: arrays}


def _report(layers: Sequence[WeightedLayer], losses: Losses) -> None:
    errors = losses.of_layers()
    ranked = sorted(layers, key=lambda each: errors[each.key])
    display.say("Relative error of each layer alone, with the worst last:")
    display.table([(x.label, x.kind, f"{errors[x.key]:.2%}") for x in ranked], "<<>")
    display.say("Relative error of the whole model, in each output:")
    outputs = losses.of_outputs().items()
    display.table(
        [(n, "not comparable" if math.isnan(x) else f"{x:.2%}") for n, x in outputs], "<>"
    )
    if len(ranked) > 1:
        display.say(
            f"To leave the worst layer in float, add --skip {shlex.quote(ranked[-1].label)}"
        )
