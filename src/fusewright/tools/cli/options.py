"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    Path, typer.Argument(metavar="MODEL", help="An ONNX or a .pt2 file, or a saved program.")
]
TargetName = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="auto, cpu, cuda[:N], hip[:N], or a chip such as sm_90 or x86-64-v3."
    ),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="An .npy file, or an .npz of several by name. Inputs that are left out are random.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=1x128",
        help="The shape of a random input. A range gives its largest size; open sizes are 1.",
    ),
]
Precision = Annotated[
    str | None,
    typer.Option(
        metavar="f16|bf16|tf32", help="Run a float32 model in this type; tf32 only its products."
    ),
]
Tune = Annotated[
    bool, typer.Option("--tune", help="Time several configs of each kernel, and keep the best.")
]
Simulate = Annotated[bool, typer.Option("--simulate", help="Run the kernels in the simulator.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random inputs.")]
