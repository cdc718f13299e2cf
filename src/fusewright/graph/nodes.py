"""The graph: a few tensor primitives. Every operator of a frontend expands to these."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import dimensions_in, fixed
from fusewright.core.index import Axis, Index, flatten
from fusewright.core.scalar import Op, evaluate

if TYPE_CHECKING:
    from fusewright.kernel.arguments import Traced
    from fusewright.target.chip import Chip

Shape = tuple[int, ...]


def axes_of(extents: Sequence[Index | int]) -> tuple[Axis, ...]:
    """The axes in which a tensor of these extents states its indices."""
    return tuple(Axis.of(f"i{place}", extent) for place, extent in enumerate(extents))


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    dtype: DType
    extents: tuple[Index, ...]
    origin: str  # the model's node that this came from

    @cached_property
    def shape(self) -> Shape:
        return tuple(each.number for each in self.extents)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.extents)

    @property
    def rank(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def operands(self) -> tuple[Node, ...]:
        """The nodes that its fields hold, in order."""
        values = _own_fields(self).values()
        held = (each for v in values for each in (v if isinstance(v, tuple) else (v,)))
        return tuple(each for each in held if isinstance(each, Node))


def _own_fields(node: Node) -> dict[str, Any]:
    """Those that not every node has."""
    return {name: getattr(node, name) for name in node.__match_args__[len(Node.__match_args__) :]}


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    name: str
    mutable: bool = False  # an `Update` or a routine writes into the caller's buffer


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: Array  # of this node's type and shape


@dataclass(frozen=True, eq=False, repr=False)
class Sealed(Constant):
    """A constant that kernels load, however regular it is, so their code does not depend on it."""


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """An index over this node's axes, as int64 data."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Read(Node):
    """`source` at other coordinates: reshape, transpose, slice, broadcast and gather.

    A coordinate is an index over this node's axes that stays within the source, or an integer
    node of this node's shape. In those, a negative value counts from the end, and a value out of
    range is an error at run time.
    """

    source: Node
    coordinates: tuple[Index | Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """A scalar operation on arguments that all have this node's shape."""

    op: Op
    arguments: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Refined(Map):
    """A select that always takes its first choice, which is the second with less rounding.

    The laws may take the second, whose formula is plain.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Folds the last axis of a numeric `source` away, by ADD, MUL, MAX or MIN."""

    op: Op
    source: Node


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """The running ADD, MUL, MAX or MIN along an axis, which is carried in a wide type.

    Fusion never sees one: `ops/lowering.py` replaces it, in a way that suits the chip.
    """

    op: Op
    source: Node
    axis: int
    exclusive: bool  # an element does not count towards its own total
    reverse: bool


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Node):
    """The int64 positions of the best values along the last axis of `source`, best first.

    The earlier of two equal values wins, -0 equals 0, and NaN is larger than any number.
    """

    source: Node
    largest: bool


@dataclass(frozen=True, eq=False, repr=False)
class Update(Node):
    """`target`, with each of `values` written where it lies, but along `axis` at its `places`.

    No two go to the same element.
    """

    target: Node
    values: Node
    axis: int
    places: Node


@dataclass(frozen=True, eq=False, repr=False)
class Check(Node):
    """An effect: the run fails if `source`, one bool, says that a divisor is zero."""

    source: Node


@dataclass(frozen=True, eq=False)
class Routine:
    """One launch of a kernel that is no loop nest: a user's, or the compiler's own."""

    name: str
    results: tuple[tuple[DType, Shape], ...]
    places: tuple[int, ...]  # of the kernel's tensors, among the arguments and then the results
    trace: Callable[[Chip], Traced]  # equal ones give the same kernel
    meaning: Callable[..., Sequence[Array]] | None = None  # its results in NumPy, for the reference
    states: int = 0  # its first results are its first arguments, which it changes in place


@dataclass(frozen=True, eq=False, repr=False)
class Opaque(Node):
    """The result at `place` of a routine, whose arguments and results are all stored whole."""

    routine: Routine
    arguments: tuple[Node, ...]
    place: int


def with_operands(node: Node, operands: Sequence[Node]) -> Node:
    """The same operation on other operands, or the node itself if they are its own."""
    if tuple(operands) == node.operands:
        return node
    fresh = iter(operands)

    def swapped(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(swapped, value))
        return next(fresh) if isinstance(value, Node) else value

    return replace(node, **{name: swapped(value) for name, value in _own_fields(node).items()})


def are_alike(a: Node, b: Node) -> bool:
    """Whether two nodes are the same operations on the same nodes. It suits shallow ones."""
    if a is b or (a.dtype, a.extents) != (b.dtype, b.extents):
        return a is b
    match a, b:
        case Constant(), Constant():
            alike = a.value.tobytes() == b.value.tobytes()
        case Iota(), Iota():
            alike = a.index is b.index
        case Read(), Read():
            alike = a.coordinates == b.coordinates
        case (Map(op=one), Map(op=other)) | (Reduce(op=one), Reduce(op=other)):
            alike = one is other
        case _:
            alike = False
    return alike and all(map(are_alike, a.operands, b.operands))


def converted(node: Node, dtype: DType) -> Node:
    return Map(dtype, node.extents, node.origin, Op.CAST, (node,))


def dimensions_of(node: Node) -> set[str]:
    """Those that a node's own shape or indices use."""
    others = (node.index,) if isinstance(node, Iota) else getattr(node, "coordinates", ())
    indices = (each for each in (*node.extents, *others) if isinstance(each, Index))
    return set().union(*map(dimensions_in, indices))


