"""Fusewright compiles a neural network into a few fused kernels and runs them."""

import os
from typing import TYPE_CHECKING

from fusewright.errors import FusewrightError, UnsupportedSystemError

if hasattr(os, "register_at_fork"):
    from fusewright.core.system import forking as _forking  # noqa: F401 (a fork waits for the imports below)
else:
    raise UnsupportedSystemError(
        "Fusewright needs POSIX threads, processes and files, which Windows lacks; "
        "run it on Linux, or under WSL 2"
    )

__all__ = ["FusewrightError", "Generator", "Program", "compile", "load", "quantize"]

if TYPE_CHECKING:
    from fusewright.calibration.quantizer import quantize
    from fusewright.llm.generator import Generator
    from fusewright.session.program import Program, compile, load
else:
    # Loaded on first use, so that importing one part of the package does not import all of it.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "Generator":
            from fusewright.llm.generator import Generator

            return Generator
        if name == "quantize":
            from fusewright.calibration.quantizer import quantize

            return quantize
        from fusewright.session import program

        return getattr(program, name)

    def __dir__():
        return sorted({*globals(), *__all__})
