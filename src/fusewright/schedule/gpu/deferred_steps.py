"""The steps of a matmul on AMD, whose waves copy and multiply for themselves.

A step's last fragments wait in registers, and are multiplied while the next step's tiles are
stored and later ones are asked for. Without that, all of a block's waves would copy at the same
time, and leave the matrix cores idle.
"""

from __future__ import annotations

from fusewright import language as lang
from fusewright.core.index import Axis, Index
from fusewright.schedule.gpu.steps import PlainSteps, Staged


class DeferredSteps(PlainSteps):
    def accumulate(
        self,
        totals: list[lang.Tensor],
        steps: Axis,
        first: int = 0,
        count: lang.Value | None = None,
    ) -> None:
        product = self.config.product
        if steps.extent.bounds == (1, 1):
            super().add(totals, self.staged(step := Index.of(first)), step)
            return
        self._rolling = lang.RollingMma(product.reader, self.config.shape.warps)
        self._rolling.begin([(c, a, b) for c, (a, b) in zip(totals, product.operands, strict=True)])
        super().accumulate(totals, steps, first, count)
        self._rolling.end()

    def add(self, totals: list[lang.Tensor], staged: Staged, step: Index) -> None:
        lefts, rights = (
            {x: tile for (n, x), tile in staged.items() if n == side} for side in (0, 1)
        )
        with self.emitter.scope():
            self._rolling.roll(lefts, rights)
