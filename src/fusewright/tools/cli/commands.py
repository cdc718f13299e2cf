"""The list of commands."""

import typer

from fusewright.tools.cli.bench import bench
from fusewright.tools.cli.compile import compile_model
from fusewright.tools.cli.demo import demo
from fusewright.tools.cli.generate import generate
from fusewright.tools.cli.inspect import inspect
from fusewright.tools.cli.run import run
from fusewright.tools.cli.verify import verify

app = typer.Typer(
    help="Compiles a neural network into a few fused kernels, and runs them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(run)
app.command("compile")(compile_model)
app.command()(verify)
app.command()(inspect)
app.command()(bench)
app.command()(generate)
