"""The steps of a matmul whose rows are narrow weights, which are widened in registers."""

from __future__ import annotations

from fusewright import language as lang
from fusewright.core.index import Index
from fusewright.schedule.gpu.steps import FEW_SUMS, PlainSteps, Staged
from fusewright.schedule.gpu.tiling import MatmulTiling

_BATCH_FRAGMENTS = 4  # that are widened while the products of as many others run


class WidenedSteps(PlainSteps):
    @classmethod
    def is_late(cls, config: MatmulTiling) -> bool:
        return False

    def add(self, totals: list[lang.Tensor], staged: Staged, step: Index) -> None:
        """A batch of weights is widened while the batch before it is multiplied."""
        config, mma, atom = self.config, self.mma, self.mma.atom.warp
        dots = [(total, *config.tiles_of(staged, dot)) for dot, total in enumerate(totals)]
        bands = len(dots) * config.shape.rows // (config.shape.warps[0] * atom.m)
        # Producers that copy for themselves leave fewer registers beside a large tile's sums.
        copies = any(each.atom is lang.CopyAtom.ASYNC for each in config.stagings.values())
        is_tight = copies and sum(each.size for each in totals) > 2 * FEW_SUMS
        fragments = _BATCH_FRAGMENTS // (2 if is_tight else 1)
        length = min(max(fragments // bands, 1) * atom.k, config.depth // 2)
        for start in range(0, config.depth, length):
            with mma.together():
                for dot in dots:
                    mma.gemm(*dot, start=start, depth=start + length)
            # ptxas serialises them all if the last runs on into the next step.
            mma.wait(int(start + length < config.depth))
        self.pipeline.release(step)
