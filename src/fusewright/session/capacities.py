"""Decides which dimensions of a model become run-time values, and how large they may get."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fusewright.core.extents import (
    Assumptions,
    NeedsSizes,
    assuming,
    dimensions_in,
)
from fusewright.core.index import Size
from fusewright.errors import ModelError, UnsupportedError
from fusewright.frontend.inputs import NeedsValues
from fusewright.graph.nodes import Graph, Shape

# The first capacity of a leading axis, of a decoder's cache, and of any other axis.
LEAST_BATCH, LEAST_CACHE, LEAST_LENGTH = 32, 4096, 512
_GROWTH = 4

Sizes = dict[str, int]
Dimensions = tuple[int | str, ...]


@dataclass(frozen=True, eq=False)
class Coverage:
    """The sizes that one program can run."""

    fixed: Sizes
    capacities: Sizes
    assumptions: Assumptions

    def includes(self, sizes: Sizes) -> bool:
        return (
            sizes.keys() == self.fixed.keys() | self.capacities.keys()
            and all(sizes[name] == size for name, size in self.fixed.items())
            and all(1 <= sizes[name] <= most for name, most in self.capacities.items())
            and self.assumptions.hold_for(sizes)
        )


class History:
    """The sizes that a model has met. A dimension is dynamic from its second size on.

    Axes that share a name are one dimension, until the model takes shapes in which they differ.
    A negative number, which PyTorch may pass, is the size of another dimension.
    """

    def __init__(
        self,
        declared: Mapping[str, Sequence[int | str | None] | None],
        batches: Collection[str] | None = None,
    ) -> None:
        """`batches` are the dimensions that lead, by default the first of each shape of several."""
        self._declared = {name: _named(name, shape) for name, shape in declared.items() if shape}
        self._batches = batches
        self._first: Sizes = {}
        self._largest: Sizes = {}  # of the dimensions that have varied
        self._needed: set[str] = set()  # some operator must know these
        self._has_cache = False

    def sizes(self, shapes: Mapping[str, Shape]) -> Sizes:
        return dict(self._axes(shapes))

    def record(self, shapes: Mapping[str, Shape]) -> None:
        for name, size in self.sizes(shapes).items():
            first = self._first.setdefault(name, size)
            if size != first:
                self._largest[name] = max(size, self._largest.get(name, first))

    def fit(self, coverage: Coverage, shapes: Mapping[str, Shape]) -> Sizes | None:
        """None if a plan with this coverage is not for these shapes."""
        sizes = self._agreed_sizes(shapes)
        if sizes and coverage.includes(sizes) and self._step(shapes) <= coverage.fixed.keys():
            return sizes
        return None

    def generalise(
        self, shapes: Mapping[str, Shape], build: Callable[[Mapping[str, Shape]], Graph]
    ) -> tuple[Graph, Coverage] | None:
        """A graph for these shapes and many others, unless only an exact one will do."""
        if self._agreed_sizes(shapes) is None:
            build(shapes)  # a true mismatch raises here, and leaves the names as they were
            self._split(shapes)
        sizes, ceilings = self.sizes(shapes), dict[str, int]()
        self.record(shapes)
        while capacities := self._capacities(shapes, sizes, ceilings):
            assumptions = Assumptions(sizes)
            try:
                with assuming(assumptions):
                    graph = build(self._symbolic(shapes, capacities, assumptions))
            except NeedsSizes as needed:
                self._needed |= capacities.keys() & needed.names or capacities.keys()
                continue
            except (ModelError, UnsupportedError, NeedsValues):
                return None  # if the fault is the model's, the exact graph will say so in numbers
            if not self._has_cache and _outlasts(graph, self._tokens(shapes)):
                self._has_cache = True
                continue
            ceilings |= _allowed(assumptions, capacities)
            if capacities == self._capacities(shapes, sizes, ceilings):
                fixed = {name: size for name, size in sizes.items() if name not in capacities}
                return graph, Coverage(fixed, capacities, assumptions)
        return None

    def _dimensions(self, name: str, shape: Shape) -> Dimensions:
        return self._declared.get(name) or _named(name, [None] * len(shape))

    def _axes(self, shapes: Mapping[str, Shape]) -> list[tuple[str, int]]:
        return [
            (dimension, size) if size >= 0 else (f"-{dimension}", -size)
            for name, shape in shapes.items()
            for dimension, size in zip(self._dimensions(name, shape), shape, strict=True)
            if isinstance(dimension, str)
        ]

    def _agreed_sizes(self, shapes: Mapping[str, Shape]) -> Sizes | None:
        """None if a dimension has two sizes."""
        sizes = dict(axes := self._axes(shapes))
        return sizes if len(sizes) == len(set(axes)) else None

    def _split(self, shapes: Mapping[str, Shape]) -> None:
        """Axes that are still equal stay one dimension. The first axis keeps the name."""
        parts = defaultdict[str, dict[int, str]](dict)

        def part(dimension: str, size: int, own: str) -> str:
            name = parts[dimension].setdefault(size, own if parts[dimension] else dimension)
            if name != dimension:
                self._needed.discard(dimension)  # it may have been for the axis that leaves
                for met in (self._first, self._largest):
                    if dimension in met:
                        met[name] = met[dimension]
            return name

        self._declared = {
            name: tuple(
                part(each, shapes[name][axis], _own_name(name, axis, len(declared)))
                if isinstance(each, str)
                else each
                for axis, each in enumerate(declared)
            )
            for name, declared in self._declared.items()
        }

    def _tokens(self, shapes: Mapping[str, Shape]) -> Sizes:
        """The dimensions of the first input, which in a decoder are the batch and its tokens."""
        name = next(iter(shapes))
        return self.sizes({name: shapes[name]})

    def _step(self, shapes: Mapping[str, Shape]) -> set[str]:
        """A decoder's one-token step keeps its token shape, so that its weights meet vectors."""
        tokens = self._tokens(shapes) if self._has_cache else {}
        return set(tokens) if [*tokens.values()][-1:] == [1] else set()

    def _capacities(self, shapes: Mapping[str, Shape], sizes: Sizes, ceilings: Sizes) -> Sizes:
        leading = {self._dimensions(n, shape)[0] for n, shape in shapes.items() if len(shape) > 1}
        leading = leading if self._batches is None else {*self._batches}
        capacities = {}
        for name in sorted(sizes.keys() & self._largest.keys() - self._needed - self._step(shapes)):
            is_cache = self._has_cache and name not in self._tokens(shapes)
            capacity = LEAST_BATCH if name in leading else LEAST_CACHE if is_cache else LEAST_LENGTH
            while capacity < self._largest[name]:
                capacity *= _GROWTH
            capacities[name] = min(capacity, ceilings.get(name, capacity))
        return {name: most for name, most in capacities.items() if sizes[name] and most > 1}

    def _symbolic(
        self, shapes: Mapping[str, Shape], capacities: Sizes, made: Assumptions
    ) -> dict[str, Shape]:
        extents: dict[int | str, int] = {
            name: made.dimension(name, 1, most) for name, most in capacities.items()
        }

        def symbolic(dimension: int | str, size: int) -> int:
            return (
                extents.get(dimension, size) if size >= 0 else -extents.get(f"-{dimension}", -size)
            )

        return {
            name: tuple(map(symbolic, self._dimensions(name, shape), shape))
            for name, shape in shapes.items()
        }


def _own_name(name: str, axis: int, rank: int) -> str:
    return f"{name}[{axis} of {rank}]"


def _named(name: str, declared: Sequence[int | str | None]) -> Dimensions:
    return tuple(
        _own_name(name, axis, len(declared)) if each is None else each
        for axis, each in enumerate(declared)
    )


def _outlasts(graph: Graph, tokens: Sizes) -> bool:
    """Whether an output of several heads has a length that the tokens do not give, as caches do."""
    lengths = (extent for node in graph.outputs.values() for extent in node.extents[2:])
    return any(dimensions_in(length) - tokens.keys() for length in lengths)


def _allowed(assumptions: Assumptions, capacities: Sizes) -> Sizes:
    """No more than the model can take, as when it slices a table of positions."""
    allowed = dict(capacities)
    for index in (each.index for each in assumptions.made if each.is_negative):
        match index.terms:
            case ((Size(name), factor),) if factor > 0:
                allowed[name] = min(allowed[name], (-index.constant - 1) // factor)
    return allowed
