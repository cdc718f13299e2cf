"""Extents that are computed in floats, as in `floor(height * 0.6)`, and round as the model's do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from fusewright.core import scalar
from fusewright.core.dtypes import DType
from fusewright.core.extents import NeedsSizes, dimensions_in, is_dynamic, likely
from fusewright.core.index import Atom, Axis, Index
from fusewright.core.interning import Interned
from fusewright.core.scalar import Op

_MOST = (1 << 31) - 1  # that such an extent may be
_FINEST = 1 << 10  # the denominator of a constant that is taken to be exact

# Each is monotonic in each operand where it is defined, so its extremes lie at their ends.
_MONOTONIC = frozenset(
    {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.MIN, Op.MAX, Op.SQRT, Op.POW, Op.EXP, Op.LOG}
    | {Op.FLOOR, Op.CEIL, Op.ROUND, Op.CAST}
)


@dataclass(frozen=True, eq=False)
class Formula(Interned):
    """A float that run-time extents lead to. Like them, it refuses to become a number."""

    op: Op
    dtype: DType
    operands: tuple[Formula | Index | float, ...]

    @cached_property
    def extents(self) -> tuple[Index, ...]:
        def within(operand: Formula | Index | float) -> Iterator[Index]:
            if isinstance(operand, Formula):
                yield from operand.extents
            elif isinstance(operand, Index):
                yield operand

        return tuple(dict.fromkeys(each for x in self.operands for each in within(x)))

    def value(self, known: Mapping[Any, Any]) -> Any:
        """Given its extents, as integers or arrays."""
        values = (
            x.value(known) if isinstance(x, Formula) else known[x] if isinstance(x, Index) else x
            for x in self.operands
        )
        return self._applied(*values)

    def over(self, others: Mapping[Index, Index]) -> Formula:
        """The same steps on other extents."""

        def replaced(x: Formula | Index | float) -> Formula | Index | float:
            if isinstance(x, Formula):
                return x.over(others)
            return others[x] if isinstance(x, Index) else x

        return Formula(self.op, self.dtype, tuple(map(replaced, self.operands)))

    def _applied(self, *operands: Any) -> Any:
        wide = [np.asarray(each, np.float64) for each in operands]
        return scalar.evaluate(self.op, wide, self.dtype)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        ends = [x.bounds if isinstance(x, Formula | Index) else (x, x) for x in self.operands]
        if self.dtype is DType.BOOL:
            return 0, 1
        has_pole = self.op is Op.DIV and ends[1][0] <= 0 <= ends[1][1]
        if self.op in _MONOTONIC and not has_pole and not (self.op is Op.POW and ends[0][0] <= 0):
            corners = [float(self._applied(*each)) for each in itertools.product(*ends)]
            if all(map(math.isfinite, corners)):
                return min(corners), max(corners)
        return -math.inf, math.inf

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsSizes(set().union(*map(dimensions_in, self.extents)))

    __float__ = __int__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __mod__ = __pow__ = __abs__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmod__ = __rpow__ = _refuse

    def __str__(self) -> str:
        name = self.dtype.value if self.op is Op.CAST else self.op.value
        return f"{name}({', '.join(map(str, self.operands))})"


@dataclass(frozen=True, eq=False)
class Rounded(Atom):
    """A formula's last step, which gives an integer. Only the host works it out."""

    formula: Formula

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.formula.extents

    @property
    def free(self) -> frozenset[Axis]:
        return frozenset()

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low, high = (int(min(max(end, -_MOST), _MOST)) for end in self.formula.bounds)
        return low, high

    def over(self, *parts: Index) -> Index:
        return Rounded(self.formula.over(dict(zip(self.parts, parts, strict=True)))).index

    def applied(self, *parts: Any) -> Any:
        if is_dynamic(*parts):
            return self.over(*map(Index.of, parts)).number
        value = self.formula.value(dict(zip(self.parts, parts, strict=True)))
        value = np.clip(value.astype(np.int64), -_MOST, _MOST)
        return value if value.ndim else int(value)

    def __str__(self) -> str:
        return str(self.formula)


