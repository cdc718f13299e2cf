"""The list of commands."""

from collections.abc import Iterable
from importlib import import_module

import typer

# Each is in the module of its name.
FUNCTIONS = {
    "demo": "demo",
    "run": "run",
    "compile": "compile_model",
    "quantize": "quantize",
    "verify": "verify",
    "inspect": "inspect",
    "bench": "bench",
    "check": "check",
    "generate": "generate",
    "chat": "chat",
    "serve": "serve",
}


def application(words: Iterable[str] = ()) -> typer.Typer:
    """If the first of a line's words is a command, no other is imported."""
    app = typer.Typer(
        help="Compiles a neural network into a few fused kernels, and runs them.",
        callback=lambda: None,  # or a lone command would be the whole program
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    first = next(iter(words), "")
    for name in [first] if first in FUNCTIONS else FUNCTIONS:
        app.command(name)(getattr(import_module(f"{__package__}.{name}"), FUNCTIONS[name]))
    return app
