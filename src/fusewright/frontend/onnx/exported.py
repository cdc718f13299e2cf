"""Programs of `torch.export`, through PyTorch's own converter to ONNX."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import IO, Any

from fusewright.errors import ModelError, UnsupportedError

Ranges = tuple[tuple[int, int | None] | None, ...]  # the least and the most of each open dimension

_UNCHECKED = 2  # PyTorch traces as if no size were 0 or 1, and checks no lower bound up to this


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f"a program of torch.export needs {name}; pip install 'fusewright[torch]'"
        ) from None


def load(file: Path | IO[bytes], name: str) -> Any:
    if isinstance(file, Path) and not file.is_file():
        raise ModelError(f"cannot read {file}: it is not a file")
    torch = _library("torch")
    try:
        return torch.export.load(file)
    except Exception as error:
        raise ModelError(
            f"{name} is not a program that torch.export.save wrote and PyTorch {torch.__version__} "
            f"reads ({_cause(error)}); export it again"
        ) from error


def converted(program: Any) -> Any:
    _library("onnxscript")
    try:
        return _library("torch").onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        raise UnsupportedError(
            f"PyTorch cannot convert the program to ONNX: {_cause(error)}; "
            'torch.compile(backend="fusewright") leaves such parts in PyTorch'
        ) from error


def check_stateless(program: Any) -> None:
    """The converter drops a write to a buffer, so every run would be the first."""
    if changed := [*program.graph_signature.buffers_to_mutate.values()]:
        raise UnsupportedError(
            f"the program changes its buffer {changed[0]!r}, which a run cannot; "
            "export it in eval mode, with its state as inputs and outputs"
        )


def ranges_of(converted: Any) -> dict[str, Ranges]:
    """A dimension that is computed from others, such as `2 * n`, has no range of its own."""
    if (program := converted.exported_program) is None:
        return {}
    signature, torch = program.graph_signature, _library("torch")

    def limits(size: Any) -> tuple[int, int | None] | None:
        if isinstance(size, int) or not size.node.expr.is_Symbol:
            return None
        known = program.range_constraints[size.node.expr]
        least = int(known.lower) if known.lower > _UNCHECKED else 1
        return least, int(known.upper) if known.upper.is_Integer else None

    fed = (node for node in program.graph.nodes if node.name in signature.user_inputs)
    values = [node.meta["val"] for node in fed if node.op == "placeholder"]
    shapes = [getattr(x, "shape", ()) for x in values if isinstance(x, torch.Tensor | torch.SymInt)]
    inputs = [each.name for each in converted.model.graph.inputs if not each.is_initializer()]
    if len(inputs) != len(shapes):
        return {}
    return {name: tuple(map(limits, shape)) for name, shape in zip(inputs, shapes, strict=True)}


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
