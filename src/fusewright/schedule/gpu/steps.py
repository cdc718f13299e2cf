"""How the tiles of a matmul's steps are multiplied into its totals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusewright import language as lang
from fusewright.core.extents import greatest, is_dynamic
from fusewright.core.index import Axis, Index
from fusewright.fusion import expr as e
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.gpu.tiling import MatmulTiling
from fusewright.target.chip import Family

FEW_SUMS = 64  # of a thread, which leave registers for loads that start early
_LEAST_STEADY = 3  # steps, that are worth a loop of their own

Staged = Mapping[Any, Any]  # a step's tiles, by side and operand


class PlainSteps:
    """Each step's tiles go to the atom as they are. Other kinds of product derive from this."""

    def __init__(
        self, config: MatmulTiling, emitter: Emitter, mma: lang.TiledMma, pipeline: lang.Pipeline
    ) -> None:
        self.config, self.emitter, self.mma, self.pipeline = config, emitter, mma, pipeline

    @classmethod
    def is_late(cls, config: MatmulTiling) -> bool:
        """An asynchronous product still reads the last step's tiles while the next one starts."""
        return config.product.is_asynchronous and config.stages > 1

    def accumulate(
        self,
        totals: list[lang.Tensor],
        steps: Axis,
        first: int = 0,
        count: lang.Value | None = None,
    ) -> None:
        """A run of steps from `first`. The last product may still be running after it.

        A `count` is all the steps or none.
        """
        emitter, reach = self.emitter, self.pipeline.reach

        def run(steps: Axis, first: int, count: lang.Value | None = None) -> None:
            step = steps.index + first
            with emitter.loop(steps, count):
                self.add(totals, self.staged(step), step)

        if not self._peels or is_dynamic(steps.size) or steps.size < reach + _LEAST_STEADY:
            run(steps, first, count)
            return
        with emitter.when(count is None or count > 0):
            self.pipeline.assume_whole()
            run(emitter.axis("step", steps.size - reach), first)
            lang.hoist_from_loop()
            run(emitter.axis("step", reach), first + steps.size - reach)

    @property
    def _peels(self) -> bool:
        """Whether the last steps, which start no copies, have a loop of their own.

        No branch then parts the others' copies from their products, or keeps look-ups in the loop.
        """
        product = self.config.product
        looks_up = bool(e.lookups(*(part.value for _, part in product.parts())))
        return product.is_deferred or (looks_up and product.chip.family is Family.AMD)

    def staged(self, step: Index) -> Staged:
        return dict(zip(self.config.stagings, self.pipeline.wait(step), strict=True))

    def add(self, totals: list[lang.Tensor], staged: Staged, step: Index) -> None:
        config, is_late = self.config, self.is_late(self.config)
        depth = greatest(config.product.matmul.depth.size)
        is_few = sum(each.size for each in totals) <= FEW_SUMS
        for total, (a, b) in zip(totals, config.product.operands, strict=True):
            self.mma.gemm(total, staged[0, a], staged[1, b], depth=depth, unrolled=is_few)
        # Fragments in registers must not change under a product that is still running.
        in_registers = any(
            not (each.is_direct or config.buffers(side, each))
            for (side, _), each in config.stagings.items()
        )
        self.mma.wait(len(totals) if is_late and not in_registers else 0)
        if is_late or config.is_persistent:
            self.pipeline.release(step)
