"""The steps of a matmul on AMD, whose waves copy and multiply for themselves.

A step's last fragments wait in registers, and are multiplied while the next step's tiles are
stored and later ones are asked for. Without that, all of a block's waves would copy at the same
time, and leave the matrix cores idle.
"""

from __future__ import annotations

from fusewright import language as lang
from fusewright.core.extents import is_dynamic
from fusewright.core.index import Axis
from fusewright.schedule.gpu.steps import PlainSteps

_LEAST_STEADY = 3  # steps, that are worth a loop of their own


class DeferredSteps(PlainSteps):
    def accumulate(
        self,
        totals: list[lang.Tensor],
        steps: Axis,
        first: int = 0,
        count: lang.Value | None = None,
    ) -> None:
        """A `count` is all the steps or none."""
        product, emitter, reach = self.config.product, self.emitter, self.pipeline.reach
        if steps.extent.bounds[1] == 1:
            super().accumulate(totals, steps, first, count)
            return
        mma = lang.RollingMma(product.reader, self.config.shape.warps)
        mma.begin([(total, a, b) for total, (a, b) in zip(totals, product.operands, strict=True)])

        def run(steps: Axis, first: int, count: lang.Value | None = None) -> None:
            with emitter.loop(steps, count), emitter.scope():
                staged = self.staged(steps.index + first).items()
                lefts, rights = (
                    {x: tile for (n, x), tile in staged if n == side} for side in (0, 1)
                )
                mma.roll(lefts, rights)

        if is_dynamic(steps.size) or steps.size < reach + _LEAST_STEADY:
            run(steps, first, count)
        else:
            # No copy of the first loop is past the end, so no branch parts it from the products.
            with emitter.when(count is None or count > 0):
                self.pipeline.assume_whole()
                run(emitter.axis("step", steps.size - reach), first)
                lang.hoist_from_loop()
                run(emitter.axis("step", reach), first + steps.size - reach)
        mma.end()
