"""Puts one launch of a kernel in a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import ORIGIN, greatest, is_dynamic
from fusewright.core.index import Index
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.graph.nodes import Opaque, Routine, Shape
from fusewright.kernel.arguments import TensorType, Traced
from fusewright.language.definition import Definition, define
from fusewright.language.indices import to_value
from fusewright.language.memory import Array as FlatArray
from fusewright.language.specialise import specialise
from fusewright.language.tile.tensor import Tensor
from fusewright.target.chip import Chip

MOST_ELEMENTS = 1 << 30  # so that offsets have 32 bits

Type = tuple[DType, Shape]
# The blocks and the threads in each, for a chip, the first argument's shape and the constants.
Geometry = Callable[..., tuple[int, int]]


@dataclass(frozen=True)
class _Recipe:
    """Equal ones share a kernel."""

    kernel: Definition
    geometry: Geometry
    types: tuple[Type, ...]
    constants: tuple[Hashable, ...]

    def __call__(self, chip: Chip) -> Traced:
        blocks, threads = self.geometry(chip, self.types[0][1], *self.constants)
        arguments = [*(_tensor_type(*each) for each in self.types), *self.constants]
        most = min(greatest(blocks), MOST_ELEMENTS)
        traced = specialise(self.kernel, chip, arguments, threads, (most,))
        return replace(traced, blocks=Index.of(blocks)) if is_dynamic(blocks) else traced


def _tensor_type(dtype: DType, shape: Shape) -> TensorType:
    if not is_dynamic(*shape):
        return TensorType.dense(dtype, shape)
    (size,) = shape
    return TensorType(dtype, (min(greatest(size), MOST_ELEMENTS),), (1,), varies=True)


def array_of(tensor: Tensor) -> FlatArray:
    """In a kernel, a tensor's elements by their offsets."""
    assert isinstance(tensor.array, FlatArray)
    return tensor.array


def live(extent: int) -> Any:
    """In a kernel, a constant of its launch as a number, or as an int32 that each run passes."""
    return to_value(Index.of(extent)).to(DType.I32) if is_dynamic(extent) else extent


_defined = functools.cache(define)  # on first use, since rewriting a function's source is slow


def launch(
    function: Callable[..., None],
    geometry: Geometry,
    arguments: Sequence[Proxy],
    results: Sequence[Type],
    constants: Sequence[Hashable] = (),
    meaning: Callable[..., Sequence[Array]] | None = None,
    states: Sequence[Proxy] = (),
) -> list[Proxy]:
    """The kernel takes the arguments, the states, the results and the constants, in that order.

    It changes the `states` in place, so nothing else may read them. They come before the results.
    A vector of up to `MOST_ELEMENTS` may have a run-time extent, and so may a constant.
    `meaning` gives the same results in NumPy, for a launch that the reference may meet.
    """
    kernel = _defined(function)
    results = (*((each.dtype, each.shape) for each in states), *results)
    types = (*((each.dtype, each.shape) for each in arguments), *results)
    recipe = _Recipe(kernel, geometry, types, tuple(constants))
    places = tuple(range(len(states), len(states) + len(types)))
    routine = Routine(kernel.name, results, places, recipe, meaning, len(states))
    nodes = tuple(each.node for each in (*states, *arguments))
    return [
        Proxy(Opaque(dtype, b.extents_of(shape), ORIGIN.get(), routine, nodes, place))
        for place, (dtype, shape) in enumerate(results)
    ]