def is_open(*values: object) -> bool:
    """Whether any is known only at run time."""
    return is_dynamic(*values) or any(isinstance(each, Formula) for each in values)


def computed(op: Op, dtype: DType, *operands: Any) -> Any:
    """An operation on numbers, extents and formulas, whose operands or result are floats.

    It gives a number, an extent or a formula. A bool is for the likely sizes, and is assumed.
    """
    parts = tuple(
        x if isinstance(x, Formula) else Index.of(x) if is_dynamic(x) else float(x)
        for x in operands
    )
    formula = Formula(op, dtype, parts)
    if not formula.extents:
        return formula.value({}).item()
    if dtype.is_float:
        return formula
    if (exact := _exactly(formula)) is not None:
        return exact
    extent = Rounded(formula).index.number
    if not -_MOST < extent < _MOST:
        formula._refuse()
    return bool(extent) if dtype is DType.BOOL else extent


Ratio = tuple[int, int]


class _Inexact(Exception):
    pass


def _exactly(formula: Formula) -> int | None:
    """The same integer by index algebra, if no step rounds. Then more can be proved about it."""
    held: list[tuple[int, int]] = []  # numerators, and what they must stay below

    def kept(ratio: Ratio, dtype: DType) -> Ratio:
        most = 1 << dtype.mantissa_bits if dtype.is_float else int(dtype.limits[1])
        if abs(likely(ratio[0])) >= most or not (dtype.is_float or dtype.is_signed):
            raise _Inexact
        held.append((ratio[0], most))
        return ratio

    def quotient(x: Formula | Index | float) -> Ratio:
        """Rounding never takes a quotient of small integers to the next whole number."""
        if not (isinstance(x, Formula) and x.op is Op.DIV):
            return exact(x)
        (a, b), (c, d) = map(exact, x.operands)
        if likely(c) <= 0 or c <= 0:
            raise _Inexact
        return kept((a * d, b * c), x.dtype)

    def exact(x: Formula | Index | float) -> Ratio:
        """Over a power of two."""
        if isinstance(x, Index):
            return x.number, 1
        if not isinstance(x, Formula):
            if not math.isfinite(x) or (ratio := x.as_integer_ratio())[1] > _FINEST:
                raise _Inexact
            return ratio
        if x.op in _TO_WHOLE and (x.op is not Op.CAST or x.dtype.is_integer):
            return kept((_TO_WHOLE[x.op](*quotient(x.operands[0])), 1), x.dtype)
        if x.op is Op.DIV and not is_dynamic((ratio := quotient(x))[1]):
            if ratio[1].bit_count() == 1:
                return ratio
        elif x.op in _OF_RATIOS:
            return kept(_OF_RATIOS[x.op](*(n for y in x.operands for n in exact(y))), x.dtype)
        raise _Inexact

    try:
        whole, _ = exact(formula)
    except _Inexact:
        return None
    return whole if all(-most < each < most for each, most in held) else None


_TO_WHOLE: dict[Op, Callable[[int, int], int]] = {
    Op.FLOOR: lambda a, b: a // b,
    Op.CEIL: lambda a, b: (a + b - 1) // b,
    Op.CAST: lambda a, b: a // b if b == 1 or a >= 0 else -(-a // b),
}
_OF_RATIOS: dict[Op, Callable[..., Ratio]] = {
    Op.CAST: lambda a, b: (a, b),
    Op.NEG: lambda a, b: (-a, b),
    Op.ADD: lambda a, b, c, d: (a * d + c * b, b * d),
    Op.SUB: lambda a, b, c, d: (a * d - c * b, b * d),
    Op.MUL: lambda a, b, c, d: (a * c, b * d),
}
