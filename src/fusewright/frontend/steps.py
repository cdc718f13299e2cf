"""What the host does between the stages of a model. A saved program needs no more than this."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Index
from fusewright.graph.nodes import Graph, Shape

# A size: a number, a dimension by its name, or what follows from an earlier stage's dimensions.
Term = int | str | Index
Terms = tuple[Term, ...]


def term_of(extent: int) -> Term:
    return Index.of(extent) if is_dynamic(extent) else int(extent)


class Stage(Protocol):
    """A stretch of a model, whose inputs' types only a run may show."""

    def graph(
        self, types: Mapping[str, DType], shapes: Mapping[str, Shape], values: Mapping[str, Array]
    ) -> Graph: ...

    def key(self) -> Hashable:
        """Equal for stages that compute the same, for as long as one of them lives."""


@dataclass(frozen=True)
class Trim:
    """The host keeps the first `count` rows of `padded`."""

    padded: str
    count: str
    result: str
    dimension: str  # the count's name, which is the same for counts of one mask


def count_name(counted: str) -> str:
    return f"count of {counted}"


@dataclass(frozen=True)
class HostLoop:
    """Its body takes the `counter`, the `state` and what is `fixed`.

    The body gives whether to go on (if there is a `going`), the next state, and rows to stack.
    """

    origin: str
    trips: str
    going: str
    initial: tuple[str, ...]
    counter: str
    state: tuple[str, ...]
    fixed: tuple[str, ...]
    next_state: tuple[str, ...]
    rows: Mapping[str, DType | None]  # with the types that the model declares
    results: tuple[str, ...]  # the last state, and then the stacks


@dataclass(frozen=True, eq=False)
class Handover:
    """What a graph knows of the values that a later stage reads.

    Where a loop has a say, a shape is a guess, and may have too few axes.
    """

    origin: str  # the model's node at which the stage begins
    shapes: Mapping[str, Terms]
    measured: Mapping[str, Terms]  # the elements of those that follow from dimensions alone


@dataclass(frozen=True, eq=False)
class Rest:
    """What follows a graph: steps on the host, and then a stage that gives the missing outputs."""

    passed: Mapping[str, str]  # values that are the graph's inputs, by their other names
    settled: Mapping[str, Array]  # constants that the host reads
    trims: tuple[Trim, ...]
    loops: tuple[HostLoop, ...]
    outputs: tuple[str, ...]
    handovers: tuple[Handover, ...]  # to each loop's body, and then to the last stage
    stages: tuple[Stage, ...]  # in the same order; a plan does not keep them
