"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from fusewright import workloads
from fusewright.cli import display, files
from fusewright.cli.generate import generate
from fusewright.cli.inputs import gather_feeds
from fusewright.dtypes import Array
from fusewright.errors import KernelError
from fusewright.executable import Executable
from fusewright.frontend.onnx_model import OnnxModel
from fusewright.graph.reference import evaluate
from fusewright.program import graphs_of
from fusewright.runtime.targets import Target, find_target
from fusewright.signature import Signature
from fusewright.target.chip import Family
from fusewright.tolerance import mismatch

app = typer.Typer(
    help="Compiles a neural network into a few fused kernels, and runs them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
TargetName = Annotated[str, typer.Option(help="auto, cpu, cuda, or a chip such as sm_90.")]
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
        help="The shape of a random input. Other dynamic dimensions are 1.",
    ),
]
Precision = Annotated[
    str | None, typer.Option(metavar="f16|bf16", help="Run a float32 model in this type.")
]
Tune = Annotated[
    bool, typer.Option("--tune", help="Time several configs of each kernel, and keep the best.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the random inputs.")]
Repeats = Annotated[int, typer.Option(min=1, help="How many timed runs to take the median of.")]


@app.command()
def demo(
    target: TargetName = "auto",
    small: Annotated[bool, typer.Option("--small", help="Use a tiny layer.")] = False,
) -> None:
    """Compile, check and time a gpt-oss-20b int4 expert layer with random weights."""
    found = find_target(target)
    dtype = np.dtype(np.float32 if found.chip.family is Family.CPU else np.float16)
    experts, top, width = (8, 2, 128) if small else (32, 4, 2880)
    display.say(f"One token through {top} of {experts} int4 experts of width {width}, in {dtype}.")
    with display.stage("Built the layer"):
        model, feeds = workloads.moe(
            experts=experts, top=top, hidden=width, inner=width, dtype=dtype
        )
        graph = OnnxModel(model).graph({name: array.shape for name, array in feeds.items()})
        del model
    with display.stage(f"Compiled it for {found.chip.name}"):
        executable = Executable.from_graph(graph, found)
    with display.stage("Matched the float64 reference"):
        if problem := mismatch(_run(executable, feeds), evaluate(graph, feeds)):
            raise KernelError(f"the result differs from the float64 reference in {problem}")
    _time(executable, feeds, repeats=30)


@app.command()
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
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Run the kernels in the simulator.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Run a model once, and write its outputs."""
    found = find_target(target, simulate=simulate)
    executable, feeds = _compile(model, found, precision, tune, inputs or [], shapes or [], seed)
    outputs = _run(executable, feeds)
    files.write_archive(output, outputs)
    for name, array in outputs.items():
        display.say(f"  {name}: {array.dtype}{list(array.shape)}")
    display.say(f"Ran on {executable.device.name}, and wrote {output}.")


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    shapes: Shapes = None,
    target: TargetName = "auto",
    precision: Precision = None,
    tune: Tune = False,
    repeats: Repeats = 30,
    seed: Seed = 0,
) -> None:
    """Time a model, and each of its kernels."""
    found = find_target(target)
    executable, feeds = _compile(model, found, precision, tune, inputs or [], shapes or [], seed)
    _time(executable, feeds, repeats)


app.command()(generate)


def _compile(
    path: Path,
    target: Target,
    precision: str | None,
    tune: bool,
    inputs: list[str],
    shapes: list[str],
    seed: int,
) -> tuple[Executable, dict[str, Array]]:
    model = OnnxModel(path)
    feeds, invented = gather_feeds(model, inputs, shapes, seed)
    for name in invented:
        array = feeds[name]
        how = "all ones" if array.size > 1 and (array == 1).all() else f"random, seed {seed}"
        display.say(f"Filled in input {name}: {array.dtype}{list(array.shape)}, {how}.")
    with display.stage(f"Compiled for {target.chip.name}"):
        graphs = graphs_of(model, precision)
        executable = Executable(Signature(model.inputs), graphs, target, tune=tune)
        executable.prepare(feeds)
    return executable, feeds


def _run(executable: Executable, feeds: dict[str, Array]) -> dict[str, Array]:
    loaded, tensors = executable.prepare(feeds)
    return {name: np.asarray(tensor) for name, tensor in loaded.run(tensors).items()}


def _time(executable: Executable, feeds: dict[str, Array], repeats: int) -> None:
    loaded, tensors = executable.prepare(feeds)
    whole, each = loaded.time_run(tensors, repeats), loaded.time_launches(tensors, repeats)
    display.say(f"Median of {repeats} runs on {executable.device.name}:")
    display.timings(executable.plan.launches, each, whole)
