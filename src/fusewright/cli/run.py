"""The `run` command."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from fusewright.cli import display, files
from fusewright.cli.options import (
    Inputs,
    Model,
    Precision,
    Seed,
    Shapes,
    Simulate,
    TargetName,
    Tune,
)
from fusewright.cli.subject import open_subject


def run(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .npz file to write the outputs to.")
    ] = Path("outputs.npz"),
    shapes: Shapes = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
    simulate: Simulate = False,
    seed: Seed = 0,
) -> None:
    """Run a model once, and write its outputs."""
    files.check_destination(output, model)
    subject = open_subject(model, target, precision, tune=tune, simulate=simulate)
    subject = subject.fed(inputs, shapes, seed)
    with display.stage(subject.readied):
        executable = subject.saved or subject.recipe.executable(subject.target, lazy=True)
        loaded, tensors = executable.prepare(subject.feeds)
    outputs = {name: np.asarray(tensor) for name, tensor in loaded.run(tensors).items()}
    files.write_archive(output, outputs)
    for name, array in outputs.items():
        display.say(f"  {name}: {array.dtype}{list(array.shape)}")
    display.say(f"Ran on {executable.device.name}, and wrote {output}.")
