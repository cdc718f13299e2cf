"""What a graph means, in NumPy. Floats are float64 from the inputs to the outputs.

Most nodes are computed whole, in order. A large elementwise value, such as dequantised weights,
is instead sampled a block at a time by the nodes that use it, so it is never held in memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.core import scalar
from fusewright.core.dtypes import Array, DType
from fusewright.core.index import Atom, Axis, Index
from fusewright.core.scalar import Op
from fusewright.errors import InputError, UnsupportedError
from fusewright.graph.nodes import (
    Check,
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Node,
    Opaque,
    Read,
    Reduce,
    Routine,
    Scan,
    Shape,
    TopK,
    Update,
    in_order,
)

BLOCK = 1 << 20  # elements; values larger than this are sampled
_LARGEST_EXPRESSION = 128  # nodes; this bounds both repeated work and recursion

_FOLDS: dict[Op, np.ufunc] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
}

Block = tuple[slice, ...]


def evaluate(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs, rounded to their types. Before that, only an explicit cast rounds."""
    checks = [node for node in graph.effects if isinstance(node, Check)]
    results = _Evaluator(feeds, in_float64=True).run([*checks, *graph.outputs.values()])
    return dict(zip(graph.outputs, results[len(checks) :], strict=True))


def fold(node: Node) -> Array:
    """The value of a node that needs no input, with every step rounded to its own type."""
    return _Evaluator({}, in_float64=False).run([node])[0]


def _is_affine(node: Node) -> bool:
    return isinstance(node, Read) and all(
        isinstance(each, Index) and all(isinstance(atom, Axis) for atom, _ in each.terms)
        for each in node.coordinates
    )


def _parts(node: Node) -> tuple[Node, ...]:
    """What a node is computed from. A sum of a product never forms the product."""
    match node:
        case Reduce(op=Op.ADD, source=Map(op=Op.MUL, arguments=factors)):
            return factors
    return node.operands


def _plan(roots: Sequence[Node]) -> dict[Node, set[Node]]:
    """The nodes to store, in order, each with the stored nodes that it reads."""
    order = in_order(roots)
    whole = (node for node in order if isinstance(node, Update | Opaque | Scan))
    wanted = {*roots, *(operand for node in whole for operand in node.operands)}
    needed = set(wanted)
    for node in reversed(order):
        if node in needed:
            needed.update(_parts(node))
    stored: dict[Node, set[Node]] = {}
    sampled: dict[Node, tuple[set[Node], int]] = {}
    for node in filter(needed.__contains__, order):
        below = [sampled.get(part) or ({part}, 0) for part in _parts(node)]
        reads = set().union(*(leaves for leaves, _ in below))
        length = 1 + sum(count for _, count in below)
        is_view = length == 1 and _is_affine(node)
        is_large = isinstance(node, Read | Map | Iota) and node.size > BLOCK and not is_view
        if is_large and node not in wanted and length <= _LARGEST_EXPRESSION:
            sampled[node] = reads, length
        else:
            stored[node] = reads
    return stored


