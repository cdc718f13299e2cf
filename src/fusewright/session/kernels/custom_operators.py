"""Operators that users write as kernels. Each runs as one launch of a compiled program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fusewright.core.extents import ORIGIN
from fusewright.errors import InputError, KernelError, ModelError
from fusewright.graph import builder
from fusewright.graph.builder.shapes import extents_of
from fusewright.graph.nodes import Opaque, Routine
from fusewright.kernel.arguments import Placeholder, Traced
from fusewright.language.annotations import FormalKind
from fusewright.language.definition import Definition
from fusewright.language.specialise import specialise
from fusewright.session.kernels.decorators import RECORDING, Recorded
from fusewright.session.kernels.launcher import exactly
from fusewright.target.chip import Chip, Family

if TYPE_CHECKING:
    from fusewright.frontend.onnx.call import Call

_Function = TypeVar("_Function", bound=Callable[..., Any])


def onnx_operator(domain: str, name: str) -> Callable[[_Function], _Function]:
    """Registers a function that takes a `Placeholder` for each input, and attributes by name.

    It makes placeholders for the outputs, launches one kernel on them all, and returns the outputs.
    """
    # These load ONNX, which a kernel's author may never need.
    from fusewright.frontend.onnx.call import operator
    from fusewright.frontend.onnx.nodes import domain_name
    from fusewright.frontend.onnx.operators import OPERATORS

    known = OPERATORS.get((domain_name(domain), name))
    if known and getattr(known.handler, "func", None) is not _expand:
        raise InputError(f"the operator {name} is built in; register yours in another domain")

    def decorate(function: _Function) -> _Function:
        operator(name, domain_name(domain))(functools.partial(_expand, function))
        return function

    return decorate


@dataclass(frozen=True)
class _Recipe:
    """Repeated layers have equal ones, and so share a kernel."""

    definition: Definition
    threads: int
    grid: tuple[int, ...]
    key: Any
    arguments: tuple[Any, ...] = field(compare=False)

    def __call__(self, chip: Chip) -> Traced:
        given = self.definition, chip, self.arguments, self.threads, self.grid
        return specialise(*given, is_guarded=chip.family is Family.CPU)


def _expand(function: Callable[..., Any], call: Call) -> list[builder.Proxy]:
    tensors = call.optionals()
    given = [None if t is None else Placeholder(t.shape, t.dtype) for t in tensors]
    inputs, nodes = [p for p in given if p], tuple(t.node for t in tensors if t is not None)
    outputs, launch = _record(function, given, call.attributes())
    recipe, passed = _recipe(*launch)
    made = list(dict.fromkeys(each for each in (*outputs, *passed) if each not in inputs))
    if any(each in inputs or each not in passed for each in outputs):
        raise KernelError("an operator returns new placeholders, which its kernel is given to fill")
    routine = Routine(
        recipe.definition.name,
        tuple((each.dtype, each.shape) for each in made),
        tuple(map([*inputs, *made].index, passed)),
        recipe,
    )
    return [
        builder.Proxy(
            Opaque(o.dtype, extents_of(o.shape), ORIGIN.get(), routine, nodes, made.index(o))
        )
        if o.size
        else builder.constant(np.empty(o.shape, o.dtype.numpy))
        for o in outputs
    ]


def _record(
    function: Callable[..., Any], inputs: Sequence[Placeholder | None], attributes: dict[str, Any]
) -> tuple[list[Placeholder], Recorded]:
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"its inputs and attributes do not fit: {error}") from None
    launches: list[Recorded] = []
    token = RECORDING.set(launches)
    try:
        returned = function(*inputs, **attributes)
    finally:
        RECORDING.reset(token)
    outputs = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(launches) != 1 or not all(isinstance(each, Placeholder) for each in outputs):
        raise KernelError("an operator launches exactly one kernel, and returns its placeholders")
    return outputs, launches[0]


def _recipe(
    launch: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[_Recipe, list[Placeholder]]:
    """Also gives the placeholders that the kernel takes, in order."""
    launcher = launch.launcher
    tensors, scalars, constants = launcher.sorted(arguments, keywords)
    if not all(isinstance(each, Placeholder) for each in tensors) or not launch.blocks:
        raise KernelError("an operator's kernel takes only placeholders, and at least one block")
    known = dict(zip(launcher.tensors, (each.type for each in tensors), strict=True))
    known |= zip(launcher.scalars + launcher.constants, scalars + constants, strict=True)
    values = tuple(known[formal] for formal in launcher.definition.formals)
    for formal, value in known.items():
        is_missing = value is None and formal.kind is not FormalKind.CONSTANT
        if is_missing or not _is_hashable(value):
            raise KernelError(f"the argument `{formal.name}` cannot be {value!r}")
    recipe = _Recipe(launcher.definition, launch.threads, launch.grid, exactly(values), values)
    return recipe, list(tensors)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