def at_sizes(roots: Iterable[Node], sizes: Mapping[str, int]) -> dict[Node, Node]:
    """Each node that the roots need, with numbers for its run-time extents."""
    made: dict[Node, Node] = {}

    def known(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(known, value))
        if isinstance(value, Index):
            return fixed(value, sizes)
        return made[value] if isinstance(value, Node) else value

    for node in in_order(roots):
        fields = {n: known(v) for n, v in {"extents": node.extents, **_own_fields(node)}.items()}
        if isinstance(node, Constant):  # an empty one may have a run-time extent
            fields["value"] = node.value.reshape([*map(int, fields["extents"])])
        made[node] = replace(node, **fields)
    return made


def in_order(roots: Iterable[Node], without: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, operands first. It does not look into `without`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and node not in without:
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return order


def users_among(nodes: Iterable[Node]) -> defaultdict[Node, list[Node]]:
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    return users


def is_dot(node: Reduce) -> bool:
    term = underlying(node.source)
    is_product = isinstance(term, Map) and term.op is Op.MUL
    return node.op is Op.ADD and is_product


def is_extreme(node: Node) -> bool:
    """Whether it is the least or the greatest element of a whole tensor."""
    return isinstance(node, Reduce) and node.op in (Op.MAX, Op.MIN) and not node.rank


def is_reshape(node: Node) -> TypeGuard[Read]:
    """Whether it has its source's elements, in the same order."""
    if not isinstance(node, Read) or node.size != node.source.size or len(node.operands) > 1:
        return False
    at = [each for each in node.coordinates if isinstance(each, Index)]
    return flatten(at, node.source.shape) == flatten([x.index for x in node.axes], node.shape)


def underlying(node: Node) -> Node:
    """What it is a view or a conversion of."""
    while isinstance(node, Read) or (isinstance(node, Map) and node.op is Op.CAST):
        node = node.operands[0]
    return node


def views_of(node: Node) -> tuple[tuple[Read, ...], Node]:
    """Its views, the outermost first, and what lies under those and conversions between floats."""
    views: list[Read] = []
    while len(node.operands) == 1:
        if isinstance(node, Read):
            views.append(node)
        elif not (isinstance(node, Map) and node.op is Op.CAST and node.operands[0].dtype.is_float):
            break
        node = node.operands[0]
    return tuple(views), node


def viewed(node: Node, views: Sequence[Read]) -> Node:
    """Under the views that another node of its shape has."""
    for view in reversed(views):
        node = replace(view, dtype=node.dtype, source=node)
    return node


def number_of(node: Node) -> float | None:
    """The one number that it is a view or a conversion of, as its own type rounds it."""
    found = underlying(node)
    if not (isinstance(found, Constant) and found.value.size == 1) or found.dtype.is_coded:
        return None
    return float(evaluate(Op.CAST, [found.value], node.dtype).flat[0])


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Input, ...]
    outputs: Mapping[str, Node]
    effects: tuple[Node, ...] = ()  # updates and checks, which happen whatever the outputs read
    rest: Any = None  # what is left of the model, if the host must look at data to go on

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs.values(), *self.effects]

    def rebuilt(self, made: Mapping[Node, Node]) -> Graph:
        """The graph with each root replaced."""
        outputs = {name: made[node] for name, node in self.outputs.items()}
        return replace(self, outputs=outputs, effects=tuple(made[node] for node in self.effects))

    def rewritten(self, rule: Callable[[Node], Node]) -> Graph:
        """Each node gives way to what `rule` makes of it, once its operands have."""
        return self.remade(lambda _, node: rule(node))

    def remade(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """As `rewritten`, but the rule gets each node as it was, and then with its new operands."""
        made: dict[Node, Node] = {}
        for node in in_order(self.roots):
            made[node] = rule(node, with_operands(node, [made[each] for each in node.operands]))
        return self.rebuilt(made)

    def __str__(self) -> str:
        nodes = in_order([*self.inputs, *self.roots])
        names = {node: f"%{place}" for place, node in enumerate(nodes)}
        lines = [
            f"{names[node]}: {node.dtype}{list(node.extents)} = {_describe(node, names)}"
            for node in nodes
        ]
        lines += [f"output {name!r} = {names[node]}" for name, node in self.outputs.items()]
        return "\n".join(lines)


def _describe(node: Node, names: Mapping[Node, str]) -> str:
    match node:
        case Input():
            return f"input {node.name!r}"
        case Constant():
            return f"constant {node.value.tolist() if node.size <= 8 else '...'}"
        case Iota():
            return str(node.index)
        case Read():
            parts = (names[c] if isinstance(c, Node) else str(c) for c in node.coordinates)
            return f"{names[node.source]}[{', '.join(parts)}]"
        case Map():
            return f"{node.op.value}({', '.join(names[each] for each in node.arguments)})"
        case Update():
            target, values, places = (names[each] for each in node.operands)
            return f"{target} with {values} along {node.axis} at {places}"
        case Opaque():
            arguments = ", ".join(names[each] for each in node.arguments)
            return f"{node.routine.name}({arguments})[{node.place}]"
        case Reduce():
            return f"reduce {node.op.value}({names[node.source]})"
        case Scan():
            flags = " exclusive" * node.exclusive + " reverse" * node.reverse
            return f"scan{flags} {node.op.value}({names[node.source]}) along {node.axis}"
        case Check():
            return f"fail if {names[node.source]}"
        case TopK():
            return f"{'largest' if node.largest else 'smallest'}({names[node.source]})"
    raise TypeError(node)
