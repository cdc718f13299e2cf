"""Makes a kernel an ONNX operator, which runs as one launch of a compiled program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def onnx_operator(domain: str, name: str) -> Callable[[_Function], _Function]:
    """Registers a function that takes a `Placeholder` for each input, and attributes by name.

    It makes placeholders for the outputs, launches one kernel on them all, and returns the outputs.
    """
    # The frontend loads ONNX, which a kernel's author may never need.
    from fusewright.session.kernels.custom_operators import registrar

    register = registrar(domain, name)

    def decorate(function: _Function) -> _Function:
        register(function)
        return function

    return decorate
