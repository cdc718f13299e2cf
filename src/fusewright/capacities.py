"""Decides which dimensions of a model become run-time values, and how large they may get."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.errors import ModelError, UnsupportedError
from fusewright.extents import Assumptions, NeedsSizes, assuming, extent_of, measure
from fusewright.frontend.onnx_model import InputSpec, NeedsValues
from fusewright.graph.nodes import LIVE_EXTENTS, LIVE_SLOTS, Graph, LiveShapes, Shape
from fusewright.index import Index, Size
from fusewright.runtime.device import Feeds, LiveFeeds

LEAST_BATCH, LEAST_LENGTH = 32, 512  # the first capacity of a leading axis, and of any other
_GROWTH = 4
_MOST_BYTES = 1 << 29  # spare capacity does not take a tensor past this

Sizes = dict[str, int]


@dataclass(frozen=True)
class Coverage:
    """The sizes that one program can run."""

    fixed: Sizes
    capacities: Sizes
    assumptions: Assumptions
    live: LiveShapes

    def includes(self, sizes: Sizes) -> bool:
        return (
            sizes.keys() == self.fixed.keys() | self.capacities.keys()
            and all(sizes[name] == size for name, size in self.fixed.items())
            and all(1 <= sizes[name] <= most for name, most in self.capacities.items())
            and self.assumptions.hold_for(sizes)
        )

    def feeds(self, tensors: Feeds, sizes: Sizes) -> LiveFeeds:
        slots = np.zeros(LIVE_SLOTS, np.int32)
        slots[: len(self.live.slots)] = [measure(index, sizes) for index in self.live.slots]
        shapes = {
            name: tuple(measure(extent, sizes) for extent in extents)
            for name, extents in self.live.outputs.items()
        }
        return LiveFeeds({**tensors, LIVE_EXTENTS: slots}, shapes)


class History:
    """The sizes that a model has met. A dimension is dynamic from its second size on."""

    def __init__(self, inputs: Mapping[str, InputSpec]) -> None:
        self._inputs = inputs
        self._first: Sizes = {}
        self._largest: Sizes = {}  # of the dimensions that have varied
        self._needed: set[str] = set()  # some operator must know these
        self._has_cache = False

    def sizes(self, shapes: Mapping[str, Shape]) -> Sizes:
        return {
            dimension: size
            for name, shape in shapes.items()
            for dimension, size in zip(self._dimensions(name, shape), shape, strict=True)
            if isinstance(dimension, str)
        }

    def _record(self, sizes: Sizes) -> None:
        for name, size in sizes.items():
            first = self._first.setdefault(name, size)
            if size != first:
                self._largest[name] = max(size, self._largest.get(name, first))

    def fits(self, coverage: Coverage, shapes: Mapping[str, Shape]) -> bool:
        return coverage.includes(self.sizes(shapes)) and self._step(shapes) <= coverage.fixed.keys()

    def generalise(
        self, shapes: Mapping[str, Shape], build: Callable[[Mapping[str, Shape]], Graph]
    ) -> tuple[Graph, Coverage] | None:
        """A graph for these shapes and many others, unless only an exact one will do."""
        sizes, ceilings = self.sizes(shapes), dict[str, int]()
        self._record(sizes)
        while capacities := self._capacities(shapes, sizes, ceilings):
            assumptions = Assumptions(sizes)
            try:
                with assuming(assumptions):
                    graph = build(self._symbolic(shapes, capacities))
            except NeedsSizes as needed:
                self._needed |= capacities.keys() & needed.names or capacities.keys()
                continue
            except (ModelError, UnsupportedError, NeedsValues):
                return None  # if the fault is the model's, the exact graph will say so in numbers
            if graph.live is None:
                return None
            self._has_cache |= any(map(_is_sum, graph.live.outputs.values()))
            ceilings |= _affordable(graph.live, sizes, _allowed(assumptions, capacities))
            if capacities == self._capacities(shapes, sizes, ceilings):
                fixed = {name: size for name, size in sizes.items() if name not in capacities}
                return graph, Coverage(fixed, capacities, assumptions, graph.live)
        return None

    def _dimensions(self, name: str, shape: Shape) -> list[int | str]:
        declared = self._inputs[name].shape or [None] * len(shape)
        unnamed = (f"{name}[{axis} of {len(shape)}]" for axis in range(len(shape)))
        return [own if each is None else each for each, own in zip(declared, unnamed, strict=True)]

    def _step(self, shapes: Mapping[str, Shape]) -> set[str]:
        """A decoder's one-token step keeps its token shape, so that its weights meet vectors."""
        if not self._has_cache:
            return set()
        name, shape = next(iter(shapes.items()))
        axes = list(zip(self._dimensions(name, shape), shape, strict=True))
        named = {dimension: size for dimension, size in axes if isinstance(dimension, str)}
        return set(named) if [*named.values()][-1:] == [1] else set()

    def _capacities(self, shapes: Mapping[str, Shape], sizes: Sizes, ceilings: Sizes) -> Sizes:
        leading = {self._dimensions(n, shape)[0] for n, shape in shapes.items() if len(shape) > 1}
        capacities = {}
        for name in sorted(sizes.keys() & self._largest.keys() - self._needed - self._step(shapes)):
            capacity = LEAST_BATCH if name in leading else LEAST_LENGTH
            while capacity < self._largest[name]:
                capacity *= _GROWTH
            capacities[name] = min(capacity, ceilings.get(name, capacity))
        return {name: most for name, most in capacities.items() if sizes[name] and most > 1}

    def _symbolic(self, shapes: Mapping[str, Shape], capacities: Sizes) -> dict[str, Shape]:
        extents: dict[int | str, int] = {
            name: extent_of(Size(name, 1, most).index) for name, most in capacities.items()
        }
        return {
            name: tuple(map(extents.get, self._dimensions(name, shape), shape))
            for name, shape in shapes.items()
        }


def _is_sum(extents: Iterable[Index]) -> bool:
    """Whether an output has an extent such as `past + tokens`."""
    return any(len(each.terms) + (each.constant > 0) > 1 for each in extents)


def _allowed(assumptions: Assumptions, capacities: Sizes) -> Sizes:
    """No more than the model can take, as when it slices a table of positions."""
    allowed = dict(capacities)
    for index in assumptions.negative:
        match index.terms:
            case ((Size(name), factor),) if factor > 0:
                allowed[name] = min(allowed[name], (-index.constant - 1) // factor)
    return allowed


def _affordable(live: LiveShapes, sizes: Sizes, capacities: Sizes) -> Sizes:
    """Halves the capacities that have most to spare, until no tensor is too large."""

    def largest(at: Sizes) -> int:
        return max((measure(size, at) for size in live.tensor_bytes), default=0)

    while largest(capacities) > _MOST_BYTES:
        halved = [{**capacities, n: most // 2} for n, most in capacities.items()]
        helpful = [
            each
            for each in halved
            if all(each[n] >= sizes[n] for n in each) and largest(each) < largest(capacities)
        ]
        if not helpful:
            break
        capacities = max(helpful, key=lambda each: min(each[n] / sizes[n] for n in each))
    return capacities
