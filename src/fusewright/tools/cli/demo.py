"""The `demo` command."""

from typing import Annotated

import numpy as np
import typer

from fusewright.errors import KernelError
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.runtime.targets import find_target
from fusewright.session.recipe import Recipe
from fusewright.session.stages import evaluate
from fusewright.target.chip import Family
from fusewright.tools import workloads
from fusewright.tools.analysis.benchmark import benchmark
from fusewright.tools.analysis.compilation import Compilation
from fusewright.tools.cli import bench_report, display
from fusewright.tools.cli.options import TargetName
from fusewright.tools.tolerance import mismatch


def demo(
    target: TargetName = "auto",
    small: Annotated[bool, typer.Option("--small", help="Use a tiny layer.")] = False,
) -> None:
    """Compile, check and time a gpt-oss-20b int4 expert layer with random weights."""
    found = find_target(target)
    dtype = np.dtype(np.float32 if found.chip.family is Family.CPU else np.float16)
    experts, top, width = (8, 2, 128) if small else (32, 4, 2880)
    display.say(f"One token through {top} of {experts} int4 experts of width {width}, in {dtype}.")
    with display.timed("Built the layer"):
        model, feeds = workloads.moe(
            experts=experts, top=top, hidden=width, inner=width, dtype=dtype
        )
        recipe = Recipe(OnnxModel(model))
        del model
    with display.timed(f"Compiled it for {found.chip.name}"):
        compilation = Compilation(recipe, found, feeds, found.open())
    with display.timed("Matched the float64 reference"):
        if problem := mismatch(compilation.run(), evaluate(recipe.graphs, feeds)):
            raise KernelError(f"the result differs from the float64 reference in {problem}")
    bench_report.print_kernels(benchmark(compilation, repeats=30, has_roofline=False))
