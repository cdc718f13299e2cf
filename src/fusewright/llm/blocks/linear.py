"""A matrix with its bias and its adapter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from fusewright.core.dtypes import Array, DType
from fusewright.errors import UnsupportedError
from fusewright.graph import builder as b
from fusewright.llm.blocks.records import WeightRecord
from fusewright.llm.checkpoint.matrices import WeightMatrix, stacked

# An "exact" matrix, such as a router, is never quantised.
WeightRole = Literal[
    "embedding", "head", "query", "key", "value", "output", "gate", "up", "down", "other", "exact"
]

_ALIGNED = 32  # columns: kernels read whole vectors, and quantising keeps its groups


@dataclass(frozen=True, eq=False)
class Linear(WeightRecord):
    matrix: WeightMatrix
    bias: Array | None = None
    adapter: tuple[WeightMatrix, WeightMatrix] | None = None  # adds the second times the first
    margins: tuple[int, int] = (0, 0)  # the matrix's first and last columns, which meet zeros
    role: WeightRole = field(default="other", compare=False)
    name: str = field(default="", compare=False)

    @property
    def unit(self) -> int:
        """The columns that stay together."""
        return math.lcm(self.matrix.unit, _ALIGNED)

    def __call__(self, x: b.Proxy, chosen: b.Proxy | None = None) -> b.Proxy:
        """With `chosen`, it takes [a, b, columns] through the experts [a, b]."""

        def through(matrix: WeightMatrix, x: b.Proxy) -> b.Proxy:
            return matrix.times(x) if chosen is None else matrix.of_experts(x, chosen)

        y = through(self.matrix, b.pad(x, -1, *self.margins) if any(self.margins) else x)
        if self.adapter:
            y += through(self.adapter[1], through(self.adapter[0], x))
        if self.bias is None:
            return y
        bias = b.constant(self.bias).cast(x.dtype)
        return y + (bias if chosen is None else b.gather(bias, chosen))

    def embed(self, tokens: b.Proxy, dtype: DType) -> b.Proxy:
        """The tokens' rows."""
        rows = b.gather(self.matrix.tensor(dtype), tokens)
        if not self.adapter:
            return rows
        first, second = (each.tensor(dtype) for each in self.adapter)
        return rows + b.matmul(b.gather(second, tokens), first)

    def rows(self, span: range, size: int = 1) -> Linear:
        """`span` counts runs of `size`, such as heads."""
        start, stop = span.start * size, span.stop * size
        return replace(
            self,
            matrix=self.matrix.part(-2, start, stop),
            bias=None if self.bias is None else self.bias[..., start:stop].copy(),
            adapter=self.adapter and (self.adapter[0], self.adapter[1].part(-2, start, stop)),
        )

    def columns(self, span: range, size: int = 1) -> Linear:
        """The parts' results add up to the whole's, so only the first has the bias.

        A part keeps all of any `unit` that it cuts.
        """
        start, stop, unit = span.start * size, span.stop * size, self.unit
        first, last = start - start % unit, min(stop + -stop % unit, self.matrix.shape[-1])
        return replace(
            self,
            matrix=self.matrix.part(-1, first, last),
            margins=(start - first, last - stop),
            bias=None if start else self.bias,
            adapter=self.adapter and (self.adapter[0].part(-1, start, stop), self.adapter[1]),
        )

    def split(self, **sizes: int) -> list[Linear]:
        """The matrices that lie in its rows, by their roles."""
        ends = np.cumsum([*sizes.values()]).tolist()
        spans = map(range, [0, *ends], ends)
        roles: list[WeightRole] = [*sizes]  # type: ignore[list-item]
        return [replace(self.rows(s), role=role) for role, s in zip(roles, spans, strict=True)]


def as_experts(each: Sequence[Linear]) -> Linear:
    """Those that are stored one by one, and have no biases."""
    first, pairs = each[0], [one.adapter for one in each if one.adapter]
    if pairs and (len(pairs) < len(each) or len({pair[0].shape for pair in pairs}) > 1):
        raise UnsupportedError(f"an adapter must treat all experts as it does {first.name}")
    adapter = first.adapter and (stacked([a for a, _ in pairs]), stacked([z for _, z in pairs]))
    return replace(first, matrix=stacked([one.matrix for one in each]), adapter=adapter)
