"""What any front end says about a model's inputs. A saved program needs no more than this."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.errors import FusewrightError
from fusewright.graph.nodes import Node


@dataclass(frozen=True)
class InputSpec:
    """A dimension is a number, a name, or None; a shape of None has unknown rank."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # it has an initializer


class NeedsValues(FusewrightError):
    """The graph's shapes depend on the values of these inputs, which must be passed as well."""

    def __init__(self, names: Iterable[str], nodes: Iterable[Node] = ()) -> None:
        self.names, self.nodes = tuple(names), tuple(nodes)  # the latter are what is wanted
        super().__init__(self.names)

    def __str__(self) -> str:
        listed = ", ".join(map(repr, self.names))
        return f"the model cannot be compiled without the values of the inputs {listed}"
