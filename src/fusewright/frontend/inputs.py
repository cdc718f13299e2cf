"""What any front end says about a model's inputs. A saved program needs no more than this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.errors import FusewrightError, InputError
from fusewright.graph.nodes import Node


@dataclass(frozen=True)
class InputSpec:
    """A dimension is a number, a name, or None; a shape of None has unknown rank."""

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    optional: bool = False  # it has an initializer

    def check(self, shape: Sequence[int]) -> None:
        if (declared := self.shape) is None:
            return
        if len(shape) != len(declared):
            cause = f"its rank is {len(declared)}, not {len(shape)}"
        elif axes := [
            n for n, size in enumerate(declared) if isinstance(size, int) and size != shape[n]
        ]:
            cause = f"the size of axis {axes[0]} differs"
        else:
            return
        wanted, given = (
            ", ".join("?" if n is None else str(n) for n in s) for s in (declared, shape)
        )
        raise InputError(f"input {self.name!r} must have shape [{wanted}], not [{given}]: {cause}")


class NeedsValues(FusewrightError):
    """The graph's shapes depend on the values of these inputs, which must be passed as well."""

    def __init__(self, names: Iterable[str], nodes: Iterable[Node] = ()) -> None:
        self.names, self.nodes = tuple(names), tuple(nodes)  # the latter are what is wanted
        self.origin = ""  # the model's node that wants them
        super().__init__(self.names)

    def __str__(self) -> str:
        listed = ", ".join(map(repr, self.names))
        return f"the model cannot be compiled without the values of the inputs {listed}"
