"""The kinds of schedule that could take a nest on a GPU, and that no model of theirs ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing, likely
from fusewright.errors import KernelError
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.expr import Source
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import size_of
from fusewright.schedule.generic.choice import across, along
from fusewright.schedule.generic.pointwise import Pointwise
from fusewright.schedule.generic.reduction import Reduction
from fusewright.schedule.generic.transpose import TiledTranspose
from fusewright.schedule.gpu.matmul_configs import matmul_configs
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.schedule.gpu.sliding.kernel import TiledSliding
from fusewright.schedule.heuristics import Schedule
from fusewright.target.chip import Chip

_SMALL_MATRIX = 64  # rows


def is_disputed(algorithm: Algorithm, config: Schedule, chip: Chip) -> bool:
    """Whether a rule of thumb chose its kind."""
    if isinstance(config, Matvec):  # which is made for large matrices
        assert algorithm.matvec
        return likely(size_of(algorithm.matvec.rows)) <= _SMALL_MATRIX
    if isinstance(config, TiledSliding):  # with several filters for a window, tiles may win
        return algorithm.thin_matmul is not None
    return chip.lanes > 1 and isinstance(config, Pointwise | Reduction | TiledTranspose)


@choosing()
def rivals(algorithm: Algorithm, chip: Chip, kept: frozenset[Source]) -> list[Sequence[Schedule]]:
    """For each kind its configs, the likeliest first."""
    found: list[Sequence[Schedule]] = [[each] for each in _generic(algorithm.nest, chip)]
    product = algorithm.matmul
    if not product and (thin := algorithm.thin_matmul):
        product = thin.matmul if thin.dtype is DType.F32 and not thin.statistics else None
    if product:
        with suppress(KernelError):
            found.append(matmul_configs(product, algorithm.nest, chip, kept))
    return found


def _generic(nest: Nest, chip: Chip) -> Iterator[Schedule]:
    yield (pointwise := Pointwise.choose(nest, chip))
    if pointwise.width > 1:  # so that a warp's gathers are close together
        yield replace(pointwise, width=1)
    if nest.loops:
        main = max(nest.loops, key=lambda loop: (likely(loop.axis.size), len(loop.free)))
        yield along(nest, main, chip)
        if nest.rows:
            yield across(nest, main, chip)