def _blocks(
    shape: Shape, footprints: Sequence[Sequence[int]], whole: int | None
) -> Iterator[Block]:
    """Cuts a shape so that a block is small over each set of axes, but never cuts axis `whole`."""
    steps = [max(extent, 1) for extent in shape]
    for axes in footprints:
        while math.prod(steps[axis] for axis in axes) > BLOCK:
            divisible = [axis for axis in axes if axis != whole and steps[axis] > 1]
            if not divisible:
                break
            longest = max(divisible, key=steps.__getitem__)
            steps[longest] = -(-steps[longest] // 2)
    cuts = (
        [slice(start, min(start + step, extent)) for start in range(0, max(extent, 1), step)]
        for extent, step in zip(shape, steps, strict=True)
    )
    return itertools.product(*cuts)


def _compact(value: Array) -> Array:
    """Undoes broadcasting: an axis along which nothing changes gets extent 1."""
    return np.asarray(value[tuple(slice(None if stride else 1) for stride in value.strides)])


def _strided_view(node: Read, source: Array) -> Array:
    indices = [each for each in node.coordinates if isinstance(each, Index)]
    strides: dict[Atom, int] = dict.fromkeys(node.axes, 0)
    for index, stride in zip(indices, source.strides, strict=True):
        for axis, factor in index.terms:
            strides[axis] += factor * stride
    corner = np.asarray(source[tuple(slice(index.constant, None) for index in indices)])
    raw = corner.view(f"u{source.itemsize}")  # as_strided does not know bfloat16
    view = as_strided(raw, node.shape, list(strides.values()), writeable=False)
    return np.asarray(view.view(source.dtype))


def _sum_of_product(a: Array, b: Array, count: int) -> Array:
    a, b = (np.broadcast_to(each, (*each.shape[:-1], count)) for each in (a, b))
    wide = DType.of(a.dtype).wide.numpy
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    return np.asarray(np.einsum("...k,...k->...", a, b, optimize=True))


def _best(values: Array, count: int, largest: bool) -> Array:
    if not largest:
        return np.argsort(values, axis=-1, kind="stable")[..., :count]
    backwards = np.argsort(values[..., ::-1], axis=-1, kind="stable")  # keeps earlier ties first
    return np.asarray(values.shape[-1] - 1 - backwards[..., ::-1][..., :count])


def _running(node: Scan, values: Array, dtype: DType) -> Array:
    step, wide = -1 if node.reverse else 1, dtype.wide
    terms = np.moveaxis(values, node.axis, 0)[::step].astype(wide.numpy)
    totals = _FOLDS[node.op].accumulate(terms, 0, wide.numpy)
    if node.exclusive:
        totals = np.roll(totals, 1, 0)
        totals[0] = scalar.identity(node.op, wide)
    return np.moveaxis(totals[::step], 0, node.axis).astype(dtype.numpy)


class _Evaluator:
    def __init__(self, feeds: Mapping[str, Array], in_float64: bool) -> None:
        self.feeds = feeds
        self.in_float64 = in_float64
        self.values: dict[Node, Array] = {}
        self.results: dict[Routine, Sequence[Array]] = {}

    def run(self, roots: Sequence[Node]) -> list[Array]:
        plan, kept = _plan(roots), set(roots)
        last_reader = {read: node for node, reads in plan.items() for read in reads}
        with np.errstate(all="ignore"):
            for node, reads in plan.items():
                self.values[node] = self.compute(node)
                for read in reads - kept:
                    if last_reader[read] is node:
                        del self.values[read]
            return [np.array(self.values[root], root.dtype.numpy, order="C") for root in roots]

    def working_type(self, node: Node) -> DType:
        return DType.F64 if self.in_float64 and node.dtype.is_float else node.dtype

    def compute(self, node: Node) -> Array:
        match node:
            case Input():
                return self.fed(node)
            case Constant():
                return node.value
            case Read() if node.size and node.source in self.values and _is_affine(node):
                return _strided_view(node, self.values[node.source])
            case Update():
                result = np.array(self.values[node.target], self.working_type(node).numpy)
                places, values = self.values[node.places], self.values[node.values]
                np.put_along_axis(result, places, values, node.axis)
                return result
            case Check():
                if self.values[node.source]:
                    raise zero_divisor(node)
                return self.values[node.source]
            case Opaque(routine=routine) if routine.meaning:
                if routine not in self.results:
                    given = (np.asarray(self.values[x], x.dtype.numpy) for x in node.arguments)
                    self.results[routine] = routine.meaning(*given)
                return self.results[routine][node.place]
            case Opaque():
                raise UnsupportedError(
                    f"what {node.routine.name} gives is known only by running it"
                )
            case Scan():
                return _running(node, self.values[node.source], self.working_type(node))
            case Reduce() | TopK():
                return self.along_rows(node)
        if node.size <= BLOCK:
            whole = tuple(slice(0, extent) for extent in node.shape)
            return np.broadcast_to(self.block(node, whole), node.shape)
        result = np.empty(node.shape, self.working_type(node).numpy)
        for block in _blocks(node.shape, [range(node.rank)], None):
            result[block] = self.block(node, block)
        return result

    def fed(self, node: Input) -> Array:
        if node.name not in self.feeds:
            raise InputError(f"the input {node.name!r} is missing")
        value = np.asarray(self.feeds[node.name])
        if (value.dtype.name, value.shape) != (node.dtype.value, node.shape):
            raise InputError(
                f"the input {node.name!r} must be {node.dtype.value}{list(node.shape)}, "
                f"not {value.dtype.name}{list(value.shape)}"
            )
        return value.astype(node.dtype.numpy, copy=False)

    def along_rows(self, node: Reduce | TopK) -> Array:
        shape, parts = node.source.shape, _parts(node)
        result = np.empty(node.shape, self.working_type(node).numpy)
        last = len(shape) - 1
        footprints = [self.varying_axes(part) for part in parts] if node.source.size > BLOCK else []
        for block in _blocks(shape, footprints, last):
            values = [self.block(part, block) for part in parts]
            rows = np.broadcast_to(values[0], (*values[0].shape[:-1], shape[-1]))
            if isinstance(node, TopK):
                keys = rows.astype(np.float32) if rows.dtype.kind == "V" else rows
                result[block[:-1]] = _best(keys, node.shape[-1], node.largest)
            elif len(values) == 2:
                result[block[:-1]] = _sum_of_product(values[0], values[1], shape[-1])
            else:
                dtype = self.working_type(node).wide
                start = scalar.identity(node.op, dtype)
                result[block[:-1]] = _FOLDS[node.op].reduce(rows, -1, dtype.numpy, initial=start)
        return result

    def varying_axes(self, node: Node) -> list[int]:
        corner = self.block(node, tuple(slice(0, min(extent, 2)) for extent in node.shape))
        return [axis for axis, extent in enumerate(corner.shape) if extent > 1]

    def block(self, node: Node, block: Block) -> Array:
        """Part of a node, with extent 1 along the axes where it is known not to vary."""
        if node in self.values:
            value = _compact(np.asarray(self.values[node][block]))
            return value.astype(self.working_type(node).numpy, copy=False)
        if isinstance(node, Map):
            return self.apply(node, [self.block(each, block) for each in node.arguments])
        value = self.sample(node, np.ix_(*(np.arange(cut.start, cut.stop) for cut in block)))
        return value.reshape((1,) * (node.rank - value.ndim) + value.shape)

    def sample(self, node: Node, at: Sequence[Array]) -> Array:
        """A node at coordinates that broadcast against each other."""
        if node in self.values:
            value = _compact(self.values[node])
            picks = tuple(i if extent > 1 else 0 for i, extent in zip(at, value.shape, strict=True))
            return np.asarray(value[picks], self.working_type(node).numpy)
        axes: dict[Atom, Array] = dict(zip(node.axes, at, strict=True))
        match node:
            case Iota():
                return np.asarray(node.index.evaluate(axes), np.int64)
            case Map():
                return self.apply(node, [self.sample(each, at) for each in node.arguments])
            case Read():
                coordinates = [
                    np.asarray(each.evaluate(axes))
                    if isinstance(each, Index)
                    else _checked(self.sample(each, at), extent, node)
                    for each, extent in zip(node.coordinates, node.source.shape, strict=True)
                ]
                return self.sample(node.source, coordinates)
        raise TypeError(node)

    def apply(self, node: Map, operands: list[Array]) -> Array:
        dtype = self.working_type(node)
        # What is folded leaves no node to check later.
        if (
            not self.in_float64
            and scalar.divides_integers(node.op, dtype)
            and not operands[1].all()
        ):
            raise zero_divisor(node)
        if node.op is Op.BITCAST:
            operands = [operands[0].astype(node.arguments[0].dtype.numpy)]
        if node.op in (Op.CAST, Op.BITCAST):
            return scalar.evaluate(node.op, operands, node.dtype).astype(dtype.numpy, copy=False)
        return scalar.evaluate(node.op, operands, dtype)


def zero_divisor(node: Node) -> InputError:
    return InputError(f"an integer is divided by zero, in node {node.origin!r}")


def _checked(positions: Array, extent: int, node: Read) -> Array:
    """Gathered positions, counted from the front."""
    for position in (int(positions.min()), int(positions.max())) if positions.size else ():
        if not -extent <= position < extent:
            raise InputError(
                f"index {position} is out of range for an axis of extent {extent}, "
                f"in node {node.origin!r}"
            )
    return np.asarray(positions.astype(np.int64) % extent)
