"""The configs of nests that share a launch, whose blocks must be of one size."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from fusewright.core.extents import likely
from fusewright.fusion.nest import Nest
from fusewright.kernel.atom import WgmmaAtom
from fusewright.schedule.generic.reduction import Reduction
from fusewright.schedule.gpu.estimates import StreamedEstimate
from fusewright.schedule.gpu.matmul import TiledMatmul
from fusewright.schedule.gpu.matmul_configs import estimate
from fusewright.schedule.gpu.matvec.kernel import Matvec
from fusewright.schedule.gpu.wgmma_estimate import WgmmaEstimate
from fusewright.target.chip import Chip

Config = TypeVar("Config")

_RESIDENT_THREADS = 2048  # for each SM


def together(options: Sequence[Sequence[Config]], largest: int, is_tuned: bool) -> list[Config]:
    """One config for each product, or none if they have no size of block in common."""
    matmuls = [[x for x in each if isinstance(x, TiledMatmul)] for each in options]
    streamed = [[x for x in each if x.product.is_streamed] for each in matmuls]
    by_wgmma = [[x for x in each if isinstance(x.product.atom, WgmmaAtom)] for each in matmuls]
    if all(alike := streamed if all(streamed) or is_tuned else by_wgmma):
        return [*_sharing_the_chip(alike)]  # type: ignore[list-item]
    return beside(options[largest][0], options)


def beside(wanted: Config, options: Sequence[Sequence[Config]]) -> list[Config]:
    """For each product, its likeliest config that suits one. None, unless each has one."""
    size = _block(wanted)
    suited = ((config for config in each if size and _block(config) == size) for each in options)
    configs = [config for each in suited for config in itertools.islice(each, 1)]
    return configs if len(configs) == len(options) else []


def in_one_wave(nests: Sequence[tuple[Nest, object]], chip: Chip) -> list[Reduction]:
    """For reductions whose blocks can all run at once. None, if they are anything else."""
    configs = [config for _, config in nests if isinstance(config, Reduction)]
    if len(configs) < len(nests) or any(each.splits > 1 for each in configs):
        return []
    threads = max(each.threads for each in configs)
    configs = [replace(each, teams=threads // each.team) for each in configs]
    blocks = sum(likely(each.blocks(nest)) for each, (nest, _) in zip(configs, nests, strict=True))
    return configs if blocks * threads <= chip.processors * _RESIDENT_THREADS else []


def _block(config: object) -> Hashable:
    if isinstance(config, TiledMatmul):
        return config.threads, config.producers, config.resident_blocks
    return config.threads if isinstance(config, Matvec) else None


def _sharing_the_chip(options: Sequence[Sequence[TiledMatmul]]) -> Sequence[TiledMatmul]:
    """Each product is timed on its share of the SMs, so it need not fill them all."""
    matmuls = (each[0].product.matmul for each in options)
    is_streamed = all(each[0].product.is_streamed for each in options)
    sizes = [
        likely(x.batch.size * x.row.size * x.depth.size * (1 if is_streamed else x.column.size))
        * len(x.dots)
        for x in matmuls
    ]

    def clocks(config: TiledMatmul, size: int) -> float:
        whole = estimate(config)
        assert isinstance(whole, StreamedEstimate | WgmmaEstimate)
        part = whole.on(max(whole.processors * size // sum(sizes), 1))
        return part.clocks(likely(config.tiles), likely(config.steps))

    timed = [
        sorted(((clocks(x, size), x) for x in each), key=lambda pair: pair[0])
        for each, size in zip(options, sizes, strict=True)
    ]
    best = [{_block(pair[1]): pair for pair in reversed(each)} for each in timed]
    ways = [[each[key] for each in best] for key in best[0] if all(key in each for each in best)]
    fastest = min(ways, key=lambda way: max(pair[0] for pair in way), default=[])
    return [config for _, config in fastest]
