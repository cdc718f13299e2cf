"""The `run` command."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from fusewright.tools.cli import display, files
from fusewright.tools.cli.options import (
    Inputs,
    Model,
    Precision,
    Seed,
    Shapes,
    Simulate,
    TargetName,
    Tune,
)
from fusewright.tools.cli.subject import check_destination, open_subject


def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An .npz file, or an .npy for the only output.")
    ] = Path("outputs.npz"),
    shapes: Shapes = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
    simulate: Simulate = False,
    seed: Seed = 0,
) -> None:
    """Run a model once, and write its outputs."""
    check_destination(output, model, inputs)
    subject = open_subject(model, target, precision, tune=tune, simulate=simulate)
    files.check_holds(output, subject.output_names)
    subject = subject.fed(inputs, shapes, seed)
    with display.timed(subject.readied):
        executable = subject.saved or subject.recipe.executable(subject.target, lazy=True)
        loaded, tensors = executable.prepare(subject.feeds)
    outputs = {name: np.asarray(tensor) for name, tensor in loaded.run(tensors).items()}
    files.write_arrays(output, outputs)
    for name, array in outputs.items():
        display.say(f"  {name}: {array.dtype}{list(array.shape)}")
    display.say(f"Ran on {executable.compiler.device.name}, and wrote {output}.")
