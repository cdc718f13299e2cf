"""The norms of a decoder."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fusewright.core.dtypes import Array
from fusewright.core.scalar import Op
from fusewright.graph import builder as b
from fusewright.llm.blocks.records import WeightRecord
from fusewright.llm.checkpoint.weights import WeightReader
from fusewright.llm.share import Share
from fusewright.ops.norms import affine, rms_norm


@dataclass(frozen=True, eq=False)
class RmsNorm(WeightRecord):
    gains: Array | None
    epsilon: float

    def __call__(self, x: b.Proxy) -> b.Proxy:
        gains = None if self.gains is None else b.constant(self.gains)
        return rms_norm(x, gains, self.epsilon)

    def over_ranks(self, x: b.Proxy, span: range, share: Share, weight: float) -> b.Proxy:
        """For a `span` of the columns. `weight` is less than 1 if other ranks have it too."""
        assert self.gains is not None
        wide = x.widened()
        squares = b.reduce(Op.ADD, wide * wide, -1, keep=True) * (weight / self.gains.size)
        gains = b.slice_axis(b.constant(self.gains), 0, span.start, span.stop)
        inverse = 1 / b.sqrt(share.summed(squares) + self.epsilon)
        return affine(wide * inverse, gains, None).cast(x.dtype)


@dataclass(frozen=True)
class NormReader:
    """Reads a family's norms. Those that are `zero_centred` store their gains less one."""

    epsilon: float
    zero_centred: bool = False

    def __call__(self, w: WeightReader, module: str, width: int) -> RmsNorm:
        gains = w.vector(f"{module}.weight", width)
        return replace(
            self.plain, gains=gains.astype(np.float32) + 1 if self.zero_centred else gains
        )

    @property
    def plain(self) -> RmsNorm:
        """With no gains."""
        return RmsNorm(None, float(self.epsilon))
