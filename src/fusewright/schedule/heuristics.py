"""Chooses a schedule and its config for a loop nest, at once and without measuring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from fusewright.core.dtypes import DType
from fusewright.core.extents import choosing, likely
from fusewright.fusion.algorithm import Algorithm
from fusewright.fusion.contraction import Contraction
from fusewright.fusion.expr import Source
from fusewright.fusion.matmul import Matmul
from fusewright.fusion.nest import Nest
from fusewright.fusion.splitting import size_of
from fusewright.schedule.activations import multiplies_codes
from fusewright.schedule.cpu.choice import cpu_schedule
from fusewright.schedule.emitter import Emitter
from fusewright.schedule.generic.choice import generic
from fusewright.schedule.generic.reduction import Reduction
from fusewright.schedule.generic.selection import Selection
from fusewright.schedule.gpu.attention_configs import attention_configs
from fusewright.schedule.gpu.matmul_configs import matmul_configs
from fusewright.schedule.gpu.matvec.config import matvec_configs
from fusewright.schedule.gpu.sliding.configs import sliding_configs
from fusewright.schedule.loops import LONGEST_CHAIN, WRITTEN_OUT
from fusewright.target.chip import Chip, Family

# Elements of a matrix. On an H100 the matvec wins for 8x4096x4096, and loses for 8x14336x4096.
_LEAST_TILED, _LEAST_READ_AGAIN = 1 << 20, 1 << 25
_FEWEST_LINES = 8  # of a product of bytes that takes tiles


class Schedule(Protocol):
    """A printable config, and the kernel that it stands for."""

    @property
    def threads(self) -> int: ...
    def blocks(self, nest: Nest) -> int: ...
    def emit(self, nest: Nest, emitter: Emitter) -> None: ...


@choosing()
def candidates(
    algorithm: Algorithm, chip: Chip, kept: frozenset[Source] = frozenset()
) -> Sequence[Schedule]:
    """The configs that are worth timing, the likeliest first.

    `kept` are constants that other kernels read too, which repacking would store twice. Raises
    KernelError if the schedule that the algorithm calls for has no config that fits the chip.
    """
    nest = algorithm.nest
    if chip.family is Family.CPU and (own := cpu_schedule(algorithm, chip, kept)):
        return [own]
    if selection := Selection.choose(nest, chip):
        return [selection]
    if nest.loops and chip.lanes > 1:
        if algorithm.attention:
            return attention_configs(algorithm.attention, chip)
        of_codes = _thin_product_of_codes(algorithm, chip)
        if not of_codes and (tilings := sliding_configs(algorithm, chip)):
            return tilings
        if algorithm.matmul:
            return matmul_configs(algorithm.matmul, nest, chip, kept)
        if algorithm.matvec and (configs := _few_vectors(algorithm, algorithm.matvec, chip, kept)):
            return configs
        if of_codes:
            return matmul_configs(of_codes, nest, chip, kept)
    config = generic(nest, chip)
    if chip.lanes > 1 and isinstance(config, Reduction) and config.splits == 1:
        # A row that does not stay in registers is read again for each pass.
        steps = max(likely(loop.axis.size) for loop in nest.loops) // (config.team * config.width)
        if WRITTEN_OUT < steps <= LONGEST_CHAIN and not config.interleaved:
            config = replace(config, online=algorithm.online)
    return [config]


def _thin_product_of_codes(algorithm: Algorithm, chip: Chip) -> Matmul | None:
    """Threads would widen each byte, so tiles win even with few filters or few rows."""
    thin = algorithm.thin_matmul if chip.atoms and multiplies_codes(algorithm.nest) else None
    if not thin or thin.statistics:
        return None
    fewer = min(likely(thin.matmul.row.size), likely(thin.matmul.column.size))
    return thin.matmul if fewer >= _FEWEST_LINES else None


def _few_vectors(
    algorithm: Algorithm, contraction: Contraction, chip: Chip, kept: frozenset[Source]
) -> Sequence[Schedule]:
    """With more vectors than a matvec's block takes, a padded tile beats reading weights again."""
    matvecs = matvec_configs(contraction, algorithm.nest, chip, kept)
    is_dense = all(term.bits == 16 for each in matvecs[:1] for term in each.packing.terms)
    most = matvecs[0].shares.vectors if matvecs else 1
    thin = algorithm.thin_matmul if is_dense and size_of(contraction.vectors) > most else None
    size = likely(size_of(contraction.rows) * contraction.column.size)
    again = size * ((likely(size_of(contraction.vectors)) - 1) // most)
    is_large = again >= _LEAST_READ_AGAIN if matvecs else size >= _LEAST_TILED
    if thin and is_large and not thin.statistics and thin.dtype is DType.F32:
        return matmul_configs(thin.matmul, algorithm.nest, chip, kept)
    return matvecs
