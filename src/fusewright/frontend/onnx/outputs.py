"""The types and shapes of a model's outputs, as far as they are known before a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnx import ModelProto, ValueInfoProto, shape_inference

from fusewright.core.dtypes import DType
from fusewright.core.extents import Assumptions, assuming, is_dynamic
from fusewright.core.index import Index
from fusewright.errors import FusewrightError
from fusewright.frontend.onnx.file import declared_shape, declared_type
from fusewright.frontend.onnx.model import OnnxModel

Dimensions = Sequence[int | str | None]

# What holds at all of these that the model takes is reported for every size.
_TRIED_SIZES = (2, 64, 1024)


class Typed(NamedTuple):
    dtype: DType | None
    shape: Dimensions | None


def output_types(
    skeleton: bytes,
    read: Callable[[], OnnxModel],
    inputs: Mapping[str, Dimensions | None],
    ranges: Mapping[str, tuple[int, int]],
) -> dict[str, Typed]:
    """A dimension that is as long as an input's has its name. Any other keeps its declared one."""
    proto = ModelProto.FromString(skeleton)
    names = {each for shape in inputs.values() for each in shape or () if isinstance(each, str)}
    found = {each.name: _typed(each) for each in proto.graph.output}

    def is_whole(typed: Typed) -> bool:
        shape = [None] if typed.shape is None else typed.shape
        return bool(typed.dtype) and all(isinstance(n, int) or n in names for n in shape)

    if names and all(map(is_whole, found.values())):
        return found
    trials = list(_imported(read, inputs, ranges))
    inferred = {} if trials and found.keys() <= trials[0].keys() else _inferred(proto, inputs)
    for name, declared in found.items():
        if seen := [trial[name] for trial in trials if name in trial]:
            found[name] = _named(_agreed(seen), declared, names)
        elif name in inferred:
            found[name] = _named(inferred[name], declared, names)
    return found


def _typed(value: ValueInfoProto) -> Typed:
    return Typed(declared_type(value), declared_shape(value))


def _imported(
    read: Callable[[], OnnxModel],
    inputs: Mapping[str, Dimensions | None],
    ranges: Mapping[str, tuple[int, int]],
) -> Iterator[dict[str, Typed]]:
    """The outputs of the model's first stage, for several sizes if they assume anything."""
    if None in inputs.values():
        return
    axes = {
        name: [f"{name}[{axis}]" if n is None else n for axis, n in enumerate(shape or ())]
        for name, shape in inputs.items()
    }
    named = {n for shape in inputs.values() for n in shape or () if isinstance(n, str)}
    dimensions = {n for shape in axes.values() for n in shape if isinstance(n, str)}
    limits = {n: ranges.get(n, (1, _TRIED_SIZES[-1])) for n in dimensions}
    for size in _TRIED_SIZES if dimensions else [0]:
        assumed = Assumptions({n: min(max(size, a), b) for n, (a, b) in limits.items()})
        with suppress(FusewrightError), assuming(assumed):
            extents: dict[int | str, int] = {
                n: assumed.dimension(n, min(max(a, 1), b), b) for n, (a, b) in limits.items()
            }
            shapes = {
                name: tuple(extents[n] if isinstance(n, str) else n for n in shape)
                for name, shape in axes.items()
            }
            outputs = read().graph(shapes).outputs
            names = {Index.of(extents[n]): n for n in named}
            yield {
                name: Typed(
                    node.dtype,
                    [names.get(Index.of(n)) if is_dynamic(n) else n for n in node.shape],
                )
                for name, node in outputs.items()
            }
            if not assumed.made:
                return


def _agreed(seen: Sequence[Typed]) -> Typed:
    shapes = [each.shape or () for each in seen]
    if len({*map(len, shapes)}) > 1:
        return Typed(seen[0].dtype, None)
    axes = zip(*shapes, strict=True)
    return Typed(seen[0].dtype, [sizes[0] if len({*sizes}) == 1 else None for sizes in axes])


def _inferred(proto: ModelProto, inputs: Mapping[str, Dimensions | None]) -> dict[str, Typed]:
    """By ONNX's own rules, which see past a branch, a loop or a size that depends on data."""
    for value in proto.graph.input:
        given = inputs.get(value.name) or ()
        for dimension, size in zip(value.type.tensor_type.shape.dim, given, strict=False):
            dimension.Clear()
            if size is not None:
                setattr(dimension, "dim_value" if isinstance(size, int) else "dim_param", size)
    try:
        outputs = shape_inference.infer_shapes(proto, data_prop=True).graph.output
    except shape_inference.InferenceError:
        return {}
    return {each.name: _typed(each) for each in outputs}


def _named(found: Typed, declared: Typed, names: set[str]) -> Typed:
    """Drops the names that inference made up, for the model's own."""
    if found.shape is None:
        return found
    own = declared.shape if len(declared.shape or ()) == len(found.shape) else None
    shape = [
        n if isinstance(n, int) or n in names else other if isinstance(other, str) else None
        for n, other in zip(found.shape, own or [None] * len(found.shape), strict=True)
    ]
    return Typed(found.dtype, shape)
