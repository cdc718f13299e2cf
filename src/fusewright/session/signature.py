"""A model's inputs, and the checks on the shapes and arrays that a caller gives for them."""

from __future__ import annotations

import difflib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.errors import InputError
from fusewright.frontend.inputs import InputSpec
from fusewright.graph.nodes import Shape
from fusewright.runtime.device import AnyArray
from fusewright.session.patterns import Range, axis_name

_MOST_LISTED = 12
LARGEST_END = (1 << 31) - 1  # of a range
UNKNOWN = "?"  # what some exporters name every open dimension

Shapes = Mapping[str, Sequence[int | Sequence[int] | None]]
Given = int | Range | None  # an entry of `shapes`


class Signature:
    """`inputs` holds those that must be fed, with the sizes that are `given` filled in.

    Exporters give one name to dimensions that differ, so a name is only a hint that they are equal.
    `hinted` has the sizes that names carry from the pinned inputs to the others, and `ranges` has
    each dimension that was given a range, which its name carries in the same way.
    """

    def __init__(self, specs: Iterable[InputSpec], shapes: Shapes | None = None) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self.inputs = {name: spec for name, spec in self._specs.items() if not spec.optional}
        self.given: dict[str, tuple[Given, ...]] = {}
        self.hinted: dict[str, int] = {}
        self.ranges: dict[str, Range] = {}
        if shapes is None:
            return
        if not isinstance(shapes, Mapping):
            raise InputError(f"shapes is a dict by input name, not a {type(shapes).__name__}")
        self.check_names(shapes)
        self.given = {name: _shape(name, shape) for name, shape in shapes.items()}
        self.inputs |= {name: self._narrowed(name, shape) for name, shape in self.given.items()}
        left = {dimension for spec in self.inputs.values() for dimension in spec.shape or ()}
        for dimension, (size, *others) in self._sizes(self.given).items():
            if dimension in left and dimension not in self.ranges and not others:
                self.hinted[dimension] = size

    def _narrowed(self, name: str, shape: Sequence[Given]) -> InputSpec:
        spec = self.inputs[name]
        declared = [None] * len(shape) if spec.shape is None else spec.shape
        if len(shape) != len(declared):
            raise InputError(
                f"input {name!r} must have shape {_shown(declared)}, not {_shown(shape)}: "
                f"its rank is {len(declared)}, not {len(shape)}"
            )
        axes = list(declared)
        for axis, (own, given) in enumerate(zip(declared, shape, strict=True)):
            if isinstance(own, int) and given not in (None, own, (own, own)):
                raise InputError(
                    f"input {name!r} must have shape {_shown(declared)}, not {_shown(shape)}: "
                    f"the size of axis {axis} differs"
                )
            if isinstance(given, tuple):
                is_named = isinstance(own, str) and own != UNKNOWN
                is_shared = is_named and self.ranges.get(str(own), given) == given
                axes[axis] = dimension = str(own) if is_shared else axis_name(name, axis)
                self.ranges[dimension] = given
            elif given is not None:
                axes[axis] = given
        return replace(spec, shape=tuple(axes))

    @property
    def static_shapes(self) -> dict[str, Shape] | None:
        """Every input's shape, unless a dimension is neither known nor hinted."""
        shapes = {}
        for name, spec in self.inputs.items():
            sizes = [self.hinted.get(d) if isinstance(d, str) else d for d in spec.shape or ()]
            shapes[name] = tuple(size for size in sizes if size is not None)
            if spec.shape is None or None in sizes:
                return None
        return shapes

    def check_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.inputs:
                continue
            if name in self._specs:
                raise InputError(
                    f"input {name!r} has an initializer, which is compiled in as a constant; "
                    "to feed it, remove the initializer from the model"
                )
            nearest = difflib.get_close_matches(str(name), self.inputs, 1, cutoff=0.4)
            hint = f"did you mean {nearest[0]!r}? It" if nearest else "it"
            raise InputError(
                f"the model has no input {name!r}; {hint} takes {_listed(self.inputs)}"
            )

    def check_shapes(self, shapes: Mapping[str, Shape]) -> None:
        for name, shape in shapes.items():
            self.inputs[name].check(shape)
            for axis, (given, size) in enumerate(
                zip(self.given.get(name, ()), shape, strict=False)
            ):
                if isinstance(given, tuple) and not given[0] <= size <= given[1]:
                    raise InputError(
                        f"input {name!r} has size {size} on axis {axis}, outside its range "
                        f"{_shown([given])[1:-1]}; compile the model with a range that holds it"
                    )

    def disagreement(self, shapes: Mapping[str, Shape]) -> str | None:
        """Says where one name has two sizes, if anywhere."""
        for dimension, inputs in self._sizes(shapes).items():
            if len(inputs) > 1:
                one, other, *_ = (f"{size} in input {name!r}" for size, name in inputs.items())
                return f"dimension {dimension!r} is {one}, but {other}"
        return None

    def _sizes(self, shapes: Mapping[str, Sequence[Given]]) -> dict[str, dict[int, str]]:
        """The sizes of each named dimension, with the first input that has each."""
        sizes = defaultdict[str, dict[int, str]](dict)
        for name, shape in shapes.items():
            for dimension, size in zip(self._specs[name].shape or (), shape, strict=False):
                if isinstance(dimension, str) and dimension != UNKNOWN and isinstance(size, int):
                    sizes[dimension].setdefault(size, name)
        return sizes

    def accept(
        self, feeds: Mapping[str, object], as_tensor: Callable[[object], AnyArray]
    ) -> dict[str, AnyArray]:
        """The feeds in the model's order, with their names and types checked."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"feeds are a dict by input name, not a {type(feeds).__name__}")
        if feeds.keys() != self.inputs.keys():
            self.check_names(feeds)
            missing = [name for name in self.inputs if name not in feeds]
            raise InputError(f"missing input{'s' * (len(missing) > 1)}: {_listed(missing)}")
        tensors = {}
        for name, spec in self.inputs.items():
            try:
                tensor = tensors[name] = as_tensor(feeds[name])
            except InputError as error:
                raise InputError(f"input {name!r} cannot be used: {error}") from error
            wanted = spec.dtype.numpy
            if tensor.dtype != wanted and tensor.dtype.name != wanted.name:  # any byte order
                raise InputError(
                    f"input {name!r} must be {wanted}, not {tensor.dtype.name}; convert it first"
                )
        return tensors


def _shape(name: str, entries: Any) -> tuple[Given, ...]:
    try:
        shape = tuple(map(_entry, entries))
    except (TypeError, ValueError):
        raise InputError(
            f"the shape of {name!r} must be a sequence of sizes, not {entries!r}; each is a "
            "number from 0 up, None for an open one, or a pair (least, most)"
        ) from None
    for axis, given in enumerate(shape):
        if isinstance(given, tuple) and not given[0] <= given[1] <= LARGEST_END:
            fault = "ends before it starts" if given[0] > given[1] else f"passes {LARGEST_END:,}"
            raise InputError(
                f"the range {_shown([given])[1:-1]} on axis {axis} of {name!r} {fault}; "
                "give the least size and then the most, or leave the axis open"
            )
    return shape


def _entry(entry: Any) -> Given:
    if isinstance(entry, tuple | list):
        least, most = map(_size, entry)
        return least, most
    return None if entry is None else _size(entry)


def _size(entry: Any) -> int:
    if (size := operator.index(entry)) < 0:
        raise ValueError(size)
    return size


def _shown(shape: Sequence[Given | str]) -> str:
    parts = ("?" if n is None else f"{n[0]}..{n[1]}" if isinstance(n, tuple) else n for n in shape)
    return f"[{', '.join(map(str, parts))}]"


def _listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    more = f" and {len(quoted) - _MOST_LISTED} more" if len(quoted) > _MOST_LISTED else ""
    return (", ".join(quoted[:_MOST_LISTED]) or "none") + more
