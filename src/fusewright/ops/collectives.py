"""What the ranks of a group compute together. Every rank's graph has them in the same order."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.core.extents import ORIGIN
from fusewright.graph import builder as b
from fusewright.graph.nodes import Opaque, Routine, Shape
from fusewright.kernel.arguments import Collective, Traced
from fusewright.kernel.ir import Access, Kernel, Parameter
from fusewright.target.chip import Chip


def all_reduce(x: b.Proxy) -> b.Proxy:
    """The sum over the ranks, with the same bits on each."""
    return _collective(Collective.ALL_REDUCE, x)


def all_gather(x: b.Proxy, ranks: int) -> b.Proxy:
    """Every rank's, along a new first axis."""
    return _collective(Collective.ALL_GATHER, x, ranks)


def broadcast(x: b.Proxy) -> b.Proxy:
    """Rank 0's."""
    return _collective(Collective.BROADCAST, x)


@dataclass(frozen=True)
class _Signature:
    """A kernel with no body, from which planning learns what a collective reads and writes."""

    kind: Collective
    dtype: DType
    sizes: tuple[int, int]

    def __call__(self, chip: Chip) -> Traced:
        ends = zip(("operand", "result"), self.sizes, (Access.READ, Access.WRITE), strict=True)
        parameters = tuple(Parameter(name, self.dtype, size, access) for name, size, access in ends)
        kernel = Kernel(
            f"{self.kind.value}_{self.sizes[0]}", parameters, (), (), 1, chip.lanes, chip.lanes
        )
        return Traced(kernel, (0, 1), (self.dtype.bytes,) * 2, (), 1, collective=self.kind)


def _collective(kind: Collective, x: b.Proxy, *leading: int) -> b.Proxy:
    shape: Shape = (*leading, *map(int, x.shape))  # a run-time extent gets a plan for each size
    signature = _Signature(kind, x.dtype, (int(x.size), math.prod(shape)))
    routine = Routine(kind.value, ((x.dtype, shape),), (0, 1), signature)
    return b.Proxy(Opaque(x.dtype, b.extents_of(shape), ORIGIN.get(), routine, (x.node,), 0))
