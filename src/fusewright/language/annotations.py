"""What a kernel's parameters can be, as its annotations say."""

from __future__ import annotations

import ast
import inspect
import typing
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Annotated, Any, TypeAlias, TypeVar

from fusewright.core.dtypes import DType
from fusewright.errors import KernelError
from fusewright.language.captures import closure_of
from fusewright.language.tile.tensor import Tensor
from fusewright.language.values import Value

_T = TypeVar("_T")


class FormalKind(Enum):
    CONSTANT = "constant"
    TENSOR = "tensor"
    DYNAMIC_TENSOR = "dynamic tensor"


Const: TypeAlias = Annotated[_T, FormalKind.CONSTANT]
DynamicTensor: TypeAlias = Annotated[Tensor, FormalKind.DYNAMIC_TENSOR]
Bool: TypeAlias = Annotated[Value, DType.BOOL]
Int32: TypeAlias = Annotated[Value, DType.I32]
Int64: TypeAlias = Annotated[Value, DType.I64]
UInt32: TypeAlias = Annotated[Value, DType.U32]
UInt64: TypeAlias = Annotated[Value, DType.U64]
Float32: TypeAlias = Annotated[Value, DType.F32]
Float64: TypeAlias = Annotated[Value, DType.F64]


@dataclass(frozen=True)
class Formal:
    name: str
    kind: FormalKind | DType  # a type for a run-time scalar

    @property
    def is_tensor(self) -> bool:
        return self.kind in (FormalKind.TENSOR, FormalKind.DYNAMIC_TENSOR)


def line_of(function: FunctionType) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}"


def formals(function: FunctionType) -> tuple[Formal, ...]:
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        is_plain = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        kind = _kind(_resolved(parameter.annotation, function)) if is_plain else None
        if kind is None:
            raise KernelError(
                f"{line_of(function)}: the parameter `{name}` of a kernel must be one argument, "
                "annotated with fl.Tensor, fl.DynamicTensor, fl.Const, or a scalar such as fl.Int32"
            )
        found.append(Formal(name, kind))
    return tuple(found)


def _resolved(annotation: Any, function: FunctionType) -> Any:
    """Of `Const[T]` only `Const` is looked up, since `T` may exist only for a type checker."""
    if not isinstance(annotation, str):
        return annotation
    try:
        node = ast.parse(annotation, mode="eval").body
        head = ast.unparse(node.value if isinstance(node, ast.Subscript) else node)
        return eval(head, function.__globals__, closure_of(function))
    except (NameError, AttributeError, SyntaxError):
        return None


def _kind(annotation: Any) -> FormalKind | DType | None:
    if annotation is Tensor:
        return FormalKind.TENSOR
    marks = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else ()
    return next((mark for mark in marks if isinstance(mark, FormalKind | DType)), None)
