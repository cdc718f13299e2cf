"""Works out a kernel's addresses, conditions and loop bounds for a few of its blocks.

A value is an array over `(trip, sample, thread, element)`, whose axes have length 1 where it is the
same along them. Each sample is one block at one trip of each loop, and `trip` holds that trip of
the innermost loop and the next. A value that is not known is None.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.core.extents import likely
from fusewright.core.scalar import Op, evaluate
from fusewright.kernel import ir

SAMPLES = 8

Held = ir.Ssa | ir.Register

_GOLDEN = 0.618034
_MOST_TRIPS = 1024  # that are followed one by one


def spread(turn: int) -> Array:
    """For each sample a fraction, one in each equal part of 0 to 1, in an order for this `turn`."""
    parts = (np.arange(SAMPLES) * (2 * turn + 1) + 3 * turn) % SAMPLES
    return np.asarray((parts + (0.3 + (parts + turn) * _GOLDEN) % 1) / SAMPLES)


def operands_of(statement: ir.Statement) -> Iterator[Held]:
    own = statement.result if isinstance(statement, ir.Producer) else None
    yield from (each for each in ir.held_in(statement, ir.Ssa) if each is not own)
    if not isinstance(statement, ir.Set):
        yield from ir.held_in(statement, ir.Register)


def _steering(statement: ir.Statement) -> tuple[Held | None, ...]:
    """What says whether it runs, how often, and where in memory."""
    match statement:
        case ir.If():
            return (statement.condition,)
        case ir.While():
            return (statement.going,)
        case ir.For():
            return statement.start, statement.stop
        case ir.Load() | ir.Store() | ir.Atomic() | ir.LoadMatrices() | ir.LoadTransposed():
            return (statement.offset,)
        case ir.AsyncCopy():
            return statement.transfer.start, statement.transfer.to, statement.valid
    return ()


class Samples:
    def __init__(self, kernel: ir.Kernel, blocks: int) -> None:
        self.values: dict[Held, Array | None] = {}
        self.guessed: set[Held] = set()  # they stand in for data, and are good only as addresses
        self.threads = kernel.threads + -kernel.threads % kernel.lanes  # of the role that runs
        self._blocks = (spread(0) * blocks).astype(np.int32).reshape(1, -1, 1, 1)
        self._sources = sources = defaultdict[Held, list[Held]](list)
        effects, steering = list[Held](), list[Held]()
        for each in ir.walk(kernel.body):
            if isinstance(each, ir.Set):
                sources[each.variable].append(each.value)
            elif isinstance(each, ir.Producer) and not isinstance(each, ir.Atomic | ir.Arrive):
                sources[each.result] += operands_of(each)
            else:
                effects += operands_of(each)
            steering += filter(None, _steering(each))
        self.live, self._wanted = _reached(effects, sources), _reached(steering, sources)

    @contextmanager
    def among(self, first: int, last: int) -> Iterator[None]:
        """Only these threads run, and are numbered from the first."""
        values, threads, self.threads = self.values, self.threads, last - first
        self.values = {
            key: each if each is None or each.shape[2] == 1 else each[:, :, first:last]
            for key, each in values.items()
        }
        yield
        self.values, self.threads = values, threads

    def known(self, value: Held) -> Array | None:
        return None if value in self.guessed else self.values.get(value)

    def run(self, statement: ir.Producer | ir.Set) -> None:
        if (made := _made(statement)) not in self._wanted:
            return
        operands = list(operands_of(statement))
        given = [self.values.get(each) for each in operands]
        is_known = not made.type.dtype.is_float and all(each is not None for each in given)
        self.values[made] = self._value(statement, given) if is_known else None
        is_guess = isinstance(statement, ir.Load) or not self.guessed.isdisjoint(operands)
        (self.guessed.add if is_guess else self.guessed.discard)(made)

    def states(self, loop: ir.While) -> list[dict[ir.Register, Array | None]]:
        """The variables before each trip and after the last, or nothing if data ends the loop.

        Only the statements that step them are run, such as a persistent block's next tile.
        """
        sets = (each for each in loop.body if isinstance(each, ir.Set))
        stepped = self._wanted & {each.variable for each in sets}
        needed = _reached([*stepped], self._sources)
        steps = [x for x in loop.body if isinstance(x, ir.Producer | ir.Set) and _made(x) in needed]
        variables = [each for each in stepped if isinstance(each, ir.Register)]
        found = [{each: self.values.get(each) for each in variables}]
        while loop.going in stepped and len(found) < _MOST_TRIPS:
            if (going := self.known(loop.going)) is None:
                break
            if not going.any():
                return found
            for each in steps:
                self.run(each)
            now = {each: _merged(going, self.values[each], found[-1][each]) for each in variables}
            self.restore(now)
            found.append(now)
        self.restore(found[0])
        return []

    def restore(
        self, state: Mapping[ir.Register, Array | None], where: Array | None = None
    ) -> None:
        for variable, old in state.items():
            self.values[variable] = (
                old if where is None else _merged(where, old, self.values[variable])
            )

    def _value(self, statement: ir.Statement, given: list[Any]) -> Array | None:
        match statement:
            case ir.Compute(op=op, result=result):
                return _computed(op, given, result.type, statement.operands[0].type)
            case ir.Literal(elements=elements, result=result):
                same = elements[:1] if len(set(elements)) == 1 else elements
                return np.array(same, result.type.dtype.numpy).reshape(1, 1, 1, -1)
            case ir.Permute(sources=sources, picks=picks):
                if len(given) == 1:
                    return np.asarray(given[0] if given[0].shape[3] == 1 else given[0][..., picks])
                lead = np.broadcast_shapes(*(each.shape[:3] for each in given))
                pairs = zip(given, sources, strict=True)
                whole = [np.broadcast_to(x, (*lead, each.type.width)) for x, each in pairs]
                return np.concatenate(whole, 3)[..., picks]
            case ir.Position(place=ir.Coordinate.BLOCK):
                return self._blocks
            case ir.Position():
                return np.arange(self.threads, dtype=np.int32).reshape(1, 1, -1, 1)
            case ir.Argument(scalar=scalar) if scalar.extent is not None:
                return np.full((1, 1, 1, 1), likely(scalar.extent)).astype(scalar.dtype.numpy)
            case ir.Get() | ir.Set() | ir.LaneRead():  # lanes are read to say that they agree
                return np.asarray(given[0])
            case ir.Load(result=result) if result.type.dtype is not DType.BOOL:
                # An index that is looked up differs where its address does.
                return np.asarray(given[0].astype(result.type.dtype.numpy))
        return None


def _made(statement: ir.Producer | ir.Set) -> Held:
    return statement.variable if isinstance(statement, ir.Set) else statement.result


def _merged(where: Array, these: Array | None, others: Array | None) -> Array | None:
    return these if these is None or others is None else np.where(where, these, others)


def _reached(roots: list[Held], sources: dict[Held, list[Held]]) -> set[Held]:
    found = set(roots)
    while roots:
        new = set(sources.get(roots.pop(), ())) - found
        found |= new
        roots += new
    return found


_PLAIN: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.XOR: np.bitwise_xor,
    Op.LT: np.less,
    Op.SELECT: np.where,
}


def _computed(op: Op, given: list[Array], made: ir.Type, first: ir.Type) -> Array | None:
    if op in _PLAIN:
        return np.asarray(_PLAIN[op](*given))
    if op in (Op.DIV, Op.REM) and given[0].dtype.kind == "u" and given[1].all():
        quotient = given[0] // given[1]
        return quotient if op is Op.DIV else given[0] - quotient * given[1]
    return (
        None if op is Op.BITCAST and made.width != first.width else evaluate(op, given, made.dtype)
    )
