"""What is known at import: shape arithmetic and other small constants."""

from __future__ import annotations

from collections.abc import Iterable

from fusewright.dtypes import Array
from fusewright.errors import FusewrightError, InputError, ModelError
from fusewright.graph import reference
from fusewright.graph.builder import Tensor, constant
from fusewright.graph.nodes import Constant, Input, Node, Opaque, in_order

_LARGEST_RESULT = 256  # elements
_LARGEST_STEP = 4096  # elements of an intermediate value
_FREE_BYTES = 64  # a result this small is worth folding even if it outgrows its sources


class NeedsValues(FusewrightError):
    """The graph's shapes depend on the values of these inputs, which must be passed as well."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)
        super().__init__(self.names)

    def __str__(self) -> str:
        listed = ", ".join(map(repr, self.names))
        return f"the model cannot be compiled without the values of the inputs {listed}"


def _fold(node: Node) -> Array:
    try:
        return reference.fold(node)
    except InputError as error:  # no input is involved, so the model is at fault
        raise ModelError(str(error)) from None


def value_of(tensor: Tensor) -> Array:
    """The value of a tensor that an operator must know, such as a shape."""
    if isinstance(tensor.node, Constant):
        return tensor.node.value
    if names := [node.name for node in in_order([tensor.node]) if isinstance(node, Input)]:
        raise NeedsValues(names)
    return _fold(tensor.node)


def is_zero(tensor: Tensor) -> bool:
    """Whether every element is known at import to be zero."""
    try:
        return not value_of(tensor).any()
    except NeedsValues:
        return False


class Folder:
    """Replaces small results by constants. It never looks below a result that it has left."""

    def __init__(self) -> None:
        self.left: set[Node] = set()

    def __call__(self, tensor: Tensor) -> Tensor:
        node = tensor.node
        if isinstance(node, Constant):
            return tensor
        if node.size <= _LARGEST_RESULT and (sources := self._sources(node)) is not None:
            available = sum(source.value.nbytes for source in sources)
            if node.size * node.dtype.bytes <= max(available, _FREE_BYTES):
                return constant(_fold(node))
        self.left.add(node)
        return tensor

    def _sources(self, root: Node) -> list[Constant] | None:
        """The constants that a node is cheaply computed from, if it is."""
        sources, seen, pending = [], {root}, [root]
        while pending:
            node = pending.pop()
            if isinstance(node, Constant):
                sources.append(node)
            elif isinstance(node, Input | Opaque) or node in self.left or node.size > _LARGEST_STEP:
                return None
            fresh = set(node.operands) - seen
            seen |= fresh
            pending.extend(fresh)
        return sources
