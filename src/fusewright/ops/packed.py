"""One layout for packed matrices, into which every checkpoint's format is rearranged.

A weight is `(code - zero) * scales - offsets`, where the last two are products of tables.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.core.dtypes import DType
from fusewright.graph import builder as b
from fusewright.graph.builder import Proxy
from fusewright.ops.quantized import bit_fields, e2m1


@dataclass(frozen=True)
class Table:
    """An array [..., rows, entries], with an entry for each run of so many columns, or one for the
    whole row. The last run may be short. F8E8M0, which no kernel computes in, is held as uint8."""

    dtype: DType
    columns: int | None = None

    @property
    def held(self) -> DType:
        return DType.U8 if self.dtype is DType.F8E8M0 else self.dtype

    def entries(self, columns: int) -> int:
        return -(-columns // (self.columns or columns))

    def spread(self, entries: Proxy, columns: int) -> Proxy:
        return b.repeat(entries, -1, self.columns or columns, columns)


@dataclass(frozen=True)
class Encoding:
    """Codes are unsigned integers of 2, 4, 5, 6 or 8 bits, or the bits of `floats`.

    They are the fields of uint8, lowest first. Those of 5 and 6 bits have their low four bits in
    one array, and the rest in a second. A table of zero points is uint8, in the codes' range.
    """

    bits: int
    zero: int | Table = 0
    scales: tuple[Table, ...] = ()
    offsets: tuple[Table, ...] = ()
    floats: DType | None = None  # F4E2M1, F8E4M3 or F8E5M2

    @property
    def planes(self) -> tuple[int, ...]:
        """How many of a code's bits each array of codes has."""
        return (4, self.bits - 4) if self.bits in (5, 6) else (self.bits,)

    @property
    def tables(self) -> list[Table]:
        """All of a matrix's arrays, in order."""
        codes = (Table(DType.U8, 8 // bits) for bits in self.planes)
        zeros = [self.zero] if isinstance(self.zero, Table) else []
        return [*codes, *zeros, *self.scales, *self.offsets]

    def decode(
        self, arrays: Sequence[Proxy], columns: int, dtype: DType
    ) -> tuple[Proxy, Proxy | None]:
        """The weights [..., rows, columns], but for the gains [..., rows, 1] that whole rows share.

        Those may as well multiply a product's results, and are float32. The rest is worked in
        float32 too and rounded once, so a scale loses none of its bits to a narrow `dtype`.
        """
        rest = iter(arrays)
        weights, gains = self._centred(rest, columns, dtype), []
        for table in self.scales:
            entries = _numbers(next(rest), table, dtype)
            if table.columns or self.offsets:
                weights *= table.spread(entries, columns)
            else:
                gains.append(entries)
        if offsets := [x.spread(_numbers(next(rest), x, dtype), columns) for x in self.offsets]:
            weights -= functools.reduce(operator.mul, offsets)
        return weights.cast(dtype), functools.reduce(operator.mul, gains) if gains else None

    def _centred(self, arrays: Iterator[Proxy], columns: int, dtype: DType) -> Proxy:
        codes, *high = (bit_fields(next(arrays), bits, columns) for bits in self.planes)
        if self.floats is DType.F4E2M1:
            return e2m1(codes, dtype).widened()
        if self.floats:
            return codes.bitcast(self.floats).widened()
        values = (codes | high[0] * 16 if high else codes).cast(DType.F32)
        if isinstance(self.zero, Table):
            zeros = next(arrays) & (1 << self.bits) - 1  # whose range then shows
            return values - self.zero.spread(zeros.cast(DType.F32), columns)
        return values - self.zero if self.zero else values


MXFP4 = Encoding(4, scales=(Table(DType.F8E8M0, 32),), floats=DType.F4E2M1)


def _numbers(entries: Proxy, table: Table, dtype: DType) -> Proxy:
    if table.dtype is not DType.F8E8M0:
        return entries.cast(DType.F32)
    bits, own = (DType.U16, dtype) if dtype is DType.BF16 else (DType.U32, DType.F32)
    return (entries.cast(bits) * (1 << own.mantissa_bits)).bitcast(own).widened()


def times_gains(x: Proxy, gains: Proxy) -> Proxy:
    """By float32 gains, as the sum of two numbers of a narrow type, which kernels keep wide.

    To widen `x` and round the product would keep it from folding into a sum over experts.
    """
    high = gains.cast(x.dtype)
    return x * (high if high is gains else high + (gains - high.widened()).cast(x.dtype))
