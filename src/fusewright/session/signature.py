"""A model's inputs, and the checks on the shapes and arrays that a caller gives for them."""

from __future__ import annotations

import difflib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from fusewright.errors import InputError
from fusewright.frontend.inputs import InputSpec
from fusewright.graph.nodes import Shape
from fusewright.runtime.device import AnyArray

_MOST_LISTED = 12
_UNKNOWN = "?"  # what some exporters name every open dimension


class Signature:
    """`inputs` holds those that must be fed, with the shapes that are `pinned` filled in.

    Exporters give one name to dimensions that differ, so a name is only a hint that they are equal.
    `hinted` has the sizes that names carry from the pinned inputs to the others.
    """

    def __init__(
        self, specs: Iterable[InputSpec], shapes: Mapping[str, Sequence[int]] | None = None
    ) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self.inputs = {name: spec for name, spec in self._specs.items() if not spec.optional}
        self.pinned: dict[str, Shape] = {}
        self.hinted: dict[str, int] = {}
        if shapes is None:
            return
        if not isinstance(shapes, Mapping):
            raise InputError(f"shapes is a dict by input name, not a {type(shapes).__name__}")
        self.check_names(shapes)
        self.pinned = pinned = {name: _shape(name, shape) for name, shape in shapes.items()}
        self.check_shapes(pinned)
        self.inputs |= {name: replace(self.inputs[name], shape=s) for name, s in pinned.items()}
        left = {dimension for spec in self.inputs.values() for dimension in spec.shape or ()}
        for dimension, (size, *others) in self._sizes(pinned).items():
            if dimension in left and not others:
                self.hinted[dimension] = size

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

    def disagreement(self, shapes: Mapping[str, Shape]) -> str | None:
        """Says where one name has two sizes, if anywhere."""
        for dimension, inputs in self._sizes(shapes).items():
            if len(inputs) > 1:
                one, other, *_ = (f"{size} in input {name!r}" for size, name in inputs.items())
                return f"dimension {dimension!r} is {one}, but {other}"
        return None

    def _sizes(self, shapes: Mapping[str, Shape]) -> dict[str, dict[int, str]]:
        """The sizes of each named dimension, with the first input that has each."""
        sizes = defaultdict[str, dict[int, str]](dict)
        for name, shape in shapes.items():
            for dimension, size in zip(self._specs[name].shape or (), shape, strict=False):
                if isinstance(dimension, str) and dimension != _UNKNOWN:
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


def _shape(name: str, sizes: Sequence[int]) -> Shape:
    problem = InputError(f"the shape of {name!r} must be a sequence of sizes, not {sizes!r}")
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise problem from None
    if any(size < 0 for size in shape):
        raise problem
    return shape


def _listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    more = f" and {len(quoted) - _MOST_LISTED} more" if len(quoted) > _MOST_LISTED else ""
    return (", ".join(quoted[:_MOST_LISTED]) or "none") + more
