"""A model's feeds from the command line: read from files, or else made up."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import InputError
from fusewright.frontend.inputs import InputSpec, NeedsValues
from fusewright.frontend.onnx.model import OnnxModel
from fusewright.graph.nodes import Check, Graph, Input, Node, Read, Shape, in_order, underlying
from fusewright.session.recipe import Recipe
from fusewright.session.signature import UNKNOWN, Given, Signature
from fusewright.tools.cli.files import read_named

_SIZE = re.compile(r"\?|([0-9]+)(?:\.\.([0-9]+))?")


def gather_feeds(
    recipe: Recipe, sources: Sequence[str], shape_options: Sequence[str], seed: int
) -> tuple[dict[str, Array], list[str]]:
    """The feeds, and the names of those that were made up."""
    feeds = read_named(sources, list(recipe.signature.inputs), "input")
    shapes = {name: array.shape for name, array in feeds.items()}
    given, specs = parse_shapes(shape_options), recipe.signature.inputs
    recipe.signature.check_names(shapes)
    for name, shape in shapes.items():
        wanted = given.get(name, shape)
        if wanted != shape and all(isinstance(size, int) for size in wanted):
            raise InputError(f"input {name!r} has shape {list(shape)}, not {list(wanted)}")
    asked = Signature(recipe.inputs, given)
    asked.check_shapes(shapes)
    shapes = _all_shapes(recipe.inputs, shapes, {**recipe.shapes, **asked.given})
    recipe.signature.check_shapes(shapes)
    missing = [name for name in specs if name not in feeds]
    bounds: dict[str, int] = {}
    divisors: set[str] = set()
    if any(specs[name].dtype.is_integer for name in missing):
        graph = _graph(recipe.model, shapes, feeds)
        checks = in_order(each for each in graph.effects if isinstance(each, Check))
        bounds, divisors = _index_bounds(graph), {n.name for n in checks if isinstance(n, Input)}
    random = np.random.default_rng(seed)
    for name in missing:
        feeds[name] = _made_up(
            specs[name], shapes[name], bounds.get(name), name in divisors, random
        )
    return feeds, missing


def parse_shapes(options: Sequence[str]) -> dict[str, tuple[Given, ...]]:
    shapes = {}
    for option in options:
        name, _, text = option.rpartition("=")
        sizes = [_SIZE.fullmatch(size) for size in (text.split("x") if text else [])]
        if not name or not all(sizes):
            raise InputError(
                "--shape takes a name and sizes, such as x=1x128, with 1..48 for a range and ? "
                f"for an open size, not {option!r}"
            )
        if name in shapes:
            raise InputError(
                f"--shape is given twice for input {name!r}; give one, or none to leave it open"
            )
        shapes[name] = tuple(_given(*size.groups()) for size in filter(None, sizes))
    return shapes


def _given(least: str | None, most: str | None) -> Given:
    if least is None:
        return None
    return int(least) if most is None else (int(least), int(most))


def _all_shapes(
    specs: Sequence[InputSpec], fed: Mapping[str, Shape], given: Mapping[str, Sequence[Given]]
) -> dict[str, Shape]:
    """An open dimension follows one of its name, best of all on the same axis, or else is 1.

    One with a range follows one of its name that has a size, or else takes its largest size.
    """
    by_name = {spec.name: spec.shape or () for spec in specs}
    sized = (zip(by_name[name], shape, strict=False) for name, shape in {**given, **fed}.items())
    met = {d: size for pairs in sized for d, size in pairs if isinstance(size, int)}

    def chosen(dimension: int | str | None, entry: Given) -> int | None:
        if not isinstance(entry, tuple):
            return entry
        is_named = isinstance(dimension, str) and dimension != UNKNOWN
        return met.get(dimension, entry[1]) if is_named else entry[1]

    known: dict[str, Sequence[int | None]] = {
        name: [*map(chosen, by_name[name] or [None] * len(shape), shape)]
        for name, shape in given.items()
    }
    signature = Signature(specs, known := {**known, **fed})
    by_axis = {
        (axis, dimension): size
        for spec in reversed(specs)
        for axis, (dimension, size) in enumerate(
            zip(spec.shape or (), known.get(spec.name, ()), strict=False)
        )
        if size is not None
    }

    def size(axis: int, dimension: int | str | None) -> int:
        if isinstance(dimension, str):
            return by_axis.get((axis, dimension), signature.hinted.get(dimension, 1))
        return 1 if dimension is None else dimension

    shapes = {}
    for name, spec in signature.inputs.items():
        if spec.shape is None:
            raise InputError(f"the model gives no rank for input {name!r}; pass its --shape")
        shapes[name] = tuple(size(*each) for each in enumerate(spec.shape))
    return shapes


def _graph(model: OnnxModel, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]) -> Graph:
    values: dict[str, Array] = {}
    while True:
        try:
            return model.graph(shapes, values)
        except NeedsValues as needed:
            if absent := sorted(set(needed.names) - feeds.keys()):
                raise InputError(
                    f"input {absent[0]!r} is used as a shape, so it cannot be random; "
                    "pass it with --input"
                ) from None
            if values.keys() >= set(needed.names):
                raise
            values |= {name: feeds[name] for name in needed.names}


def _index_bounds(graph: Graph) -> dict[str, int]:
    """For each input that is used as an index, the shortest axis that it indexes."""
    bounds: dict[str, int] = {}
    for node in in_order(graph.outputs.values()):
        if isinstance(node, Read):
            for extent, index in zip(node.source.shape, node.coordinates, strict=True):
                if isinstance(index, Node) and isinstance(source := underlying(index), Input):
                    bounds[source.name] = min(extent, bounds.get(source.name, extent))
    return bounds


def _made_up(
    spec: InputSpec, shape: Shape, bound: int | None, divides: bool, random: np.random.Generator
) -> Array:
    """Integers that are not plain indices are 0 or 1, which is safe for most other uses."""
    dtype = spec.dtype
    if ("mask" in spec.name.lower() or (divides and not dtype.is_float)) and bound is None:
        return np.ones(shape, dtype.numpy)
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape, np.float32), dtype.numpy)
    stop = 2 if bound is None or dtype is DType.BOOL else min(bound, int(dtype.limits[1]) + 1)
    return np.asarray(random.integers(0, max(stop, 1), shape), dtype.numpy)
