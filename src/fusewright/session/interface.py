"""What a program takes and gives: names, types and shapes, as its user sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fusewright.errors import InputError
from fusewright.session.patterns import Range
from fusewright.session.recipe import Recipe
from fusewright.session.signature import LARGEST_END, UNKNOWN, Given, Shapes, Signature

if TYPE_CHECKING:
    from fusewright.frontend.onnx.exported import Ranges
    from fusewright.frontend.onnx.sources import ModelSource

Entry = int | str | Range | None


@dataclass(frozen=True)
class TensorInfo:
    """A dimension is a size, a range (least, most), a name, or None for unknown."""

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[Entry, ...] | None


def _entry(signature: Signature, dimension: int | str | None) -> Entry:
    if not isinstance(dimension, str) or dimension == UNKNOWN:
        return None if dimension == UNKNOWN else dimension
    return signature.ranges.get(dimension) or signature.hinted.get(dimension, dimension)


def _shape(signature: Signature, shape: Sequence[int | str | None] | None) -> Any:
    return None if shape is None else tuple(_entry(signature, each) for each in shape)


def inputs_of(signature: Signature) -> tuple[TensorInfo, ...]:
    specs = signature.inputs.values()
    return tuple(TensorInfo(x.name, x.dtype.numpy, _shape(signature, x.shape)) for x in specs)


def outputs_of(recipe: Recipe) -> tuple[TensorInfo, ...]:
    from fusewright.frontend.onnx.outputs import output_types

    signature = recipe.signature

    def dimensions(shape: Sequence[int | str | None]) -> list[int | str | None]:
        entries = zip(shape, _shape(signature, shape), strict=True)
        return [own if isinstance(entry, tuple) else entry for own, entry in entries]

    shapes = {
        name: None if spec.shape is None else dimensions(spec.shape)
        for name, spec in signature.inputs.items()
    }
    found = output_types(recipe.source.skeleton, lambda: recipe.model, shapes, signature.ranges)
    return tuple(
        TensorInfo(name, dtype and dtype.numpy, _shape(signature, shape))
        for name, (dtype, shape) in found.items()
    )


def recipe_of(
    source: ModelSource, shapes: Shapes | None, precision: str | None, *, tune: bool
) -> Recipe:
    model = source.read()
    if source.ranges:
        shapes = _within(Signature(model.inputs, shapes), source.ranges)
    return Recipe(model, shapes, precision, tune=tune)


def _within(signature: Signature, ranges: Mapping[str, Ranges]) -> Shapes | None:
    """The shapes that were given, with the model's own ranges for what they leave open."""
    shapes: dict[str, Sequence[Given]] = dict(signature.given)
    for info in inputs_of(signature):
        own = ranges.get(info.name, ())
        entries = list(shapes.get(info.name, [None] * len(own)))
        for axis, (entry, limits) in enumerate(zip(info.shape or (), own, strict=False)):
            if limits is None:
                continue
            least, most = limits[0], min(limits[1] or LARGEST_END + 1, LARGEST_END + 1)
            if not isinstance(entry, int | tuple):
                entries[axis] = (least, most) if most <= LARGEST_END else None
            elif not all(least <= end <= most for end in np.ravel(entry)):
                raise InputError(
                    f"input {info.name!r} was exported for sizes {least}..{limits[1] or ''} on "
                    f"axis {axis}, so it cannot have {entry}; export it with a wider range"
                )
        if any(each is not None for each in entries):
            shapes[info.name] = entries
    return shapes or None
