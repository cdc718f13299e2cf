"""The `verify` command."""

import math
from enum import StrEnum
from typing import Annotated

import typer

from fusewright.core.dtypes import Array
from fusewright.errors import InputError, KernelError
from fusewright.tools.analysis import onnx_runtime
from fusewright.tools.analysis.judging import Outcome
from fusewright.tools.analysis.localising import Localiser
from fusewright.tools.analysis.verification import Verification, all_agree
from fusewright.tools.cli import display, files, verify_report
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
from fusewright.tools.cli.subject import Subject, open_subject
from fusewright.tools.cli.verify_report import REFERENCE


class Oracle(StrEnum):
    REFERENCE = "reference"
    ONNXRUNTIME = "onnxruntime"


def verify(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    target: TargetName = "auto",
    against: Annotated[
        Oracle | None, typer.Option(help="What is right; by default the float64 reference.")
    ] = None,
    expected: Annotated[
        list[str] | None,
        typer.Option(
            "--expected",
            "-e",
            metavar="[NAME=]FILE",
            help="Compare with these outputs instead: an .npy file, or an .npz of several.",
        ),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The relative error to allow, if not that of the type.")
    ] = None,
    every_kernel: Annotated[
        bool, typer.Option("--every-kernel", help="Check each kernel, even if the outputs agree.")
    ] = False,
    precision: Precision = None,
    tune: Tune = False,
    simulate: Simulate = False,
    seed: Seed = 0,
) -> None:
    """Check a model's outputs on a target, and name the first kernel that goes wrong."""
    if against and expected:
        raise typer.BadParameter("--against and --expected each say what is right; give one")
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise typer.BadParameter("--tolerance takes a number from 0 up, such as 1e-3")
    if against is Oracle.ONNXRUNTIME:
        onnx_runtime.library()
    subject = open_subject(model, target, precision, tune=tune, simulate=simulate)
    subject = subject.fed(inputs, shapes, seed)
    compilation = subject.compiled(subject.open_device())
    oracle, want = _oracle(subject, against, expected)
    run = Verification(compilation, tolerance)
    outputs = run.compare(run.outputs, run.reference if want is None else want)
    verify_report.print_outputs(run, outputs, f"on {compilation.device.name} with {oracle}")
    agrees = all_agree(outputs) and not run.failure
    blames_oracle = bool(not agrees and want and verify_report.blame_oracle(run, oracle, want))
    if every_kernel or not (agrees or blames_oracle):
        kernels = Localiser(compilation, tolerance)
        kernels.run(past_wrong=every_kernel)
        if every_kernel:
            verify_report.print_steps(kernels)
        if not (agrees or blames_oracle) or Outcome.WRONG in kernels.first:
            raise KernelError(verify_report.explain(kernels, subject.recipe, oracle))
    if not agrees:
        raise KernelError(f"the outputs differ from {oracle}, but agree with {REFERENCE}")
    display.say(f"Passed: the outputs agree with {oracle}.")


def _oracle(
    subject: Subject, against: Oracle | None, expected: list[str] | None
) -> tuple[str, dict[str, Array] | None]:
    """Its name, and its outputs unless it is the reference."""
    if against is Oracle.ONNXRUNTIME:
        session = onnx_runtime.Session(subject.onnx)
        return "ONNX Runtime", session.run(onnx_runtime.native(subject.feeds))
    if not expected:
        return REFERENCE, None
    names = subject.recipe.model.output_names
    want = files.read_named(expected, names, "output")
    if unknown := [name for name in want if name not in names]:
        raise InputError(f"the model has no output {unknown[0]!r}; it gives {list(names)}")
    if not want:
        raise InputError(f"{expected[0]} holds no arrays, so there is nothing to compare")
    return "the expected outputs", onnx_runtime.native(want)
