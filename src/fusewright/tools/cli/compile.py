"""The `compile` command."""

from pathlib import Path
from typing import Annotated

import typer

from fusewright.session import program
from fusewright.tools.cli import display
from fusewright.tools.cli.inputs import parse_shapes
from fusewright.tools.cli.options import Precision, TargetName, Tune
from fusewright.tools.cli.subject import check_destination


def compile_model(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="NAME=1x128", help="Pins the shape of an input."),
    ] = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
) -> None:
    """Compile a model, and save the program with its weights in one file."""
    pinned = parse_shapes(shapes or [])
    check_destination(output, model)
    with display.timed("Compiled"):
        made = program.compile(model, target, shapes=pinned, precision=precision, tune=tune)
    made.save(output)
    executable = program.executable_of(made)
    chip, size = executable.compiler.target.chip.name, output.stat().st_size
    display.say(f"Wrote {output} for {chip}: {size:,} bytes.")
    if executable.signature.static_shapes is None:
        display.say("It holds no kernels, as some dimensions are open; pin them with --shape.")
    elif not executable.snapshot().plans:
        display.say("It holds no kernels, as they depend on what the model computes or is fed.")
