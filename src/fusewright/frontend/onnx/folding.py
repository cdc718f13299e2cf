"""What is known at import: shape arithmetic and other small constants."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from fusewright.core.dtypes import Array
from fusewright.core.extents import NeedsSizes, is_dynamic, tentatively
from fusewright.core.formulas import is_open
from fusewright.errors import UnsupportedError
from fusewright.frontend.inputs import NeedsValues
from fusewright.frontend.onnx import measures
from fusewright.frontend.onnx.limits import check_folded
from fusewright.graph.builder import Proxy, constant
from fusewright.graph.nodes import Constant, Input, Node, Opaque, dimensions_of, in_order
from fusewright.ops.known import folded, is_fed

_LARGEST_RESULT = 256  # elements
_LARGEST_STEP = 4096  # elements of an intermediate value
_FREE_BYTES = 64  # a result this small is worth folding even if it outgrows its sources


def value_of(tensor: Proxy) -> Array:
    """The value of a tensor that an operator must know, such as a shape. It may hold `Extent`s."""
    if isinstance(tensor.node, Constant):
        return tensor.node.value
    order = in_order([tensor.node])
    if names := [node.name for node in order if isinstance(node, Input)]:
        raise NeedsValues(names, [tensor.node])
    if any(map(dimensions_of, order)):
        return measures.evaluate(tensor.node)
    check_folded(order)
    return folded(tensor.node)


def is_zero(tensor: Proxy) -> bool:
    """Whether every element is known at import to be zero."""
    try:
        return not is_fed(tensor.node) and not value_of(tensor).any()
    except (NeedsValues, NeedsSizes, UnsupportedError):
        return False


def _is_within(node: Node, size: int) -> bool:
    return not is_dynamic(*node.shape) and node.size <= size


def _for_all_sizes(node: Node, known: Mapping[Node, Array]) -> Array | None:
    """The value of a node that is made from run-time extents, unless it needs an assumption."""
    with tentatively() as assumptions, suppress(NeedsSizes):
        value = measures.evaluate(node, known)
        if not assumptions.made:
            return value
    return None


def extents_in(tensor: Proxy) -> list[int] | None:
    """The elements of a small tensor that only extents lead to, if they assume nothing."""
    node = tensor.node
    if not (node.dtype.is_integer and _is_within(node, _LARGEST_RESULT)) or is_fed(node):
        return None
    value = _for_all_sizes(node, {}) if any(map(dimensions_of, in_order([node]))) else None
    return None if value is None else list(value.flat)


class Folder:
    """Replaces small results by constants. It never looks below a result that it has left."""

    def __init__(self) -> None:
        self.left: set[Node] = set()
        self._measured: set[Node] = set()  # of those, the small ones that only extents lead to
        self._values: dict[Node, Array] = {}  # of those in turn, the ones that assume nothing

    def __call__(self, tensor: Proxy) -> Proxy:
        node = tensor.node
        if isinstance(node, Constant) or node in self._measured:
            return tensor
        if _is_within(node, _LARGEST_RESULT) and (sources := self._sources(node)) is not None:
            available = sum(each.value.nbytes for each in sources if isinstance(each, Constant))
            if not all(isinstance(each, Constant) for each in sources):
                assumes = any(n in self._measured and n not in self._values for n in sources)
                value = None if assumes else _for_all_sizes(node, self._values)
                if value is not None:
                    if not is_open(*value.flat):
                        return constant(value.astype(node.dtype.numpy))
                    self._values[node] = value
                self._measured.add(node)
            elif node.size * node.dtype.bytes <= max(available, _FREE_BYTES):
                return constant(folded(node))
        self.left.add(node)
        return tensor

    def _sources(self, root: Node) -> list[Node] | None:
        """The constants and run-time extents that a node is cheaply computed from, if it is."""
        sources: list[Node] = []
        seen, pending = {root}, [root]
        while pending:
            node = pending.pop()
            if isinstance(node, Constant) or node in self._measured:
                sources.append(node)
                continue
            is_known = not isinstance(node, Input | Opaque) and node not in self.left
            if not (is_known and _is_within(node, _LARGEST_STEP)):
                return None
            if dimensions_of(node):
                sources.append(node)
            fresh = set(node.operands) - seen
            seen |= fresh
            pending.extend(fresh)
        return sources
