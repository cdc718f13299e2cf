"""The table of lowerings. Each takes its result's type and shape, and then ATen's own arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.core.dtypes import DType
from fusewright.core.extents import is_dynamic
from fusewright.core.formulas import Formula
from fusewright.errors import UnsupportedError
from fusewright.frontend.aten.specs import TORCH_TYPES
from fusewright.graph.builder import Proxy, constant, resolve_axes
from fusewright.graph.nodes import Shape
from fusewright.ops.known import tensor_of
from fusewright.ops.quantized import FLOAT8, saturating_cast


class Result(NamedTuple):
    """As PyTorch has worked it out. For an operator with several results, this is the first."""

    dtype: DType
    shape: Shape


Lowering = TypeVar("Lowering", bound=Callable[..., Any])
Value = Proxy | float  # a number may be a run-time extent, or a `Formula`

LOWERINGS: dict[Any, Callable[..., Any]] = {}


def operators_named(names: str) -> list[Any]:
    """A name such as `max.dim` is one overload, and `add` is all. The default namespace is aten."""
    paths = (name if "::" in name else f"aten::{name}" for name in names.split())
    return [operator.attrgetter(path.replace("::", "."))(torch.ops) for path in paths]


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators_named(names), lowering))
        return lowering

    return register


def lowering_of(target: Any) -> Callable[..., Any] | None:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    keys = target, target.overloadpacket, target._schema.name
    return next(filter(None, map(LOWERINGS.get, keys)), None)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(f"{otherwise} is not supported")


@functools.cache
def _saturates(dtype: DType) -> bool:
    """Whether the installed PyTorch clamps what overflows a type, as 2.12 began to for E4M3."""
    with _disable_current_modes():
        infinity = torch.tensor(math.inf, device="cpu")
        return math.isfinite(infinity.to(TORCH_TYPES[dtype]).float().item())


def converted(value: Value, dtype: DType) -> Proxy:
    """A tensor or a number in this type. An integer that is too large wraps, as in PyTorch."""
    given: object = value
    if isinstance(given, Formula):
        value = tensor_of(given)
    if not isinstance(value, Proxy):
        if dtype.is_integer and not is_dynamic(value):
            return constant(np.asarray(value).astype(dtype.numpy))
        if dtype not in FLOAT8:
            return constant(value, dtype)
        value = constant(value, DType.F32)
    if value.dtype is dtype:
        return value
    if value.dtype.is_float and dtype.is_integer and dtype.bits < 32:
        value = value.cast(DType.I32)  # so that it wraps from there, where a cast would saturate
    elif dtype.wide is not dtype and value.dtype.bits >= 32:
        value = value.cast(DType.F32)  # PyTorch rounds twice
    return (
        saturating_cast(value, dtype)
        if dtype in FLOAT8 and _saturates(dtype)
        else value.cast(dtype)
    )


def axes_in(x: Proxy, dim: int | Sequence[int] | None) -> list[int]:
    """None and an empty list both mean all axes. A scalar accepts axis 0, and has none."""
    listed = [dim] if isinstance(dim, int) else dim
    return resolve_axes(listed, x.rank) if listed and x.rank else list(range(x.rank))
