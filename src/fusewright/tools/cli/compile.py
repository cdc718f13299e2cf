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
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or a .pt2 file.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="NAME=1x128",
            help="Pins the shape of an input. A size may be a range, as in 1..48, or ? for open.",
        ),
    ] = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
) -> None:
    """Compile a model, and save the program with its weights in one file."""
    given = parse_shapes(shapes or [])
    check_destination(output, model)
    with display.timed("Compiled"):
        made = program.compile(model, target, shapes=given, precision=precision, tune=tune)
    made.save(output)
    executable = program.executable_of(made)
    chip, size = executable.compiler.target.chip.name, output.stat().st_size
    display.say(f"Wrote {output} for {chip}: {size:,} bytes.")
    signature, count = executable.signature, sum(len(c.plans) for c in executable.caches())
    if signature.ranges and count:
        display.say(f"It holds {display.counted(count, 'plan')} for its ranges.")
    elif signature.static_shapes is None and not signature.ranges:
        display.say("It holds no kernels, as some dimensions are open; pin them with --shape.")
    elif not count:
        display.say("It holds no kernels, as they depend on what the model computes or is fed.")
    elif executable.latest.rest:
        display.say("It holds only its first stage; give a size as a range, such as 1..1, for all.")
